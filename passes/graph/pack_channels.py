"""A kernel's narrow channels are packed into words of 32 bits, which dot products take."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import starmap
from math import prod

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, flow, func, tensor

from padc.dialects import dma
from padc.dialects.kernel import ComputeOp
from padc.passes.graph import words
from padc.passes.graph.quantisation import parameters
from padc.passes.graph.quantisation.integer_products import integer_casts
from padc.passes.graph.quantisation.parameters import build_map
from padc.passes.graph.words import BYTES, WORD_BITS, Element
from padc.passes.support import constants, dispatch, edit, maps, pads, shapes, views
from padc.passes.support.edit import int_type
from padc.passes.support.kernel import (
    FINITE,
    TILING,
    Kernel,
    Operand,
    ceil_div,
    fused_factors,
    is_attention,
    is_tiled,
    kernels,
)
from padc.passes.support.shapes import shape_of
from padc.passes.tiling.pack_constants import is_finite

CHANNEL = {"c": 1}
FEWEST_FEATURES = 8  # With fewer, FMAs along the channels beat dot products of bf16.
WORTH_A_COPY = 256  # products of each element, for which a bf16 image is rearranged
EACH_BYTE = 0x01010101


def pack_channels(module: ir.Operation, *, bf16: bool = False) -> None:
    """Make each kernel with 8-bit factors and a constant filter multiply words of four channels.

        func @k(%x: 56x56x64xi8, %w: 32x64xi8)    ->    func @k(%x: 56x56x16xi32, %w: 32x16xi32)
          total += x * w                                  total += dot(bytes of x, bytes of w)

    Later steps then tile, copy and pack it as they do any kernel on 32 bits. If the image has its
    channels last, in whole words, the host only casts it. Otherwise the host rearranges it.
    With `bf16`, pairs of those are packed too, where a cast is enough or the product is long.
    """
    calls, narrow = dispatch.dispatches(module), {"i8", *["bf16"] * bf16}
    for function in kernels(module, bufferized=False):
        own = calls.get(function.name.value, [])
        for call in own:
            pass_fill_in_memory(call)
        is_narrow = narrow & {str(edit.element_of(kind)) for kind in function.type.inputs}
        is_untiled = TILING not in function.attributes and not is_tiled(function)
        if is_narrow and is_untiled and not is_attention(function):
            kernel = Kernel.read(function)
            kind = str(kernel.image.element) in narrow and element_of(kernel)
            if kind and can_pack(kernel, own) and len(edit.find(function, ComputeOp)) == 1:
                pack(function, kernel, kind, own)
    edit.erase_unused(module)


def pass_fill_in_memory(call: flow.DispatchOp) -> None:
    """A zero point that the model computes need not pass through the host on its way to a pad."""
    for number, value in enumerate(call.operands):
        splat = value.owner
        element = splat.value.owner if isinstance(splat, flow.TensorSplatOp) else None
        if isinstance(element, tensor.ExtractOp) and not (value.type.rank or len(element.indices)):
            call.operands[number] = element.tensor


def element_of(kernel: Kernel) -> Element | None:
    """What the image's words would hold, if the kernel's product is a dot product of such."""
    image, weights = kernel.image, kernel.filter
    if not weights or image.element != weights.element or len(kernel.products) > 1:
        return None
    if image.element == int_type(8):
        casts = integer_casts(kernel.reduction)
        return next((kind for kind in BYTES if casts == [kind.cast, kind.of_filter.cast]), None)
    is_whole = list(image.axes[-1:]) == [CHANNEL] and kernel.extent("c") % 2 == 0
    has_zeros = image.padding.fill is None or edit.is_zero(image.padding.fill)
    in_f32 = fused_factors(kernel.reduction) and kernel.accumulator == ir.F32Type.get()
    is_wide = kernel.extent("k") >= FEWEST_FEATURES
    is_heavy = prod(map(kernel.extent, ["k", *kernel.taps])) >= WORTH_A_COPY
    return Element.BF16 if (is_whole or is_heavy) and has_zeros and in_f32 and is_wide else None


def can_pack(kernel: Kernel, calls: Sequence[flow.DispatchOp]) -> bool:
    image, weights = kernel.image, kernel.filter
    if not weights or not kernel.constant_filter or kernel.is_recurrent or image.prologue:
        return False
    if "k" not in kernel.extents or kernel.extent("c") == 1 or image.padding.mode.is_backward:
        return False
    given = [views.views_of(call.arguments[weights.source.arg_number])[0] for call in calls]
    if not all(constants.is_constant(view.base) and view.is_row_major for view in given):
        return False
    if any(len(list(operand.source.uses)) > 1 for operand in (image, weights)):
        return False
    axis, padding = list(image.axes).index(CHANNEL), image.padding
    is_padded = padding.low[axis] or padding.high[axis] or padding.interior_of(axis)
    return not is_padded and "c" not in kernel.open_extents


def pack(
    function: func.FuncOp, kernel: Kernel, kind: Element, calls: Sequence[flow.DispatchOp]
) -> None:
    assert kernel.filter
    count = ceil_div(kernel.extent("c"), len(kind.shifts))
    if kind is Element.BF16:  # `pack-constants` could not tell this from the words.
        given = (views.views_of(x.arguments[kernel.filter.source.arg_number])[0] for x in calls)
        if all(is_finite(constants.read_bits(x.base), kernel.filter.element) for x in given):
            function.attributes[FINITE] = ir.UnitAttr.get()
    for call in calls:
        with ir.InsertionPoint(call), call.location:
            for operand, build in ((kernel.image, build_image), (kernel.filter, build_filter)):
                number = len(call.workload) + operand.source.arg_number
                axis = list(operand.axes).index(CHANNEL)
                call.operands[number] = build(call.operands[number], axis)
            if (fill := fill_argument(kernel.image.padding.fill)) is not None:
                number = len(call.workload) + fill.arg_number
                call.operands[number] = build_map([call.operands[number]], int_type(32), repeated)
    old = kernel.reduction
    with ir.InsertionPoint(old.op), old.op.location:
        inputs = [in_words(operand, count) for operand in (kernel.image, kernel.filter)]
        loops = [loop for loop in old.loops if loop != "c" or count > 1]
        new = maps.generic(loops, inputs, old.output, partial(words.build_dot, kind))
    edit.replace(old.op, new.result)
    (compute,) = edit.find(function, ComputeOp)
    listed = [replace(n, extent=count) if n.name == "c" else n for n in compute.loops]
    kept = [loop.attribute() for loop in listed if loop.name in loops]
    compute.attributes["loops"] = ir.ArrayAttr.get(kept)
    signature = ir.FunctionType.get([a.type for a in function.arguments], function.type.results)
    function.attributes["function_type"] = ir.TypeAttr.get(signature)


def in_words(operand: Operand, count: int) -> maps.Access:
    """Retype the argument behind `operand` as `count` words along its last axis, and pad that."""
    others = [axis for axis, terms in enumerate(operand.axes) if terms != CHANNEL]
    order = others + [list(operand.axes).index(CHANNEL)] * (count > 1)
    shape = [operand.source.type.shape[axis] for axis in others] + [count] * (count > 1)
    operand.source.set_type(ir.RankedTensorType.get(shape, int_type(32)))
    padding = operand.padding.transposed(order)
    if padding.fill is not None:
        padding = replace(padding, fill=build_fill(padding.fill))
    return pads.build_pad(operand.source, padding), [operand.axes[axis] for axis in order]


def fill_argument(fill: ir.Value | None) -> ir.Value | None:
    """The tensor that holds a kernel's fill, if that is not constant."""
    if fill is None or not isinstance(fill.owner, tensor.ExtractOp):
        return None
    return fill.owner.tensor


