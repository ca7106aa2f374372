"""Finds the contractions that sum over the rows of both factors, as a weight gradient does."""

from iree.compiler.dialects import linalg

from padc.dialects.kernel import Role
from padc.passes.support import constants, edit, maps, views
from padc.passes.support.kernel import fused_factors, is_contraction, is_weight_gradient
from padc.passes.support.maps import Access, Structured
from padc.passes.support.shapes import likely


def match(found: linalg.GenericOp) -> Structured | None:
    """`found`, if it is the weight gradient of a convolution or a linear layer of static size."""
    if maps.LOOPS not in found.attributes or not is_contraction(op := Structured.read(found)):
        return None
    is_plain = fused_factors(op) and edit.is_zero(edit.constant_fill(op.output[0]))
    if not (is_plain and all(map(views.is_static, found.operands)) and Role.PIXEL.among(op.loops)):
        return None
    if constants.is_constant(views.views_of(op.inputs[1][0], widened=True)[0].base):
        return None
    if Role.TAP.among(op.loops):
        return op if is_weight_gradient(op.inputs[0][1], op.extents) else None
    return op if all(channel_stride(access) > 1 for access in op.inputs) else None


def channel_stride(access: Access) -> int:
    """How far apart in memory a factor has the trips of the loop `c`. Without that loop it is 0."""
    value, axes = access
    view = views.views_of(value, padded=True, widened=True, sliced=True)[0]
    return next((likely(axis.stride) for axis, terms in zip(view.axes, axes) if "c" in terms), 0)
