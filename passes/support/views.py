"""A tensor as a strided, padded view of another: what transposes, reshapes and pads add up to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from iree.compiler import ir
from iree.compiler.dialects import arith, flow, linalg, tensor

from padc.dialects import dma
from padc.passes.support import edit, maps, pads, shapes
from padc.passes.support.shapes import shape_of
from padc.passes.support.symbolic import Size


@dataclass(frozen=True)
class Axis:
    extent: Size
    stride: Size  # in elements of the base; 0 where the axis is a broadcast
    low: int = 0
    high: int = 0
    interior: int = 0

    @property
    def size(self) -> Size:
        return self.low + self.extent + (self.extent - 1) * self.interior + self.high

    @property
    def is_padded(self) -> bool:
        return bool(self.low or self.high or self.interior)

    @property
    def is_stored(self) -> bool:
        """Whether moving along it can change the value."""
        return self.is_padded or (self.extent > 1 and self.stride > 0)

    def joined(self, inner: "Axis") -> "Axis | None":
        if self.is_padded or inner.is_padded or self.stride != inner.extent * inner.stride:
            return None
        return Axis(self.extent * inner.extent, inner.stride)


@dataclass(frozen=True)
class View:
    """All of the row-major `base`, rearranged. Methods give None where no view results."""

    base: ir.Value
    axes: Sequence[Axis]
    mode: dma.Mode = dma.Mode.POISON
    fill: ir.Value | None = None

    @staticmethod
    def whole(value: ir.Value) -> "View":
        shape = shape_of(value)
        return View(value, [Axis(n, prod(shape[axis + 1 :])) for axis, n in enumerate(shape)])

    @property
    def shape(self) -> list[Size]:
        return [axis.size for axis in self.axes]

    @property
    def is_padded(self) -> bool:
        return any(axis.is_padded for axis in self.axes)

    @property
    def is_row_major(self) -> bool:
        """Whether it is a mere reshape of its base."""
        count = num_elements(self.base)
        flat = self.reshape([count]) if prod(self.shape) == count else None
        return flat is not None and list(flat.axes) == [Axis(count, 1)]

    def storage_order(self) -> list[int]:
        """The axes from the outermost in memory to the innermost."""
        axes = self.axes
        return sorted(range(len(axes)), key=lambda n: (-axes[n].stride, -axes[n].extent))

    def select(self, order: Sequence[int]) -> "View":
        return replace(self, axes=[self.axes[number] for number in order])

    def reshape(self, shape: Sequence[Size]) -> "View | None":
        runs: list[Axis] = []
        for axis in self.axes:
            if runs and (joined := runs[-1].joined(axis)):
                runs[-1] = joined
            elif axis.extent > 1 or axis.is_padded:
                runs.append(axis)
        axes = []
        for size in shape:
            if runs and runs[0].size == size:
                axes.append(runs.pop(0))
            elif size == 1:
                axes.append(Axis(1, runs[0].extent * runs[0].stride if runs else 1))
            elif not runs or runs[0].is_padded or runs[0].extent % size:
                return None
            else:
                runs[0] = Axis(runs[0].extent // size, runs[0].stride)
                axes.append(Axis(size, runs[0].extent * runs[0].stride))
        return None if runs else replace(self, axes=axes)

    def through(self, axes: Sequence[maps.Terms], extents: dict[int, int]) -> "View | None":
        """The view with an axis for each loop of `extents`, for an operand read along `axes`."""
        if any(axis.is_padded and not terms for axis, terms in zip(self.axes, axes)):
            return None
        if any(axis.extent > 1 and not terms for axis, terms in zip(self.axes, axes)):
            return None
        along = {loop: axis for axis, terms in zip(self.axes, axes) for loop in terms}
        return replace(self, axes=[along.get(loop, Axis(n, 0)) for loop, n in extents.items()])

    def pad(self, padding: dma.Padding) -> "View | None":
        low, high = pads.static(padding.low), pads.static(padding.high)
        if dma.DYNAMIC in low + high:
            return None
        if any(padding.tail):  # It is more of the fill, or else a pad of this pad.
            if not edit.is_zero(padding.fill) or min(high) < 0:
                return None
            high = [n + tail for n, tail in zip(high, padding.tail)]
        if not any([*low, *high, *padding.interior]):
            return self
        if self.is_padded and not self.continues_as(padding):
            return None
        axes = []
        for number, (axis, before, after) in enumerate(zip(self.axes, low, high)):
            between = padding.interior_of(number) if axis.size > 1 else 0
            if before or after or between:
                crops = min(before, after, axis.low, axis.high) < 0
                if (axis.is_padded and (crops or between)) or (axis.extent > 1 and not axis.stride):
                    return None
                amounts = axis.low + before, axis.high + after, axis.interior + between
                axis = Axis(axis.extent, axis.stride, *amounts)
            axes.append(axis)
        padded = View(self.base, axes, padding.mode, padding.fill)
        return padded if padded.is_padded else self

    def takes(self, padding: dma.Padding, element: ir.Type) -> bool:
        """Whether `padding` commutes with a cast from the base's type to the type `element`."""
        exact = not padding.mode.is_backward and (
            padding.fill is None or edit.is_zero(padding.fill)
        )
        return exact or element == self.base.type.element_type

    @property
    def is_slice(self) -> bool:
        """Whether all that its padding does is to crop."""
        only_crops = all(max(axis.low, axis.high, axis.interior) <= 0 for axis in self.axes)
        return only_crops and self.mode == dma.Mode.POISON

    def continues_as(self, padding: dma.Padding) -> bool:
        """Whether a further `padding` just widens this view's own, or fills round its slice."""
        if self.is_slice and padding.mode == dma.Mode.CONSTANT:
            return True
        same_fill = edit.same(self.fill, padding.fill) or (
            edit.is_zero(self.fill) and edit.is_zero(padding.fill)
        )
        return self.mode == padding.mode and not self.mode.reads_source and same_fill


