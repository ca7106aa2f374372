"""Keeps lookups and scatters within their tensors, whatever the model's inputs hold.

Device code cannot raise, and IREE drops its assertions. As in JAX, a bad index reads NaN and
writes nothing.

                                    %element = tensor.extract %table[minui(%i, size - 1)]
%y = tensor.extract %table[%i]  ->  %y = arith.select (%i <u size), %element, NaN
"""

import functools
import math
import operator

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

from padc.frontends.primitives import arithmetic, views
from padc.frontends.primitives.dtypes import BOOL, INT64
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Tensor, stored, tabulate
from padc.frontends.safety import sizes
from padc.passes.support import edit, index
from padc.passes.support.index import Condition


def bound(module: ir.Operation) -> None:
    for op in edit.find_named(module, "iree_linalg_ext.gather"):
        with ir.InsertionPoint(op), op.location:
            clamp_gather(op)
    for op in edit.find_named(module, "iree_linalg_ext.scatter"):
        with ir.InsertionPoint(op), op.location:
            mask_scatter(op)
    for op in edit.find(module, tensor.ExtractOp, host_only=True):
        indices = op.indices if edit.in_scalar_code(op) else []
        if axes := [axis for axis, at in enumerate(indices) if follows_inputs(at)]:
            with ir.InsertionPoint(op), op.location:
                edit.replace(op, bounded(op, axes))


def clamp_gather(op: ir.OpView) -> None:
    """A bad index reads the nearest entry."""
    if not isinstance(op.operands[0].type, ir.RankedTensorType):
        return
    table, indices = map(Tensor.of, op.operands[:2])
    extents = [table.shape[axis] for axis in op.attributes["dimension_map"]]

    def clamped(at: list[Scalar], i: Scalar) -> Scalar:
        last = Scalar.of(extents[0]) - 1
        for number, extent in enumerate(extents[1:], 1):
            last = arithmetic.where(arithmetic.equal(at[-1], number), extent - 1, last)
        return arithmetic.clip(i.astype(INT64), 0, last).astype(i.dtype)

    op.operands[1] = tabulate(indices.shape, clamped, indices).value


def mask_scatter(op: ir.OpView) -> None:
    """Give the scatter a mask that drops each update with a bad index."""
    if len(op.results) != 1:
        return
    updates, indices, *masks, target = map(Tensor.of, op.operands)
    extents = [target.shape[axis] for axis in op.attributes["dimension_map"]]
    batch = updates.shape[: updates.ndim - target.ndim + len(extents)]
    listed = views.reshape(indices, [*batch, len(extents)])

    def is_inside(at: list[Scalar], *given: Scalar) -> Scalar:
        conditions = [x.astype(BOOL) for x in given]
        for number, extent in enumerate(extents):
            i = listed.read(*at, number).astype(INT64)
            conditions += i >= 0, i < extent
        return functools.reduce(operator.and_, conditions)

    mask = tabulate(batch, is_inside, *masks)
    # IREE would compute what it fuses into a scatter on the stack, however large that is.
    operands = [stored(x).value for x in (updates, indices, mask)]
    attributes = {name: op.attributes[name] for name in op.attributes}
    masked = ir.Operation.create(
        op.name, [op.result.type], [*operands, op.operands[-1]], attributes, regions=1
    )
    op.regions[0].blocks[0].append_to(masked.regions[0])
    edit.replace(op, masked.result)


def bounded(op: tensor.ExtractOp, axes: list[int]) -> ir.Value:
    """An integer has no NaN, so it is the last of its axis."""
    indices = list(op.indices)
    inside: list[Condition] = []
    for axis in axes:
        last = (sizes.extent(op.tensor, axis) - 1).value
        inside.append(arith.cmpi(arith.CmpIPredicate.ule, indices[axis], last))
        indices[axis] = arith.minui(indices[axis], last)
    element = tensor.extract(op.tensor, indices)
    if not isinstance(element.type, ir.FloatType):
        return element
    return arith.select(index.all_of(*inside), element, arith.constant(element.type, math.nan))


def follows_inputs(value: ir.Value) -> bool:
    """Whether `value` may depend on more than constants, sizes and a kernel's own position."""
    waiting, seen = [value], {value}
    while waiting:
        owner, sources = (value := waiting.pop()).owner, []
        if isinstance(value, ir.BlockArgument):
            if isinstance(owner.owner, linalg.GenericOp):
                sources = [owner.owner.operands[value.arg_number]]
            elif not isinstance(owner.owner, tensor.GenerateOp | tensor.PadOp):
                return True
        elif not isinstance(owner, tensor.DimOp):
            sources = [x for op in edit.find(owner, ir.OpView) for x in op.operands]
        waiting += set(sources) - seen
        seen.update(sources)
    return False
