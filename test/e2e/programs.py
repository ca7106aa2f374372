"""MLIR programs that carry their own answer: each op is written as text and computed in NumPy.

One program holds many cases, so that they share a compilation.
"""

import re
import subprocess
import sys
from dataclasses import dataclass
from itertools import count

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional as F

import padc
from padc import api
from padc.support.check import TOLERANCES

TARGETS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
DTYPES = {
    "i1": np.bool_,
    "index": np.int64,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E5M2": ml_dtypes.float8_e5m2,
    "bf16": ml_dtypes.bfloat16,
    "complex<f32>": np.complex64,
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
}
ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "maximum": np.maximum}


@dataclass
class Value:
    name: str
    cells: np.ndarray
    element: str
    dynamic: bool = False  # whether its type hides its sizes
    scalar: bool = False

    @property
    def shape(self):
        return self.cells.shape

    @property
    def wide(self):
        return self.cells.astype(np.float64 if "f" in self.element else np.int64)

    @property
    def type(self):
        sizes = "".join(f"{'?' if self.dynamic else size}x" for size in self.shape)
        return self.element if self.scalar else f"tensor<{sizes}{self.element}>"


def listed(items):
    return ", ".join(map(str, items))


def names(values):
    return listed(value.name for value in values)


def types(values):
    return listed(value.type for value in values)


def amount(n):
    return int(n.cells) if isinstance(n, Value) else n


def padded(cells, low, high, fill, interior=None):
    """A constant pad, which crops where an amount is negative."""
    steps = [n + 1 for n in interior or [0] * cells.ndim]
    spread = [max((n - 1) * step + 1, 0) for n, step in zip(cells.shape, steps)]
    sides = list(zip(low, spread, high))
    result = np.full([max(a, 0) + n + max(b, 0) for a, n, b in sides], fill, cells.dtype)
    result[tuple(slice(max(a, 0), max(a, 0) + n, s) for (a, n, _), s in zip(sides, steps))] = cells
    return result[tuple(slice(max(-a, 0), max(-a, 0) + a + n + b) for a, n, b in sides)]


def shown(extent, low, high, mode):
    """The source cell that torch's pad shows at each place of an axis."""
    cells = torch.arange(extent, dtype=torch.float64)[None, None]
    return F.pad(cells, (low, high), mode)[0, 0].long().numpy()


def windows(image, image_axes, taps, output, strides, dilations):
    """`image` with a last axis for each of `taps`, and those axes' names. Taps are capitals."""
    for (axis, size), stride, dilation in zip(taps.items(), strides, dilations):
        at = image_axes.index(axis)
        places = np.arange(output[axis])[:, None] * stride + np.arange(size) * dilation
        image = np.moveaxis(np.take(image, places, at), at + 1, -1)
    return image, image_axes + "".join(taps).upper()


