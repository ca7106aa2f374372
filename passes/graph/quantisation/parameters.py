"""Scales, zero points and the like as NumPy arrays, read from the IR and built into it.

An array has the rank of the tensor that it belongs to, and broadcasts to its shape.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith

from padc.passes.support import constants, edit, maps, shapes, views
from padc.passes.support.edit import int_type
from padc.passes.support.maps import Structured
from padc.passes.support.shapes import shape_of

# One that is known only when the model runs is a tensor of one element.
Parameter: TypeAlias = np.ndarray | ir.Value

DTYPES = {"f32": np.float32, "i8": np.int8, "i16": np.int16, "i32": np.int32}
SIGNED_CASTS, UNSIGNED_CASTS = (arith.SIToFPOp, arith.ExtSIOp), (arith.UIToFPOp, arith.ExtUIOp)


def number_of(scalar: ir.Value) -> float | None:
    """The value of a scalar constant."""
    op = scalar.owner
    is_number = isinstance(op, arith.ConstantOp) and str(scalar.type) in DTYPES
    return op.value.value if is_number else None


def uniform(parameter: Parameter | None) -> float | None:
    """The one number in a constant parameter, if it has no other."""
    if not isinstance(parameter, np.ndarray) or (parameter != parameter.flat[0]).any():
        return None
    return parameter.flat[0].item()


def elements_of(value: ir.Value) -> np.ndarray | None:
    """A constant tensor or a view of one, with one element along each axis that it broadcasts."""
    if str(edit.element_of(value.type)) not in DTYPES or not shapes.is_known(value):
        return None
    view = views.views_of(value)[0]
    if not constants.is_constant(view.base):
        return None
    flat = constants.read_bits(view.base).ravel().view(DTYPES[str(value.type.element_type)])
    shape = shapes.static([axis.extent if axis.stride else 1 for axis in view.axes])
    strides = shapes.static([axis.stride * flat.itemsize for axis in view.axes])
    return np.lib.stride_tricks.as_strided(flat, shape, strides, writeable=False)


def aligned(
    array: np.ndarray, axes: Sequence[maps.Terms], wanted: Sequence[maps.Terms]
) -> np.ndarray:
    """`array`, whose axes lie along the loops `axes`, for a tensor that lies along `wanted`."""
    array = array[(*(slice(None if terms else 1) for terms in axes), ...)]
    sizes = {loop: size for terms, size in zip(axes, array.shape) for loop in terms}
    order = [list(sizes).index(loop) for loop in maps.loops_in(wanted) if loop in sizes]
    order += [axis for axis in range(len(sizes)) if axis not in order]
    shape = [sizes.get(next(iter(terms), None), 1) for terms in wanted]
    return array.reshape(list(sizes.values())).transpose(order).reshape(shape)


def read(op: Structured, scalar: ir.Value) -> Parameter | None:
    """What `scalar` is in the body of the elementwise `op`, if it is a parameter or its cast."""
    if (number := number_of(scalar)) is not None:
        return np.full([1] * op.output[0].type.rank, number, DTYPES[str(scalar.type)])
    if isinstance(cast := scalar.owner, SIGNED_CASTS + UNSIGNED_CASTS):
        found = read(op, cast.in_)
        is_unsigned = isinstance(cast, UNSIGNED_CASTS) and isinstance(found, np.ndarray)
        return found.view(f"u{found.itemsize}") if is_unsigned else found  # type: ignore[union-attr]
    if (access := input_of(op, scalar)) is None:
        return None
    value, axes = access
    if (elements := elements_of(value)) is not None:
        return aligned(elements, axes, op.output[1])
    return value if views.num_elements(value) == 1 else None


def input_of(op: Structured, scalar: ir.Value) -> maps.Access | None:
    """The tensor that `scalar` is an element of, if it is an argument of the body of `op`."""
    for access, argument in zip(op.inputs, op.body.arguments):
        if scalar == argument and isinstance(access[0].type, ir.RankedTensorType):
            return access
    return None


def whole_input(op: Structured, scalar: ir.Value) -> ir.Value | None:
    """As `input_of`, for a tensor that has the shape of the result and is read in its order."""
    access = input_of(op, scalar)
    is_whole = access and list(access[1]) == list(op.output[1]) and maps.is_whole(access)
    return access[0] if access and is_whole else None


def build_constant(array: np.ndarray) -> ir.Value:
    element = ir.F32Type.get() if array.dtype == np.float32 else int_type(8 * array.itemsize)
    return constants.build_constant(array.view(f"i{array.itemsize}"), element)


def build_map(
    operands: Sequence[Parameter], element: ir.Type, body: Callable[..., ir.Value]
) -> ir.Value:
    """An elementwise op in the shape of the first operand. A uniform array becomes a literal."""
    shape = shape_of(operands[0])

    def access(operand: Parameter) -> maps.Access:
        if isinstance(operand, np.ndarray):
            varying = [axis for axis, size in enumerate(operand.shape) if size > 1]
            return build_constant(operand.squeeze()), maps.identity(varying)
        sizes = enumerate(shape_of(operand), len(shape) - operand.type.rank)
        return operand, [{} if n == 1 and shape[axis] != 1 else {axis: 1} for axis, n in sizes]

    def with_literals(*elements: ir.Value) -> ir.Value:
        loaded = iter(elements)
        return body(*(next(loaded) if uniform(x) is None else literal(x) for x in operands))

    inputs = [access(operand) for operand in operands if uniform(operand) is None]
    loops = range(len(shape))
    output = shapes.empty(shape, element), maps.identity(loops)
    return maps.generic(loops, inputs, output, with_literals).result


def literal(array: np.ndarray) -> ir.Value:
    element = ir.F32Type.get() if array.dtype == np.float32 else int_type(8 * array.itemsize)
    return arith.constant(element, array.flat[0].item())
