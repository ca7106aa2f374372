"""A product, a softmax and a second product become one kernel.

    %s = product(%query, %key)
    %p = softmax(%s * scale + %mask)    ->    %y = flow.dispatch @padc_attention_0(%query, %key,
    %y = product(%p, %value)                                                       %value, %mask)

Any elementwise ops may lie between the first product and the softmax. The operands are read as they
lie, through transposes, broadcasts and slices. The result is stored as its users transpose it.

Each gradient of an attention is such a kernel with no softmax, and with one or two first products:

    %w = exp(product(%query, %key) - %log_totals) * (product(%gradient, %value) - %means)
    %y = product(%w, %key)
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cmp_to_key, partial
from itertools import permutations

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, func, linalg, math, tensor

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
)
from padc.passes.fusion.fusible import HOST, erase_with_producers, is_storable
from padc.passes.fusion.kernel_body import new_kernel, recast, to_stored
from padc.passes.fusion.policy import FusionPolicy
from padc.passes.fusion.producers import Trace
from padc.passes.fusion.row_patterns import RESHAPES, applied
from padc.passes.fusion.softmax_products import SoftmaxProduct, is_only_summed
from padc.passes.support import constants, dispatch, edit, maps, pads, shapes, views
from padc.passes.support.kernel import ATTENTION, fused_factors
from padc.passes.support.symbolic import Size, Symbolic, fixed, is_open, open_among
from padc.passes.support.views import View, num_elements

FACTOR_TYPES = {16: ("f16", "bf16"), 32: ("f16", "bf16", "f32")}  # by the most bits
MOST_SCORE_INPUTS = 4
WIDEST_GRADIENT = 128  # the channels of a head, if its kernel is to hold two queries and two keys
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
    factors: Sequence[View]  # as the op takes them
    score: Expression
    products: Sequence[View]  # what `score` reads of each query's product with its key
    softmax: SoftmaxProduct

    @property
    def score_inputs(self) -> list[View]:
        return [view for view in operands_of(self.score) if view not in self.products]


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
    if second is None:
        return None
    softmax = softmax_products.match(second) or softmax_products.without_softmax(second)
    if softmax is None or shapes.likely(second.extents["p0"]) < policy.attention_queries:
        return None
    batch = Dim(second.extents.get("g", 1))
    m, n, k = (Dim(second.extents[loop], splittable=False) for loop in ("p0", "c", "k"))
    trace = ScoreTrace(op.operation.block, [batch, m, n])
    [score] = trace.of((softmax.scores, [batch, m, n]))
    found = [
        product
        for view in operands_of(score)
        if view == trace.view(view.base, trace.dims)
        and (product := batched_product(view.base.owner))
    ]
    firsts = found[:1] if softmax.reductions else found
    if not 1 <= len(firsts) <= 2 or len(operands_of(score)) > len(firsts) + MOST_SCORE_INPUTS:
        return None
    c = Dim(firsts[0].extents["c"], splittable=False)
    extents = [m.extent, n.extent, c.extent]
    if any([x.extents[loop] for loop in ("p0", "k", "c")] != extents for x in firsts):
        return None
    if softmax.reductions:
        is_private = softmax_products.is_private(firsts[0].op.result, op, softmax)
    else:
        powers = [value for value, _ in trace.fused if applied(value, math.ExpOp, 1)]
        users = [user for power in powers for user in softmax_products.last_users(power)]
        is_gradient = bool(users) and all(map(batched_product, users))  # No softmax sums them.
        is_private = is_gradient and all(is_only_summed(x.op.result) for x in firsts)
    widest = policy.attention_channels if softmax.reductions else WIDEST_GRADIENT
    if not is_private or c.extent > widest or is_open(k.extent):
        return None
    if not all(policy.takes(x) for product in [*firsts, second] for x in product.op.operands):
        return None
    types = FACTOR_TYPES.get(policy.attention_bits, ())
    orders = (list(order) for order in permutations(firsts))
    attempts = (with_operands(softmax, x, second, batch, [m, n, c, k], types) for x in orders)
    return next(filter(None, attempts), None)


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
    firsts: Sequence[maps.Structured],
    second: maps.Structured,
    batch: Dim,
    loops: Sequence[Dim],
    types: Sequence[str],
) -> Attention | None:
    m, n, c, k = loops

    def read(access: maps.Access, **along: Dim) -> tuple[ir.Value, list[Dim]]:
        return access[0], [{"g": batch, **along}[loop] for loop in maps.loops_in(access[1])]

    reads = [read(factor, p0=m, k=n, c=c) for first in firsts for factor in first.inputs]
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
    inputs = operands_of(score)
    products = [view for first in firsts for view in inputs if view.base == first.op.result]
    if len(products) > len(firsts) or not all(is_storable(view.base.type) for view in inputs):
        return None
    if len(firsts) == 2 and not is_same_matrix(leaves[1], leaves.pop()):
        return None
    roots = sorted((first.op for first in firsts), key=cmp_to_key(is_later))
    roots += [*softmax.reductions, second.op]
    return Attention(roots, result, order, parts, loops, leaves, score, products, softmax)


def is_later(op: ir.OpView, other: ir.OpView) -> int:
    return -1 if op.is_before_in_block(other) else 1


def is_same_matrix(key: View, value: View) -> bool:
    """Whether the value's features are the key's channels."""
    *outer, channels, _ = key.axes
    *others, _, features = value.axes
    return (key.base, outer, channels) == (value.base, others, features)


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


def fuse_attention(found: Attention, outliner: dispatch.Outliner) -> list[ir.OpView]:
    """Gives those of the roots that other ops still use."""
    m, _, c, k = found.loops
    dims, traced = [*found.batch, *found.loops], flat([*found.batch, *found.loops])

    def strides_of(view: View) -> dict[Dim, Size]:
        return {dim: axis.stride for dim, axis in zip(traced, view.axes) if axis.stride}

    def strided(value: ir.Value, strides: dict[Dim, Size], offset: int = 0) -> Strided:
        whole = views.build_reshape(to_stored(value), [num_elements(value)])
        return Strided(whole, [strides.get(dim, 0) for dim in dims], offset)

    with ir.InsertionPoint(found.result.owner), found.roots[0].location:
        operands = [
            strided(*in_rows(view.base, strides_of(view), inner))
            for view, inner in zip(found.factors, [c] * 2 * len(found.products) + [k])
        ]
        operands += [strided(view.base, strides_of(view)) for view in found.score_inputs]
        extents = [dim.extent for dim in dims]
        extents[CHANNEL] = padded_width(fixed(c.extent))
        results = [(found.result, flat(found.order))]
        results += [(value, flat([*found.batch, m])) for value in found.softmax.results[1:]]
        layouts = [
            Strided(value, [dense_strides(order).get(dim, 0) for dim in dims])
            for value, order in results
        ]
        function, sizes = build_function(found, operands, extents, layouts)
        name = outliner.outline(function, f"padc_{ATTENTION}")
        arguments = [*shapes.dynamic(sizes), *(x.value for x in operands)]
        lengths = [[num_elements(value)] for value, _ in results]
        call = dispatch.build_call(name, arguments, lengths, function.type.results)
        for (value, _), stored in zip(results, call.results):
            value.replace_all_uses_with(views.build_reshape(stored, shapes.shape_of(value)))
    shared: list[ir.OpView] = []
    for op in dict.fromkeys([*(value.owner for value, _ in results), *reversed(found.roots)]):
        if edit.is_used(op):
            shared.insert(0, op)
        else:
            erase_with_producers(op)
    return shared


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
    found: Attention,
    operands: Sequence[Strided],
    extents: Sequence[Size],
    results: Sequence[Strided],
) -> tuple[func.FuncOp, list[Symbolic]]:
    """The kernel, and the open sizes that it takes first."""
    lengths = [num_elements(x.value) for x in [*operands, *results]]
    numbers = open_among([*extents, *(n for x in [*results, *operands] for n in x.strides)])
    # The kernel applies each constant factor itself, and so knows how its rows are aligned.
    sizes = list(dict.fromkeys([*open_among(lengths), *(replace(n, scale=1) for n in numbers)]))
    kinds = [
        shapes.tensor_type([num_elements(x.value)], x.value.type.element_type) for x in results
    ]
    taken = [x.value.type for x in operands]
    function = new_kernel(ATTENTION, sizes, open_among(lengths), taken, kinds)
    arguments = list(function.entry_block.arguments)
    given = dict(zip(sizes, map(shapes.read, arguments)))

    def own(listed: Sequence[Size]) -> list[dma.Index]:
        return shapes.mixed(
            [given[replace(n, scale=1)] * n.scale if is_open(n) else n for n in listed]
        )

    with ir.InsertionPoint(function.entry_block):
        tensors = zip(operands, arguments[len(sizes) :])
        inputs = [Strided(argument, own(x.strides), x.offset) for x, argument in tensors]
        result, *log_totals = ((kind, own(x.strides)) for kind, x in zip(kinds, results))
        op = AttentionOp(
            *(*result, inputs, own(extents)),
            zero_if_masked=found.softmax.zero_if_masked,
            unnormalised=not found.softmax.reductions,
            paired=len(found.products) == 2,
            log_totals=next(iter(log_totals), None),
        )
        func.return_(list(op.results))
    leaves = [*found.products, *found.score_inputs]

    def load(leaf: Accumulator | View) -> ir.Value:
        assert isinstance(leaf, View)
        return recast(op.body.arguments[leaves.index(leaf)], edit.element_of(leaf.base.type))

    with ir.InsertionPoint(op.body):
        YieldOp(evaluate([found.score], load))
    edit.run_upstream(function, "canonicalize")
    return function, sizes
