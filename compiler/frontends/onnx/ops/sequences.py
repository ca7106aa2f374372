"""Sequences and optionals. They exist only at compile time, as a list and as a value or None."""

from typing import Any

from padc.frontends.onnx.ops import operands
from padc.frontends.onnx.ops.control_flow import Graph
from padc.frontends.onnx.ops.operands import require
from padc.frontends.onnx.ops.table import Value, lowers
from padc.frontends.primitives import indexing, views
from padc.frontends.primitives.tensor import Tensor, constant, is_static

lowers("SequenceEmpty")(lambda *, dtype=1: [])
lowers("SequenceConstruct")(lambda *items: list(items))
lowers("SequenceLength")(lambda items: constant(len(items)))
lowers("Optional")(lambda x=None, *, type=None: x)
lowers("OptionalHasElement")(lambda x=None: constant(x is not None))


@lowers("OptionalGetElement")
def optional_element(x: Value = None) -> Value:
    require(x is not None, "an optional that is not empty")
    return x


def place_in(items: list[Tensor], position: Tensor, spare: int = 0) -> int:
    place = operands.integer(position, "its position")
    require(
        -len(items) <= place < len(items) + spare, f"a position among {len(items)}, not {place}"
    )
    return place + len(items) if place < 0 else place


@lowers("SequenceAt")
def item_at(items: list[Tensor], position: Tensor) -> Tensor:
    are_alike = len({x.shape for x in items}) == 1 and is_static(items[0].shape)
    if position.known is None and are_alike:
        return indexing.take(views.stack(items, 0), views.reshape(position, []), 0)
    return items[place_in(items, position)]


@lowers("SequenceInsert")
def insert(items: list[Tensor], x: Tensor, position: Tensor | None = None) -> list[Tensor]:
    place = len(items) if position is None else place_in(items, position, spare=1)
    return [*items[:place], x, *items[place:]]


@lowers("SequenceErase")
def erase(items: list[Tensor], position: Tensor | None = None) -> list[Tensor]:
    return views.replaced(items, place_in(items, constant(-1) if position is None else position))


@lowers("SplitToSequence")
def split(
    x: Tensor, lengths: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    if lengths is not None and lengths.ndim:
        return views.split(x, axis, operands.sizes(lengths))
    extent = operands.static(x.shape[axis], "the size that it splits")
    each = 1 if lengths is None else operands.integer(lengths, "the length of its parts")
    parts = [views.slice_axis(x, axis, start, start + each) for start in range(0, extent, each)]
    return parts if keepdims or lengths is not None else [views.squeeze(y, axis) for y in parts]


@lowers("ConcatFromSequence")
def concat(items: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    require(bool(items), "a sequence that is not empty")
    return (views.stack if new_axis else views.concat)(items, axis)


@lowers("SequenceMap")
def map_items(
    items: list[Tensor], *others: Any, body: Graph, outputs: int
) -> tuple[list[Tensor], ...]:
    columns = [x if isinstance(x, list) else [x] * len(items) for x in others]
    results = [body(*inputs) for inputs in zip(items, *columns, strict=True)]
    return tuple([result[number] for result in results] for number in range(outputs))
