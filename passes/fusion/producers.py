"""Producer fusion: a value as an expression of tensors in memory, through the ops before it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

from iree.compiler import ir
from iree.compiler.dialects import arith, tensor

from padc.dialects import dma
from padc.passes.fusion.dims import Dim, by_axis, flat, operand_dims, volume
from padc.passes.fusion.expression import Apply, Expression
from padc.passes.fusion.fusible import MAX_OPS, elementwise, is_fusible, is_storable, splat_value
from padc.passes.support import edit, maps, views
from padc.passes.support.shapes import shape_of
from padc.passes.support.symbolic import Size, fixed
from padc.passes.support.views import Axis, View

# Under a wider broadcast, anything but a cast is cheaper to compute once and read.
MAX_RECOMPUTATION = 8


@dataclass(frozen=True)
class Shift:
    """The dim `outer` runs over `inner` with `low` zeros before it. A negative amount crops."""

    outer: Dim
    inner: Dim
    low: int

    @staticmethod
    def of(outer: Dim, extent: Size, low: int) -> "Shift":
        outer.splittable = False
        return Shift(outer, Dim(extent, splittable=False), low)


class Trace:
    """Walks up from values, and expresses them over the loop `dims` of a kernel in `block`.

    Every kind of kernel absorbs its producers by this walk. A kind may override which arithmetic
    it `absorbs`, and what a `leaf` is. In each method, `at` is the dims that index the value.
    """

    max_ops = MAX_OPS
    inlines_constants = True
    sees_through_slices = False  # and through concatenations

    def __init__(self, block: ir.Block, dims: Sequence[Dim]) -> None:
        self.block, self.dims, self.ops_left = block, dims, self.max_ops
        # The values that were absorbed, producers first.
        self.fused: dict[tuple[ir.Value, tuple[Dim, ...]], Expression] = {}

    def absorbs(self, op: maps.Structured, at: Sequence[Dim]) -> bool:
        """Whether the kernel should compute the elementwise `op`, and not read its result."""
        operands = [value for value, _ in op.used_operands]
        is_recomputed = MAX_RECOMPUTATION * volume(at) < volume(self.dims)
        is_free = not operands or views.widens(op.op)
        is_loadable = all(is_storable(v.type) or constant_of(v) is not None for v in operands)
        return (
            op.op.operation.block == self.block and is_loadable and (is_free or not is_recomputed)
        )

    def leaf(self, view: View) -> Expression | None:
        """How the kernel reads `view` from memory. With None, the walk stops one op earlier."""
        return view

    def of(self, *reads: tuple[ir.Value, Sequence[Dim]]) -> list[Expression]:
        """The expression of each value at its dims, or an empty list if one has none."""
        while True:  # Splitting a dim outdates the views that were made before.
            self.dims, self.fused, self.ops_left = flat(self.dims), {}, self.max_ops
            found = [self.express(value, at, ()) for value, at in reads]
            if self.dims == flat(self.dims):
                return [each for each in found if each] if all(found) else []

    def express(
        self, value: ir.Value, at: Sequence[Dim], shifts: Sequence[Shift]
    ) -> Expression | None:
        key = value, tuple(flat(at))
        if not shifts and key in self.fused:
            return self.fused[key]
        found = self.through_producer(value, at, shifts)
        if found and not shifts:
            self.fused[key] = found
        return found or self.leaf(self.view(value, at, shifts))

    def through_producer(
        self, value: ir.Value, at: Sequence[Dim], shifts: Sequence[Shift]
    ) -> Expression | None:
        op = value.owner
        if self.inlines_constants and not shifts and (number := constant_of(value)) is not None:
            return Apply(partial(arith.constant, number.type, number), [])
        if self.ops_left <= 0:
            return None
        if (source := views.viewed(op)) is not None:
            return self.through_view(op, source, at, shifts)
        if isinstance(op, tensor.ConcatOp | tensor.ExtractSliceOp) and is_fusible(op):
            through = self.concatenation if isinstance(op, tensor.ConcatOp) else self.slice
            axes = by_axis(at, shape_of(value)) if self.sees_through_slices else None
            return through(op, axes, shifts) if axes else None
        structured = elementwise(op)
        if structured is None or (reads := self.reads_of(structured, at)) is None:
            return None
        if shifts or not self.absorbs(structured, at):  # Arithmetic would change a shift's zeros.
            return None
        self.ops_left -= 1
        arguments: list[Expression | None] = [None] * len(reads)
        for number, argument in enumerate(structured.body.arguments):
            if edit.has_uses(argument):
                arguments[number] = self.express(op.operands[number], reads[number], ())
                if arguments[number] is None:
                    return None
        return Apply(structured.body, arguments)

    def through_view(
        self, op: ir.OpView, source: ir.Value, at: Sequence[Dim], shifts: Sequence[Shift]
    ) -> Expression | None:
        if isinstance(op, tensor.ExpandShapeOp | tensor.CollapseShapeOp):
            return self.express(source, at, shifts)
        if (reads := self.reads_of(maps.Structured.read(op), at)) is None:
            moved = views.apply(op, View.whole(source))
            is_reshape = moved is not None and moved.is_row_major
            return self.express(source, at, shifts) if is_reshape else None
        broadcasts_shift = {*flat(shift.inner for shift in shifts)} - {*flat(reads[0])}
        return None if broadcasts_shift else self.express(source, reads[0], shifts)

    def reads_of(self, op: maps.Structured, at: Sequence[Dim]) -> list[list[Dim]] | None:
        """The dims that index each operand of an elementwise op."""
        result, result_axes = op.output
        if (axes := by_axis(at, shape_of(result))) is None:
            return None
        loops = {loop: axis for terms, axis in zip(result_axes, axes) for loop in terms}
        reads = [operand_dims(access, loops) for access in [*op.inputs, op.output]]
        return None if None in reads else [dims or [] for dims in reads]

    def concatenation(
        self, op: tensor.ConcatOp, axes: list[list[Dim]], shifts: Sequence[Shift]
    ) -> Expression | None:
        """The bitwise or of the pieces, each padded with zeros to the size of the whole."""
        axis, low, pieces = op.dim.value, 0, []
        is_shifted = any(shift.inner in axes[axis] for shift in shifts)
        if len(axes[axis]) != 1 or is_shifted or op.operation.block != self.block:
            return None
        for piece in op.inputs:
            shift = Shift.of(axes[axis][0], shape_of(piece)[axis], low)
            at = [*axes[:axis], [shift.inner], *axes[axis + 1 :]]
            pieces.append(self.express(piece, sum(at, []), [*shifts, shift]))
            low += fixed(shift.inner.extent)
        return Apply(bitwise_or, pieces)

    def slice(
        self, op: tensor.ExtractSliceOp, axes: list[list[Dim]], shifts: Sequence[Shift]
    ) -> Expression | None:
        """The source of a slice with unit strides, shifted along each axis that is cut."""
        if op.source.type.rank != len(axes) or set(op.static_strides) != {1}:
            return None
        return self.shifted(op.source, [-offset for offset in op.static_offsets], axes, shifts)

    def shifted(
        self, value: ir.Value, lows: Sequence[int], axes: list[list[Dim]], shifts: Sequence[Shift]
    ) -> Expression | None:
        """`value` with `lows` zeros before it, and as many after it as fill the `axes`."""
        shifts = list(shifts)
        for axis, (size, low) in enumerate(zip(shape_of(value), lows)):
            if size != volume(axes[axis]):
                if len(axes[axis]) != 1 or axes[axis][0] not in self.dims:
                    return None
                shifts.append(Shift.of(axes[axis][0], size, low))
                axes[axis] = [shifts[-1].inner]
        # A shifted dim cannot be split, so the walk skips the views between that would need it to.
        source = views.views_of(value)[0]
        if any(axis.extent > 1 and not axis.stride for axis in source.axes):
            source = View.whole(value)
        return self.express(
            source.base, [d for n in source.storage_order() for d in axes[n]], shifts
        )

    def view(self, value: ir.Value, at: Sequence[Dim], shifts: Sequence[Shift] = ()) -> View:
        """The row-major `value`, with an axis for each of the kernel's dims."""
        at = flat(at)
        axes = {dim: Axis(dim.extent, volume(at[n + 1 :])) for n, dim in enumerate(at)}
        for shift in shifts:
            extent, stride = shift.inner.extent, axes.get(shift.inner, Axis(1, 1)).stride
            high = fixed(shift.outer.extent - shift.low - extent)
            axes[shift.outer] = Axis(extent, stride, shift.low, high)
        along = [axes.get(dim, Axis(dim.extent, 0)) for dim in self.dims]
        return View(value, along, dma.Mode.CONSTANT if shifts else dma.Mode.POISON)


def constant_of(value: ir.Value) -> ir.Attribute | None:
    """The number that a scalar or splat constant holds."""
    op = value.owner
    is_scalar = isinstance(op, arith.ConstantOp) and not isinstance(value.type, ir.ShapedType)
    return op.value if is_scalar else splat_value(value)


def bitwise_or(*pieces: ir.Value) -> ir.Value:
    element = pieces[0].type
    if not isinstance(element, ir.FloatType):
        return reduce(arith.ori, pieces)
    bits = ir.IntegerType.get_signless(8 * edit.element_bytes(element))
    return arith.bitcast(element, reduce(arith.ori, [arith.bitcast(bits, x) for x in pieces]))
