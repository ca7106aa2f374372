"""A fill whose result must be in memory is a kernel."""

import numpy as np
import pytest
from programs import TARGETS, Program

import padc


@pytest.mark.parametrize("target", TARGETS)
def test_fills(target, tmp_path):
    program = Program()
    for element in ("i1", "i8", "i64", "f8E4M3FN", "bf16", "f64"):
        program.expect(element, program.fill((3, 11), program.constant(1, element)))
    for shape in [(), (1,), (4099,), (2**20 + 1,)]:
        program.expect(shape, program.fill(shape, program.given(2.5, scalar=True)))
    program.expect("run-time bool", program.fill((5,), program.given(1, "i1", scalar=True)))
    cell = program.given(3)
    program.expect("tensor", program.broadcast(cell, (4, 5, 6), [0, 1, 2]))
    program.expect("cast", program.broadcast(program.cast(cell, "fptosi", "i16"), (70,), [0]))
    both = program.combine("mul", cell, program.given(-2))
    program.expect("two tensors", program.broadcast(both, (7,), [0]))
    filled = program.fill((4, 6), program.constant(2))
    program.expect("view", program.reshape(program.transpose(filled, (1, 0)), (2, 12)))
    program.expect("splat", program.emit("arith.constant dense<4.0> : $T", np.full(9, 4), "f16"))
    assert program.check(program.write(tmp_path), target) == ["fill"] * len(program.results)


@pytest.mark.parametrize("target", TARGETS)
def test_a_new_value_needs_no_new_kernel(target, tmp_path):
    program = Program()
    program.expect("fill", program.fill((100,), program.given(0, scalar=True)))
    model = padc.compile(program.write(tmp_path), target=target)
    for value in (1.5, -0.0, np.nan):
        assert model(value).tobytes() == np.full(100, value, np.float32).tobytes()


def test_a_fill_that_an_op_takes_in_is_no_kernel(tmp_path):
    program = Program()
    zeros, a = program.zeros((4, 4), "f32"), program.input((4, 4))
    y = program.named("matmul", [a, a], zeros, a.wide @ a.wide)
    program.expect("sums", program.combine("add", y, program.fill((4, 4), program.constant(2))))
    program.expect("also returned", zeros)
    assert program.check(program.write(tmp_path)) == ["matmul", "fill"]
