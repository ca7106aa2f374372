"""Shortcuts for the epilogues that give 8-bit codes. Each gives exactly what the body does."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from padc.codegen import blocks
from padc.codegen.blocks import At, Generic
from padc.codegen.windows import Operand
from padc.dialects.kernel import LookupOp
from padc.passes.graph.quantisation import rounding
from padc.passes.graph.quantisation.dequantised import build_code
from padc.passes.graph.quantisation.parameters import number_of
from padc.passes.graph.quantisation.rounding import ANCHOR, CODES, Rounding
from padc.passes.support import edit
from padc.passes.support.edit import int_type
from padc.targets.cpu import machine, tables
from padc.targets.cpu.dots import call

VECTORS = 4  # of floats, that give one of codes
NEAREST = 4  # as the rounding of an AVX-512 instruction: the thread's own mode

# By a vector's lanes of floats: the feature that is needed, and the names of the two packs.
PACKS = {
    8: ("avx2", "llvm.x86.avx2.packssdw", "llvm.x86.avx2.packuswb"),
    16: ("avx512bw", "llvm.x86.avx512.packssdw.512", "llvm.x86.avx512.packuswb.512"),
}


def skip_round_trips(body: ir.Block) -> None:
    """Where a float is quantised and then converted back, it is only rounded."""
    for cast in list(body.operations):
        is_cast = isinstance(cast, arith.UIToFPOp | arith.SIToFPOp)
        if not is_cast or not (found := rounding.read(cast.in_)) or str(cast.result.type) != "f32":
            continue
        zero, anchored = found.zero_as(type(cast) is arith.SIToFPOp), rounding.anchored_of(cast.in_)
        if zero is not None and anchored:
            with ir.InsertionPoint(cast), cast.location:
                anchor = arith.constant(cast.result.type, (number_of(anchored[0].rhs) or 0) - zero)
                cast.result.replace_all_uses_with(arith.subf(anchored[0].result, anchor))


@dataclass(frozen=True)
class Packer:
    """Ends an epilogue on four vectors at once, by x86's packs, which clamp as they narrow."""

    rounding: Rounding
    zero: int  # that brings the clamped integers into the range of unsigned bytes
    table: np.ndarray | None  # for a lookup after the rounding

    @staticmethod
    def of(body: ir.Block, width: int, cpu: str) -> "Packer | None":
        code, *others = body.operations[-1].operands
        if any(isinstance(op, LookupOp) for op in body.operations):  # Only `blocks` loads those.
            return None
        table = tables.table_in(code)
        found = rounding.read(code if table is None else code.owner.operands[0])
        if others or not found or round(found.high) - round(found.low) >= CODES:
            return None
        zero = found.zero_as(False)
        zero = -round(found.low) if zero is None else zero
        has_packs = width in PACKS and PACKS[width][0] in machine.processor(cpu).features
        return Packer(found, zero, table) if has_packs and abs(zero) < 1 << 14 else None

    def finish(
        self, epilogue: Generic, vectors: Sequence[Sequence[Any]], loop: str, width: int
    ) -> None:
        """As `blocks.finish`, for `vectors` that are each a place and its accumulators."""
        assert epilogue.output

        def real(at: At, *totals: ir.Value) -> ir.Value:
            inputs = [*totals, *blocks.load_inputs(epilogue, at, loop, width)]
            return edit.splat(edit.inline(epilogue.op.body, inputs, self.rounding.real), width)

        for first in range(0, len(vectors), VECTORS):
            group = vectors[first : first + VECTORS]
            places = [at for at, *_ in group]
            self.store([real(*each) for each in group], epilogue.output, places, loop)

    def store(
        self, reals: Sequence[ir.Value], output: Operand, at: Sequence[At], loop: str
    ) -> None:
        """Store the codes of `reals`, each of which starts at its place `at` along `loop`."""
        width, codes, first = reals[0].type.shape[0], self.pack(reals), 0
        while first < len(reals):
            count = next(n for n in (4, 2, 1) if is_run(at[first:], n, loop, width))
            lanes = list(range(first * width, (first + count) * width))
            output.store(vector.shuffle(codes, codes, lanes), at[first], loop, len(lanes))
            first += count

    def pack(self, reals: Sequence[ir.Value]) -> ir.Value:
        width = reals[0].type.shape[0]
        _, to_halves, to_bytes = PACKS[width]
        words = list(map(self.nearest, reals))
        words += words[-1:] * (VECTORS - len(words))
        pairs = [call(to_halves, lanes_of(16, 2 * width), *words[n : n + 2]) for n in (0, 2)]
        if self.zero:
            zero = edit.splat(arith.constant(int_type(16), self.zero), 2 * width)
            pairs = [call("llvm.sadd.sat", pair.type, pair, zero) for pair in pairs]
        # The packs work within each 128 bits, so they leave groups of four codes transposed.
        groups = vector.bitcast(lanes_of(32, width), call(to_bytes, lanes_of(8, 4 * width), *pairs))
        order = np.arange(width).reshape(-1, VECTORS).T.ravel().tolist()
        codes = vector.bitcast(lanes_of(8, 4 * width), vector.shuffle(groups, groups, order))
        least, most = (
            round(bound) + self.zero for bound in (self.rounding.low, self.rounding.high)
        )
        shift = (self.rounding.zero - self.zero) % CODES
        if self.table is not None:
            entries = (np.arange(CODES).clip(least, most) + shift) % CODES
            return tables.build_lookup(codes, self.table[entries])
        for clamp, bound, limit in ((arith.maxui, least, 0), (arith.minui, most, CODES - 1)):
            if bound != limit:
                codes = clamp(codes, edit.splat(build_code(bound), 4 * width))
        return arith.addi(codes, edit.splat(build_code(shift), 4 * width)) if shift else codes

    def nearest(self, real: ir.Value) -> ir.Value:
        """The conversion gives the least integer for a NaN, and for any float out of its range."""
        width = real.type.shape[0]
        if not self.rounding.fits_i32:
            most = edit.splat(arith.constant(real.type.element_type, ANCHOR), width)
            real = arith.select(arith.cmpf(arith.CmpFPredicate.OLT, most, real), most, real)
        kind = lanes_of(32, width)
        if width == 8:
            return call("llvm.x86.avx.cvt.ps2dq.256", kind, real)
        options = arith.constant(int_type(16), -1), arith.constant(int_type(32), NEAREST)
        return call("llvm.x86.avx512.mask.cvtps2dq.512", kind, real, edit.zero(kind), *options)


def lanes_of(bits: int, count: int) -> ir.VectorType:
    return ir.VectorType.get([count], int_type(bits))


def is_run(places: Sequence[At], count: int, loop: str, width: int) -> bool:
    """Whether the first `count` vectors at `places` follow each other along `loop`."""
    first = places[0]
    wanted = [{**first, loop: first[loop] + number * width} for number in range(count)]
    return list(places[:count]) == wanted
