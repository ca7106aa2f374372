"""The tile product on the matrix cores.

One MFMA multiplies 16 output channels by 16 pixels. A quarter of a wave holds a quarter of the
terms of each, and any order of the terms will do if both operands have it. So a thread loads a run
of adjacent channels from LDS at once, and the four quarters take four successive runs. With few
channels those are the runs of several taps. No product pairs an element with a zero that stands
for another group or a missing tap, so a NaN reaches only the outputs that it should.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product as every
from math import prod

from iree.compiler import ir
from iree.compiler.dialects import amdgpu, arith, llvm, vector

from padc.codegen import fp8
from padc.codegen.blocks import Generic
from padc.codegen.memory import Buffer
from padc.codegen.windows import Operand
from padc.passes.support import edit, index
from padc.passes.support.edit import int_type
from padc.passes.support.index import Condition, Int
from padc.passes.support.kernel import Name, ceil_div, is_reduction
from padc.passes.support.maps import Structured
from padc.passes.support.tiling import Tiling
from padc.targets.gpu.machine import Gpu
from padc.targets.gpu.products import Fragment, Product, offset_of
from padc.targets.gpu.swizzle import BANKS_BYTES, Swizzle
from padc.targets.gpu.values import SHARED, pointer
from padc.targets.rocm import device
from padc.targets.rocm.cdna import CHUNK, WAVE, WAVES, Cdna

EDGE = 16  # the output channels, and the pixels, of one instruction
QUARTERS = WAVE // EDGE
HELD = EDGE // QUARTERS  # the adjacent output channels that a thread gets from one instruction
CHANNEL_BYTES = (8, 16, 32, 64, 128)  # what a tile may hold of one group at one tap
SWIZZLED_ROWS = (32, 64, 128)
SWIZZLE_PERIOD = BANKS_BYTES * BANKS_BYTES // CHUNK  # in bytes


@dataclass(frozen=True)
class Shares:
    """How the waves divide a tile. Each has one group, and `block["k"]` of its output channels."""

    tiling: Tiling

    @property
    def features(self) -> int:
        return self.tiling.block.get("k", EDGE)

    @property
    def waves(self) -> dict[str, int]:
        groups, features = self.tiling.size("g"), ceil_div(self.tiling.size("k"), self.features)
        return {"pixels": WAVES // (groups * features), "g": groups, "k": features}

    @property
    def pixel_blocks(self) -> int:
        pixels = prod(size for loop, size in self.tiling.tile.items() if loop[0] == "p")
        return ceil_div(pixels, EDGE * self.waves["pixels"])

    @property
    def feature_blocks(self) -> int:
        return self.features // EDGE

    def fault(self, itemsize: int) -> str | None:
        """Why the matrix cores cannot take the tiling, if they cannot."""
        features = self.tiling.size("k")
        if self.features % EDGE or (features > 1 and features % self.features):
            return f"a block of k that is a multiple of {EDGE}, and divides the tile"
        if prod(self.waves.values()) != WAVES:
            return f"groups and blocks of k that {WAVES} waves can share"
        if self.tiling.lanes != "c" or self.tiling.size("c") * itemsize not in CHANNEL_BYTES:
            return f"lanes along c, with a tile of one of {CHANNEL_BYTES} bytes"
        return None


class Mfma(Product):
    gpu: Cdna

    def __init__(
        self, gpu: Gpu, tiling: Tiling, epilogue: Structured, initial: ir.Value, thread: Int
    ) -> None:
        super().__init__(gpu, tiling, epilogue, initial, thread)
        self.wave = index.unravel(device.wave_number(thread), self.shares.waves)

    @staticmethod
    def swizzle(tiling: Tiling, operand: str | None, itemsize: int) -> Swizzle:
        groups = tiling.size("g") if operand == Name.IMAGE else 1
        row_bytes = groups * tiling.size("c") * itemsize
        return Swizzle(row_bytes if row_bytes in SWIZZLED_ROWS else 0)

    @property
    def shares(self) -> Shares:
        return Shares(self.tiling)

    @property
    def quarter(self) -> Int:
        return self.thread % WAVE // EDGE

    def initial(self, value: ir.Value) -> list[ir.Value]:
        return [edit.splat(value, HELD)] * (self.shares.pixel_blocks * self.shares.feature_blocks)

    def own_pixels(self) -> list[tuple[dict[str, Int], Condition]]:
        """This thread's pixel in each block, and whether the tile has it."""
        count, step = prod(self.pixels.values()), EDGE * self.shares.waves["pixels"]
        first, found = self.wave["pixels"] * EDGE + self.thread % EDGE, []
        for start in range(0, count, step):
            wanted = start + step <= count or first + start < count
            number = index.choose(wanted, first + start, Int())
            found.append((index.unravel(number, self.pixels), wanted))
        return found

    def multiply(self, product: Generic) -> None:
        image, weights = product.inputs
        assert image and weights
        itemsize, wave = edit.element_bytes(image.memory.element), self.wave
        width = min(self.tiling.size("c"), CHUNK // itemsize)
        reduced = sorted(filter(is_reduction, product.op.loops), key=lambda loop: loop == "c")
        spans = [range(0, self.tiling.size(n), width if n == "c" else 1) for n in reduced]
        runs = [dict(zip(reduced, map(Int.of, at))) for at in every(*spans)]
        pixels, filters = (
            RunLoader(operand, self.swizzle(self.tiling, name, itemsize), width, self.quarter)
            for operand, name in ((image, Name.IMAGE), (weights, Name.FILTER))
        )
        own_pixels = [at | {"g": wave["g"]} for at, _ in self.own_pixels()]
        feature = wave["k"] * self.shares.features + self.thread % EDGE
        own_filters = [
            {"g": wave["g"], "k": feature + start} for start in range(0, self.shares.features, EDGE)
        ]
        totals = [variable.get() for variable in self.accumulators]
        for first in range(0, len(runs), QUARTERS):
            step = runs[first : first + QUARTERS]
            left = [self.factors(filters.load(at, step)) for at in own_filters]
            right = [self.factors(pixels.load(at, step)) for at in own_pixels]
            for part in range(len(left[0])):
                for number, (b, a) in enumerate(every(right, left)):
                    totals[number] = instruction(a[part], b[part], totals[number])
        for variable, value in zip(self.accumulators, totals):
            variable.set(value)

    def factors(self, run: ir.Value) -> list[ir.Value]:
        """A run of channels, cut into the operands of successive instructions."""
        depths = dict(self.gpu.mfma_depths)
        run = run if str(run.type.element_type) in depths else fp8_as_f16(run)
        (width,) = run.type.shape
        size = min(depths[str(run.type.element_type)] // QUARTERS, width)
        if size == 1:
            return [vector.extract(run, [], [lane]) for lane in range(width)]
        starts = range(0, width, size)
        return [vector.shuffle(run, run, list(range(start, start + size))) for start in starts]

    def fragments(self) -> list[Fragment]:
        wave, found = self.wave, []
        first = wave["k"] * self.shares.features + self.quarter * HELD
        for pixel, wanted in self.own_pixels():
            if self.tiling.size("k") == 1:  # All 16 rows have read the one filter.
                is_first = index.all_of(wanted, self.quarter < 1)
                found.append(Fragment(pixel | {"g": wave["g"]}, "k", 1, is_first))
                continue
            for start in range(0, self.shares.features, EDGE):
                at = pixel | {"g": wave["g"], "k": first + start}
                found.append(Fragment(at, "k", HELD, wanted))
        return found

    def values(self) -> Iterator[ir.Value]:
        for variable in self.accumulators:
            held = variable.get()
            yield vector.extract(held, [], [0]) if self.tiling.size("k") == 1 else held


@dataclass(frozen=True)
class RunLoader:
    """Loads of `width` adjacent channels from a tile in LDS."""

    operand: Operand
    swizzle: Swizzle
    width: int
    quarter: Int

    def load(self, at: dict[str, Int], runs: Sequence[dict[str, Int]]) -> ir.Value:
        """The one of `runs` that this quarter of the wave takes, or zeros past the last."""
        tile = self.operand.memory
        assert isinstance(tile, Buffer)
        first, *others = (offset_of(self.operand, run) for run in runs)
        start = tile.address(self.operand.coordinates(at)) + first
        start += self.pick([0, *(offset - first for offset in others)])
        # Whole periods of the swizzle become the instruction's offset.
        periods = start.offset - start.offset % (SWIZZLE_PERIOD // tile.itemsize)
        place = self.swizzle.place(start - periods, tile.itemsize) + periods
        size = self.width * tile.itemsize
        run = llvm.load(device.words(size), pointer(tile.memory, place, SHARED), alignment=size)
        if len(runs) < QUARTERS:
            has_run = index.as_value(self.quarter < len(runs))
            run = arith.select(has_run, run, llvm.mlir_zero(run.type))
        return vector.bitcast(ir.VectorType.get([self.width], tile.element), run)

    def pick(self, offsets: Sequence[int]) -> Int:
        """The one of `offsets`, which start with 0, that belongs to this quarter."""
        if len(offsets) == QUARTERS and all(n * offsets[1] == x for n, x in enumerate(offsets)):
            return self.quarter * offsets[1]
        own = Int()
        for number, offset in list(enumerate(offsets))[1:]:
            own = index.choose(self.quarter < number, own, Int.of(offset))
        return own


def fp8_as_f16(run: ir.Value) -> ir.Value:
    """Widen a vector of fp8, exactly, with instructions that each take two elements."""
    form, f16 = fp8.FORMATS[str(run.type.element_type)], fp8.like(run, ir.F16Type.get())
    byte = arith.extui(fp8.like(run, int_type(16)), arith.bitcast(fp8.like(run, int_type(8)), run))
    high = arith.shli(byte, fp8.number(byte, 8))
    if form is fp8.FORMATS["f8E5M2"]:  # It is the upper half of an f16.
        return arith.bitcast(f16, high)
    # Shifting leaves a copy of the sign in the exponent's top bit, which only a NaN should set.
    shifted = arith.andi(arith.shrsi(high, fp8.number(byte, 1)), fp8.number(byte, ~0x4000))
    nan = arith.andi(arith.addi(shifted, fp8.number(byte, 0x80)), fp8.number(byte, 0x4000))
    scaled = arith.bitcast(f16, arith.ori(shifted, nan))
    return arith.mulf(scaled, fp8.number(scaled, 2.0 ** (15 - form.bias)))


def instruction(filters: ir.Value, pixels: ir.Value, totals: ir.Value) -> ir.Value:
    depth = QUARTERS * prod(getattr(filters.type, "shape", []))
    return amdgpu.mfma(EDGE, EDGE, depth, filters, pixels, totals)
