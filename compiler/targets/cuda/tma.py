"""Copies by the tensor memory accelerator, whose out-of-bounds fill is the zero padding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod

from iree.compiler import ir
from iree.compiler.dialects import llvm, nvvm

from padc.codegen.memory import Buffer
from padc.codegen.windows import Window
from padc.passes.support.edit import int_type
from padc.passes.support.index import Int
from padc.passes.support.symbolic import is_open
from padc.targets.cuda import device
from padc.targets.cuda.device import Barrier
from padc.targets.cuda.hopper import HOPPER
from padc.targets.cuda.swizzle import INTERLEAVED_ROWS, ROW_BYTES, Chunked, Interleaved
from padc.targets.gpu.swizzle import Swizzle
from padc.targets.gpu.values import GENERIC, GLOBAL, advanced, i32, pointer
from padc.targets.search import divisors

DESCRIPTOR_BYTES = 128


@dataclass(frozen=True)
class Axis:
    extent: int  # It and the stride may be `Symbolic`.
    stride: int  # in elements
    size: int
    step: int = 1
    first: Int = Int()
    padded: bool = False


@dataclass(frozen=True)
class Box:
    """A window in TMA's terms. Its axes are listed from the innermost."""

    source: Buffer
    axes: Sequence[Axis]
    swizzle: Swizzle
    chunks: int = 1  # The window is so many boxes, side by side along the innermost axis.

    @property
    def elements(self) -> int:
        return prod(axis.size for axis in self.axes)

    def broken_rule(self) -> str | None:
        inner, itemsize = self.axes[0], self.source.itemsize
        starts = inner.first.divisor, self.source.offset.divisor
        aligned = [inner.size, *starts, *(axis.stride for axis in self.axes[1:])]
        if len(self.axes) > HOPPER.tma_rank:
            return f"it has {len(self.axes)} axes, and TMA takes {HOPPER.tma_rank}"
        if inner.stride * inner.step != 1:
            return f"its innermost elements are {inner.stride * inner.step} apart, not adjacent"
        if self.swizzle.row_bytes not in (0, inner.size * itemsize):
            return f"its rows are not the {self.swizzle.row_bytes} bytes of the swizzle"
        for elements in aligned:
            if elements * itemsize % HOPPER.tma_alignment:
                return f"{elements * itemsize} bytes are no multiple of {HOPPER.tma_alignment}"
        for axis in self.axes:
            if axis.step > HOPPER.tma_step or axis.size * axis.step > HOPPER.engine_box:
                return f"{axis.size} elements at a step of {axis.step} are too many for a box"
            if not is_open(axis.extent) and not 0 < axis.extent < 2**31:
                return f"an extent of {axis.extent} is out of range"
        return None


