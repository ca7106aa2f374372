"""A tensor as `(codes - zero) * scale`, and how that form passes through data movement."""

from dataclasses import dataclass, replace

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, tensor

from padc.dialects import dma
from padc.passes.fusion.fusible import elementwise
from padc.passes.graph.quantisation import parameters
from padc.passes.graph.quantisation.parameters import (
    SIGNED_CASTS,
    UNSIGNED_CASTS,
    Parameter,
    build_map,
    uniform,
)
from padc.passes.support import edit, maps, pads, shapes, views
from padc.passes.support.edit import int_type
from padc.passes.support.maps import Structured
from padc.passes.support.shapes import shape_of

SIGN_BIT = 128


@dataclass(frozen=True, eq=False)
class Dequantised:
    """The codes have 8 bits, or they are accumulators of 32.

    A zero point that is not constant has the type and sign of the codes, or is an i32.
    """

    codes: ir.Value
    is_signed: bool
    zero: Parameter
    scale: Parameter | None  # None for a mere cast
    element: ir.Type  # f32, or else an integer, which has no scale

    @property
    def is_narrow(self) -> bool:
        return self.codes.type.element_type.width == 8

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest code."""
        count = 1 << self.codes.type.element_type.width
        return (-count // 2, count // 2 - 1) if self.is_signed else (0, count - 1)

    @property
    def is_per_tensor(self) -> bool:
        arrays = [x for x in (self.zero, self.scale) if isinstance(x, np.ndarray)]
        return all(uniform(array) is not None for array in arrays)

    @property
    def is_static(self) -> bool:
        return not isinstance(self.zero, ir.Value) and not isinstance(self.scale, ir.Value)

    def widen(self, code: ir.Value, to: ir.Type) -> ir.Value:
        """A code or a zero point as a number of type `to`."""
        if code.type == to:
            return code
        casts = SIGNED_CASTS if self.is_signed or code.type.width > 8 else UNSIGNED_CASTS
        return casts[isinstance(to, ir.IntegerType)](to, code).result

    def build(self) -> ir.Value:
        is_real, zero, scale = isinstance(self.element, ir.FloatType), self.zero, self.scale
        if isinstance(zero, np.ndarray):
            zero = zero.astype(parameters.DTYPES[str(self.element)])
        if isinstance(scale, np.ndarray):
            scale = scale.astype(np.float32)

        def body(code: ir.Value, offset: ir.Value, step: ir.Value, *_: ir.Value) -> ir.Value:
            number = self.widen(code, self.element)
            if uniform(zero) != 0:
                subtract = arith.subf if is_real else arith.subi
                number = subtract(number, self.widen(offset, self.element))
            return number if scale is None else arith.mulf(number, step)

        unused = np.zeros([], np.float32)
        return build_map([self.codes, zero, unused if scale is None else scale], self.element, body)

    def flipped(self, codes: ir.Value) -> "Dequantised":
        """The same numbers from `codes`, which are the `flip` of its own."""
        zero, shift = self.zero, SIGN_BIT if self.is_signed else -SIGN_BIT
        if isinstance(zero, np.ndarray):
            zero = zero + shift
        elif zero.type.element_type.width == 8:
            zero = flip(zero)
        else:
            zero = build_map([zero, np.array(shift, np.int32)], int_type(32), arith.addi)
        return replace(self, codes=codes, is_signed=not self.is_signed, zero=zero)

    def build_zero_code(self) -> ir.Value | None:
        """The code that stands for zero, as a scalar."""
        if isinstance(self.zero, ir.Value):
            is_code = self.zero.type.element_type == self.codes.type.element_type
            return tensor.extract(views.build_reshape(self.zero, []), []) if is_code else None
        number, (least, most) = uniform(self.zero), self.limits
        return build_code(int(number)) if number is not None and least <= number <= most else None


def build_code(number: int) -> ir.Value:
    """A scalar of 8 bits, of either sign."""
    return parameters.literal(np.array(number).astype(np.int8))


def flip(codes: ir.Value) -> ir.Value:
    """Signed codes as unsigned ones that are 128 more, or the reverse."""
    return build_map([codes, np.array(-SIGN_BIT, np.int8)], int_type(8), arith.xori)


def flip_source(op: ir.OpView | ir.Block) -> ir.Value | None:
    """The codes that `op` is the `flip` of."""
    if (structured := elementwise(op)) is None or op.results[0].type.element_type != int_type(8):
        return None
    last = edit.yielded(structured.body).owner
    flips = isinstance(last, arith.XOrIOp) and parameters.number_of(last.rhs) == -SIGN_BIT
    return parameters.whole_input(structured, last.lhs) if flips else None


def read(value: ir.Value) -> Dequantised | None:
    """`value`, if one elementwise op dequantises it."""
    op = elementwise(value.owner)
    if op is None or str(value.type.element_type) not in ("f32", "i16", "i32"):
        return None
    last, scale = edit.yielded(op.body), None
    if isinstance(last.owner, arith.MulFOp):
        last, scale = last.owner.lhs, parameters.read(op, last.owner.rhs)
        if scale is None or (isinstance(scale, ir.Value) and str(scale.type.element_type) != "f32"):
            return None
    offset = None
    if isinstance(last.owner, arith.SubFOp | arith.SubIOp):
        last, offset = last.owner.lhs, last.owner.rhs
    if not isinstance(cast := last.owner, SIGNED_CASTS + UNSIGNED_CASTS):
        return None
    codes, is_signed = parameters.whole_input(op, cast.in_), isinstance(cast, SIGNED_CASTS)
    if codes is None or str(cast.in_.type) not in ("i8", "i32" if is_signed else "i8"):
        return None
    if (zero := read_zero(op, offset, cast)) is None:
        return None
    return Dequantised(codes, is_signed, zero, scale, value.type.element_type)


def read_zero(op: Structured, offset: ir.Value | None, cast: ir.OpView) -> Parameter | None:
    """The zero point, from what is subtracted after the `cast` of the codes."""
    if offset is None:
        return np.zeros([1] * op.output[0].type.rank, np.int64)
    zero = parameters.read(op, offset)
    if isinstance(zero, np.ndarray):
        most = 1 << (9 if cast.in_.type.width == 8 else 24)  # No type then rounds a difference.
        is_small_integer = (np.rint(zero) == zero) & (np.abs(zero.astype(float)) <= most)
        return zero.astype(np.int64) if is_small_integer.all() else None
    if zero is None:
        return None
    is_code = isinstance(offset.owner, type(cast)) and offset.owner.in_.type == cast.in_.type
    is_wide = isinstance(offset.owner, arith.SIToFPOp) and offset.owner.in_.type == int_type(32)
    return (
        zero if (is_code or is_wide) and zero.type.element_type == offset.owner.in_.type else None
    )


def trace(value: ir.Value, *, padded: bool = False) -> Dequantised | None:
    """`value`, if it is dequantised and then rearranged. The same is now done to the codes.

    If it may be `padded`, the zero point takes the place of each zero.
    """
    op = value.owner
    if (found := read(value)) or isinstance(op, ir.Block) or not shapes.is_known(value):
        return found
    is_slice = isinstance(op, tensor.ExtractSliceOp)
    source = op.source if is_slice else views.viewed(op, padded=padded)
    if source is None or (inner := trace(source, padded=padded)) is None:
        return None
    if pad := pads.read_pad(op):
        return with_padding(inner, pad.padding)
    if copy := Structured.match(op):
        return copied(inner, copy)
    if is_slice and not (inner.is_per_tensor and inner.is_narrow):
        return None
    clone = op.operation.clone()
    clone.operands[0] = inner.codes
    clone.result.set_type(ir.RankedTensorType.get(value.type.shape, inner.codes.type.element_type))
    zero, scale = (reshaped(x, source, value) for x in (inner.zero, inner.scale))
    is_lost = zero is None or (scale is None and inner.scale is not None)
    return None if is_lost else replace(inner, codes=clone.result, zero=zero, scale=scale)


def with_padding(x: Dequantised, padding: dma.Padding) -> Dequantised | None:
    amounts = pads.static([*padding.low, *padding.high])
    if not (x.is_narrow and x.is_per_tensor) or dma.DYNAMIC in amounts or any(padding.tail):
        return None
    # Only interior padding that is zero is skipped, by `split-phases`.
    if padding.mode.is_backward or (any(padding.interior) and uniform(x.zero) != 0):
        return None
    if padding.mode == dma.Mode.CONSTANT:
        if not edit.is_zero(padding.fill) or (fill := x.build_zero_code()) is None:
            return None
        padding = replace(padding, fill=fill)
    return replace(x, codes=pads.build_pad(x.codes, padding))


def copied(x: Dequantised, copy: Structured) -> Dequantised:
    """`x` after a transpose or a broadcast."""
    (_, source_axes), (result, axes) = copy.inputs[0], copy.output
    output = shapes.empty(shape_of(result), x.codes.type.element_type), axes
    loops = range(len(copy.loops))
    codes = maps.generic(loops, [(x.codes, source_axes)], output, lambda code, _: code).result

    def moved(parameter: Parameter | None) -> Parameter | None:
        if isinstance(parameter, np.ndarray):
            return parameters.aligned(parameter, source_axes, axes)
        return None if parameter is None else views.build_reshape(parameter, [])

    return replace(x, codes=codes, zero=moved(x.zero), scale=moved(x.scale))


def reshaped(parameter: Parameter | None, source: ir.Value, result: ir.Value) -> Parameter | None:
    """A parameter of `source` for its reshape `result`, unless it would vary along an open axis."""
    if not isinstance(parameter, np.ndarray):
        return None if parameter is None else views.build_reshape(parameter, [])
    if uniform(parameter) is not None:
        return np.full([1] * result.type.rank, parameter.flat[0])
    whole = np.ascontiguousarray(parameter)
    steps = (step // whole.itemsize * (n > 1) for n, step in zip(whole.shape, whole.strides))
    view = views.View(source, list(map(views.Axis, shape_of(source), steps)))
    if (moved := view.reshape(shape_of(result))) is None:
        return None
    shape = shapes.static([axis.extent if axis.stride else 1 for axis in moved.axes])
    return whole.reshape(shape)
