"""`targets/gpu` follows its record of a device, here one that is unlike Hopper."""

from dataclasses import replace
from math import prod
from pathlib import Path

import pytest
from iree.compiler import ir
from layers import LAYERS, build

from padc import api, pipeline
from padc.passes.support.kernel import L1_BYTES, TILING
from padc.targets import gpu
from padc.targets.choose_tiles import untiled
from padc.targets.cuda.hopper import HOPPER
from padc.targets.gpu import cost_model
from padc.targets.gpu.candidates import fma_candidates

WIDE = replace(
    HOPPER,
    multiprocessors=7,
    warp=64,
    computing_threads=128,
    gather_threads=128,
    l1_bytes=16 * 1024,
    l1_alignment=16,
    max_depth=3,
    async_copy_bytes=(),
    engine_box=0,
)


def test_it_uses_nothing_of_one_vendor():
    text = "".join(path.read_text() for path in Path(gpu.__file__).parent.glob("*.py"))
    assert [word for word in ("targets.cuda", "nvvm", "HOPPER", "wgmma") if word in text] == []


@pytest.mark.parametrize("name", ["depthwise", "f32"])
def test_the_best_tiling_fits_the_device_and_can_be_pipelined(name):
    module = api.lower(*build(LAYERS[name]), "cuda", until="form-kernels").module
    with module.context, ir.Location.unknown():
        ((function, kernel),) = untiled(module.operation)
        candidates = list(fma_candidates(WIDE, kernel))
        best = cost_model.best(WIDE, kernel, candidates)
        assert best == min(cost_model.scored(WIDE, kernel, candidates), key=lambda p: p[0])[1]
        threads = prod(best.size(loop) // best.block.get(loop, 1) for loop in kernel.parallel)
        assert (best.workers, threads <= 128, max(best.depth.values()) <= 3) == (7, True, True)
        function.attributes[TILING] = best.attribute()
        steps = "tile-for-l1 pack-constants promote-pads-to-l1 bufferize assign-ring-slots"
        for step in [*steps.split(), "pipeline-copies"]:
            pipeline.PASSES[step](module.operation)
        pipeline.PASSES["plan-l1"](module.operation, alignment=WIDE.l1_alignment)
        assert 0 < function.attributes[L1_BYTES].value <= WIDE.l1_bytes
        assert "gpu.barrier" in str(function)
