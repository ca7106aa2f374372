"""The sums of one factor of a product over the product's reduced loops, such as a bias gradient."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg

from padc.passes.support import edit, maps, shapes
from padc.passes.support.kernel_form import FACTOR_SUMS, is_reduction, loop_order
from padc.passes.support.maps import Access, Structured
from padc.passes.support.symbolic import Size


class Found(NamedTuple):
    op: linalg.GenericOp
    factor: int  # its number among the product's inputs


def loops_of(axes: Sequence[maps.Terms]) -> list[str]:
    return sorted(maps.loops_in(axes), key=loop_order)


def kept_loops(axes: Sequence[maps.Terms]) -> list[str]:
    """Those along the sums of a factor that is read along `axes`, in order."""
    return [loop for loop in loops_of(axes) if not is_reduction(loop)]


def build(factor: Access, extents: Mapping[str, Size], *, is_named: bool) -> ir.Value:
    """The sums in f32. In host code their loops have no names, as that would mark a contraction."""
    loops, kept = loops_of(factor[1]), kept_loops(factor[1])
    empty = shapes.empty([extents[loop] for loop in kept], ir.F32Type.get())
    zeros = linalg.fill(edit.f32(0), outs=[empty]), maps.identity(kept)
    op = maps.generic(loops, [factor], zeros, add)
    op.attributes[FACTOR_SUMS] = ir.UnitAttr.get()
    if not is_named:
        del op.attributes[maps.LOOPS]
    return op.result


def add(element: ir.Value, total: ir.Value) -> ir.Value:
    return arith.addf(total, edit.convert_float(element, total.type))


def after(product: Structured) -> Found | None:
    """The sums of a factor of `product`, in host code."""
    for number, factor in enumerate(product.inputs):
        for user in edit.users(factor[0]):
            if FACTOR_SUMS in user.attributes and follows_directly(user, product.op):
                along = maps.affine_map(loops_of(factor[1]), factor[1])
                kept = [product.extents[loop] for loop in kept_loops(factor[1])]
                if user.indexing_maps[0].value == along and user.result.type.shape == kept:
                    return Found(user, number)
    return None


def follows_directly(sums: linalg.GenericOp, product: linalg.GenericOp) -> bool:
    """Whether one call in the place of `sums` could serve the users of both."""
    is_later = edit.precedes(product.result, sums)
    return is_later and all(edit.precedes(sums.result, op) for op in edit.users(product.result))
