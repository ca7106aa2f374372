"""The loads that a `kernel.lookup` stands for."""

from collections.abc import Mapping, Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from padc.codegen.windows import Operand
from padc.passes.support import index
from padc.passes.support.index import Int


def load(
    operand: Operand, indices: Sequence[ir.Value], at: Mapping[str, Int], loop: str, width: int
) -> ir.Value:
    """`width` lanes along `loop`. It is one load if they share their `indices`."""
    if not any(isinstance(value.type, ir.VectorType) for value in indices):
        return operand.memory.load(coordinates(operand, indices, at), operand.lanes(loop, width))
    elements = []
    for lane in range(width):
        own = [
            vector.extract(x, [], [lane]) if isinstance(x.type, ir.VectorType) else x
            for x in indices
        ]
        here = {**at, loop: at.get(loop, Int()) + lane}
        elements.append(operand.memory.load(coordinates(operand, own, here)))
    return vector.from_elements(ir.VectorType.get([width], elements[0].type), elements)


def coordinates(operand: Operand, indices: Sequence[ir.Value], at: Mapping[str, Int]) -> list[Int]:
    place = operand.coordinates(at)
    looked_up = [axis for axis, terms in enumerate(operand.axes) if not terms]
    for axis, value in zip(looked_up, indices):
        last = index.constant(operand.memory.shape[axis] - 1, value.type)
        place[axis] = Int.of(arith.minsi(arith.maxsi(value, index.constant(0, value.type)), last))
    return place
