"""A product, a softmax and a second product become one kernel.

    %s = product(%query, %key)
    %p = softmax(%s * scale + %mask)    ->    %y = flow.dispatch @padc_attention_0(%query, %key,
    %y = product(%p, %value)                                                       %value, %mask)

Any elementwise ops may lie between the first product and the softmax. The operands are read as they
lie, through transposes, broadcasts and slices. The result is stored as its users transpose it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, func, linalg, tensor

from padc.dialects import dma
from padc.dialects.kernel import AttentionOp, YieldOp
from padc.dialects.kernel.attention import CHANNEL, Strided
from padc.passes.fusion import softmax_products
from padc.passes.fusion.dims import Dim, build_in_order, by_axis, flat, volume
from padc.passes.fusion.expression import (
    Accumulator,
    Apply,
    Expression,
    evaluate,
    operands_of,
    rooted_at,
)
from padc.passes.fusion.fusible import HOST, erase_with_producers, is_storable
from padc.passes.fusion.kernel_body import new_kernel, recast, to_stored
from padc.passes.fusion.policy import FusionPolicy
from padc.passes.fusion.producers import Trace
from padc.passes.fusion.row_patterns import RESHAPES, applied
from padc.passes.fusion.softmax_products import SoftmaxProduct
from padc.passes.support import constants, dispatch, edit, maps, pads, shapes, views
from padc.passes.support.kernel import ATTENTION, fused_factors
from padc.passes.support.symbolic import Size, Symbolic, fixed, is_open, open_among
from padc.passes.support.views import View, num_elements

FACTOR_TYPES = {16: ("f16", "bf16"), 32: ("f16", "bf16", "f32")}  # by the most bits
MOST_SCORE_INPUTS = 4
# A head that is wider than one row of a tile is cut into rows, and padded to a multiple of these.
ROW_CHANNELS, CHANNEL_MULTIPLE = 64, 16


@dataclass(frozen=True)
class Attention:
    """Each view has an axis for each of `batch` and of `loops`, but a score has none for c or k."""

    roots: Sequence[ir.OpView]  # the products and reductions, in program order
    result: ir.Value
    order: Sequence[Dim]  # of the result
    batch: Sequence[Dim]
    loops: Sequence[Dim]  # m, n, c and k
    factors: Sequence[View]  # the query, the key and the value
    score: Expression
    zero_if_masked: bool


class FactorTrace(Trace):
    """Looks through the ops that rearrange or widen a tensor."""

    inlines_constants = False

    def absorbs(self, op: maps.Structured, at: Sequence[Dim]) -> bool:
        return views.widens(op.op)


class ScoreTrace(Trace):
    def absorbs(self, op: maps.Structured, at: Sequence[Dim]) -> bool:
        """A mask is narrowest before the one op that turns it into numbers."""
        is_cheap = len(op.used_operands) == 1 and len(op.body.operations) <= 2
        is_loadable = all(is_storable(value.type) for value, _ in op.used_operands)
        is_here = op.op.operation.block == self.block
        return super().absorbs(op, at) or (is_cheap and is_loadable and is_here)

    def leaf(self, view: View) -> Expression:
        """Libraries pass a mask that hides nothing, which need not be loaded."""
        element = view.base.type.element_type
        is_mask = constants.is_constant(view.base) and str(element) == "i8"
        values: list[int] = np.unique(constants.read_bits(view.base)).tolist() if is_mask else []
        return Apply(partial(arith.constant, element, values[0]), []) if len(values) == 1 else view


def match(op: ir.OpView, policy: FusionPolicy) -> Attention | None:
    """The attention whose second product is `op`, if the policy takes it."""
    second = batched_product(op) if policy.attention_channels else None
    softmax = softmax_products.match(second) if second else None
    if second is None or softmax is None:
        return None
    batch = Dim(second.extents.get("g", 1))
    m, n, k = (Dim(second.extents[loop], splittable=False) for loop in ("p0", "c", "k"))
    trace = ScoreTrace(op.operation.block, [batch, m, n])
    [score] = trace.of((softmax.scores, [batch, m, n]))
    products = [view for view in operands_of(score) if batched_product(view.base.owner)]
    first = next((view for view in products if view == trace.view(view.base, trace.dims)), None)
    if first is None or len(operands_of(score)) > 1 + MOST_SCORE_INPUTS:
        return None
    product = maps.Structured.read(first.base.owner)
    c = Dim(product.extents["c"], splittable=False)
    has_same_loops = (product.extents["p0"], product.extents["k"]) == (m.extent, n.extent)
    is_private = softmax_products.only_leads_to(first.base, op, softmax.result)
    if not (has_same_loops and is_private) or c.extent > policy.attention_channels:
        return None
    if is_open(k.extent) or not all(map(policy.takes, [*op.operands, *product.op.operands])):
        return None
    if shapes.likely(m.extent) < policy.attention_queries:
        return None
    types = FACTOR_TYPES.get(policy.attention_bits, ())
    return with_operands(softmax, product, second, batch, [m, n, c, k], types)


def batched_product(op: ir.OpView | ir.Block) -> maps.Structured | None:
    """`op`, if it is `[g, p0, c]` times a filter into `[g, p0, k]`, from zero. `g` is optional."""
    is_candidate = isinstance(op, ir.OpView) and maps.LOOPS in op.attributes
    product = maps.Structured.match(op) if is_candidate and HOST not in op.attributes else None
    if product is None or not all(map(shapes.is_known, op.operands)):
        return None
    batch = ["g"] * ("g" in product.loops)
    image, weights, output = (list(axes) for _, axes in (*product.inputs, product.output))
    is_plain = (
        image == maps.identity([*batch, "p0", "c"])
        and output == maps.identity([*batch, "p0", "k"])
        and weights in (maps.identity([*batch, "c", "k"]), maps.identity([*batch, "k", "c"]))
        and fused_factors(product) is not None
        and edit.is_zero(edit.constant_fill(product.output[0]))
        and str(op.result.type.element_type) == "f32"
    )
    return product if is_plain and min(product.extents[n] for n in ("k", "c")) > 1 else None


def with_operands(
    softmax: SoftmaxProduct,
    first: maps.Structured,
    second: maps.Structured,
    batch: Dim,
    loops: Sequence[Dim],
    types: Sequence[str],
) -> Attention | None:
    m, n, c, k = loops

    def read(access: maps.Access, **along: Dim) -> tuple[ir.Value, list[Dim]]:
        return access[0], [{"g": batch, **along}[loop] for loop in maps.loops_in(access[1])]

    reads = [read(first.inputs[0], p0=m, c=c), read(first.inputs[1], k=n, c=c)]
    reads.append(read(second.inputs[1], c=n, k=k))
    block = second.op.operation.block
    result, order = last_in_chain(softmax.result, [batch, m, k])
    while True:  # Each trace may split the batch, which outdates the views of the other.
        parts = flat([batch])
        factors = FactorTrace(block, [batch, *loops]).of(*reads)
        [score] = ScoreTrace(block, [batch, m, n]).of((softmax.scores, [batch, m, n]))
        if parts == flat([batch]):
            break
    leaves = [view for factor in factors for view in operands_of(factor)]
    kinds = {str(view.base.type.element_type) for view in leaves}
    if len(kinds) != 1 or not kinds <= set(types):
        return None
    accumulator, *again = (view for view in operands_of(score) if view.base == first.op.result)
    if again or not all(is_storable(view.base.type) for view in operands_of(score)):
        return None
    roots = [first.op, *softmax.reductions, second.op]
    score = rooted_at(score, accumulator)
    return Attention(roots, result, order, parts, loops, leaves, score, softmax.zero_if_masked)


def last_in_chain(value: ir.Value, dims: Sequence[Dim]) -> tuple[ir.Value, Sequence[Dim]]:
    """`value` after the reshapes, transposes and rounding that follow it, and the dims of that.

    The last of `dims` stays last.
    """
    users, axes = edit.users(value), by_axis(dims, shapes.shape_of(value))
    if len(users) != 1 or len(users[0].results) != 1 or axes is None:
        return value, dims
    (op,), after = users, users[0].results[0]
    if isinstance(op, linalg.TransposeOp):
        moved = [dim for axis in op.permutation for dim in axes[axis]]
        return last_in_chain(after, moved) if moved[-1] is dims[-1] else (value, dims)
    rounds = applied(after, arith.TruncFOp, 1) is not None
    is_kept = isinstance(op, RESHAPES) or (rounds and after.type.element_type.width == 16)
    return last_in_chain(after, dims) if is_kept else (value, dims)


def fuse_attention(found: Attention, outliner: dispatch.Outliner) -> None:
    _, _, c, k = found.loops
    dims, traced = [*found.batch, *found.loops], flat([*found.batch, *found.loops])

    def strides_of(view: View) -> dict[Dim, Size]:
        return {dim: axis.stride for dim, axis in zip(traced, view.axes) if axis.stride}

    def strided(value: ir.Value, strides: dict[Dim, Size], offset: int = 0) -> Strided:
        whole = views.build_reshape(to_stored(value), [num_elements(value)])
        return Strided(whole, [strides.get(dim, 0) for dim in dims], offset)

    with ir.InsertionPoint(found.result.owner), found.roots[0].location:
        operands = [
            strided(*in_rows(view.base, strides_of(view), inner))
            for view, inner in zip(found.factors, (c, c, k))
        ]
        operands += [strided(view.base, strides_of(view)) for view in operands_of(found.score)]
        extents = [dim.extent for dim in dims]
        extents[CHANNEL] = padded_width(fixed(c.extent))
        stored = dense_strides(flat(found.order))
        strides = [stored.get(dim, 0) for dim in dims]
        function, sizes = build_function(found, operands, extents, strides)
        name = outliner.outline(function, f"padc_{ATTENTION}")
        arguments = [*shapes.dynamic(sizes), *(x.value for x in operands)]
        call = dispatch.build_call(name, arguments, [[volume(found.order)]], function.type.results)
        result = views.build_reshape(call.results[0], shapes.shape_of(found.result))
        found.result.replace_all_uses_with(result)
    for op in dict.fromkeys([found.result.owner, *reversed(found.roots)]):
        if not edit.is_used(op):
            erase_with_producers(op)


def dense_strides(order: Sequence[Dim]) -> dict[Dim, Size]:
    return {dim: volume(order[number + 1 :]) for number, dim in enumerate(order)}


def padded_width(channels: int) -> int:
    return channels if channels <= ROW_CHANNELS else channels + -channels % CHANNEL_MULTIPLE


def in_rows(
    base: ir.Value, strides: dict[Dim, Size], inner: Dim
) -> tuple[ir.Value, dict[Dim, Size], int]:
    """A factor with whole rows along `inner`, or such a copy: its tensor, strides and offset."""
    extent = fixed(inner.extent)
    if strides.get(inner) == 1 and padded_width(extent) == extent:
        return through_slice(base, strides)
    stored = sorted(strides, key=lambda dim: -strides[dim])
    outer = [dim for dim in stored if dim is not inner]
    if inner not in strides:  # It is a broadcast along the rows.
        base, stored = broadcast_last(base, stored, extent), [*stored, inner]
    rows = build_in_order(base, stored, [[dim] for dim in [*outer, inner]])
    wider = Dim(padded_width(extent))
    high = [0] * len(outer) + [fixed(wider.extent) - extent]
    zero = edit.zero(base.type.element_type)
    rows = pads.build_pad(rows, dma.Padding([0] * len(high), high, dma.Mode.CONSTANT, zero))
    return rows, dense_strides([*outer, wider]) | {inner: 1}, 0


def broadcast_last(value: ir.Value, dims: Sequence[Dim], extent: int) -> ir.Value:
    shape, loops = [dim.extent for dim in dims], range(len(dims) + 1)
    source = views.build_reshape(value, shape), maps.identity(loops[:-1])
    result = shapes.empty([*shape, extent], value.type.element_type), maps.identity(loops)
    return maps.generic(loops, [source], result, lambda element, _: element).result


def through_slice(
    base: ir.Value, strides: dict[Dim, Size]
) -> tuple[ir.Value, dict[Dim, Size], int]:
    """The same elements in the tensor that `base` is a slice of, if that has strides for them."""
    op = base.owner
    is_box = isinstance(op, tensor.ExtractSliceOp) and len(op.operands) == 1
    if not is_box or set(op.static_strides) != {1} or not views.is_static(op.source):
        return base, strides, 0
    stored = sorted(strides, key=lambda dim: -strides[dim])
    copies = [Dim(dim.extent, splittable=False) for dim in stored]
    if (axes := by_axis(copies, list(op.static_sizes))) is None:
        return base, strides, 0
    source = views.views_of(op.source)[0]
    steps = [fixed(axis.stride) for axis in source.axes]
    within = {
        dim: stride * step
        for along, step in zip(axes, steps)
        for dim, stride in dense_strides(along).items()
    }
    if within[copies[-1]] != 1:
        return base, strides, 0
    offset = sum(first * step for first, step in zip(op.static_offsets, steps))
    return source.base, {dim: within[copy] for dim, copy in zip(stored, copies)}, offset


def build_function(
    found: Attention, operands: Sequence[Strided], extents: Sequence[Size], strides: Sequence[Size]
) -> tuple[func.FuncOp, list[Symbolic]]:
    """The kernel, and the open sizes that it takes first."""
    lengths = [*(num_elements(x.value) for x in operands), volume(found.order)]
    numbers = open_among([*extents, *strides, *(n for x in operands for n in x.strides)])
    # The kernel applies each constant factor itself, and so knows how its rows are aligned.
    sizes = list(dict.fromkeys([*open_among(lengths), *(replace(n, scale=1) for n in numbers)]))
    result = shapes.tensor_type(lengths[-1:], found.result.type.element_type)
    kinds = [x.value.type for x in operands]
    function = new_kernel(ATTENTION, sizes, open_among(lengths), kinds, [result])
    arguments = list(function.entry_block.arguments)
    given = dict(zip(sizes, map(shapes.read, arguments)))

    def own(listed: Sequence[Size]) -> list[dma.Index]:
        return shapes.mixed(
            [given[replace(n, scale=1)] * n.scale if is_open(n) else n for n in listed]
        )

    with ir.InsertionPoint(function.entry_block):
        tensors = zip(operands, arguments[len(sizes) :])
        inputs = [Strided(argument, own(x.strides), x.offset) for x, argument in tensors]
        zeros = found.zero_if_masked
        op = AttentionOp(result, own(strides), inputs, own(extents), zero_if_masked=zeros)
        func.return_([op.result])
    accumulator, *elements = op.body.arguments
    leaves = operands_of(found.score)

    def load(leaf: Accumulator | View) -> ir.Value:
        if isinstance(leaf, Accumulator):
            return accumulator
        return recast(elements[leaves.index(leaf)], edit.element_of(leaf.base.type))

    with ir.InsertionPoint(op.body):
        YieldOp(evaluate([found.score], load))
    edit.run_upstream(function, "canonicalize")
    return function, sizes
