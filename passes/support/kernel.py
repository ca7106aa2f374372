"""A kernel as the cost models see it, and the marks that the passes leave on it.

A kernel is a function marked `padc.kernel`. With one product and one result it computes

    out[p.., g, k] = epilogue(reduce(image[p*S + r*D.., g, c], filter[g, k, r.., c]), inputs..)

A loop's name tells its `Role`, and a loop of extent 1 is absent. A pooling has no filter, and a
pad has no reduction either.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from math import gcd, prod
from typing import TypeVar

from iree.compiler import ir
from iree.compiler.dialects import arith, func, linalg

from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.dialects.kernel import STEP, ReverseOp, Role
from padc.passes.support import edit, kernel_form, maps, pads, shapes
from padc.passes.support.kernel_form import Gate
from padc.passes.support.kernel_form import is_contraction as is_contraction
from padc.passes.support.kernel_form import is_reduction as is_reduction
from padc.passes.support.kernel_form import loop_order as loop_order
from padc.passes.support.maps import Terms
from padc.passes.support.shapes import shape_of
from padc.passes.support.symbolic import Size, Symbolic

TF32 = "padc.tf32"  # on a module: the kinds of kernel that may round f32 operands to TF32
THREADS = "padc.threads"  # on a module: how many threads will share each kernel, if they are many
KERNEL = "padc.kernel"  # on a function: the kernel's kind
TILING = "padc.tiling"  # on a kernel: its `Tiling`
CONSTANT = "padc.constant"  # on a kernel: its filter is known at compile time
FINITE = "padc.finite"  # on a kernel: its packed filter has no NaN or infinity
ADJOINT = "padc.adjoint"  # on a tiled kernel: it had reversed taps
OPERAND = "padc.operand"  # on a tile, its copy or its buffer: a `Name`
PART = "padc.part"  # on a generic in a tiled kernel: its `Stage`
OFFSET = "padc.offset"  # on a ring or a buffer in L1: where it starts, in bytes
L1_BYTES = "padc.l1_bytes"  # on a kernel: how much of L1 it takes
# On a loop: its trips are independent, and shared by so many workers. If their number is open, 0
# gives each its own.
WORKERS = "padc.workers"
STEPS = "padc.steps"  # on a loop: each trip must see what all workers wrote in the one before
RESULTS = "padc.results"  # on a kernel on buffers: how many last arguments it writes, if not 1

MAP, REDUCE = "map", "reduce"  # the kinds of kernel for elementwise ops, and for plain reductions
ROWS = "rows"  # the kind of a map that reduces rows along the way, as a layer norm does
ATTENTION = "attention"  # the kind that is a `kernel.attention`, and so no `Kernel`

PANELS = "k0"  # in a tile product: the loop over the panels of a packed filter, outside `k`

Sizes = Mapping[str, int]
Op = TypeVar("Op", bound=ir.OpView)


class Name(StrEnum):
    """The tiles of a kernel."""

    IMAGE = "image"
    FILTER = "filter"
    EPILOGUE_INPUT = "side"  # a bias, a residual or the like. Stored tilings have this spelling.
    OUTPUT = "output"
    ACCUMULATOR = "accumulator"
    FACTOR_SUMS = "factor_sums"
    PROLOGUE = "prologue"  # never allocated: an element is computed where it is read
    TAPS = "taps"  # never read: it gives a pooling's taps their extents


def reduction_length(op: maps.Structured) -> int:
    """How many terms each result has, of a contraction whose filter is of static size."""
    return prod(extent for loop, extent in op.extents.items() if is_reduction(loop))


def fused_factors(op: maps.Structured) -> list[ir.Value] | None:
    """The two factors, if the body adds their product and each comes from its own operand."""
    total = edit.yielded(op.body).owner
    term = total.rhs.owner if isinstance(total, arith.AddFOp) else None
    if not isinstance(term, arith.MulFOp):
        return None
    by_source = {
        (factor.owner.in_ if isinstance(factor.owner, arith.ExtFOp) else factor): factor
        for factor in term.operands
    }
    sources = list(op.body.arguments)[:2]
    return [by_source[source] for source in sources] if set(by_source) == set(sources) else None


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def divisors(number: int) -> list[int]:
    return [n for n in range(1, min(number, 4096) + 1) if number % n == 0]


def is_weight_gradient(image_axes: Sequence[Terms], extents: Mapping[str, Size]) -> bool:
    """Whether a product's taps run over whole images, and its last pixel loop over their channels.

    The other pixel loops are then the taps of the weights, and its filter is a result's gradient.
    """
    pixels, taps = Role.PIXEL.among(extents), Role.TAP.among(extents)
    summed = [*Role.PHASE.among(extents), *filter(is_reduction, extents)]
    terms, weights = (shapes.likely(prod(extents[n] for n in x)) for x in (summed, pixels[:-1]))
    return bool(pixels and taps) and {pixels[-1]: 1} in image_axes and terms > weights


def footprint(terms: Terms, covered: Sizes) -> tuple[int, int]:
    """The size and stride of the smallest window of an axis that holds `covered` loop trips."""
    if len(terms) == 1:  # the usual axis, which the cost models ask about very often
        ((loop, scale),) = terms.items()
        trips = covered.get(loop, 1)
        return trips, scale if trips > 1 else 1
    stride = gcd(*(scale for loop, scale in terms.items() if covered.get(loop, 1) > 1)) or 1
    return (maps.span(terms, covered) - 1) // stride + 1, stride


@dataclass(frozen=True)
class Operand:
    """A tensor in main memory, and the loops that run along each axis of its padded form."""

    source: ir.Value
    axes: Sequence[Terms]
    padding: dma.Padding
    reversed_taps: Sequence[str] = ()  # They run from the far end of their axes.

    @cached_property
    def prologue(self) -> maps.Structured | None:
        """What computes `source` as it is read, from tensors in main memory."""
        return kernel_form.prologue_of(self.source)

    @property
    def stored_itemsize(self) -> int:
        """The bytes of an element in main memory, which is before any prologue."""
        stored = self.prologue.inputs[0][0] if self.prologue else self.source
        return edit.element_bytes(stored.type.element_type)

    @staticmethod
    def read(value: ir.Value, axes: Sequence[Terms]) -> "Operand":
        if isinstance(op := value.owner, ReverseOp):
            taps = maps.loops_in([axes[axis] for axis in op.axes])
            return replace(Operand.read(op.source, axes), reversed_taps=taps)
        if pad := pads.read_pad(value.owner):
            return Operand(pad.source, axes, pad.padding)
        return Operand(value, axes, dma.Padding([0] * len(axes), [0] * len(axes), dma.Mode.POISON))

    @property
    def element(self) -> ir.Type:
        return self.source.type.element_type

    @cached_property
    def itemsize(self) -> int:
        return edit.element_bytes(self.element)

    @cached_property
    def is_padded(self) -> bool:
        return any([*self.padding.low, *self.padding.high, *self.padding.interior])

    @cached_property
    def shape(self) -> list[int]:
        """With the likely value of each open size."""
        return list(map(shapes.likely, shape_of(self.source)))

    @cached_property
    def open_axes(self) -> list[int]:
        return [n for n, size in enumerate(shape_of(self.source)) if isinstance(size, Symbolic)]

    @cached_property
    def row_divisor(self) -> int:
        """A number that divides the size of the innermost axis, whatever the open sizes are."""
        *_, size = [1, *shape_of(self.source)]
        return size.scale if isinstance(size, Symbolic) else size

    @cached_property
    def loops(self) -> frozenset[str]:
        return frozenset(maps.loops_in(self.axes))

    def has(self, loop: str) -> bool:
        return loop in self.loops

    def stride(self, loop: str) -> int:
        """How many elements apart two successive trips of `loop` are in main memory."""
        return sum(t.get(loop, 0) * prod(self.shape[n + 1 :]) for n, t in enumerate(self.axes))

    def elements(self, covered: Sizes) -> int:
        """The size of the window that holds `covered` trips of each loop."""
        return prod(footprint(terms, covered)[0] for terms in self.axes)


@dataclass(frozen=True)
class Product:
    """A stage that reduces an image, and a filter if it has one, into an accumulator."""

    op: maps.Structured
    image: Operand
    filter: Operand | None

    @staticmethod
    def read(op: maps.Structured) -> "Product":
        image, second = (Operand.read(*access) for access in op.inputs)
        return Product(op, image, second if isinstance(second.source.owner, ir.Block) else None)

    @property
    def accumulator(self) -> ir.Type:
        return self.op.op.result.type.element_type

    @cached_property
    def sums_products(self) -> bool:
        """Whether it is a sum of plain products, to which a tail of zeros adds nothing."""
        ops = list(self.op.body.operations)[:-1]
        if len(ops) < 2:
            return False
        *casts, multiply, add = ops
        return (
            isinstance(add, arith.AddFOp | arith.AddIOp)
            and isinstance(multiply, arith.MulFOp | arith.MulIOp)
            and multiply.lhs != multiply.rhs
            and all(isinstance(op, arith.ExtFOp | arith.ExtSIOp | arith.ExtUIOp) for op in casts)
        )


@dataclass(frozen=True)
class Kernel:
    """A kernel that is not tiled yet. The properties in the singular are of its first product."""

    extents: Sizes  # with the likely value of each open one
    products: Sequence[Product]
    epilogue: maps.Structured
    gates: Sequence[Gate]  # the epilogue's first inputs
    epilogue_inputs: Sequence[Operand]  # its other inputs
    outputs: Sequence[Operand]
    constant_filter: bool
    backwards: bool = False  # whether the steps run from the last to the first
    tf32: bool = False  # whether f32 factors may be cut to TF32
    kind: str = ""
    open_extents: Mapping[str, Symbolic] = field(default_factory=dict)
    threads: int = 0  # that will share its tiles on a cpu, if they are many
    factor_sums: maps.Structured | None = None  # They are the result after the `outputs`.

    @staticmethod
    def read(function: func.FuncOp) -> "Kernel":
        form = kernel_form.read(function)
        return Kernel(
            {loop: shapes.likely(extent) for loop, extent in form.extents.items()},
            list(map(Product.read, form.products)),
            form.epilogue,
            form.gates,
            [Operand.read(*access) for access in form.epilogue.inputs[len(form.gates) :]],
            [Operand.read(*access) for access in form.epilogue.outputs],
            constant_filter=CONSTANT in function.attributes,
            backwards=form.backwards,
            kind=function.attributes[KERNEL].value if KERNEL in function.attributes else "",
            open_extents={
                n: size for n, size in form.extents.items() if isinstance(size, Symbolic)
            },
            factor_sums=form.factor_sums,
        )

    def extent(self, loop: str) -> int:
        return self.extents.get(loop, 1)

    @cached_property
    def pixels(self) -> list[str]:
        return Role.PIXEL.among(self.extents)

    @cached_property
    def taps(self) -> list[str]:
        return Role.TAP.among(self.extents)

    @cached_property
    def parallel(self) -> list[str]:
        return [loop for loop in self.extents if not is_reduction(loop) and loop != STEP]

    @cached_property
    def reduced(self) -> list[str]:
        return list(filter(is_reduction, self.extents))

    @property
    def has_static_filter(self) -> bool:
        """Whether only its pixels may be open."""
        return all(map(Role.PIXEL.has, self.open_extents))

    @cached_property
    def is_weight_gradient(self) -> bool:
        is_variable = self.is_product and not self.constant_filter
        terms, weights = (prod(map(self.extent, loops)) for loops in (self.taps, self.pixels))
        is_depthwise = "k" not in self.extents and terms > weights  # Its channels are its groups.
        return is_variable and (is_depthwise or is_weight_gradient(self.image.axes, self.extents))

    @property
    def reversed_taps(self) -> Sequence[str]:
        """A kernel with any is the adjoint of a convolution, and its padding stands for no term."""
        return self.filter.reversed_taps if self.filter else ()

    @property
    def steps(self) -> int:
        return self.extent(STEP)

    @property
    def is_recurrent(self) -> bool:
        """Whether it has what a recurrent cell needs: steps, gates or several products."""
        return self.steps > 1 or len(self.gates) > 1 or any(map(Role.GATE.has, self.extents))

    @property
    def image(self) -> Operand:
        return self.products[0].image

    @property
    def filter(self) -> Operand | None:
        return self.products[0].filter

    @property
    def reduction(self) -> maps.Structured:
        return self.products[0].op

    @property
    def accumulator(self) -> ir.Type:
        return self.products[0].accumulator

    @property
    def is_product(self) -> bool:
        return self.products[0].sums_products

    @property
    def output(self) -> Operand:
        return self.outputs[0]


def is_attention(function: func.FuncOp) -> bool:
    return function.attributes[KERNEL].value == ATTENTION


def is_tiled(function: func.FuncOp) -> bool:
    return any(PART in op.attributes for op in edit.find(function, linalg.GenericOp))


def result_count(function: func.FuncOp) -> int:
    """How many of its last arguments a kernel on buffers writes."""
    count = function.attributes[RESULTS] if RESULTS in function.attributes else None  # noqa: SIM401
    return count.value if isinstance(count, ir.IntegerAttr) else 1


def size_count(function: func.FuncOp) -> int:
    """How many of its first arguments are a kernel's open sizes."""
    is_index = [isinstance(kind, ir.IndexType) for kind in function.type.inputs]
    return [*is_index, False].index(False)


