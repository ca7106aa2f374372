"""A tile of the image that is nothing but zero padding is neither copied nor multiplied."""

from iree.compiler import ir
from iree.compiler.dialects import arith, func, linalg, scf

from padc.dialects import dma
from padc.passes.support import edit, gaps, index, maps, pads, stages
from padc.passes.support.gaps import Gap
from padc.passes.support.index import Condition, Int
from padc.passes.support.kernel import (
    ADJOINT,
    FINITE,
    WORKERS,
    Name,
    ceil_div,
    fused_factors,
    kernels,
    name_of,
)
from padc.passes.support.shapes import shape_of
from padc.passes.support.stages import Stage
from padc.passes.support.tiling import Tiling


def skip_padding(module: ir.Operation) -> None:
    """In each kernel whose tiling `skips_padding`, guard the work on a window of the image.

    for tap:                                for tap:
      %w = dma.window %x [p + tap]            %w = dma.window %x [p + tap]
      copy(%w); product             ->        scf.if (%w meets %x) { copy(%w); product }

    Zero times an infinity is NaN, so the filter must be known to have none. That is not so for the
    zeros round an adjoint's image or between its elements, which only stand for products that do
    not exist. A window that steps over the latter becomes one of the plain image.

    Where a tile keeps such zeros, a product by FMAs gets `padc.gaps`, which says where they are.
    """
    for function in kernels(module, bufferized=True):
        tiling = Tiling.read(function)
        with function.location:
            if tiling.skips_padding and (window := zero_padded_image(function)):
                guard_image(function, window)
            if tiling.product == "fma" and (window := zero_padded_image(function)):
                mark_gaps(stages.find(function, Stage.PRODUCT)[0], window)


def zero_padded_image(function: func.FuncOp) -> dma.WindowOp | None:
    """What the image's tile is a copy of, if the kernel has one such copy and one product."""
    transfers = edit.find(function, dma.StartTransferOp)
    into_rings = [op for op in transfers if isinstance(op.target.owner, dma.AcquireOp)]
    images = [op for op in into_rings if name_of(op.target.owner.ring) == Name.IMAGE]
    if len(images) != 1 or len(stages.find(function, Stage.PRODUCT)) != 1:
        return None
    window = images[0].source.owner
    if not isinstance(window, dma.WindowOp) or window.mode != dma.Mode.CONSTANT:
        return None
    return window if edit.is_zero(window.padding.fill) else None


def mark_gaps(product: linalg.GenericOp, window: dma.WindowOp) -> None:
    box, padding, op = window.window, window.padding, maps.Structured.read(product)
    assert box
    reads_whole_tile = isinstance(op.inputs[0][0].owner, dma.WaitForSlotOp)
    if not (any(padding.interior) and reads_whole_tile and fused_factors(op)):
        return
    found = []
    for axis, low in enumerate(pads.static(padding.low)):
        step = padding.interior_of(axis) + 1
        first = remainder(box.offsets[axis], step) if box.strides[axis] == 1 else None
        found.append(Gap() if first is None else Gap(step, (first - low) % step))
    gaps.write(product, found)


def remainder(offset: dma.Index, step: int) -> int | None:
    """`offset` modulo `step`, if that is the same in every tile."""
    if isinstance(offset, int):
        return offset % step
    if edit.is_constant(offset):
        return remainder(offset.owner.value.value, step)
    if not isinstance(offset.owner, arith.AddIOp | arith.MulIOp):
        return None
    a, b = (remainder(operand, step) for operand in offset.owner.operands)
    is_product = isinstance(offset.owner, arith.MulIOp)
    if a is None or b is None:
        return 0 if is_product and 0 in (a, b) else None
    return (a * b if is_product else a + b) % step


def guard_image(function: func.FuncOp, window: dma.WindowOp) -> None:
    if stages.find(function, Stage.FACTOR_SUMS):  # They need every tile.
        return
    (transfer,) = edit.users(window.result)
    loop = transfer.operation.parent.opview
    if not isinstance(loop, scf.ForOp) or WORKERS in loop.attributes:
        return
    *ops, _ = loop.body.operations
    if window not in ops:
        return
    with ir.InsertionPoint.after(window):
        skips_border = FINITE in function.attributes or ADJOINT in function.attributes
        is_inside = not skips_border or meets_source(window)
        plain, is_on_elements = without_interior(window)
        is_live = index.all_of(is_inside, is_on_elements)
        if is_live is True:
            return
        with index.when(is_live):
            guarded = ir.InsertionPoint.current.block
    for op in ops[ops.index(window) + 1 :]:
        op.move_before(guarded.operations[-1])
    if plain != window:
        edit.replace(window, plain.result)


def without_interior(window: dma.WindowOp) -> tuple[dma.WindowOp, Condition]:
    """A window with no interior padding, and when it equals `window`, which else is all zeros."""
    box, padding, shape = window.window, window.padding, window.source.type.shape
    assert box
    steps = [padding.interior_of(axis) + 1 for axis in range(len(shape))]
    is_in_step = all(n == 1 or by % step == 0 for n, by, step in zip(box.sizes, box.strides, steps))
    has_zeros = set(steps) != {1} and window.source.type.has_static_shape
    if not (has_zeros and is_in_step) or min(pads.static([*padding.low, *padding.high])) < 0:
        return window, True
    low, high, offsets, conditions = pads.static(padding.low), [], [], []
    for axis, (step, first, after) in enumerate(zip(steps, box.offsets, pads.static(padding.high))):
        place = Int.of(first) + -low[axis] % step  # It is a multiple of `step` at an element.
        conditions.append(place % step < 1)
        offsets.append((place // step).mixed)
        high.append(ceil_div(after + padding.tail_of(axis), step))
    low = list(map(ceil_div, low, steps))
    strides = [max(by // step, 1) for by, step in zip(box.strides, steps)]
    plain = dma.Padding(low, high, dma.Mode.CONSTANT, padding.fill)
    sizes = window.result.type.shape
    narrower = dma.WindowOp(sizes, window.source, plain, dma.Slice(offsets, sizes, strides))
    return narrower, index.all_of(*conditions)


def meets_source(window: dma.WindowOp) -> Condition:
    box, padding, conditions = window.window, window.padding, []
    assert box
    sides = zip(pads.static(padding.low), pads.static(padding.high), shape_of(window.source))
    for axis, (low, high, size) in enumerate(sides):
        first, span = Int.of(box.offsets[axis]), (box.sizes[axis] - 1) * box.strides[axis] + 1
        conditions.append(low < span or first >= low - span + 1)
        conditions.append(high <= 0 or first < low + padding.spread(axis, size))
    return index.all_of(*conditions)
