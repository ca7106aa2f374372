"""Lowers ONNX's Pad, which crops before it pads and may wrap round its input many times."""

from collections.abc import Sequence

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, tensor

from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.frontends import torch_pads
from padc.frontends import torch_values as values
from padc.passes.support import constants, edit, index, maps, views
from padc.passes.support.index import Int


def capture(module: ir.Module) -> None:
    """Rewrite each pad whose amounts are constants or inputs. IREE folds those in between."""
    for op in edit.find_named(module.operation, "torch.operator"):
        if values.name_of(op) != "onnx.Pad" or len(op.operands) < 2:
            continue
        given = [None if values.is_none(value) else value for value in op.operands]
        x, amounts, fill, axes = given + [None] * (4 - len(given))
        controls = [value for value in (amounts, axes) if value is not None]
        direct = all(isinstance(v, ir.BlockArgument) or values.literal(v) for v in controls)
        if direct and all(map(values.is_static, [x, *controls])):
            with ir.InsertionPoint(op), op.location:
                values.replace(op, lower(op, values.to_builtin(x), amounts, fill, axes))


def lower(
    op: ir.OpView, x: ir.Value, amounts: ir.Value, fill: ir.Value | None, axes: ir.Value | None
) -> ir.Value:
    spelling, shape = values.onnx_attribute(op, "mode", "constant"), x.type.shape
    if spelling not in torch_pads.SPELLINGS:
        raise IRError(op, f"has the unknown mode {spelling!r}")
    mode, numbers = torch_pads.SPELLINGS[spelling], integers(amounts)
    listed = list(map(Int.of, range(len(shape)))) if axes is None else integers(axes)
    if len(numbers) != 2 * len(listed):
        raise IRError(op, f"has {len(numbers)} amounts for {len(listed)} axes")
    low, high = (by_axis(side, listed, len(shape)) for side in (numbers, numbers[len(listed) :]))
    value = edit.zero(x.type.element_type) if fill is None else scalar(fill)
    if all(n.variable is None for n in low + high):
        before, after = ([n.offset for n in side] for side in (low, high))
        if min(map(sum, zip(before, shape, after))) < 0:
            raise IRError(op, f"cannot pad {shape} by {before} and {after}")
        if mode == dma.Mode.CONSTANT:
            return torch_pads.pad(x, before, after, mode, value)
        if all(folds_once(*sizes, mode) for sizes in zip(before, shape, after)):
            grown = torch_pads.positive(before), torch_pads.positive(after)
            return torch_pads.pad(torch_pads.crop(x, before, after), *grown, mode)
    return gather(x, low, high, mode, value, values.builtin_type(op.result))


def folds_once(low: int, extent: int, high: int, mode: dma.Mode) -> bool:
    """Whether `dma.pad` takes these amounts."""
    kept = extent + min(low, 0) + min(high, 0)
    most = kept - (mode == dma.Mode.REFLECT)
    return kept > 0 and (mode == dma.Mode.REPLICATE or max(low, high) <= most)


def gather(
    x: ir.Value,
    low: Sequence[Int],
    high: Sequence[Int],
    mode: dma.Mode,
    fill: ir.Value,
    declared: ir.RankedTensorType | None,
) -> ir.Value:
    """Any pad at all. Whatever the amounts turn out to be, it reads only cells of `x`."""
    shape = x.type.shape
    sizes = [at_least(a + n + b, 0).mixed for a, n, b in zip(low, shape, high)]
    for axis, size in enumerate(declared.shape if declared else ()):
        sizes[axis] = sizes[axis] if size == dma.DYNAMIC else size

    def cell(at: list[Int]) -> ir.Value:
        inner = [i - n for i, n in zip(at, low)]
        folded = [fold(*axis, mode) for axis in zip(inner, low, shape, high)]
        read = tensor.extract(x, [clamp(i, 0, n - 1).value for i, n in zip(folded, shape)])
        if mode.reads_source:
            return read
        inside = index.all_of(*(c for i, n in zip(inner, shape) for c in (i >= 0, i < n)))
        return arith.select(index.as_value(inside), read, fill)

    return maps.tabulate(sizes, x.type.element_type, cell)


def fold(at: Int, low: Int, extent: int, high: Int, mode: dma.Mode) -> Int:
    """The source cell that shows at source coordinate `at`."""
    first = at_least(low * -1, 0)
    kept = at_least(Int.of(extent) - first - at_least(high * -1, 0), 1)
    if mode == dma.Mode.CIRCULAR:
        return first + modulo(at - first, kept)
    if mode == dma.Mode.REFLECT:
        period = (kept - 1) * 2
        phase = modulo(at - first, at_least(period, 1))
        return first + index.choose(phase < kept, phase, period - phase)
    return clamp(at, first, first + kept - 1)


def modulo(number: Int, by: Int) -> Int:
    remainder = Int.of(arith.remsi(number.value, by.value))
    return index.choose(remainder < 0, remainder + by, remainder)


def at_least(number: Int, least: Int | int) -> Int:
    return index.choose(number < least, Int.of(least), number)


def clamp(number: Int, least: Int | int, most: Int | int) -> Int:
    return at_least(index.choose(number < most, number, Int.of(most)), least)


def by_axis(amounts: Sequence[Int], axes: Sequence[Int], rank: int) -> list[Int]:
    """An amount for each axis, from those for the listed `axes`."""
    result = [Int()] * rank
    for amount, listed in zip(amounts, axes):
        named = index.choose(listed < 0, listed + rank, listed)
        for axis in range(rank):
            is_named = index.all_of(named >= axis, named < axis + 1)
            result[axis] = index.choose(is_named, amount, result[axis])
    return result


def integers(vector: ir.Value) -> list[Int]:
    if values.literal(vector):
        return [Int.of(int(number)) for number in cells_of(vector)]
    cells = values.to_builtin(vector)
    return [Int.of(tensor.extract(cells, [index.constant(n)])) for n in range(cells.type.shape[0])]


def scalar(value: ir.Value) -> ir.Value:
    element = values.builtin_type(value).element_type
    if not values.literal(value):
        return tensor.extract(views.build_reshape(values.to_builtin(value), []), [])
    bits = int(cells_of(value)[0])
    if isinstance(element, ir.IntegerType):
        return arith.constant(element, bits)
    name = "bfloat16" if isinstance(element, ir.BF16Type) else f"float{element.width}"
    return arith.constant(element, float(np.array(bits, f"i{element.width // 8}").view(name)))


def cells_of(value: ir.Value) -> np.ndarray:
    """The cells of a literal, as integers of their width."""
    cells = values.literal(value)
    if isinstance(cells, ir.DenseIntElementsAttr):
        return np.array(list(cells))
    constant = arith.ConstantOp(cells.type, cells)
    bits = constants.read_bits(constant.result)
    edit.erase(constant)
    return bits.ravel()
