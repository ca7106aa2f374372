"""A tensor with NumPy's operators, and the `linalg.generic` that computes its elements."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from math import inf, prod
from typing import Any, TypeAlias

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, flow, linalg, tensor, util

from padc.dialects.dma import DYNAMIC
from padc.frontends.primitives import scalar
from padc.frontends.primitives.dtypes import BOOL, FLOAT32, Unsupported, dtype_of, element_type
from padc.frontends.primitives.scalar import NotConstant, Number, OpenSize, Scalar
from padc.passes.support import constants, edit, index, maps

# A size that is known only when the model runs is an int64 scalar. Two such sizes are known to be
# the same if they compare equal.
Size: TypeAlias = int | Scalar
Shape: TypeAlias = Sequence[Size]

# The most elements that folding makes from fewer: by a broadcast, and from coordinates.
BROADCAST_ELEMENTS, TABULATED_ELEMENTS = 1 << 10, 1 << 16


def operator_method(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    return lambda *operands: map_elements(function, *(operands[::-1] if reflected else operands))


class Tensor:
    """A tensor of the program, or a constant whose elements are `known`.

    Operators broadcast as in NumPy, but do not promote types. As for any object, `==` is identity.
    """

    __array_ufunc__ = None  # A NumPy number on the left then leaves the operator to this class.

    def __init__(self, contents: ir.Value | np.ndarray, dtype: np.dtype, shape: Shape) -> None:
        self.known = contents if isinstance(contents, np.ndarray) else None
        self._value = None if isinstance(contents, np.ndarray) else contents
        self.dtype, self.shape = np.dtype(dtype), settled(shape)

    @staticmethod
    def of(value: ir.Value, dtype: Any = None) -> "Tensor":
        """Wrap a ranked tensor of the IR. Its integers are signed, unless `dtype` says not."""
        shape = [
            OpenSize.new(tensor.dim(value, index.constant(axis))) if size == DYNAMIC else size
            for axis, size in enumerate(value.type.shape)
        ]
        dtype = dtype_of(value.type.element_type) if dtype is None else dtype
        return constant(np.empty(shape, dtype)) if is_empty(shape) else Tensor(value, dtype, shape)

    @property
    def value(self) -> ir.Value:
        """The SSA value. A constant gets one at the start of the function, when first asked."""
        if self._value is None:
            assert self.known is not None
            with ir.InsertionPoint.at_block_begin(function_body()):
                self._value = build_constant(self.known)
        return self._value

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return volume(self.shape)

    @property
    def uniform(self) -> Scalar | None:
        """The one value of a constant that stores no other."""
        if self.known is None or not is_splat(self.known):
            return None
        return Scalar(np.asarray(self.known.flat[0]))

    def with_shape(self, shape: Shape) -> "Tensor":
        """The same tensor, under other names for its sizes. The caller knows them to be equal."""
        if settled(shape) == self.shape:
            return self
        return Tensor(edit.cast_to(self.value, tensor_type(shape, self.dtype)), self.dtype, shape)

    def astype(self, dtype: Any) -> "Tensor":
        return self if self.dtype == dtype else map_elements(lambda x: x.astype(dtype), self)

    def read(self, *at: Size) -> Scalar:
        """One element: in the function of `tabulate`, or on the host.

        An index that follows the model's inputs is bounded after the import, as in a lookup. Any
        other must lie within its axis.
        """
        if (uniform := self.uniform) is not None and all(isinstance(i, int) for i in at):
            return uniform
        coordinates = [Scalar.of(i) for i in at]
        places = [i.known for i in coordinates if i.known is not None]
        if self.known is not None and len(places) == len(at):
            inside = all(((i >= 0) & (i < n)).all() for i, n in zip(places, self.known.shape))
            if inside:
                return Scalar(np.asarray(self.known[tuple(places)]))
        return Scalar(tensor.extract(self.value, [i.index for i in coordinates]), self.dtype)

    def __repr__(self) -> str:
        return f"{self.dtype}{show(self.shape)}"

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value: test it against None")

    __add__, __radd__ = operator_method(operator.add), operator_method(operator.add, True)
    __sub__, __rsub__ = operator_method(operator.sub), operator_method(operator.sub, True)
    __mul__, __rmul__ = operator_method(operator.mul), operator_method(operator.mul, True)
    __truediv__ = operator_method(operator.truediv)
    __rtruediv__ = operator_method(operator.truediv, True)
    __floordiv__, __mod__ = operator_method(operator.floordiv), operator_method(operator.mod)
    __and__, __or__ = operator_method(operator.and_), operator_method(operator.or_)
    __xor__, __invert__ = operator_method(operator.xor), operator_method(operator.invert)
    __lt__, __le__ = operator_method(operator.lt), operator_method(operator.le)
    __gt__, __ge__ = operator_method(operator.gt), operator_method(operator.ge)
    __neg__ = operator_method(operator.neg)


def settled(sizes: Shape) -> tuple[Size, ...]:
    """`sizes`, with a number for each whose symbols have cancelled."""
    return tuple(
        int(n.known) if isinstance(n, Scalar) and n.known is not None else n for n in sizes
    )


def bounds_of(size: Size) -> tuple[Any, Any]:
    """The least and the greatest value that `size` may have. Either may be infinite."""
    (size,) = settled([size])
    if isinstance(size, OpenSize):
        return size.polynomial.bounds()
    return (-inf, inf) if isinstance(size, Scalar) else (size, size)


def show(shape: Shape) -> str:
    return f"[{', '.join(str(size) if isinstance(size, int) else '?' for size in shape)}]"


def volume(shape: Shape) -> Size:
    shape = settled(shape)
    static = prod(size for size in shape if isinstance(size, int))
    dynamic = [size for size in shape if isinstance(size, Scalar)]
    return functools.reduce(operator.mul, dynamic, static) if static else 0


def is_static(shape: Shape) -> bool:
    return all(isinstance(size, int) for size in shape)


def is_empty(shape: Shape) -> bool:
    """Whether `shape` is static, and holds no element."""
    return is_static(shape) and 0 in shape


def is_splat(array: np.ndarray) -> bool:
    return array.size > 0 and all(n == 1 or not step for n, step in zip(array.shape, array.strides))


def mixed(sizes: Shape) -> list[int | ir.Value]:
    """Sizes or offsets, as the builders of the tensor dialect take them."""
    return [size.index if isinstance(size, Scalar) else int(size) for size in settled(sizes)]


def tensor_type(shape: Shape, dtype: np.dtype) -> ir.RankedTensorType:
    sizes = [DYNAMIC if isinstance(size, Scalar) else size for size in settled(shape)]
    return ir.RankedTensorType.get(sizes, element_type(dtype))


def empty(shape: Shape, dtype: np.dtype) -> ir.Value:
    return tensor.empty(mixed(shape), element_type(dtype))


def constant(elements: Any, dtype: Any = None) -> Tensor:
    array = np.asarray(elements, dtype)
    return Tensor(array, array.dtype, array.shape)


def full(shape: Shape, element: Scalar | Number, dtype: Any = None) -> Tensor:
    shape = settled(shape)
    element = Scalar.of(element, None if dtype is None else np.dtype(dtype))
    element = element if dtype is None else element.astype(dtype)
    if element.known is not None and is_static(shape):
        return constant(np.broadcast_to(element.known, shape))  # type: ignore[arg-type]
    return Tensor(filled(shape, element), element.dtype, shape)


def filled(shape: Shape, element: Scalar) -> ir.Value:
    """A `linalg.fill`, which is how an accumulator starts."""
    return linalg.fill(element.value, outs=[empty(shape, element.dtype)])


def stored(x: Tensor) -> Tensor:
    """`x`, which IREE then writes to memory, and does not compute where it is used."""
    opaque = util.OptimizationBarrierOp([x.value.type], [x.value]).result
    sizes = [size.index for size in x.shape if isinstance(size, Scalar)]
    return Tensor(flow.tensor_tie_shape(opaque, sizes), x.dtype, x.shape)


def function_body() -> ir.Block:
    op = ir.InsertionPoint.current.block.owner.operation
    while op.name not in ("func.func", "util.func"):
        op = op.parent
    return op.regions[0].blocks[0]


def build_constant(array: np.ndarray) -> ir.Value:
    kind = tensor_type(array.shape, array.dtype)
    if not array.size:
        return empty(array.shape, array.dtype)
    if is_splat(array) and array.dtype.kind != "c":
        element = scalar.attribute(np.asarray(array.flat[0]))
        return arith.ConstantOp(kind, ir.DenseElementsAttr.get_splat(kind, element)).result
    if array.dtype == BOOL:  # IREE cannot store a resource of i1.
        as_bytes = Tensor(build_constant(array.astype(np.int8)), np.dtype(np.int8), array.shape)
        return as_bytes.astype(BOOL).value
    bits = array if array.dtype.kind == "c" else array.view(f"i{array.itemsize}")
    return constants.build_constant(bits, kind.element_type)


def broadcast_shapes(*shapes: Shape) -> tuple[Size, ...]:
    """A dynamic size is not broadcast: a check at run time holds it to the size that it meets."""
    rank = max(map(len, shapes), default=0)
    result: list[Any] = []
    for sizes in zip(*([*[1] * (rank - len(shape)), *settled(shape)] for shape in shapes)):
        static = {size for size in sizes if isinstance(size, int) and size != 1}
        dynamic = [size for size in sizes if isinstance(size, Scalar)]
        if len(static) > 1:
            raise Unsupported(f"the shapes {' and '.join(map(show, shapes))} do not broadcast")
        result.append([*static, *sorted(dynamic, key=seniority), 1][0])
    return tuple(result)


def seniority(size: Scalar) -> float:
    """Of sizes that must be equal, that of the earliest symbols stands for all."""
    return max(s.number for s in size.polynomial.symbols) if isinstance(size, OpenSize) else inf


def broadcast_access(x: Tensor, shape: Shape) -> maps.Access:
    """How the loops over `shape` read `x`."""
    loops = range(len(shape) - x.ndim, len(shape))
    axes = [{} if n == 1 and shape[loop] != 1 else {loop: 1} for n, loop in zip(x.shape, loops)]
    return x.value, axes


def map_elements(function: Callable[..., Any], *operands: Any) -> Tensor:
    """`function` on the elements of the operands, which broadcast. Only tensors are mapped over."""
    shape = broadcast_shapes(*(x.shape for x in operands if isinstance(x, Tensor)))
    return compute(shape, function, operands, indexed=False)


def tabulate(shape: Shape, function: Callable[..., Any], *operands: Any) -> Tensor:
    """The tensor of `function(coordinates, *elements)`. The operands broadcast to `shape`."""
    return compute(shape, function, operands, indexed=True)


def elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lift a function of scalars to tensors. From Python numbers alone it gives a Python number."""

    @functools.wraps(function)
    def lifted(*operands: Any) -> Any:
        if any(isinstance(x, Tensor) for x in operands):
            return map_elements(function, *operands)
        result = function(*operands)
        is_plain = not any(isinstance(x, Scalar) for x in operands)
        return result.known.item() if is_plain else result

    return lifted


