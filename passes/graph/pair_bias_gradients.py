"""A bias gradient adds up a factor of its layer's weight gradient, so one kernel gives both.

    part[p, s, k] = sum over r of x[s, r + p] * dy[s, r, k]
    db[k] = sum of dy[.., k]        ->    sums[s, k] = sum over r of dy[s, r, k]
                                          db[k]      = sum over s of sums[s, k]

The new sum follows the product, reads the same operand, and is marked `padc.factor_sums`.
`form-kernels` makes it a further result of the product's kernel.
"""

from collections import defaultdict
from math import prod
from typing import NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg

from padc.dialects.kernel import Role
from padc.passes.graph.split_long_sums import term_of
from padc.passes.graph.split_reductions import joined
from padc.passes.support import edit, factor_sums, maps, shapes, views, weight_gradients
from padc.passes.support.maps import Access, Structured
from padc.passes.support.views import Axis

DEEPEST = 8192  # the most weights for each bias


class Summed(NamedTuple):
    """Which sums of a tensor are meant: those of all of `base`, along all but the axes `kept`."""

    base: ir.Value
    kept: tuple[Axis, ...]


def pair_bias_gradients(module: ir.Operation) -> None:
    """Take each sum of a 16-bit weight gradient's factor over the loops of that gradient."""
    generics = edit.find(module, linalg.GenericOp, host_only=True)
    sums: dict[Summed, list[ir.OpView]] = defaultdict(list)
    matches = filter(None, map(weight_gradients.match, generics))
    products = [op for op in matches if op.extents.get("k", 1) > 1]
    for op in filter(None, map(Structured.match, generics if products else ())):
        if is_plain_sum(op) and (key := summed(op.inputs[0], maps.loops_in(op.output[1]), op)):
            sums[key].append(op.op)
    for product in products:
        for factor in filter(maps.is_whole, reversed(product.inputs)):
            kept = [loop for loop in factor_sums.kept_loops(factor[1]) if not Role.PHASE.has(loop)]
            key = summed(factor, kept, product)
            later = [op for op in sums[key] if edit.precedes(product.op.result, op)] if key else []
            if key and later and has_narrow_rows(key) and is_worth_pairing(product, kept):
                sums[key].remove(later[0])
                take_from_factor(later[0], factor, product)
                break
    edit.erase_unused(module)


def is_plain_sum(op: Structured) -> bool:
    """Whether it adds up its first input in f32, from zero. It may be a pooling."""
    if not op.inputs or (term := term_of(op)) is None:
        return False
    element, before = op.body.arguments[0], op.body.arguments[-1]
    term = term.owner.in_ if isinstance(term.owner, arith.ExtFOp) else term
    starts_at_zero = edit.is_zero(edit.constant_fill(op.output[0]))
    is_static = all(map(views.is_static, op.op.operands)) and maps.is_whole(op.output)
    return term == element and starts_at_zero and is_static and str(before.type) == "f32"


def summed(access: Access, kept: list[str], op: Structured) -> Summed | None:
    """None unless the loops of `op` meet each element of a tensor in memory exactly once."""
    (value, axes), extents = access, op.extents
    moving = [{loop: n for loop, n in terms.items() if extents[loop] > 1} for terms in axes]
    view = views.views_of(value, widened=True)[0]
    sizes = [prod(extents[loop] for loop in terms) for terms in moving]
    is_once = sizes == view.shape and prod(sizes) == views.num_elements(view.base)
    if not is_once or not maps.is_projection(moving):
        return None
    along = {loop: axis for terms, axis in zip(moving, view.axes) for loop in terms}
    if any(extents[loop] > 1 and loop not in along for loop in kept):
        return None
    runs: list[Axis] = []
    for axis in (along[loop] for loop in kept if loop in along):
        both = runs[-1].joined(axis) if runs else None
        runs = [*runs[:-1], both] if both else [*runs, axis]
    return Summed(view.base, tuple(runs))


def has_narrow_rows(key: Summed) -> bool:
    """Whether there are several sums, of 16-bit elements: the tensor cores then take the tiles."""
    return bool(key.kept) and edit.element_bytes(key.base.type.element_type) == 2


def is_worth_pairing(product: Structured, kept: list[str]) -> bool:
    """The sums slow some tiles by a fourteenth. A deep layer loses less by a pass of their own."""
    weights = (n for loop, n in product.extents.items() if loop in maps.loops_in(product.output[1]))
    shared = (product.extents[loop] for loop in [*kept, *Role.PHASE.among(product.loops)])
    return prod(weights) <= DEEPEST * prod(shared)


def take_from_factor(old: ir.OpView, factor: Access, product: Structured) -> None:
    def zeros(loops: list[str]) -> Access:
        empty = shapes.empty([product.extents[loop] for loop in loops], ir.F32Type.get())
        return linalg.fill(edit.f32(0), outs=[empty]), maps.identity(loops)

    kept = factor_sums.kept_loops(factor[1])
    with ir.InsertionPoint.after(product.op), old.location:
        totals = factor_sums.build(factor, product.extents, is_named=False)
    with ir.InsertionPoint(old), old.location:
        if phases := Role.PHASE.among(kept):
            channels = [loop for loop in kept if loop not in phases]
            totals = joined((totals, maps.identity(kept)), zeros(channels))
        edit.replace(old, views.build_reshape(totals, old.results[0].type.shape))
