"""A tensor as an expression of the tensors in memory, through elementwise ops and rearrangements.

A cell is named by the digits of its row-major number. A reshape keeps them, a transpose reorders
them and a broadcast drops some. A digit is split where an axis ends inside it, so that what is
no strided view over the axes of a tensor, such as an upsampling, is one over its digits.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from math import prod
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, tensor

from padc.dialects import dma
from padc.passes.fusion import fills
from padc.passes.fusion.epilogue import MAX_OPS, Apply, Expression, elementwise, is_storable
from padc.passes.support import edit, maps, views
from padc.passes.support.views import Axis, View

# Under a wider broadcast, anything but a cast is cheaper to compute once and read.
MAX_REPEATS = 8


@dataclass(eq=False)
class Digit:
    extent: int
    parts: Sequence["Digit"] = ()  # once it is split
    splits: bool = True

    def split(self, outer: int) -> Sequence["Digit"]:
        self.parts = Digit(outer), Digit(self.extent // outer)
        return self.parts


@dataclass(frozen=True)
class Shift:
    """`outer` runs over `inner` with zeros at its ends. A negative amount is a crop."""

    outer: Digit
    inner: Digit
    low: int


def flat(digits: Iterable[Digit]) -> list[Digit]:
    return [part for d in digits for part in (flat(d.parts) or [d]) if part.extent > 1]


def volume(digits: Iterable[Digit]) -> int:
    return prod(digit.extent for digit in digits)


def cells(value: ir.Value) -> int:
    return prod(getattr(value.type, "shape", []))


def by_axis(digits: Sequence[Digit], shape: Sequence[int]) -> list[list[Digit]] | None:
    """The digits of each axis of `shape`, if its axes end between digits or can be made to."""
    pending, axes = flat(digits), []
    for size in shape:
        axis: list[Digit] = []
        while (left := size // volume(axis)) > 1:
            digit = pending.pop(0)
            if left % digit.extent == 0:
                axis.append(digit)
            elif digit.extent % left == 0 and digit.splits:
                pending[:0] = digit.split(left)
            else:
                return None
        axes.append(axis)
    return axes


def read_along(access: maps.Access, loops: Mapping[Any, Sequence[Digit]]) -> list[Digit] | None:
    """The digits of an operand, if its `loops` meet each of its cells once."""
    digits: list[Digit] = []
    for terms, size in zip(access[1], getattr(access[0].type, "shape", [])):
        axis: list[Digit] = []
        for loop in sorted(terms, key=terms.__getitem__):
            if flat(loops[loop]) and terms[loop] != volume(axis):
                return None
            axis[:0] = loops[loop]
        if volume(axis) != size:
            return None
        digits += axis
    return digits


def is_fusible(op: ir.OpView | ir.Block) -> bool:
    if isinstance(op, tensor.ConcatOp | tensor.ExtractSliceOp):
        return all(map(views.is_static, [*op.operands, op.result]))
    return views.viewed(op) is not None or elementwise(op) is not None


@dataclass
class Trace:
    """Expresses values over `digits`. Each `View` in an expression has an axis for each digit."""

    block: ir.Block  # Arithmetic outside it is not repeated in it.
    digits: Sequence[Digit]
    shifts: bool = True  # whether it looks through concatenations and slices
    # The values that were looked through, operands first.
    fused: dict[tuple[ir.Value, tuple[Digit, ...]], Expression] = field(default_factory=dict)
    budget: int = MAX_OPS

    def of(self, reads: Sequence[tuple[ir.Value, Sequence[Digit]]]) -> list[Expression]:
        """Repeats until no digit is split any more, which would leave the views out of date."""
        while True:
            self.digits, self.fused, self.budget = flat(self.digits), {}, MAX_OPS
            found = [self.value(value, digits, ()) for value, digits in reads]
            if self.digits == flat(self.digits):
                return found

    def value(self, value: ir.Value, at: Sequence[Digit], shifts: Sequence[Shift]) -> Expression:
        key = value, tuple(flat(at))
        if not shifts and key in self.fused:
            return self.fused[key]
        found = self.through(value, at, shifts)
        if found is None:
            return self.stored(value, at, shifts)
        if not shifts:
            self.fused[key] = found
        return found

    def through(
        self, value: ir.Value, at: Sequence[Digit], shifts: Sequence[Shift]
    ) -> Expression | None:
        op = value.owner
        if not shifts and (number := uniform(value)) is not None:
            return Apply(partial(arith.constant, number.type, number), [])
        if not is_fusible(op) or self.budget <= 0:
            return None
        if isinstance(op, tensor.ExpandShapeOp | tensor.CollapseShapeOp):
            return self.value(op.src, at, shifts)
        axes = by_axis(at, value.type.shape)
        if axes is None:
            return None
        if isinstance(op, tensor.ConcatOp):
            return self.concatenation(op, axes, shifts) if self.shifts else None
        if isinstance(op, tensor.ExtractSliceOp):
            return self.crop(op, axes, shifts) if self.shifts else None
        structured = maps.Structured.read(op)
        loops = {loop: axis for terms, axis in zip(structured.output[1], axes) for loop in terms}
        accesses = [*structured.inputs, structured.output]
        reads = [read_along(access, loops) for access in accesses]
        if None in reads:
            return None
        if (source := views.viewed(op)) is not None:
            lost = {*flat(shift.inner for shift in shifts)} - {*flat(reads[0] or [])}
            return None if lost else self.value(source, reads[0] or [], shifts)
        used = [edit.has_uses(argument) for argument in structured.body.arguments]
        operands = [operand for (operand, _), wanted in zip(accesses, used) if wanted]
        repeated = MAX_REPEATS * volume(at) < volume(self.digits) and not views.widens(op)
        if shifts or (repeated and operands) or op.operation.block != self.block:
            return None
        if not all(is_storable(v.type) or uniform(v) is not None for v in operands):
            return None
        self.budget -= 1
        return Apply(
            structured.body,
            [
                self.value(operand, digits or [], ()) if wanted else None
                for (operand, _), digits, wanted in zip(accesses, reads, used)
            ],
        )

    def concatenation(
        self, op: tensor.ConcatOp, axes: list[list[Digit]], shifts: Sequence[Shift]
    ) -> Expression | None:
        """Each piece is padded with zeros to the whole, and their bits are joined."""
        dim, low, pieces = op.dim.value, 0, []
        if len(axes[dim]) != 1 or op.operation.block != self.block:
            return None
        if any(shift.inner in axes[dim] for shift in shifts):
            return None
        for piece in op.inputs:
            shift = shifted(axes[dim][0], piece.type.shape[dim], low)
            at = [*axes[:dim], [shift.inner], *axes[dim + 1 :]]
            pieces.append(self.value(piece, sum(at, []), [*shifts, shift]))
            low += shift.inner.extent
        return Apply(join_bits, pieces)

    def crop(
        self, op: tensor.ExtractSliceOp, axes: list[list[Digit]], shifts: Sequence[Shift]
    ) -> Expression | None:
        shape, shifts = op.source.type.shape, list(shifts)
        if len(shape) != len(axes) or set(op.static_strides) != {1}:
            return None
        for dim, (size, offset) in enumerate(zip(shape, op.static_offsets)):
            if size != volume(axes[dim]):
                if len(axes[dim]) != 1 or axes[dim][0] not in self.digits:
                    return None
                shifts.append(shifted(axes[dim][0], size, -offset))
                axes[dim] = [shifts[-1].inner]
        return self.value(op.source, sum(axes, []), shifts)

    def stored(self, value: ir.Value, at: Sequence[Digit], shifts: Sequence[Shift]) -> View:
        at = flat(at)
        axes = {digit: Axis(digit.extent, volume(at[n + 1 :])) for n, digit in enumerate(at)}
        for shift in shifts:
            extent, stride = shift.inner.extent, axes.get(shift.inner, Axis(1, 1)).stride
            high = shift.outer.extent - shift.low - extent
            axes[shift.outer] = Axis(extent, stride, shift.low, high)
        along = [axes.get(digit, Axis(digit.extent, 0)) for digit in self.digits]
        return View(value, along, dma.Mode.CONSTANT if shifts else dma.Mode.POISON)


def shifted(outer: Digit, extent: int, low: int) -> Shift:
    outer.splits = False
    return Shift(outer, Digit(extent, splits=False), low)


def uniform(value: ir.Value) -> ir.Attribute | None:
    """The number that a constant is, or has in every cell."""
    op = value.owner
    if fills.is_splat(op):
        return op.value.get_splat_value()
    is_number = isinstance(op, arith.ConstantOp) and not isinstance(value.type, ir.ShapedType)
    return op.value if is_number else None


def join_bits(*pieces: ir.Value) -> ir.Value:
    element = pieces[0].type
    if not isinstance(element, ir.FloatType):
        return reduce(arith.ori, pieces)
    bits = ir.IntegerType.get_signless(8 * edit.element_bytes(element))
    return arith.bitcast(element, reduce(arith.ori, [arith.bitcast(bits, x) for x in pieces]))


def build_in_order(stored: ir.Value, order: Sequence[Digit], axes: list[list[Digit]]) -> ir.Value:
    """The tensor whose `axes` have those digits, from one that has them in `order`."""
    groups = [flat(axis) or [Digit(1)] for axis in axes]
    logical, shape = sum(groups, []), [volume(axis) for axis in axes]
    if flat(order) == flat(logical):
        return views.build_reshape(stored, shape)
    order = [digit for digit in logical if digit.extent == 1] + flat(order)
    value = views.build_reshape(stored, [digit.extent for digit in order])
    value = views.build_transpose(value, [order.index(digit) for digit in logical])
    if len(logical) == len(shape):
        return value
    # In one step: the next kernel could not see through a flat tensor.
    kind = ir.RankedTensorType.get(shape, value.type.element_type)
    return tensor.collapse_shape(kind, value, [list(map(logical.index, g)) for g in groups])
