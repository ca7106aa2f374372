"""Constant filters are laid out tile by tile at compile time."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import flow, func, linalg

from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.passes.support import constants, dispatch, edit, pads, views
from padc.passes.support.kernel import FINITE, kernels

# The bits that are all set in a NaN or an infinity.
EXPONENTS = {"f16": 0x7C00, "bf16": 0x7F80, "f32": 0xFF << 23, "f64": 0x7FF << 52}
SLAB = 1 << 18  # about so many elements are copied at a time

Packed = tuple[ir.Value, bool]  # a constant, and whether it is finite


def pack_constants(module: ir.Operation) -> None:
    """Evaluate a kernel's `linalg.pack` of an argument, for the constant that each dispatch passes.

    func @k(%w) { %p = linalg.pack %w }    ->    func @k(%p)
    flow.dispatch @k(constant)                   flow.dispatch @k(packed constant)

    The kernel is marked `padc.finite` if all those constants are. A filter that is not constant is
    packed by the host before each dispatch, which pays where many steps read it.
    """
    calls = dispatch.dispatches(module)
    packed: dict[tuple[ir.Value, ir.Operation], Packed] = {}
    for function in kernels(module, bufferized=False):
        for pack in edit.find(function, linalg.PackOp):
            check(function, pack)
            number = list(function.arguments).index(pack.source)
            finite = function.name.value in calls
            for call in calls.get(function.name.value, []):
                if [value.type for value in call.arguments] != function.type.inputs:
                    raise IRError(call, "must pass the arguments that its kernel takes")
                constant, is_all_finite = pack_argument(call, number, pack, packed)
                call.operands[len(call.workload) + number] = constant
                finite &= is_all_finite
            if finite:
                function.attributes[FINITE] = ir.UnitAttr.get()
            retype(function, pack)
    edit.erase_unused(module)


def check(function: func.FuncOp, pack: linalg.PackOp) -> None:
    if pack.source not in list(function.arguments) or len(list(pack.source.uses)) != 1:
        raise IRError(pack, "must be the only use of an argument of its kernel")
    tiles = list(pack.static_inner_tiles)
    if len(tiles) != pack.source.type.rank or min(tiles, default=1) < 1:
        raise IRError(pack, "must have a static tile for every axis")
    if pack.padding_value is not None and not edit.is_zero(pack.padding_value):
        raise IRError(pack, "must pad with zero")


def pack_argument(
    call: flow.DispatchOp,
    number: int,
    pack: linalg.PackOp,
    packed: dict[tuple[ir.Value, ir.Operation], Packed],
) -> Packed:
    constant = views.views_of(call.arguments[number])[0].base
    if not constants.is_constant(constant):
        with ir.InsertionPoint(call), call.location:
            return pack_on_host(call.arguments[number], pack), False
    key = constant, pack.operation
    if key not in packed:
        bits = constants.read_bits(constant).reshape(pack.source.type.shape)
        element = constant.type.element_type
        inner = list(pack.inner_dims_pos)
        outer = list(pack.outer_dims_perm or range(bits.ndim))
        tile = [pack.static_inner_tiles[inner.index(axis)] for axis in range(bits.ndim)]
        weight = partial(evaluate, bits, tile, outer, inner)
        with ir.InsertionPoint(constant.owner), constant.owner.location:
            built = constants.build_lazily(pack.result.type.shape, element, weight)
        packed[key] = built, is_finite(bits, element)
    return packed[key]


def is_finite(bits: np.ndarray, element: ir.Type) -> bool:
    mask = EXPONENTS.get(str(element))
    slabs = np.nditer(bits, ["external_loop", "buffered"], buffersize=SLAB)
    return mask is not None and all(np.bitwise_and(slab, mask).max() < mask for slab in slabs)


def evaluate(
    bits: np.ndarray, tile: Sequence[int], outer: Sequence[int], inner: Sequence[int]
) -> Iterator[np.ndarray]:
    """What a pack that tiles every axis makes of `bits`, in slabs along its first long axis."""
    if not bits.ndim:
        yield bits
        return
    first = next((axis for axis in outer if bits.shape[axis] > tile[axis]), outer[0])
    step = tile[first] * max(SLAB * bits.shape[first] // (bits.size * tile[first]), 1)
    for slab in np.split(bits, range(step, bits.shape[first], step), first):
        padding = [(0, -extent % size) for extent, size in zip(slab.shape, tile)]
        padded = np.pad(slab, padding) if np.any(padding) else slab
        split = padded.reshape(
            [n for extent, size in zip(padded.shape, tile) for n in (extent // size, size)]
        )
        yield split.transpose([2 * axis for axis in outer] + [2 * axis + 1 for axis in inner])


def pack_on_host(weights: ir.Value, pack: linalg.PackOp) -> ir.Value:
    """A pad and a transpose. IREE would unroll a whole tile of a `linalg.pack`."""
    shape, inner = weights.type.shape, list(pack.inner_dims_pos)
    outer = list(pack.outer_dims_perm or range(len(shape)))
    tile = [pack.static_inner_tiles[inner.index(axis)] for axis in range(len(shape))]
    rounding = [-extent % size for extent, size in zip(shape, tile)]
    zero = edit.zero(weights.type.element_type)
    padded = pads.build_pad(
        weights, dma.Padding([0] * len(shape), rounding, dma.Mode.CONSTANT, zero)
    )
    split = [n for extent, size in zip(padded.type.shape, tile) for n in (extent // size, size)]
    order = [2 * axis for axis in outer] + [2 * axis + 1 for axis in inner]
    return views.build_transpose(views.build_reshape(padded, split), order)


def retype(function: func.FuncOp, pack: linalg.PackOp) -> None:
    argument = pack.source
    argument.set_type(pack.result.type)
    edit.replace(pack, argument)
    signature = ir.FunctionType.get([a.type for a in function.arguments], function.type.results)
    function.attributes["function_type"] = ir.TypeAttr.get(signature)
