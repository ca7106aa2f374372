"""The weight gradient of a layer with one input or output channel becomes that of eight.

    dw[k, p] = sum of x[..] * dy[.., k]    ->    wide[k, p, c] = sum of x8[.., c] * dy[.., k]
                                                 dw[k, p]      = wide[k, p, 0]

The tensor cores take the terms of such a sum as rows of 16 bytes or more. The factor that is stored
again, with zeros, is the small one: a waveform, a grey image, or the gradient of a mask.
"""

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, linalg

from padc.dialects import dma
from padc.dialects.kernel import Role
from padc.passes.support import constants, edit, maps, pads, shapes, views, weight_gradients
from padc.passes.support.maps import Access, Structured

WIDTH = 8
LEAST_ELEMENTS = 1 << 18  # of the other factor. For fewer, FMAs are as quick as a further launch.


def widen_lone_channels(module: ir.Operation) -> None:
    """Give eight channels to each factor of a large 16-bit weight gradient that has only one."""
    for found in edit.find(module, linalg.GenericOp, host_only=True):
        if (op := weight_gradients.match(found)) and (loops := lone_channels(op)):
            with ir.InsertionPoint(found), found.location:
                edit.replace(found, widened(op, loops))
    edit.erase_unused(module)


def lone_channels(op: Structured) -> list[str]:
    is_narrow = edit.element_bytes(op.inputs[0][0].type.element_type) == 2
    is_large = max(views.num_elements(factor) for factor, _ in op.inputs) >= LEAST_ELEMENTS
    if not (is_narrow and is_large and Role.TAP.among(op.loops)) or op.extents.get("g", 1) > 1:
        return []
    return [loop for loop in (Role.PIXEL.among(op.loops)[-1], "k") if op.extents.get(loop) == 1]


def widened(op: Structured, loops: list[str]) -> ir.Value:
    def wide(access: Access) -> Access:
        along = [axis for axis, terms in enumerate(access[1]) if set(terms) & set(loops)]
        return with_zeros(access[0], *along) if along else access[0], access[1]

    old, axes = op.op.result.type, op.output[1]
    extents = op.extents | dict.fromkeys(loops, WIDTH)
    empty = shapes.empty([maps.span(terms, extents) for terms in axes], old.element_type)
    result = maps.generic(
        op.loops,
        list(map(wide, op.inputs)),
        (linalg.fill(edit.zero(old.element_type), outs=[empty]), axes),
        lambda *terms: edit.inline(op.body, terms),
    ).result
    return pads.build_slice(result, dma.Slice([0] * old.rank, old.shape, [1] * old.rank)).result


def with_zeros(value: ir.Value, axis: int) -> ir.Value:
    """Not by a pad, which would fold into each copy of a tile, and make that a gather."""
    element, shape, loops = value.type.element_type, value.type.shape, range(value.type.rank)
    ordinals = constants.build_constant(np.arange(WIDTH, dtype=np.int32), edit.int_type(32))

    def first_only(x: ir.Value, ordinal: ir.Value, _: ir.Value) -> ir.Value:
        is_first = arith.cmpi(arith.CmpIPredicate.eq, ordinal, edit.zero(ordinal.type))
        return arith.select(is_first, x, edit.zero(element))

    shape[axis] = WIDTH
    source = value, [{} if loop == axis else {loop: 1} for loop in loops]
    output = shapes.empty(shape, element), maps.identity(loops)
    return maps.generic(loops, [source, (ordinals, [{axis: 1}])], output, first_only).result
