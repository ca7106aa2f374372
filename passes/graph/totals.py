"""The combiners of a reduction, and the step from its accumulator to its result."""

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith

from padc.passes.support import edit, maps, shapes
from padc.passes.support.shapes import shape_of

SUMS = (arith.AddFOp, arith.AddIOp)
EXTREMES = (
    *(arith.MaximumFOp, arith.MaxNumFOp, arith.MaxSIOp, arith.MaxUIOp),
    *(arith.MinimumFOp, arith.MinNumFOp, arith.MinSIOp, arith.MinUIOp),
)


PARTS = "padc.parts"  # on a sum: it joins a kernel's partial sums, so it is a kernel at any size


def longest_sum(itemsize: int) -> int:
    """The most products that one accumulator takes, of float factors with so many bytes.

    At worst, the rounding errors of an f32 sum then add up to the tolerance of its factors' type.
    """
    return {8: 1 << 62, 4: 1 << 14}.get(itemsize, 1 << 18)


def finish(accumulator: ir.Value, initial: ir.Value, add: type | None) -> ir.Value:
    """`accumulator`, plus `initial` if `add` is given, in the type of `initial`."""
    element, loops = initial.type.element_type, range(initial.type.rank)
    if add is None and accumulator.type == initial.type:
        return accumulator

    def body(total: ir.Value, *rest: ir.Value) -> ir.Value:
        if add is not None:
            total = add(total, edit.convert_float(rest[0], total.type)).result
        return edit.convert_float(total, element)

    inputs: Sequence[ir.Value] = [accumulator] if add is None else [accumulator, initial]
    axes = maps.identity(loops)
    output = empty_like(initial, element), axes
    return maps.generic(loops, [(value, axes) for value in inputs], output, body).result


def empty_like(model: ir.Value, element: ir.Type) -> ir.Value:
    return edit.cast_to(
        shapes.empty(shape_of(model), element), ir.RankedTensorType.get(model.type.shape, element)
    )