class Program:
    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.numbers = count()
        self.arguments, self.lines, self.results = [], [], {}
        self.unspecified = {}  # by result: the cells that may hold anything

    def value(self, cells, element, **kind):
        cells = np.asarray(cells).astype(DTYPES[element])
        return Value(f"%v{next(self.numbers)}", cells, element, **kind)

    def emit(self, text, cells, element, **kind):
        """An op whose result holds `cells`. In `text`, `$T` is that result's type."""
        result = self.value(cells, element, **kind)
        self.lines.append(f"{result.name} = {text.replace('$T', result.type)}")
        return result

    def draw(self, shape, element):
        """Small integers, so that sums are exact in any order and a wrong cell always shows."""
        cells = self.random.integers(*((0, 2) if element == "i1" else (-3, 4)), shape)
        return cells + 1j * self.random.integers(-3, 4, shape) if "complex" in element else cells

    def given(self, cells, element="f32", **kind):
        self.arguments.append(self.value(cells, element, **kind))
        return self.arguments[-1]

    def input(self, shape, element="f32", **kind):
        return self.given(self.draw(shape, element), element, **kind)

    def weights(self, shape, element="f32"):
        cells = self.draw(shape, element).astype(DTYPES[element])
        return self.emit(f'arith.constant dense<"0x{cells.tobytes().hex()}"> : $T', cells, element)

    def constant(self, number, element="f32"):
        if "complex" in element:
            text = f"complex.constant [{float(number)} : f32, 0.0 : f32]"
        elif "f" in element and np.isinf(number):
            bits = np.array([number], DTYPES[element])
            text = f"arith.constant 0x{bits.tobytes()[::-1].hex().upper()}"
        else:
            text = f"arith.constant {float(number) if 'f' in element else int(number)}"
        return self.emit(f"{text} : $T", number, element, scalar=True)

    def empty(self, shape, element, dynamic=False):
        sizes = [self.constant(size, "index") for size in shape if dynamic]
        text = f"tensor.empty({names(sizes)}) : $T"
        return self.emit(text, np.zeros(shape), element, dynamic=dynamic)

    def fill(self, shape, value, dynamic=False):
        out = self.empty(shape, value.element, dynamic)
        text = f"linalg.fill ins({value.name} : {value.type}) outs({out.name} : $T) -> $T"
        return self.emit(text, np.full(shape, value.cells), value.element, dynamic=dynamic)

    def pad(self, x, low, high, fill=0, *, nofold=False):
        """`tensor.pad`, or `dma.pad` to crop. Amounts may be values; a fill of None is poison."""
        if fill is None:
            fill = self.emit("ub.poison : $T", 0, x.element, scalar=True)
        elif not isinstance(fill, Value):
            fill = self.constant(fill, x.element)
        before, after = (listed(getattr(n, "name", n) for n in side) for side in (low, high))
        indices = listed(f"%i{axis}: index" for axis in range(len(low)))
        text = f"""tensor.pad {x.name} {"nofold" * nofold} low[{before}] high[{after}] {{
            ^bb0({indices}): tensor.yield {fill.name} : {x.element} }} : {x.type} to $T"""
        cells = padded(x.cells, list(map(amount, low)), list(map(amount, high)), fill.cells)
        if any(not isinstance(n, Value) and n < 0 for n in [*low, *high]):
            return self.dma("pad", x, cells, "constant", fill, low=low, high=high)
        dynamic = x.dynamic or any(isinstance(n, Value) for n in [*low, *high])
        return self.emit(text, cells, x.element, dynamic=dynamic)

    def dma(self, op, x, cells, mode, *fill, **lists):
        attributes = listed(f"{name} = array<i64: {listed(n)}>" for name, n in lists.items())
        text = f'({names([x, *fill])}) {{mode = "{mode}", {attributes}}} : ({types([x, *fill])})'
        if op != "start_tensor_copy":
            return self.emit(f'"dma.{op}"{text} -> $T', cells, x.element, dynamic=x.dynamic)
        start = self.value(cells, x.element, dynamic=x.dynamic)
        self.lines.append(f'{start.name}:2 = "dma.{op}"{text} -> ({start.type}, !dma.token)')
        wait = f"""\"dma.wait_for_tensor_copy"({start.name}#0, {start.name}#1, {x.name})
            : ($T, !dma.token, {x.type}) -> $T"""
        return self.emit(wait, cells, x.element, dynamic=x.dynamic)

    def fold(self, x, low, high, mode, op="pad"):
        """A pad that is filled from its source."""
        cells = x.cells[np.ix_(*(shown(*axis, mode) for axis in zip(x.shape, low, high)))]
        return self.dma(op, x, cells, mode, low=low, high=high)

    def spread(self, x, low, high, interior, fill=0):
        fill = self.constant(fill, x.element)
        cells = padded(x.cells, low, high, fill.cells, interior)
        return self.dma("pad", x, cells, "constant", fill, low=low, high=high, interior=interior)

    def unpad(self, x, low, high, mode):
        shape = [size - a - b for size, a, b in zip(x.shape, low, high)]
        cells = np.zeros(shape, x.wide.dtype)
        np.add.at(cells, np.ix_(*(shown(*axis, mode) for axis in zip(shape, low, high))), x.wide)
        return self.dma("unpad", x, cells, mode, low=low, high=high)

    def slice(self, x, offsets, sizes, strides):
        box = zip(map(amount, offsets), sizes, strides)
        cells = x.cells[tuple(slice(first, first + n * step, step) for first, n, step in box)]
        at = listed(getattr(n, "name", n) for n in offsets)
        text = f"tensor.extract_slice {x.name}[{at}] {list(sizes)} {list(strides)} : {x.type} to $T"
        return self.emit(text, cells, x.element)

    def transpose(self, x, order):
        cells, order = x.cells.transpose(order), list(map(int, order))
        out = self.empty(cells.shape, x.element)
        text = f"linalg.transpose ins({x.name} : {x.type}) outs({out.name} : $T)"
        return self.emit(f"{text} permutation = {order}", cells, x.element)

    def reshape(self, x, shape):
        shape = list(map(int, shape))
        if x.cells.ndim > 1:
            text = f"tensor.collapse_shape {x.name} [{list(range(x.cells.ndim))}]"
            x = self.emit(f"{text} : {x.type} into $T", x.cells.ravel(), x.element)
        if len(shape) == 1:
            return x
        text = f"tensor.expand_shape {x.name} [{list(range(len(shape)))}] output_shape {shape}"
        return self.emit(f"{text} : {x.type} into $T", x.cells.reshape(shape), x.element)

    def broadcast(self, x, shape, added):
        out, added = self.empty(shape, x.element), list(map(int, added))
        text = f"linalg.broadcast ins({x.name} : {x.type}) outs({out.name} : $T)"
        cells = np.broadcast_to(np.expand_dims(x.cells, added), shape)
        return self.emit(f"{text} dimensions = {added}", cells, x.element)

    def generic(self, loops, inputs, out, body, cells):
        """`inputs` and `out` pair a value with its map's results. `body` makes `%y` of `%a`.."""
        operands = [*inputs, out]
        maps = listed(f"affine_map<({listed(loops)}) -> ({listed(axes)})>" for _, axes in operands)
        kinds = listed('"parallel"' if loop in out[1] else '"reduction"' for loop in loops)
        given = [value for value, _ in inputs]
        arguments = listed(f"%{n}: {value.element}" for n, (value, _) in zip("abcdef", operands))
        text = f"""linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}
            ins({names(given)} : {types(given)}) outs({out[0].name} : $T) {{
            ^bb0({arguments}): {body}
            linalg.yield %y : {out[0].element} }} -> $T"""
        return self.emit(text, cells, out[0].element)

    def map(self, body, cells, element, *inputs):
        """An elementwise op. As in NumPy, an input of lower rank runs along the last axes."""
        loops = [f"d{axis}" for axis in range(np.ndim(cells))]
        accesses = [(x, loops[len(loops) - x.cells.ndim :]) for x in inputs]
        out = self.empty(np.shape(cells), element), loops
        return self.generic(loops, accesses, out, body, cells)

    def combine(self, op, a, b):
        body = f"%y = arith.{op}{'f' if 'f' in a.element else 'i'} %a, %b : {a.element}"
        return self.map(body, ARITHMETIC[op](a.wide, b.wide), a.element, a, b)

    def cast(self, x, op, element):
        return self.map(f"%y = arith.{op} %a : {x.element} to {element}", x.wide, element, x)

    def named(self, op, inputs, out, cells, attributes=""):
        text = f"linalg.{op} {attributes} ins({names(inputs)} : {types(inputs)})"
        text += f" outs({out.name} : $T) -> $T"
        return self.emit(text, cells, out.element, dynamic=out.dynamic)

    def zeros(self, shape, element, dynamic=False):
        return self.fill(shape, self.constant(0, element), dynamic)

    def matmul(self, a, b, element=None):
        out = self.zeros((a.shape[0], b.shape[1]), element or a.element)
        return self.named("matmul", [a, b], out, a.wide @ b.wide)

    def convolve(self, op, axes, x, w, strides=None, dilations=None, *, into=None, shifts=()):
        """A named convolution or pooling. `axes` is like "nhwc,hwcf->nhwf".

        `into` makes the initial value from its shape, and `shifts` are the zero points.
        """
        image_axes, filter_axes, out_axes = re.split(",|->", axes)
        taps = {axis: size for axis, size in zip(filter_axes, w.shape) if axis in "dhw"}
        attributes = listed(
            f"{name} = dense<{list(steps)}> : tensor<{len(steps)}xi64>"
            for name, steps in (("strides", strides), ("dilations", dilations))
            if steps
        )
        strides, dilations = (steps or [1] * len(taps) for steps in (strides, dilations))
        sizes = dict(zip(filter_axes, w.shape)) | dict(zip(image_axes, x.shape))
        for (axis, size), stride, dilation in zip(taps.items(), strides, dilations):
            sizes[axis] = (sizes[axis] - (size - 1) * dilation - 1) // stride + 1
        shape = [sizes[axis] for axis in out_axes]
        out = into(shape) if into else self.zeros(shape, x.element, x.dynamic)
        image, weights = (v.wide - amount(n) for v, n in zip((x, w), shifts or (0, 0)))
        if "unsigned" in op:
            image = image.astype(np.uint32)
        image, image_axes = windows(image, image_axes, taps, sizes, strides, dilations)
        if "max" in op or "min" in op:
            pick = np.maximum if "max" in op else np.minimum
            cells = pick.reduce(image, tuple(range(-len(taps), 0)))
            cells = pick(cells, out.cells.astype(image.dtype))
        else:
            filter_axes = "".join(axis.upper() if axis in taps else axis for axis in filter_axes)
            weights = np.ones_like(weights) if "pooling" in op else weights
            cells = out.wide + np.einsum(f"{image_axes},{filter_axes}->{out_axes}", image, weights)
        return self.named(op, [x, w, *shifts], out, cells, f"{{{attributes}}}")

    def conv2d(self, x, w, *steps, **options):
        return self.convolve("conv_2d_nhwc_hwcf", "nhwc,hwcf->nhwf", x, w, *steps, **options)

    def expect(self, case, value, unspecified=None):
        assert case not in self.results
        self.results[case], self.unspecified[case] = value, unspecified

    def write(self, folder, *passes):
        """Its file, or that of what `padc-opt` makes of it with `passes`."""
        results, path = self.results.values(), folder / "input.mlir"
        arguments = listed(f"{value.name}: {value.type}" for value in self.arguments)
        lines = [f"func.func @main({arguments}) -> ({types(results)}) {{", *self.lines]
        path.write_text("\n".join([*lines, f"return {names(results)} : {types(results)}", "}"]))
        if not passes:
            return path
        output = folder / "output.mlir"
        command = [sys.executable, "-m", "padc.tools.opt", *passes, path, "-o", output]
        subprocess.run(command, check=True)
        return output

    @property
    def inputs(self):
        return [value.cells for value in self.arguments]

    def check(self, path, target="cpu", *, specialised=True):
        """Run the file `path`, compare every result, and give the kinds of its kernels."""
        model = padc.compile(path, self.inputs if specialised else None, target)
        results = model(*self.inputs)
        self.compare(results if len(self.results) > 1 else [results])
        return [k.name.split("_")[1] if k.by == "padc" else "iree" for k in model.kernels]

    def check_by_iree(self, path):
        """Run it with open sizes and no kernel of padc's, as a target without those does."""
        results = api.compile_stock(path)(*self.inputs)
        self.compare(results if len(self.results) > 1 else [results])

    def compare(self, results):
        wrong = []
        for (case, value), actual in zip(self.results.items(), results, strict=True):
            assert (actual.shape, actual.dtype) == (value.shape, value.cells.dtype), case
            tolerance = TOLERANCES.get(actual.dtype.name, 0)
            a, b = (np.asarray(cells).astype(np.complex128) for cells in (actual, value.cells))
            close = np.isclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=True)
            if self.unspecified[case] is not None:
                close |= self.unspecified[case]
            wrong += [f"{case}: {np.sum(~close)} of {close.size} cells"] * (not close.all())
        assert not wrong, wrong

    def host_tensors(self, path):
        """The ops that would make a tensor outside the kernels; reshapes make none."""
        module = api.lower(path, self.inputs, until="form-kernels").module
        ops = list(module.body.operations)[-1].regions[0].blocks[0].operations
        free = r"arith\.|flow\.|func\.|tensor\.(\w+_shape|cast|from_elements)"
        return [op.operation.name for op in ops if not re.match(free, op.operation.name)]
