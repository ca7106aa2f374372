"""A contraction reads its operands before the casts that widen them, so fp8 is one kernel."""

import numpy as np
import pytest
from programs import DTYPES, TARGETS, Program

from padc import api

F8 = "f8E4M3FN"
PAD = [0, 1, 1, 0]


def scaled(program, y):
    return program.combine(
        "mul", program.combine("mul", y, program.given(0.5)), program.input(y.shape[-1:])
    )


@pytest.mark.parametrize("target", TARGETS)
def test_narrow_operands(target, tmp_path):
    program = Program()

    def wide(x):
        return program.cast(x, "extf", "f32")

    for element in (F8, "f16", "bf16"):
        a, b = program.input((70, 64), element), program.weights((40, 64), element)
        y = program.matmul(wide(a), program.transpose(wide(b), (1, 0)))
        program.expect(f"{element} product", scaled(program, y))
    x, w = program.input((2, 9, 16, 32), F8), program.input((3, 3, 32, 24), F8)
    y = program.conv2d(program.pad(wide(x), PAD, PAD), wide(w))
    program.expect("pad after the cast", scaled(program, y))
    y = program.conv2d(wide(program.pad(x, PAD, PAD, 1.5)), wide(w))
    program.expect("pad before the cast", program.cast(y, "truncf", "bf16"))
    y = program.conv2d(program.fold(wide(x), PAD, PAD, "reflect"), program.weights(w.shape))
    program.expect("one narrow operand", y)
    a, b = (program.cast(program.input(shape, F8), "extf", "f16") for shape in [(5, 9), (9, 3)])
    program.expect("through f16", program.matmul(a, b))
    path = program.write(tmp_path)
    assert program.check(path, target) == ["matmul"] * 3 + ["conv"] * 3 + ["matmul"]
    assert program.host_tensors(path) == []


@pytest.mark.parametrize("target", TARGETS)
def test_every_fp8_value_in_and_out(target, tmp_path):
    program = Program()
    for element in (F8, "f8E5M2"):
        every = np.arange(256, dtype=np.uint8).view(DTYPES[element])
        a = program.cast(program.given(every[:, None], element), "extf", "f32")
        program.expect(f"from {element}", program.matmul(a, program.given([[2**16, -(2**16)]])))
        # Each value, each tie between two, a little to either side, and beyond the range.
        values = every.astype(np.float32)[:128]
        finite = values[np.isfinite(values)]
        ties = finite + np.diff(finite, append=2 * finite[-1] - finite[-2]) / 2
        cells = np.concatenate([finite, ties, ties * 1.001, ties * 0.999, [1e9, np.inf, np.nan]])
        y = program.matmul(program.given(cells[:, None]), program.given([[1, -1]]))
        program.expect(f"to {element}", program.cast(y, "truncf", element))
    y = program.cast(program.matmul(program.input((5, 3)), program.input((3, 8))), "truncf", F8)
    program.expect("arithmetic", program.combine("mul", y, program.input((8,), F8)))
    assert program.check(program.write(tmp_path), target) == ["matmul"] * 5


def test_a_narrow_result_stays_narrow_on_its_way_to_the_next_kernel(tmp_path):
    program = Program()
    y = program.cast(program.matmul(program.input((4, 3)), program.input((3, 5))), "truncf", F8)
    program.expect("second", program.matmul(program.cast(y, "extf", "f32"), program.input((5, 2))))
    path = program.write(tmp_path)
    assert program.check(path) == ["matmul"] * 2
    assert f"(tensor<4x5x{F8}>, tensor<5x2xf32>)" in str(
        api.lower(path, until="form-kernels").module
    )


def test_a_fill_that_the_narrow_type_lacks_is_not_rounded(tmp_path):
    program = Program()
    x = program.cast(program.input((1, 4, 4, 2), F8), "extf", "f32")
    y = program.conv2d(program.pad(x, PAD, PAD, 1001), program.weights((3, 3, 2, 4)))
    program.expect("convolution", y)
    assert program.check(program.write(tmp_path)) == ["map", "conv"]
