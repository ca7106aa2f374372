"""The form of a kernel, and the marks that the passes leave on it.

A kernel is a function marked `padc.kernel` that computes

    out[p.., g, k] = epilogue(reduce(image[p*S + r*D.., g, c], filter[g, k, r.., c]), sides..)

A loop's name tells its role: `p0`, `p1`.. are pixels (the batch among them), `g` is the group,
`k` the output channel, `r0`, `r1`.. are filter taps, and `c` is the input channel. A loop of
extent 1 is absent. A pooling has no filter, and a pad has no reduction either. In a reduction
with no taps to slide, the filter may be any second operand, such as the mean of a variance.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from math import gcd, prod
from typing import Any, TypeVar

from iree.compiler import ir
from iree.compiler.dialects import arith, func, linalg, tensor

from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.passes.support import edit, maps, pads, views
from padc.passes.support.maps import Terms

TF32 = "padc.tf32"  # on a module: the kinds of kernel that may round f32 operands to TF32
KERNEL = "padc.kernel"  # on a function: the kernel's kind
TILING = "padc.tiling"  # on a kernel: its `Tiling`
CONSTANT = "padc.constant"  # on a kernel: its filter is known at compile time
FINITE = "padc.finite"  # on a kernel: its packed filter has no NaN or infinity
OPERAND = "padc.operand"  # on a tile, its copy or its buffer: a `Name`
PART = "padc.part"  # on a generic in a tiled kernel: "product" or "epilogue"
OFFSET = "padc.offset"  # on a ring or a buffer in L1: where it starts, in bytes
L1_BYTES = "padc.l1_bytes"  # on a kernel: how much of L1 it takes
WORKERS = "padc.workers"  # on a loop: its trips are independent, and dealt to so many workers

MAP, REDUCE = "map", "reduce"  # the kinds of kernel for elementwise ops, and for plain reductions

PANELS = "k0"  # in a tile product: the loop over the panels of a packed filter, outside `k`

Sizes = Mapping[str, int]
Op = TypeVar("Op", bound=ir.OpView)


class Name(StrEnum):
    """The tiles of a kernel."""

    IMAGE = "image"
    FILTER = "filter"
    SIDE = "side"  # an operand of the epilogue
    OUTPUT = "output"
    SUMS = "sums"
    TAPS = "taps"  # never read: it gives a pooling's taps their extents


def loop_order(loop: str) -> tuple[int, int]:
    """Sorts loops into p.., g, k, r.., c."""
    return "pgkrc".index(loop[0]), int(loop[1:] or 0)


def is_reduction(loop: str) -> bool:
    return loop[0] in "rc"


def is_contraction(op: maps.Structured) -> bool:
    """Whether `op` reduces an image and a filter, with each loop in the role that its name says."""
    if maps.LOOPS not in op.op.attributes or len(op.inputs) != 2 or len(op.op.results) != 1:
        return False
    (_, image), (_, weights), (_, output) = *op.inputs, op.output
    reduced = set(filter(is_reduction, op.loops))
    pools = not edit.has_uses(op.body.arguments[1])
    is_plain = maps.is_whole(op.inputs[0]) and set(maps.loops_in(image)) == set(op.loops)
    is_plain &= all(loop[0] in "pr" for loop in op.loops)
    return (
        list(op.loops) == sorted(op.loops, key=loop_order)
        and all(isinstance(value.type, ir.RankedTensorType) for value in op.op.operands)
        and all(map(maps.is_whole, (op.inputs[1], op.output)))
        and set(maps.loops_in(output)) == set(op.loops) - reduced
        and len(set(maps.loops_in(image))) == len(maps.loops_in(image))
        and (is_plain or reduced <= set(maps.loops_in(image)) & set(maps.loops_in(weights)))
        and "k" not in maps.loops_in(image)
        and ("c" not in reduced or {"c": 1} in image)
        and (is_plain or pools or not any(loop[0] == "p" for loop in maps.loops_in(weights)))
    )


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


def footprint(terms: Terms, covered: Sizes) -> tuple[int, int]:
    """The size and stride of the smallest window of an axis that holds `covered` loop trips."""
    stride = gcd(*(scale for loop, scale in terms.items() if covered.get(loop, 1) > 1)) or 1
    return (maps.span(terms, covered) - 1) // stride + 1, stride


@dataclass(frozen=True)
class Operand:
    """A tensor in main memory, and the loops that run along each axis of its padded form."""

    source: ir.Value
    axes: Sequence[Terms]
    padding: dma.Padding

    @staticmethod
    def read(value: ir.Value, axes: Sequence[Terms]) -> "Operand":
        if pad := pads.read_pad(value.owner):
            return Operand(pad.source, axes, pad.padding)
        return Operand(value, axes, dma.Padding([0] * len(axes), [0] * len(axes), dma.Mode.POISON))

    @property
    def element(self) -> ir.Type:
        return self.source.type.element_type

    @property
    def itemsize(self) -> int:
        return edit.element_bytes(self.element)

    @property
    def is_padded(self) -> bool:
        return any([*self.padding.low, *self.padding.high, *self.padding.interior])

    def has(self, loop: str) -> bool:
        return any(loop in terms for terms in self.axes)

    def stride(self, loop: str) -> int:
        """How many elements apart two successive trips of `loop` are in main memory."""
        shape = self.source.type.shape
        return sum(t.get(loop, 0) * prod(shape[axis + 1 :]) for axis, t in enumerate(self.axes))

    def cells(self, covered: Sizes) -> int:
        """The size of the window that holds `covered` trips of each loop."""
        return prod(footprint(terms, covered)[0] for terms in self.axes)


@dataclass(frozen=True)
class Kernel:
    """A kernel that is not tiled yet."""

    extents: Sizes
    image: Operand
    filter: Operand | None
    sides: Sequence[Operand]
    output: Operand
    reduction: maps.Structured
    epilogue: maps.Structured
    constant_filter: bool
    tf32: bool = False  # whether f32 factors may be cut to TF32
    kind: str = ""

    @staticmethod
    def read(function: func.FuncOp) -> "Kernel":
        generics = edit.find(function, linalg.GenericOp)
        if len(generics) != 2 or any(maps.LOOPS not in op.attributes for op in generics):
            raise IRError(function, "is no kernel: it needs one reduction and one epilogue")
        reduction, epilogue = map(maps.Structured.read, generics)
        if fault := malformed(function, reduction, epilogue):
            raise IRError(function, f"is no kernel: {fault}")
        image, second = (Operand.read(*access) for access in reduction.inputs)
        sides = [Operand.read(*access) for access in epilogue.inputs[1:]]
        output, extents = Operand.read(*epilogue.output), reduction.extents
        weights = second if isinstance(second.source.owner, ir.Block) else None
        constant = CONSTANT in function.attributes
        kind = function.attributes[KERNEL].value if KERNEL in function.attributes else ""
        parts = image, weights, sides, output, reduction, epilogue
        return Kernel(extents, *parts, constant, kind=kind)

    def extent(self, loop: str) -> int:
        return self.extents.get(loop, 1)

    @property
    def pixels(self) -> list[str]:
        return [loop for loop in self.extents if loop[0] == "p"]

    @property
    def taps(self) -> list[str]:
        return [loop for loop in self.extents if loop[0] == "r"]

    @property
    def parallel(self) -> list[str]:
        return [loop for loop in self.extents if not is_reduction(loop)]

    @property
    def reduced(self) -> list[str]:
        return [loop for loop in self.extents if is_reduction(loop)]

    @property
    def accumulator(self) -> ir.Type:
        return self.reduction.op.result.type.element_type

    @property
    def is_product(self) -> bool:
        """Whether it is a sum of plain products, to which a tail of zeros adds nothing."""
        ops: list[Any] = [None, None, *self.reduction.body.operations]
        *casts, product, total, _ = ops
        widening = (arith.ExtFOp, arith.ExtSIOp, arith.ExtUIOp, type(None))
        return (
            isinstance(total, arith.AddFOp | arith.AddIOp)
            and isinstance(product, arith.MulFOp | arith.MulIOp)
            and product.lhs != product.rhs
            and all(isinstance(op, widening) for op in casts)
        )


def malformed(
    function: func.FuncOp, reduction: maps.Structured, epilogue: maps.Structured
) -> str | None:
    """How a function with these two generics differs from a kernel, if it does."""
    if not all(map(views.is_static, [*reduction.op.operands, *epilogue.op.operands])):
        return "its operands must be tensors of static sizes, none of them zero"
    if not is_contraction(reduction) or edit.constant_fill(reduction.output[0]) is None:
        return "its first generic must be a contraction that starts from a constant"
    kept = [loop for loop in reduction.loops if not is_reduction(loop)]
    if not (
        epilogue.is_elementwise
        and list(epilogue.loops) == kept
        and list(epilogue.inputs[:1]) == [(reduction.op.result, reduction.output[1])]
        and maps.is_whole(epilogue.output)
        and isinstance(epilogue.output[0].owner, tensor.EmptyOp)
        and not edit.has_uses(epilogue.body.arguments[-1])
        and list(function.entry_block.operations[-1].operands) == [epilogue.op.result]
    ):
        return "it must return an elementwise epilogue of its sums"
    if not (edit.is_scalar_code(reduction.body) and edit.is_scalar_code(epilogue.body)):
        return "the bodies of its generics must be plain arithmetic"
    (image, _), (second, _) = reduction.inputs
    is_read = edit.has_uses(reduction.body.arguments[1])
    read = [unpadded(image), *[second] * is_read, *(unpadded(x) for x, _ in epilogue.inputs[1:])]
    if not all(isinstance(value.owner, ir.Block) and views.is_static(value) for value in read):
        return "it must read its arguments, and pad only its image, by static amounts"
    return None


def unpadded(value: ir.Value) -> ir.Value:
    """The source of `value`, if that is a pad by static amounts."""
    pad = pads.read_pad(value.owner)
    if not pad or pad.window or any(pad.padding.tail):
        return value
    amounts = pads.static([*pad.padding.low, *pad.padding.high])
    return value if dma.DYNAMIC in amounts else pad.source


def is_tiled(function: func.FuncOp) -> bool:
    return any(PART in op.attributes for op in edit.find(function, linalg.GenericOp))


def kernels(module: ir.Operation, *, bufferized: bool) -> list[func.FuncOp]:
    """The kernel functions that work on buffers, or those that still return a tensor."""
    found = [op for op in edit.find(module, func.FuncOp) if KERNEL in op.attributes]
    for function in found:
        kinds = [*function.type.inputs, *function.type.results]
        wanted = ir.RankedTensorType if function.type.results else ir.MemRefType
        if not (
            isinstance(function.attributes[KERNEL], ir.StringAttr)
            and len(function.body.blocks) == 1
            and kinds
            and len(function.type.results) <= 1
            and all(isinstance(kind, wanted) and kind.has_static_shape for kind in kinds)
        ):
            needs = "one block, and static tensors with one result or else static buffers"
            raise IRError(function, f"is no kernel: it needs a kind, {needs}")
    return [function for function in found if bufferized != bool(function.type.results)]


def name_of(op: ir.OpView) -> str | None:
    name = op.attributes[OPERAND] if OPERAND in op.attributes else None  # noqa: SIM401 (no dict)
    return name.value if isinstance(name, ir.StringAttr) else None


def named(op: Op, name: str | None) -> Op:
    """Mark `op` as making the tile `name`."""
    if name is not None:
        op.attributes[OPERAND] = ir.StringAttr.get(name)
    return op