def build_fill(fill: ir.Value) -> ir.Value:
    """A word of zeros, or of the byte `fill`."""
    if (argument := fill_argument(fill)) is None:
        number = 0 if edit.is_zero(fill) else parameters.number_of(fill)
        return parameters.literal(np.full(WORD_BITS // 8, number, np.int8).view(np.int32))
    argument.set_type(ir.RankedTensorType.get([], int_type(32)))
    fill.set_type(int_type(32))
    return fill


def repeated(byte: ir.Value) -> ir.Value:
    return arith.muli(arith.extui(int_type(32), byte), arith.constant(int_type(32), EACH_BYTE))


def per_word(value: ir.Value) -> int:
    return WORD_BITS // value.type.element_type.width


def word_shape(shape: shapes.Shape, elements: int) -> shapes.Shape:
    """`shape` in words of so many `elements` of its last axis. One word needs no axis."""
    return [*shape[:-1], *[shape[-1] // elements] * (shape[-1] > elements)]


def build_filter(weights: ir.Value, axis: int) -> ir.Value:
    """A weight of zero meets each channel that fills up the last word."""
    base, elements = views.views_of(weights)[0].base, per_word(weights)
    bits = np.moveaxis(constants.read_bits(base).reshape(weights.type.shape), axis, -1)
    if rest := -bits.shape[-1] % elements:
        bits = np.pad(bits, [(0, 0)] * (bits.ndim - 1) + [(0, rest)])
    shape = shapes.static(word_shape(bits.shape, elements))
    return parameters.build_constant(np.ascontiguousarray(bits).view("<i4").reshape(shape))


def build_image(image: ir.Value, axis: int) -> ir.Value:
    rank, channels, elements = image.type.rank, image.type.shape[axis], per_word(image)
    if channels < elements or (channels == elements and axis < rank - 1):
        return interleave(image, axis)
    image = views.build_transpose(image, [*range(axis), *range(axis + 1, rank), axis])
    high, zero = [0] * (rank - 1) + [-channels % elements], edit.zero(image.type.element_type)
    image = pads.build_pad(image, dma.Padding([0] * rank, high, dma.Mode.CONSTANT, zero))
    kind = shapes.tensor_type(word_shape(shape_of(image), elements), int_type(32))
    sizes = shapes.dynamic(shape_of(image))
    return flow.TensorBitCastOp(kind, image, sizes, sizes).result


def interleave(image: ir.Value, axis: int) -> ir.Value:
    """One word from the few elements along `axis`."""
    shape = shape_of(image)
    sizes = [*shape[:axis], 1, *shape[axis + 1 :]]

    def plane(channel: int) -> ir.Value:
        offsets = [channel * (n == axis) for n in range(len(shape))]
        window = dma.Slice(offsets, shapes.mixed(sizes), [1] * len(shape))
        return pads.build_slice(image, window).result

    def shifted(number: int, element: ir.Value) -> ir.Value:
        i32, bits = int_type(32), int_type(element.type.width)
        element = element if element.type == bits else arith.bitcast(bits, element)
        return arith.shli(arith.extui(i32, element), arith.constant(i32, bits.width * number))

    def join(*elements: ir.Value) -> ir.Value:
        return reduce(arith.ori, starmap(shifted, enumerate(elements)))

    joined = build_map(list(map(plane, range(shape[axis]))), int_type(32), join)
    return views.build_reshape(joined, [*shape[:axis], *shape[axis + 1 :]])