def is_static(value: ir.Value) -> bool:
    kind = value.type
    plain = isinstance(kind, ir.RankedTensorType) and kind.encoding is None
    return plain and kind.has_static_shape and all(kind.shape)


def num_elements(value: ir.Value) -> Size:
    return prod(shape_of(value))


def sole_input(
    op: ir.OpView | ir.Block, *, widened: bool, cast: type[ir.OpView] = arith.ExtFOp
) -> ir.Value | None:
    """The one input of an elementwise op that yields it as it is, or else widened by a `cast`."""
    if isinstance(op, ir.Block) or linalg.get_indexing_maps(op) is None or len(op.operands) != 2:
        return None
    body = op.regions[0].blocks[0]  # It is quicker to check than the maps, and rejects most ops.
    element = edit.yielded(body)
    if widened and not isinstance(element.owner, cast):
        return None
    if (element.owner.in_ if widened else element) != body.arguments[0]:
        return None
    structured = maps.Structured.match(op)
    return op.operands[0] if structured and structured.is_elementwise else None


def widens(op: ir.OpView | ir.Block) -> bool:
    """Whether all that `op` computes is to cast one tensor to a wider float."""
    return sole_input(op, widened=True) is not None


def as_crop(op: ir.OpView | ir.Block) -> dma.Padding | None:
    """The negative padding that `op` is, if it is a static slice with unit strides."""
    if not isinstance(op, tensor.ExtractSliceOp) or len(op.operands) > 1:
        return None
    if not is_static(op.source) or set(op.static_strides) != {1}:
        return None
    box = list(zip(op.static_offsets, op.static_sizes, op.source.type.shape))
    low, high = [-first for first, _, _ in box], [first + n - whole for first, n, whole in box]
    return dma.Padding(low, high, dma.Mode.POISON)


def viewed(
    op: ir.OpView | ir.Block, *, padded: bool = False, widened: bool = False, sliced: bool = False
) -> ir.Value | None:
    """The tensor that `op` merely rearranges, or pads, widens or slices if those are allowed."""
    if isinstance(op, tensor.ExpandShapeOp | tensor.CollapseShapeOp):
        source = op.src if num_elements(op.src) == num_elements(op.result) else None
    elif padded and (pad := pads.read_pad(op)):
        source = None if pad.window else pad.source
    elif (widened and widens(op)) or (sliced and as_crop(op)):
        source = op.operands[0]
    else:
        source = sole_input(op, widened=False)
    if source is None or not (op.results and all(map(shapes.is_known, (source, op.results[0])))):
        return None
    return source