def compute(
    shape: Shape, function: Callable[..., Any], operands: Sequence[Any], indexed: bool
) -> Tensor:
    shape = settled(shape)
    if (folded := fold(shape, function, operands, indexed)) is not None:
        return folded
    tensors = [x for x in operands if isinstance(x, Tensor)]
    is_stored = {x: x.uniform is None for x in tensors}
    in_memory = [x for x in is_stored if is_stored[x]]
    dtypes = []

    def body(*arguments: ir.Value) -> ir.Value:
        elements = {x: Scalar(argument, x.dtype) for x, argument in zip(in_memory, arguments)}
        given = [elements.get(x, x.uniform) if isinstance(x, Tensor) else x for x in operands]
        if indexed:
            given.insert(0, [Scalar(linalg.IndexOp(axis).result) for axis in range(len(shape))])
        result = Scalar.of(function(*given))
        dtypes.append(result.dtype)
        return result.value

    # The body decides the result's type, so the output has a stand-in until it is built.
    loops, output = range(len(shape)), empty(shape, FLOAT32)
    inputs = [broadcast_access(x, shape) for x in in_memory]
    op = maps.generic(loops, inputs, (output, maps.identity(loops)), body)
    kind = tensor_type(shape, dtypes[0])
    output.set_type(kind)
    op.result.set_type(kind)
    op.regions[0].blocks[0].arguments[len(in_memory)].set_type(kind.element_type)
    if is_empty(shape):
        edit.erase(op)
        return constant(np.empty(shape, dtypes[0]))  # type: ignore[arg-type]
    return Tensor(op.result, dtypes[0], shape)


