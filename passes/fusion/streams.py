"""Kernels for the elementwise ops, rearrangements and concatenations that no epilogue took.

Each is formed where its result must be in memory, and takes in all that leads up to it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, prod

from iree.compiler import ir
from iree.compiler.dialects import flow, linalg, tensor

from padc.passes.fusion import fills, fusion
from padc.passes.fusion.epilogue import (
    Apply,
    Expression,
    Sums,
    elementwise,
    is_storable,
    longest_epilogue,
    sides_of,
)
from padc.passes.fusion.fusion import Digit, Trace, cells, flat
from padc.passes.fusion.kernel_body import Blueprint
from padc.passes.fusion.layout import FEW_CHANNELS, Problem, argument
from padc.passes.fusion.roots import call
from padc.passes.support import constants, dispatch, edit, maps, views
from padc.passes.support.kernel import MAP, ceil_div
from padc.passes.support.views import Axis, View

MAX_OPERANDS = 14  # A dispatch has at most 16 buffers.

# The digits of a tensor in row-major order, and in the order in which to store it.
Layout = tuple[Sequence[Digit], Sequence[Digit]]


@dataclass(frozen=True)
class Streams:
    outliner: dispatch.Outliner
    least: float  # IREE does as well on a tensor of fewer cells
    threads: int = 0  # that a kernel should keep busy
    features: int = 0  # the output channels that one copy of a tile of an image serves

    def store_operands(self, sums: ir.Value) -> bool:
        """Store the image and the sides of a contraction with their channels last."""
        op = maps.Structured.read(sums.owner)
        image = views.views_of(op.inputs[0][0], padded=True, widened=True)[0]
        changed = self.store(image.base, channels_last(image, op.inputs[0][1]))
        if not changed and self.features and is_transposed_often(op, image, self.features):
            changed = self.store(copied_for(op, image.base), channels_last(image, op.inputs[0][1]))
        while self.least <= cells(sums) and any(
            self.store(side.base, channels_last(side, op.output[1]))
            for side in sides_of(longest_epilogue(sums)[0].expression)
        ):
            changed = True
        return changed

    def store_the_rest(self) -> None:
        """Store results and the operands of kernels, and take what IREE cannot compile."""
        for op in [op for op in self.outliner.find(ir.OpView) if needs_in_memory(op)]:
            self.store_row_major(op)
        eager = Streams(self.outliner, 0)
        while any(
            eager.store(value, row_major(value))
            for op in reversed(self.outliner.find(ir.OpView))
            if converts_fp8(op)
            for value in (end_of_chain(op.results[0]), op.results[0])
        ):
            pass

    def store_row_major(self, op: ir.OpView) -> None:
        for number in needs_in_memory(op):
            if views.is_static(value := op.operands[number]):
                self.store(value, row_major(value))

    def store(self, value: ir.Value, layout: Layout | None = None) -> bool:
        """Compute `value` by a kernel, if that is worth it. Any handle to an op may be stale then.

        With no `layout`, it is stored as its largest operand is.
        """
        if not (views.is_static(value) and is_storable(value.type)):
            return False
        if cells(value) < self.least or not fusion.is_fusible(value.owner):
            return False
        shape = value.type.shape
        digits, order = layout or ([Digit(size) for size in shape],) * 2
        if (axes := fusion.by_axis(digits, shape)) is None:
            return self.store(value, row_major(value))
        trace = Trace(value.owner.operation.block, order)
        [expression] = trace.of([(value, digits)])
        if layout is None and isinstance(expression, View) and not expression.is_padded:
            return False
        if self.store_shared(trace, [expression], value):
            # `value` has become a view of what was stored, if it was one of a shared value.
            return self.store(value, layout) or True
        operands = sides_of(expression)
        if not self.takes(expression, value, trace):
            return False
        image = max(operands, key=lambda view: (cells(view.base), not view.is_padded))
        if layout is None:
            order = as_stored(axes, dict(zip(trace.digits, image.axes)))
        order = flat(order)
        if (
            self.threads == 1
            and order
            and any(is_across(view, trace, order[-1]) for view in operands)
        ):
            return False  # One thread would move it cell by cell, where IREE shuffles vectors.
        loops = {digit: f"p{number}" for number, digit in enumerate(order)}
        along = maps.identity(loops[digit] for digit in trace.digits)
        expression = with_image(expression, image)
        sides = [argument(view, along) for view in sides_of(expression)]
        output = argument(trace.stored(value, order, ()), along)
        extents = {loop: digit.extent for digit, loop in loops.items()}
        problem = Problem(extents, argument(image, along), None, sides, output).simplified()
        kernel = Blueprint(MAP, problem, None, expression, value.type.element_type)
        with ir.InsertionPoint(value.owner), value.owner.location:
            stored = call(kernel, self.outliner)
            value.replace_all_uses_with(fusion.build_in_order(stored, order, axes))
        erase_upwards(value.owner)
        self.store_row_major(dispatch_of(stored))
        return True

    def takes(self, expression: Expression, value: ir.Value, trace: Trace) -> bool:
        operands = sides_of(expression)
        if not 0 < len(operands) <= MAX_OPERANDS or any(view.base == value for view in operands):
            return False
        if self.least and all(constants.is_constant(view.base) for view in operands):
            return False  # IREE computes it once, when the module loads.
        if isinstance(expression, View):
            # A reshape moves nothing, and IREE reads a slice where it lies.
            stored = trace.stored(expression.base, trace.digits, ())
            free = tensor.ExtractSliceOp, tensor.CollapseShapeOp, tensor.ExpandShapeOp
            moves = any(not isinstance(fused.owner, free) for fused, _ in trace.fused)
            return moves and expression != stored
        if self.least == 0 or any(view.is_padded for view in operands):
            return True
        # IREE would fuse all this into its own kernel for the operand, and so would a pad's.
        return not any(
            cells(view.base) >= cells(value) and is_pending(view.base) for view in operands
        )

    def store_shared(self, trace: Trace, roots: Sequence[Expression], top: ir.Value | None) -> bool:
        """Store one value under `roots` that is better read than computed again."""
        ops = {value.owner for value, _ in trace.fused}
        operands = sides_of(Apply(fusion.join_bits, roots))
        crowded = len(operands) > MAX_OPERANDS
        for (value, _), expression in trace.fused.items():
            if not isinstance(expression, Apply) or expression in roots and top is not None:
                continue
            read = sides_of(expression)
            full = [view for view in read if view.is_padded or cells(view.base) >= cells(value)]
            shared = len(full) > 1 and not ops.issuperset(edit.users(value))
            wanted = shared or (crowded and len(read) > MAX_OPERANDS // 2)
            if wanted and self.store(narrowest(value)):
                return True
        return any(self.store(view.base) for view in operands if not edit.same(view.base, top))


def row_major(value: ir.Value) -> Layout:
    return ([Digit(cells(value))],) * 2


def as_stored(axes: list[list[Digit]], operand: dict[Digit, Axis]) -> list[Digit]:
    """The digits of `axes` in the order of an operand. An axis that it lacks follows the last."""
    strides = [inf]
    for axis in axes:
        own = filter(None, (operand[digit].stride for digit in flat(axis)))
        strides.append(min(own, default=strides[-1]))
    return sum((axes[n] for n in sorted(range(len(axes)), key=lambda n: -strides[n + 1])), [])


def channels_last(view: View, axes: Sequence[maps.Terms]) -> Layout:
    """The layout of the base of `view` that suits a contraction which reads it along `axes`."""
    digits = {n: Digit(view.axes[n].extent) for n in view.storage_order() if view.axes[n].stride}

    def place(axis: int) -> tuple[int, int]:
        return max(("gck".find(loop) for loop in axes[axis]), default=-1), axis

    return list(digits.values()), [digits[axis] for axis in sorted(digits, key=place)]


def is_transposed_often(op: maps.Structured, image: View, features: int) -> bool:
    """Whether copies would transpose each cell of the image twice or more, for few products.

    The products of a wider float, or of more taps that share a copy, outlast the transposing.
    """
    axes, extents = op.inputs[0][1], op.extents
    if {"c": 1} not in axes or edit.element_bytes(edit.element_of(image.base.type)) > 2:
        return False
    channels = image.axes[list(axes).index({"c": 1})]
    taps = prod(extent for loop, extent in extents.items() if loop[0] == "r")
    strides = prod(scale for terms in axes for loop, scale in terms.items() if loop[0] == "p")
    copies = ceil_div(extents.get("k", 1), features) * (taps / strides if strides > 1 else 1)
    is_apart = channels.stride > 1 and channels.extent >= FEW_CHANNELS
    return is_apart and copies >= 2 and (strides > 1 or taps <= 3)


def copied_for(op: maps.Structured, base: ir.Value) -> ir.Value:
    """A copy of `base`, from which the image of `op` now comes."""
    user, value = op.op, op.inputs[0][0]
    while value != base:
        user, value = value.owner, views.viewed(value.owner, padded=True, widened=True)
    with ir.InsertionPoint(user), user.location:
        copy = linalg.copy(base, outs=[tensor.empty(base.type.shape, base.type.element_type)])
    user.operands[list(user.operands).index(base)] = copy
    return copy


def needs_in_memory(op: ir.OpView) -> list[int]:
    return list(range(len(op.operands))) if isinstance(op, flow.DispatchOp) else fills.stores(op)


def is_across(view: View, trace: Trace, lanes: Digit) -> bool:
    """Whether `view` is large, and its cells along `lanes` lie apart."""
    is_large = cells(view.base) * fusion.MAX_REPEATS >= fusion.volume(trace.digits)
    return is_large and view.axes[trace.digits.index(lanes)].stride > 1


def is_pending(value: ir.Value) -> bool:
    """Whether `value` has one user, and comes from an op that can be fused with it."""
    name = getattr(value.owner, "name", "")
    fuses = name in ("linalg.generic", "tensor.pad", "dma.pad", "dma.unpad")
    return fuses and not fusion.is_fusible(value.owner) and len(edit.users(value)) == 1


def converts_fp8(op: ir.OpView) -> bool:
    kinds = [edit.element_of(value.type) for value in op.operands]
    has_fp8 = any(isinstance(kind, ir.FloatType) and kind.width == 8 for kind in kinds)
    return has_fp8 and elementwise(op) is not None and views.viewed(op) is None


def end_of_chain(value: ir.Value) -> ir.Value:
    users = edit.users(value)
    while len(users) == 1 and fusion.is_fusible(users[0]):
        value = users[0].results[0]
        users = edit.users(value)
    return value


def narrowest(value: ir.Value) -> ir.Value:
    """What `value` is a view or a widening of."""
    source = views.viewed(value.owner, widened=True)
    return value if source is None else narrowest(source)


def with_image(expression: Expression, image: View) -> Expression:
    """`expression`, with the sums in the place of `image`."""
    done: dict[Apply, Apply] = {}

    def visit(part: Expression) -> Expression:
        if not isinstance(part, Apply):
            return Sums() if part == image else part
        if part not in done:
            done[part] = Apply(part.body, [each and visit(each) for each in part.arguments])
        return done[part]

    return visit(expression)


def dispatch_of(value: ir.Value) -> ir.OpView:
    op = value.owner
    return op if isinstance(op, flow.DispatchOp) else op.operands[0].owner


def erase_upwards(op: ir.OpView) -> None:
    """Erase `op`, and the fusible ops that only it needed."""
    pending = [op]
    while pending:
        last = pending.pop()
        sources = {value.owner for value in last.operands}
        edit.erase(last)
        pending += [op for op in sources if fusion.is_fusible(op) and not edit.is_used(op)]
