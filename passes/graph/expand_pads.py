"""The pads that no kernel took, in a form that stock IREE compiles."""

from collections.abc import Callable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import linalg, tensor

from padc.dialects import dma
from padc.passes.graph import adjoint
from padc.passes.support import edit, index, maps, pads
from padc.passes.support.index import Int
from padc.passes.support.kernel import kernels

Fill = Callable[[Sequence[Int]], ir.Value]


def expand_pads(module: ir.Operation) -> None:
    """Rewrite `dma` pads and copies, and each `tensor.pad` that IREE refuses, as gathers.

    %r = pad(%x)   ->   %r = linalg.generic { inside(i) ? %x[fold(i - low)] : fill(i) }
    """
    with module.context:
        functions = kernels(module, bufferized=False)
        taken = {op.operation for kernel in functions for op in edit.find(kernel, pads.PAD_OPS)}
        for op in [op for op in edit.find(module, pads.PAD_OPS) if op.operation not in taken]:
            with ir.InsertionPoint(op), op.location:
                expand(op)
        edit.erase_unused(module)


def expand(op: ir.OpView) -> None:
    element = op.result.type.element_type
    pad = pads.read_pad(op)
    if pad is None:
        low, high = edit.mixed(op.static_low, op.low), edit.mixed(op.static_high, op.high)
        pad = pads.Pad(op.source, dma.Padding(low, high, dma.Mode.CONSTANT))
        result = gather(pad, lambda at: move_region(op, at))
    else:
        padding = pad.padding
        grows = min(pads.static([*padding.low, *padding.high]), default=0) >= 0
        if isinstance(op, tensor.PadOp) and grows and padding.mode == dma.Mode.CONSTANT:
            return
        result = gather(pad, lambda _: edit.zero(element) if padding.fill is None else padding.fill)
    edit.replace(op, edit.cast_to(result, op.result.type))


def move_region(pad: tensor.PadOp, at: Sequence[Int]) -> ir.Value:
    """Move the computation of the pad's value to the end of the current block."""
    body = pad.region.blocks[0]
    for argument, coordinate in zip(body.arguments, at):
        argument.replace_all_uses_with(coordinate.value)
    *computation, _ = body.operations
    for op in computation:
        ir.InsertionPoint.current.block.append(op)
    return edit.yielded(body)


def gather(pad: pads.Pad, fill: Fill) -> ir.Value:
    source, padding = pad.source, pad.padding
    rank, element = source.type.rank, source.type.element_type
    low, high = ([Int.of(n) for n in amounts] for amounts in (padding.low, padding.high))
    extents = [
        Int.of(tensor.dim(source, index.constant(axis)) if n == dma.DYNAMIC else n)
        for axis, n in enumerate(source.type.shape)
    ]
    steps = [padding.interior_of(axis) + 1 for axis in range(rank)]
    spread = [
        n if step == 1 else index.choose(n < 1, Int(), (n - 1) * step + 1)
        for n, step in zip(extents, steps)
    ]
    padded = [a + n + b for a, n, b in zip(low, spread, high)]
    whole = [(n + padding.tail_of(axis)).mixed for axis, n in enumerate(padded)]
    window = pad.window or dma.Slice([0] * rank, whole, [1] * rank)

    def element_at_index(*_: ir.Value) -> ir.Value:
        at = [
            Int.of(linalg.IndexOp(axis).result) * window.strides[axis]
            + Int.of(window.offsets[axis])
            for axis in range(rank)
        ]
        before_tail = index.all_of(*(i < n for i, n, t in zip(at, padded, padding.tail) if t))
        return index.branch(
            before_tail, [element], lambda: [padded_element(at)], lambda: [edit.zero(element)]
        )[0]

    def padded_element(at: list[Int]) -> ir.Value:
        if padding.mode.is_backward:
            axes = [
                adjoint.PaddedAxis(n, -a, -b, padding.mode.adjoint) if a or b else None
                for n, a, b in zip(extents, pads.static(padding.low), pads.static(padding.high))
            ]
            return adjoint.sum_filled(axes, at, read, element)
        inner = [i - n for i, n in zip(at, low)]
        if padding.mode.reads_source:
            return read(
                [index.fold_into_source(i, n, padding.mode) for i, n in zip(inner, extents)]
            )
        inside = index.all_of(
            *(c for i, n, step in zip(inner, spread, steps) for c in (i >= 0, i < n, i % step < 1))
        )
        position = [i // step for i, step in zip(inner, steps)]
        return index.branch(inside, [element], lambda: [read(position)], lambda: [fill(at)])[0]

    def read(at: list[Int]) -> ir.Value:
        return tensor.extract(source, [i.value for i in at])

    result = tensor.empty(list(window.sizes), element)
    return maps.generic(
        range(rank), [], (result, maps.identity(range(rank))), element_at_index
    ).result