def check_sizes(function: func.FuncOp, open_axes: int) -> None:
    def numbers(name: str) -> list[int]:
        found = function.attributes[name] if name in function.attributes else None  # noqa: SIM401
        return list(found) if isinstance(found, ir.DenseI64ArrayAttr) else []

    count, sizes, likely = size_count(function), numbers(shapes.SIZES), numbers(shapes.LIKELY)
    if len(sizes) != open_axes or not set(sizes) <= set(range(count)):
        raise IRError(function, f"is no kernel: '{shapes.SIZES}' must name an index for each '?'")
    if len(likely) != count or min(likely) < 1:
        raise IRError(function, f"is no kernel: '{shapes.LIKELY}' must give each index a size")


def kernels(module: ir.Operation, *, bufferized: bool) -> list[func.FuncOp]:
    """The kernel functions that work on buffers, or those that still return a tensor."""
    found = [op for op in edit.find(module, func.FuncOp) if KERNEL in op.attributes]
    for function in found:
        kinds = [*function.type.inputs[size_count(function) :], *function.type.results]
        wanted = ir.RankedTensorType if function.type.results else ir.MemRefType
        if not (
            isinstance(function.attributes[KERNEL], ir.StringAttr)
            and len(function.body.blocks) == 1
            and kinds
            and all(isinstance(kind, wanted) for kind in kinds)
        ):
            needs = "one block, and tensors with results or else buffers"
            raise IRError(function, f"is no kernel: it needs a kind, {needs}")
        if shapes.count_dynamic(kinds) or size_count(function):
            check_sizes(function, shapes.count_dynamic(kinds))
    return [function for function in found if bufferized != bool(function.type.results)]


def name_of(op: ir.OpView) -> str | None:
    name = op.attributes[OPERAND] if OPERAND in op.attributes else None  # noqa: SIM401 (no dict)
    return name.value if isinstance(name, ir.StringAttr) else None


def named(op: Op, name: str | None) -> Op:
    """Mark `op` as making the tile `name`."""
    if name is not None:
        op.attributes[OPERAND] = ir.StringAttr.get(name)
    return op
