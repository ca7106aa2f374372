"""The tile product on the tensor cores. Only this module knows the bits of their descriptors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import product as every
from math import prod

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, nvvm, vector

from padc.codegen.blocks import Generic
from padc.codegen.memory import Buffer
from padc.codegen.windows import Operand
from padc.dialects.diagnostics import IRError
from padc.passes.graph.quantisation.integer_products import integer_casts
from padc.passes.support import edit, index
from padc.passes.support.edit import int_type
from padc.passes.support.index import Int
from padc.passes.support.kernel import Name, ceil_div
from padc.passes.support.maps import Structured, loops_in
from padc.passes.support.tiling import Tiling
from padc.targets.cuda import device
from padc.targets.cuda.hopper import HOPPER, WARP, WARPGROUP
from padc.targets.cuda.swizzle import INTERLEAVED_ROWS, Chunked, Interleaved
from padc.targets.gpu.machine import Gpu
from padc.targets.gpu.products import Fragment, Product, offset_of
from padc.targets.gpu.swizzle import Swizzle
from padc.targets.gpu.values import base_address, i32, i64

ROWS, DEPTH_BYTES = 64, 32  # the pixels of one instruction, and the bytes of its channels
TYPES = {"f8E4M3FN": "e4m3", "f16": "f16", "bf16": "bf16", "f32": "tf32"}
INTEGER_TYPES = ["u8", "s8", "s32"]  # of the image, the filter and the accumulator
CORE_ROWS = 8  # a descriptor names groups of so many adjacent rows, at any one distance
WARPGROUPS = HOPPER.computing_threads // WARPGROUP
HELD_REGISTERS = 192  # of a thread, that accumulators and early loads may take
MOST_ACCUMULATORS = HELD_REGISTERS * HOPPER.computing_threads  # of a tile
SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}
SHARED_BYTES_PER_CYCLE, CYCLES_PER_COLUMN = 128, 0.5


def is_fp8(element: ir.Type) -> bool:
    return isinstance(element, ir.FloatType) and element.width == 8


def takes_integers(product: Structured) -> bool:
    """Whether it adds up unsigned bytes times signed ones, as `fold-quantisation` leaves them."""
    are_bytes = all(str(value.type.element_type) == "i8" for value, _ in product.inputs)
    return are_bytes and integer_casts(product) == [arith.ExtUIOp, arith.ExtSIOp]


def share_of(pixels: int, warpgroups: int) -> int:
    """How many of a tile's `pixels` each of its warpgroups computes, in whole instructions.

    If that is more than their due, two of them both compute the pixels in the middle.
    """
    return ceil_div(pixels, ROWS * warpgroups) * ROWS


def cycles(columns: int) -> float:
    """Of one instruction, which its reads of shared memory bound if it is narrow."""
    reads = (columns + ROWS) * DEPTH_BYTES / SHARED_BYTES_PER_CYCLE
    return max(columns * CYCLES_PER_COLUMN, 1.05 * reads) + 0.02 * reads


@cache
def row_blocks(
    sizes: tuple[int, ...], strides: tuple[int, ...], warpgroups: int
) -> tuple[list[int], int, int] | None:
    """How descriptors reach a box of pixels, given its sizes and its strides in rows of L1.

    Gives the first row of each of a warpgroup's blocks of 64 pixels, the distance from one
    warpgroup to the next, and the distance between groups of 8 pixels; None if there are none.
    """
    rows = [0]
    for size, stride in zip(sizes, strides):
        rows = [row + number * stride for row in rows for number in range(size)]
    if len(rows) < (share := share_of(len(rows), warpgroups)):
        return None
    firsts, apart, gap = rows[:share:ROWS], rows[-share], rows[CORE_ROWS]
    block = [row // CORE_ROWS * gap + row % CORE_ROWS for row in range(ROWS)]
    starts = [group * apart + first for group in range(warpgroups) for first in firsts]
    reached = [start + row for start in starts for row in block]
    wanted = rows if warpgroups == 1 else rows[:share] + rows[-share:]
    return (firsts, apart, gap) if reached == wanted else None


def interleaves(tiling: Tiling) -> bool:
    return tiling.packed and tiling.size("k") % INTERLEAVED_ROWS == 0


def gains_by_shuffles(columns: int, along_k: bool, output_itemsize: int) -> bool:
    """Whether a quad should exchange accumulators, so that each thread stores 8 adjacent channels.

    It is for a filter that is not packed, and so not interleaved. Otherwise a quad's store of
    16-bit results would fill only half of a sector.
    """
    return along_k and output_itemsize <= 2 and columns % INTERLEAVED_ROWS == 0


class Wgmma(Product):
    """Each warpgroup multiplies its share of the pixels by all output channels of the tile."""

    ASYNCHRONOUS = True
    WARPGROUPS = WARPGROUPS  # those that share a tile
    TRANSPOSED = False  # whether each row of the factors in L1 is one term of the sum

    def __init__(
        self, gpu: Gpu, tiling: Tiling, epilogue: Structured, initial: ir.Value, thread: Int
    ) -> None:
        self.total = initial.type
        super().__init__(gpu, tiling, epilogue, initial, thread)
        self.warpgroup = device.uniform(thread // WARPGROUP)
        output, axes = epilogue.output
        along_k = loops_in(axes)[-1:] == ["k"]
        itemsize = edit.element_bytes(output.type.element_type)
        self.shuffles = not tiling.packed and gains_by_shuffles(self.columns, along_k, itemsize)
        roundings = [
            op for op in edit.users(epilogue.body.arguments[0]) if isinstance(op, arith.TruncFOp)
        ]
        is_widened = any(
            isinstance(user, arith.ExtFOp) for op in roundings for user in edit.users(op.result)
        )
        self.is_rounded_singly = is_widened or bool(roundings and not along_k)

    @staticmethod
    def swizzle(tiling: Tiling, operand: str | None, itemsize: int) -> Swizzle:
        kind = Interleaved if operand == Name.FILTER and interleaves(tiling) else Swizzle
        return kind(tiling.size("c") * itemsize)

    def spare_bytes(self) -> int:
        return 4 * min(HELD_REGISTERS - len(self.accumulators) * self.columns // 2, 64)

    @property
    def columns(self) -> int:
        """The instruction's columns. A lone output channel is followed by seven that are unused."""
        return self.tiling.size("k") if "k" in self.loops else CORE_ROWS

    def initial(self, value: ir.Value) -> list[ir.Value]:
        blocks = share_of(prod(self.pixels.values()), self.WARPGROUPS) // ROWS
        return [filled(value, self.columns // 2)] * blocks

    def discard(self) -> None:
        """Free the accumulators' registers, until a product overwrites them."""
        for variable in self.accumulators:
            variable.set(llvm.mlir_undef(variable.kind))

    def multiply(self, product: Generic, *, overwrites: bool = False) -> None:
        """With `overwrites`, the accumulators start from zero, whatever they hold."""
        image = product.inputs[0]
        assert image
        channels, itemsize = self.tiling.size("c"), edit.element_bytes(image.memory.element)
        depth = DEPTH_BYTES // itemsize
        strides = [offset_of(image, {loop: Int.of(1)}) // channels for loop in self.pixels]
        reach = row_blocks(tuple(self.pixels.values()), tuple(strides), self.WARPGROUPS)
        if reach is None or channels * itemsize not in SWIZZLE_CODES or self.columns % 8:
            raise IRError(product.op.op, f"has a tile that wgmma cannot read: {self.tiling.tile}")
        if str(image.memory.element) not in TYPES and not takes_integers(product.op):
            raise IRError(product.op.op, "has factors that wgmma cannot multiply")
        firsts, apart, gap = reach
        a = Descriptors(image, self.warpgroup * (apart * channels), channels, gap)
        b = self.filter_descriptors(product)
        steps = {loop: range(self.tiling.size(loop)) for loop in product.op.loops if loop[0] == "r"}
        steps["c"] = range(0, channels, depth)
        # The tensor cores add fp8 products in few bits, so each short sum joins the total in f32.
        promotes = is_fp8(image.memory.element)
        totals = [variable.get() for variable in self.accumulators]
        structs = self.initial(edit.zero(ir.F32Type.get())) if promotes else totals
        nvvm.WgmmaFenceAlignedOp()
        for step in every(*steps.values()):
            at = dict(zip(steps, map(Int.of, step)))
            starts_anew = overwrites and not any(step)
            for number, first in enumerate(firsts):
                pair = a.at(offset_of(image, at) + first * channels), b(at)
                structs[number] = self.instruction(
                    structs[number], pair, image.memory.element, overwrites=starts_anew
                )
        nvvm.WgmmaGroupSyncAlignedOp()
        if promotes:
            wait(0)
            structs = list(map(add_structs, totals, structs))
        for variable, value in zip(self.accumulators, structs):
            variable.set(value)

    @property
    def has_transposed_filter(self) -> bool:
        """Whether each row of the filter in L1 is one term of the sum."""
        return self.TRANSPOSED or Name.FILTER in self.tiling.unpermuted

    def filter_descriptors(self, product: Generic) -> Callable[[Mapping[str, Int]], ir.Value]:
        """Gives the descriptor of the filter from some channel and tap on."""
        weights = product.inputs[1]
        assert weights
        if not self.has_transposed_filter:
            rows = Descriptors(weights, Int(), self.tiling.size("c"), CORE_ROWS)
            return lambda at: rows.at(offset_of(weights, at))
        tile = Chunked.of(weights.memory.shape)
        is_matrix = (tile.rows, weights.axes[-1]) == (self.tiling.size("c"), {"k": 1})
        if not is_matrix or edit.element_bytes(weights.memory.element) != Chunked.ITEMSIZE:
            raise IRError(product.op.op, "needs one tap of 16-bit features to transpose its filter")
        chunks = Descriptors(weights, Int(), tile.width, CORE_ROWS, tile.chunk_elements)
        return lambda at: chunks.at(at["c"].offset * tile.width)

    def instruction(
        self,
        totals: ir.Value,
        descriptors: Sequence[ir.Value],
        element: ir.Type,
        *,
        overwrites: bool = False,
    ) -> ir.Value:
        names = [TYPES[str(element)]] * 2 + ["f32"] if str(element) in TYPES else INTEGER_TYPES
        kinds = [getattr(nvvm.WGMMATypes, name) for name in names]
        depth = 8 * DEPTH_BYTES // element.width
        columns = 2 * len(llvm.StructType(totals.type).body)
        shape = ir.Attribute.parse(f"#nvvm.shape<m = {ROWS}, n = {columns}, k = {depth}>")
        keeps = nvvm.WGMMAScaleOut.zero if overwrites else nvvm.WGMMAScaleOut.one
        row, column = nvvm.MMALayout.row, nvvm.MMALayout.col
        return nvvm.WgmmaMmaAsyncOp(
            *(totals.type, totals, *descriptors),
            *(shape, *kinds, keeps),
            *(nvvm.WGMMAScaleIn.one, nvvm.WGMMAScaleIn.one),
            *(column if self.TRANSPOSED else row, row if self.has_transposed_filter else column),
        ).result

    @property
    def width(self) -> int:
        return 8 if interleaves(self.tiling) or self.shuffles else 2

    def order(self) -> Iterator[tuple[int, int, int]]:
        """Each fragment as its first column, its block of 64 pixels, and which of its two rows."""
        return every(
            range(0, self.columns, 4 * self.width), range(len(self.accumulators)), range(2)
        )

    def fragments(self) -> list[Fragment]:
        place = index.unravel(
            self.thread, {"group": WARPGROUPS, "warp": 4, "row": WARP // 4, "quad": 4}
        )
        apart = prod(self.pixels.values()) - len(self.accumulators) * ROWS
        first = place["group"] * apart + place["warp"] * 16 + place["row"]
        rows = {
            (block, half): index.unravel(first + block * ROWS + half * 8, self.pixels)
            for block, half in every(range(len(self.accumulators)), range(2))
        }
        if "k" not in self.loops:
            return [Fragment(at, "k", 1, place["quad"] < 1) for at in rows.values()]
        column = place["quad"] * self.width
        return [
            Fragment(rows[block, half] | {"k": column + start}, "k", self.width)
            for start, block, half in self.order()
        ]

    def values(self) -> Iterator[ir.Value]:
        total, structs = self.total, [variable.get() for variable in self.accumulators]
        for start, block, half in self.order():
            numbers = [
                start // 2 + 4 * j + 2 * half + e for j in range(self.width // 2) for e in (0, 1)
            ]
            row = [pinned(llvm.extractvalue(total, structs[block], [number])) for number in numbers]
            if self.is_rounded_singly:  # Without this sum, ptxas would serialise `wgmma`.
                row = [arith.addf(x, edit.zero(total)) for x in row]
            if self.shuffles:
                for e in (0, 1):
                    row[e::2] = device.transposed_in_quad(row[e::2], self.thread)
            kind = ir.VectorType.get([self.width], total)
            yield vector.from_elements(kind, row) if "k" in self.loops else row[0]


class Pingpong(Wgmma):
    """Each warpgroup has whole tiles of its own, and multiplies during the other's epilogue."""

    WARPGROUPS = 1


def wait(in_flight: int) -> None:
    """Block until at most `in_flight` of the latest groups of `wgmma` are unfinished."""
    nvvm.WgmmaWaitGroupSyncOp(in_flight)


def filled(value: ir.Value, count: int) -> ir.Value:
    """A thread's `count` accumulators of one instruction, each at `value`."""
    struct = llvm.mlir_undef(llvm.StructType.get_literal([value.type] * count))
    for number in range(count):
        struct = llvm.insertvalue(struct, pinned(value), [number])
    return struct


def add_structs(total: ir.Value, part: ir.Value) -> ir.Value:
    f32 = ir.F32Type.get()
    for number in range(len(llvm.StructType(total.type).body)):
        before, more = (llvm.extractvalue(f32, struct, [number]) for struct in (total, part))
        total = llvm.insertvalue(total, arith.addf(before, pinned(more)), [number])
    return total


def pinned(value: ir.Value) -> ir.Value:
    """`value`, in a register that LLVM cannot touch across a fence or a wait. It costs nothing."""
    constraints = "=f,0" if isinstance(value.type, ir.FloatType) else "=r,0"
    return llvm.inline_asm(value.type, [value], "", constraints, has_side_effects=True)


class Descriptors:
    """The descriptors of matrices in one swizzled buffer, whose rows hold `channels` elements.

    A transposed matrix that is wider than a row goes on `chunk` elements later.
    """

    def __init__(
        self, operand: Operand, shift: Int, channels: int, gap: int, chunk: int = 0
    ) -> None:
        buffer = operand.memory
        assert isinstance(buffer, Buffer)
        self.per_unit = 16 // buffer.itemsize  # Addresses and distances count units of 16 bytes.
        offset = ((buffer.offset + shift) * buffer.itemsize).cast(32)
        address = arith.addi(base_address(buffer.memory, 32), offset)
        self.low = arith.andi(arith.shrui(address, i32(4)), i32(0x3FFF))
        leading, stride = chunk // self.per_unit, gap * channels // self.per_unit
        swizzle = SWIZZLE_CODES.get(channels * buffer.itemsize, 0)
        if not swizzle:  # Rows of one unit have none, and the two distances change places.
            leading, stride = stride, leading
        if leading:
            self.low = arith.ori(self.low, i32(leading << 16))
        self.high = stride | swizzle << 30

    def at(self, offset: int) -> ir.Value:
        low = arith.extui(int_type(64), arith.addi(self.low, i32(offset // self.per_unit)))
        high = self.high << 32
        return arith.ori(low, i64(high - (high >> 63 << 64)))
