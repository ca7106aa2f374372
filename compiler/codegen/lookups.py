"""The loads that a `kernel.lookup` stands for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from padc.codegen.windows import Operand, Window
from padc.passes.support import index
from padc.passes.support.index import Int
from padc.passes.support.maps import Terms
from padc.passes.support.symbolic import build, is_open


def along_open_axes(window: Window, axes: Sequence[Terms]) -> Window:
    """`window`, with all of each open axis that is looked up. A tile has no size for those."""
    sizes = zip(axes, window.shape, window.source.shape)
    shape: list[Any] = [whole if is_open(whole) and not at else n for at, n, whole in sizes]
    return replace(window, shape=shape)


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
        extent = operand.memory.shape[axis]
        if is_open(extent):
            value = Int.of(value).value
        last = build(extent - 1) if is_open(extent) else index.constant(extent - 1, value.type)
        place[axis] = Int.of(arith.minsi(arith.maxsi(value, index.constant(0, value.type)), last))
    return place