def apply(op: ir.OpView, view: View) -> View | None:
    """What `op` makes of `view`, which stands for `viewed(op)`."""
    if pad := pads.read_pad(op):
        takes = view.takes(pad.padding, op.results[0].type.element_type)
        return view.pad(pad.padding) if takes else None
    if crop := as_crop(op):
        cropped = view.pad(crop)
        return cropped and cropped.reshape(shape_of(op.results[0]))
    if copy := maps.Structured.match(op):
        return in_result_shape(copy, view, copy.inputs[0][1])
    return view.reshape(shape_of(op.results[0]))


def in_result_shape(op: maps.Structured, view: View, axes: Sequence[maps.Terms]) -> View | None:
    """An operand that the elementwise `op` reads along `axes`, indexed as its result is."""
    by_loop = view.through(axes, op.extents)
    order = [op.loops.index(loop) for loop in maps.loops_in(op.output[1])]
    return by_loop and by_loop.select(order).reshape(shape_of(op.output[0]))


def views_of(
    value: ir.Value, *, padded: bool = False, widened: bool = False, sliced: bool = False
) -> list[View]:
    """The ways to see `value` as a view, the one that looks through the most ops first."""
    allowed = {"padded": padded, "widened": widened, "sliced": sliced}
    source = viewed(value.owner, **allowed)
    deeper = [] if source is None else views_of(source, **allowed)
    return [*filter(None, (apply(value.owner, view) for view in deeper)), View.whole(value)]


def build_reshape(value: ir.Value, shape: Sequence[Size]) -> ir.Value:
    """`value` in another shape. A scalar becomes a tensor."""
    element, shape = edit.element_of(value.type), list(shape)
    result = shapes.tensor_type(shape, element)
    if not isinstance(value.type, ir.ShapedType):
        if edit.is_constant(value):
            return tensor.from_elements(result, [value])
        return flow.TensorSplatOp(result, value, []).result  # IREE needs no dispatch for this
    if shape_of(value) == shape:
        return value
    if value.type.rank > 1 or not shape:
        flat = shapes.tensor_type([prod(shape)] if shape else [], element)
        value = tensor.collapse_shape(flat, value, [list(range(value.type.rank))] * flat.rank)
    if shape_of(value) == shape:
        return value
    return build_expand(value, [list(range(len(shape)))] * value.type.rank, shape)


def build_expand(value: ir.Value, groups: list[list[int]], shape: Sequence[Size]) -> ir.Value:
    """`value` in `shape`, with each of its axes split into those of one of the `groups`."""
    kind = shapes.tensor_type(shape, value.type.element_type)
    return tensor.expand_shape(kind, value, groups, shapes.dynamic(shape), kind.shape)


def build_transpose(value: ir.Value, order: Sequence[int]) -> ir.Value:
    """`value` with its axis `order[i]` at position `i`."""
    if list(order) == sorted(order):
        return value
    shape = shape_of(value)
    result = shapes.empty([shape[axis] for axis in order], value.type.element_type)
    return linalg.transpose(value, outs=[result], permutation=list(order)).result[0]


def build_view(view: View) -> ir.Value:
    """The tensor that a view with no padding and no broadcast stands for."""
    order = view.storage_order()
    stored = build_reshape(view.base, view.select(order).shape)
    return build_transpose(stored, [order.index(axis) for axis in range(len(order))])


def copy_operand(op: ir.OpView, value: ir.Value) -> ir.Value:
    """Make `op` read a `linalg.copy` of its operand `value`, and return that copy."""
    with ir.InsertionPoint(op), op.location:
        copy = linalg.copy(value, outs=[shapes.empty(shape_of(value), value.type.element_type)])
    op.operands[list(op.operands).index(value)] = copy
    return copy
