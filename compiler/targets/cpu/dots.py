"""The instructions for the dot product of the four bytes, or two bf16, in each lane."""

from collections.abc import Callable
from functools import partial

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, vector

from padc.passes.graph import words
from padc.passes.graph.words import WORD_BITS, Element
from padc.passes.support import edit
from padc.passes.support.edit import int_type
from padc.targets.cpu import machine
from padc.targets.target import DotProducts

# From vectors of words of the image and of the filter, and accumulators, to new accumulators.
Dot = Callable[[ir.Value, ir.Value, ir.Value], ir.Value]

# By the bits of a vector: the feature and the name of x86's dot product of two 16-bit integers.
PAIRWISE = {
    128: ("sse2", "llvm.x86.sse2.pmadd.wd"),
    256: ("avx2", "llvm.x86.avx2.pmadd.wd"),
    512: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
}


def offered(cpu: str) -> DotProducts:
    """Only AMX and AMD's dot product of bf16 are known to beat FMAs. SSE4a tells AMD's."""
    processor = machine.processor(cpu)
    has_bf16 = {"avx512bf16", "sse4a"} <= processor.features or machine.machine(cpu).has_amx
    return DotProducts(signed=processor.architecture == "aarch64", bf16=has_bf16)


def instruction(cpu: str, body: ir.Block, width: int) -> Dot | None:
    """What computes `body` on `width` lanes, if that is a dot product and there is a fast way."""
    if (kind := words.read_dot(body)) is None:
        return None
    features, bits = machine.processor(cpu).features, WORD_BITS * width
    if kind is Element.SIGNED:
        has_dot = "dotprod" in features and bits in (64, 128)
        return partial(dot, "llvm.aarch64.neon.sdot") if has_dot else None
    if bits not in PAIRWISE or PAIRWISE[bits][0] not in features:
        return None
    if kind is Element.BF16:
        name = f"llvm.x86.avx512bf16.dpbf16ps.{bits}"
        return partial(dot, name) if "avx512bf16" in features else None
    if "avx512vnni" in features or ("avxvnni" in features and bits < 512):
        return partial(dot, f"llvm.x86.avx512.vpdpbusd.{bits}")
    return partial(dot_by_pairs, PAIRWISE[bits][1])


def round_by_instruction(cpu: str, lowered: ir.OpView) -> None:
    """Round f32 to bf16 in one instruction, not nine. Like a dot product, it drops subnormals."""
    if "avx512bf16" not in machine.processor(cpu).features:
        return
    for op in edit.find(lowered, arith.TruncFOp):
        if (str(op.in_.type), str(op.out.type)) == ("vector<16xf32>", "vector<16xbf16>"):
            with ir.InsertionPoint(op), op.location:
                name = "llvm.x86.avx512bf16.cvtneps2bf16.512"
                edit.replace(op, call(name, op.out.type, op.in_))


def call(name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    return llvm.call_intrinsic(result, name, list(operands), [], [])


def in_lanes(value: ir.Value, element: ir.Type) -> ir.Value:
    """The bits of a vector of words, as narrower lanes."""
    count = value.type.shape[0] * WORD_BITS // element.width
    return vector.bitcast(ir.VectorType.get([count], element), value)


def dot(name: str, image: ir.Value, weights: ir.Value, total: ir.Value) -> ir.Value:
    element = int_type(8) if total.type.element_type == int_type(32) else ir.BF16Type.get()
    return call(name, total.type, total, in_lanes(image, element), in_lanes(weights, element))


def dot_by_pairs(name: str, image: ir.Value, weights: ir.Value, total: ir.Value) -> ir.Value:
    """The even bytes and the odd ones, each widened to 16 bits. `pmaddubsw` would saturate."""
    image, weights = in_lanes(image, int_type(16)), in_lanes(weights, int_type(16))

    def each(number: int) -> ir.Value:
        return edit.splat(arith.constant(image.type.element_type, number), image.type.shape[0])

    even = arith.andi(image, each(0xFF)), arith.shrsi(arith.shli(weights, each(8)), each(8))
    odd = arith.shrui(image, each(8)), arith.shrsi(weights, each(8))
    for pair in (even, odd):
        total = arith.addi(total, call(name, total.type, *pair))
    return total