def fold(
    shape: Any, function: Callable[..., Any], operands: Sequence[Any], indexed: bool
) -> Tensor | None:
    """The result as a constant, if the operands are constants and it is not much larger."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if not is_static(shape) or any(x.known is None or x.dtype.kind == "c" for x in tensors):
        return None
    given_elements = sum(
        prod(x.known.shape) for x in tensors if x.known is not None and x.uniform is None
    )
    is_uniform = not indexed and not given_elements
    most = max(given_elements, TABULATED_ELEMENTS if indexed else BROADCAST_ELEMENTS)
    reads_fp8 = any(x.dtype.name.startswith("float8") for x in tensors)  # Kernels read it as it is.
    if not is_uniform and (prod(shape) > most or reads_fp8):
        return None

    def elements(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        return Scalar(x.known) if x.uniform is None and x.known is not None else x.uniform

    given = list(map(elements, operands))
    if indexed:
        given.insert(0, list(map(Scalar, np.indices(shape, sparse=True))))
    with contextlib.suppress(NotConstant), scratch_block():
        result = Scalar.of(function(*given)).known
        return None if result is None else constant(np.broadcast_to(result, shape))
    return None


@contextlib.contextmanager
def scratch_block() -> Iterator[None]:
    """Whatever is built in here is dropped."""
    holder = ir.Operation.create("scf.execute_region", regions=1)
    try:
        with ir.InsertionPoint(holder.regions[0].blocks.append()):
            yield
    finally:
        edit.erase(holder)