def plan(window: Window, swizzle: Swizzle) -> Box | str:
    """The box that copies `window`, or the rule of TMA's that it breaks."""
    folds = window.mode.reads_source and any(b.low or b.high for b in window.borders)
    if folds or window.fill is not None:
        return "its padding is not zero"
    if any(border.interior for border in window.borders):
        return "it has padding between its elements"
    source = window.source
    every = zip(window.borders, source.strides, window.shape, window.steps, window.origin)
    axes = [
        Axis(border.end, stride, size, step, first, border.pads)
        for border, stride, size, step, first in every
        if border.extent > 1 or border.pads
    ][::-1] or [Axis(1, 1, 1)]
    chunks = 1
    if isinstance(swizzle, Chunked):
        axes[0], chunks = replace(axes[0], size=swizzle.width), swizzle.columns // swizzle.width
    elif is_one_run(axes):
        axes = as_rows(axes, swizzle, source.itemsize)
    elif isinstance(swizzle, Interleaved):
        return "only a packed filter can be interleaved"
    else:
        axes = with_long_rows(axes, swizzle.row_bytes // source.itemsize or HOPPER.engine_box)
    box = Box(source, merged(axes), swizzle, chunks)
    return box.broken_rule() or box


def is_one_run(axes: Sequence[Axis]) -> bool:
    """Whether the window is one of the equal runs of memory that make up the source."""
    whole = 0
    while whole < len(axes) and axes[whole].size == axes[whole].extent:
        whole += 1
    return (
        all(not axis.padded and axis.step == 1 and not is_open(axis.extent) for axis in axes)
        and all(axis.size == 1 for axis in axes[whole:])
        and [a.stride for a in axes] == [prod(b.extent for b in axes[:n]) for n in range(len(axes))]
    )


def as_rows(axes: Sequence[Axis], swizzle: Swizzle, itemsize: int) -> list[Axis]:
    """One run of memory, cut into axes that each fit a box."""
    elements, total = prod(axis.size for axis in axes), prod(axis.extent for axis in axes)
    fitting = [n for n in divisors(elements) if n <= HOPPER.engine_box]
    aligned = [n for n in fitting if n * itemsize % HOPPER.tma_alignment == 0]
    row = swizzle.row_bytes // itemsize or max(aligned, default=1)
    if isinstance(swizzle, Interleaved):
        parts = [Axis(2, row, 2), Axis(4, 8 * row, 4), Axis(4, 2 * row, 4)]
        unit = INTERLEAVED_ROWS * row
    else:
        rows = max(n for n in fitting if elements // row % n == 0)
        parts, unit = [Axis(rows, row, rows)], rows * row
    first = sum((a.first * (a.stride // unit) for a in axes if a.size < a.extent), Int())
    return [Axis(row, 1, row), *parts, Axis(total // unit, unit, elements // unit, first=first)]


def with_long_rows(axes: list[Axis], most: int) -> list[Axis]:
    """Join whole rows, up to `most` elements: TMA takes as long over a short row as a long one."""
    inner, outer = axes[0], axes[min(1, len(axes) - 1)]
    whole = inner.size == inner.extent == outer.stride and inner.stride == 1 and not inner.padded
    if len(axes) == 1 or not whole or outer.step > 1 or inner.size * outer.size > most:
        return axes
    elements = inner.size
    row = Axis(
        outer.extent * elements, 1, outer.size * elements, 1, outer.first * elements, outer.padded
    )
    return with_long_rows([row, *axes[2:]], most)


def merged(axes: list[Axis]) -> list[Axis]:
    """With too many axes, fold one of size 1 into the coordinate of the next inner one."""
    for at, (inner, outer) in enumerate(pairwise(axes) if len(axes) > HOPPER.tma_rank else ()):
        ratio, rest = outer.stride // inner.stride, outer.stride % inner.stride
        if outer.size == 1 and ratio and not (rest or inner.padded or outer.padded):
            extent = (outer.extent - 1) * ratio + inner.extent
            both = replace(inner, extent=extent, first=inner.first + outer.first * ratio)
            return merged([*axes[:at], both, *axes[at + 2 :]])
    return axes


def write_descriptor(box: Box, draft: ir.Value, final: ir.Value) -> None:
    """Write the descriptor of `box` to `final`. A kernel must, since IREE passes it only pointers.

    Setting a field is a read and a write, so the descriptor is first built at `draft`, in L1.
    """
    field, itemsize = nvvm.TensormapField, box.source.itemsize
    words = ir.VectorType.get([4], int_type(32))
    for at in range(0, DESCRIPTOR_BYTES, 16):
        llvm.store(llvm.mlir_zero(words), advanced(draft, Int.of(at)), alignment=16)
    address = llvm.ptrtoint(int_type(64), pointer(box.source.memory, box.source.offset, GLOBAL))
    nvvm.TensormapReplaceOp(field.GLOBAL_ADDRESS, draft, new_value=address)
    nvvm.TensormapReplaceOp(field.RANK, draft, new_value=i32(len(box.axes) - 1))
    for number, axis in enumerate(box.axes):
        for name, value in (
            (field.BOX_DIM, axis.size * axis.step),
            (field.GLOBAL_DIM, axis.extent),
            (field.ELEMENT_STRIDE, axis.step),
        ):
            nvvm.TensormapReplaceOp(name, draft, new_value=Int.of(value).cast(32), ord=number)
        if number:
            stride = Int.of(axis.stride * itemsize).cast(64)
            nvvm.TensormapReplaceOp(field.GLOBAL_STRIDE, draft, new_value=stride, ord=number - 1)
    swizzle = f"b{box.swizzle.row_bytes}" if box.swizzle.row_bytes in ROW_BYTES else "no_swizzling"
    for name, choice in (
        (field.ELEMTYPE, f"u{8 * itemsize}"),
        (field.INTERLEAVE_LAYOUT, "no_interleave"),
        (field.SWIZZLE_MODE, swizzle),
        (field.FILL_MODE, "zero"),
    ):
        attribute = ir.Attribute.parse(f"#nvvm.tensormap_{name}<{choice}>")
        nvvm.TensormapReplaceOp(name, draft, new_value_attr=attribute)
    for at in range(0, DESCRIPTOR_BYTES, 16):
        value = llvm.load(words, advanced(draft, Int.of(at)), alignment=16)
        llvm.store(value, advanced(final, Int.of(at)), alignment=16)
    nvvm.FenceProxyReleaseOp(nvvm.MemScopeKind.GPU)
    nvvm.FenceProxyAcquireOp(nvvm.MemScopeKind.GPU, as_generic(final), i32(DESCRIPTOR_BYTES))


def as_generic(address: ir.Value) -> ir.Value:
    return llvm.addrspacecast(llvm.PointerType.get(GENERIC), address)


def start(box: Box, descriptor: ir.Value, slot: Buffer, full: Barrier) -> None:
    full.arrive_expecting(box.chunks * box.elements * box.source.itemsize)
    inner, *outer = box.axes
    for chunk in range(box.chunks):
        # A block's own shared memory has the same addresses in its cluster's. Naming the block's
        # would take PTX 8.6.
        target = pointer(slot.memory, slot.offset + chunk * box.elements, device.CLUSTER_SHARED)
        firsts = [inner.first + chunk * inner.size, *(axis.first for axis in outer)]
        nvvm.CpAsyncBulkTensorGlobalToSharedClusterOp(
            target, as_generic(descriptor), [first.cast(32) for first in firsts], full.address, []
        )
