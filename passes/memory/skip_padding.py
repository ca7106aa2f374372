"""A tile of the image that is nothing but zero padding is neither copied nor multiplied."""

from iree.compiler import ir
from iree.compiler.dialects import func, scf

from padc.dialects import dma
from padc.passes.support import edit, index, pads, stages
from padc.passes.support.index import Condition, Int
from padc.passes.support.kernel import FINITE, WORKERS, Name, kernels, name_of
from padc.passes.support.stages import Stage
from padc.passes.support.tiling import Tiling


def skip_padding(module: ir.Operation) -> None:
    """In each kernel whose tiling `skips_padding`, guard the work on a window of the image.

    for tap:                                for tap:
      %w = dma.window %x [p + tap]            %w = dma.window %x [p + tap]
      copy(%w); product             ->        scf.if (%w meets %x) { copy(%w); product }

    Zero times an infinity is NaN, so the filter must be known to have none.
    """
    for function in kernels(module, bufferized=True):
        if FINITE in function.attributes and Tiling.read(function).skips_padding:
            with function.location:
                guard_image(function)


def guard_image(function: func.FuncOp) -> None:
    transfers = edit.find(function, dma.StartTransferOp)
    into_rings = [op for op in transfers if isinstance(op.target.owner, dma.AcquireOp)]
    images = [op for op in into_rings if name_of(op.target.owner.ring) == Name.IMAGE]
    if len(images) != 1 or len(stages.find(function, Stage.PRODUCT)) != 1:
        return
    window, loop = images[0].source.owner, images[0].operation.parent.opview
    is_zeros = window.mode == dma.Mode.CONSTANT and edit.is_zero(window.padding.fill)
    if not is_zeros or not isinstance(loop, scf.ForOp) or WORKERS in loop.attributes:
        return
    *ops, _ = loop.body.operations
    if window not in ops:
        return
    with ir.InsertionPoint.after(window):
        is_live = meets_source(window)
        if is_live is True:
            return
        with index.when(is_live):
            guarded = ir.InsertionPoint.current.block
    for op in ops[ops.index(window) + 1 :]:
        op.move_before(guarded.operations[-1])


def meets_source(window: dma.WindowOp) -> Condition:
    box, padding, conditions = window.window, window.padding, []
    assert box
    sides = zip(pads.static(padding.low), pads.static(padding.high), window.source.type.shape)
    for axis, (low, high, size) in enumerate(sides):
        first, span = Int.of(box.offsets[axis]), (box.sizes[axis] - 1) * box.strides[axis] + 1
        conditions.append(low < span or first >= low - span + 1)
        conditions.append(high <= 0 or first < low + padding.spread(axis, size))
    return index.all_of(*conditions)
