"""Kernels that hold whole rows in registers, so that their epilogue can reduce them.

The threads of a row take its vectors in turn. If they are more than a warp, each warp's part of a
reduction goes through shared memory.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from math import gcd, prod

from iree.compiler import ir
from iree.compiler.dialects import arith, gpu, vector

from padc.codegen import blocks
from padc.codegen.blocks import Generic
from padc.codegen.memory import Buffer
from padc.dialects import dma
from padc.dialects.kernel import AllReduceOp
from padc.passes.support import edit, index
from padc.passes.support.index import Int
from padc.passes.support.kernel import Kernel, Name, ceil_div
from padc.passes.support.tiling import Tiling
from padc.targets.gpu.machine import Gpu
from padc.targets.gpu.products import Fma, Fragment
from padc.targets.gpu.values import across_warp, shared_memory, view_as

PRODUCT, ROW = "rows", AllReduceOp.LOOP
MOST_ELEMENTS = 64  # of a row, in one thread
COMBINE = {
    "arith.addf": arith.addf,
    "arith.maximumf": arith.maximumf,
    "arith.minimumf": arith.minimumf,
}


def choose(machine: Gpu, kernel: Kernel) -> Tiling:
    """Give each row a power of two of threads: few, as long as the GPU has enough to do."""
    length, rows = kernel.extent(ROW), prod(map(kernel.extent, kernel.pixels))
    width = gcd(length, machine.vector_bytes // min(kernel.image.itemsize, kernel.output.itemsize))

    def cost(threads: int) -> float:
        held = ceil_div(length, threads * width) * width
        idle = max(machine.all_threads / 4 / (rows * threads), 1)
        sectors = max(64 / (threads * width * kernel.output.itemsize), 1)
        overhead = 4 + threads.bit_length() + 8 * (threads > machine.warp) + max(held - 32, 0)
        return threads * (held + overhead) * idle * sectors

    counts = [2**n for n in range(machine.computing_threads.bit_length())]
    counts = counts if kernel.pixels else counts[-1:]  # A lone row must take every thread.
    threads = min([n for n in counts if length <= n * MOST_ELEMENTS] or counts[-1:], key=cost)
    held = ceil_div(length, threads * width) * width
    tile, left = {ROW: threads * held}, machine.computing_threads // threads
    for loop in reversed(kernel.pixels):
        is_outermost = loop == kernel.pixels[0]
        tile[loop] = (
            left if is_outermost else min(left, 1 << (kernel.extent(loop) - 1).bit_length())
        )
        left //= tile[loop]
    every = Name.IMAGE, Name.FILTER, Name.EPILOGUE_INPUT, Name.OUTPUT
    return Tiling(
        tile, ROW, {ROW: held}, width, PRODUCT, in_place=every, accumulator=dma.Space.REGISTERS
    )


class Rows(Fma):
    """Its tile product only loads. All threads run the epilogue, as the shuffles need."""

    def fragments(self) -> list[Fragment]:
        at, width = index.unravel(self.thread, self.threads()), self.tiling.width
        starts = range(0, self.tiling.size(ROW), self.threads()[ROW] * width)
        return [Fragment({**at, ROW: at[ROW] * width + start}, ROW, width) for start in starts]

    def takes_part(self) -> bool:
        return True

    def multiply(self, product: Generic) -> None:
        image = product.inputs[0]
        assert image
        for variable, part in zip(self.accumulators, self.fragments()):
            variable.set(image.load(part.at, part.loop, part.width))

    def finish(self, epilogue: Generic) -> None:
        """Run the epilogue op by op on all fragments, so that a reduction finds all its terms."""
        fragments, body = self.fragments(), epilogue.op.body
        known = [
            dict(zip(body.arguments, [loaded, *blocks.load_inputs(epilogue, *where)]))
            for loaded, where in zip(self.values(), ((x.at, x.loop, x.width) for x in fragments))
        ]
        reductions = [op for op in body.operations if isinstance(op, AllReduceOp)]
        exchange = self.exchange(len(reductions))

        def computed(value: ir.Value) -> Iterator[ir.Value]:
            return (edit.inline_known(values, [value])[0] for values in known)

        for number, op in enumerate(reductions):
            own = self.reduce_own(op, list(computed(op.operands[0])))
            total = self.reduce_threads(op, own, exchange, number)
            for values in known:
                values[op.result] = total
        assert epilogue.output
        for result, part in zip(computed(edit.yielded(body)), fragments):
            epilogue.output.store(result, part.at, part.loop, part.width)

    def reduce_own(self, op: AllReduceOp, terms: Sequence[ir.Value]) -> ir.Value:
        width, apart = self.tiling.width, self.threads()[ROW] * self.tiling.width
        neutral = edit.splat(arith.constant(op.result.type, op.COMBINERS[op.combiner]), width)
        vectors = [edit.splat(term, width) for term in terms]
        for number, part in enumerate(self.fragments()):
            if (number + 1) * apart > op.extent:
                counts = index.as_value(part.at[ROW] < op.extent)
                vectors[number] = arith.select(counts, vectors[number], neutral)
        total = reduce(COMBINE[op.combiner], vectors)
        lanes = [vector.extract(total, [], [n]) for n in range(width)] if width > 1 else [total]
        return reduce(COMBINE[op.combiner], lanes)

    def exchange(self, reductions: int) -> Buffer | None:
        """Room for each warp's part of each reduction, if a row has several warps."""
        if self.threads()[ROW] <= self.gpu.warp:
            return None
        shape, f32 = [reductions, self.gpu.computing_threads // self.gpu.warp], ir.F32Type.get()
        return Buffer.dense(view_as(shared_memory(4 * prod(shape), 16), f32), shape)

    def reduce_threads(
        self, op: AllReduceOp, total: ir.Value, exchange: Buffer | None, number: int
    ) -> ir.Value:
        combine, threads, warp = COMBINE[op.combiner], self.threads()[ROW], self.gpu.warp
        total = across_warp(combine, total, min(threads, warp), warp)
        if exchange is None:
            return total
        with index.when(self.thread % warp < 1):
            exchange.store(total, [Int.of(number), self.thread // warp])
        gpu.barrier()
        first = self.thread // threads * (threads // warp)
        parts = [exchange.load([Int.of(number), first + n]) for n in range(threads // warp)]
        return reduce(combine, parts)
