"""Any legal tiling gives the same result, not only those that the cost model picks."""

from dataclasses import replace

import pytest
from programs import Program

from padc import targets
from padc.passes.support.kernel import Name
from padc.passes.support.tiling import Tiling
from padc.targets.search import divisors

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))]


def random_tiling(kernel, random):
    def pick(choices):
        return choices[random.integers(len(choices))]

    def some(choices):
        return [choice for choice in choices if random.integers(2)]

    lanes = pick([*kernel.parallel, *["c"] * (kernel.is_product and "c" in kernel.extents)])
    width, tile, block = pick([1, 2, 4]), {}, {}
    for loop, extent in kernel.extents.items():
        if loop in kernel.taps or (loop == "c" and not kernel.is_product):
            tile[loop] = pick(divisors(extent))
            block[loop] = pick(divisors(tile[loop]))
        else:
            block[loop] = pick([1, 1, 2]) * (width if loop == lanes else 1)
            tile[loop] = pick([1, 2, 3]) * block[loop]
    return Tiling(
        tile,
        lanes,
        block,
        width,
        halo=some(kernel.taps),
        resident=pick([False, True]),
        packed=kernel.constant_filter and pick([False, True]),
        filters_outer=pick([False, True]),
        workers=pick([0, 1, 5]),
        in_place=some([Name.IMAGE, Name.FILTER, Name.EPILOGUE_INPUT, Name.OUTPUT]),
    )


def random_border(program, x, low, high):
    match program.random.integers(6):
        case 0:
            return program.pad(x, low, [-n for n in high], 2)
        case 1:
            return program.spread(x, [-n for n in low], high, [min(n, 1) for n in high], 3)
        case 2:
            return program.fold(x, low, high, pick_mode(program))
        case 3:
            return program.unpad(x, [min(n, 1) for n in low], high, pick_mode(program))
    return program.pad(x, low, high, program.random.integers(2))


def pick_mode(program):
    return str(program.random.choice(["reflect", "replicate", "circular"]))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_tilings(seed, tmp_path, monkeypatch):
    program = Program(seed)
    random = program.random
    ops = [
        ("conv_2d_nhwgc_gfhwc", "nhwgc,gfhwc->nhwgf", (2, 9, 10, 3, 5), (3, 7, 2, 3, 5)),
        ("conv_2d_nchw_fchw", "nchw,fchw->nfhw", (1, 3, 9, 13), (5, 3, 3, 2)),
        ("depthwise_conv_1d_nwc_wc", "nwc,wc->nwc", (3, 14, 7), (4, 7)),
        ("pooling_nhwc_max", "nhwc,hw->nhwc", (1, 9, 10, 6), (2, 3)),
    ]
    for number, (op, axes, shape, taps) in enumerate(ops * 4):
        slides = [axis in "hw" for axis in axes.split(",")[0]]
        low, high = ([int(random.integers(1, 3)) * s for s in slides] for _ in range(2))
        x = random_border(program, program.input(shape), low, high)
        w = (program.weights if random.integers(2) else program.input)(taps)
        y = program.convolve(op, axes, x, w, *random.integers(1, 3, (2, sum(slides))).tolist())
        program.expect(number, program.combine("sub", y, program.input(y.shape[number % 3 :])))
        if number % 4 == 0:
            program.expect((number, "border"), x)

    cpu = replace(targets.get("cpu"), choose_tiling=lambda kernel: random_tiling(kernel, random))
    monkeypatch.setattr(targets, "get", lambda *_: cpu)
    assert "iree" not in program.check(program.write(tmp_path))
