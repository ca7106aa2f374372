"""Tiled kernels move from tensors to buffers."""

from iree.compiler import ir
from iree.compiler.dialects import func, linalg, memref, tensor

from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.passes.support import edit, pads
from padc.passes.support.kernel import Name, is_tiled, kernels, name_of, named
from padc.passes.support.tiling import Tiling

WHOLE_TENSOR_OPS = (tensor.PadOp, dma.PadOp, dma.UnpadOp, linalg.PackOp)


def bufferize(module: ir.Operation) -> None:
    """Give each tile a buffer, and turn each tensor copy into a transfer from a window.

        %t, %token = dma.start_tensor_copy %x      %w = dma.window %x, padding, window
        %a = dma.wait_for_tensor_copy %t      ->   %a = memref.alloc in L1
                                                   dma.wait_for_transfer(dma.start_transfer %w, %a)

    The result becomes a last argument, and each of its tiles goes out through a window that drops
    what lies past the end. An operand that the tiling keeps in place is used through its window,
    with no buffer and no transfer. Upstream's one-shot bufferization does the rest.
    """
    for function in kernels(module, bufferized=False):
        if not is_tiled(function) or edit.find(function, WHOLE_TENSOR_OPS):
            needed = "--tile-for-l1, --pack-constants and --promote-pads-to-l1"
            raise IRError(function, f"cannot be bufferized before {needed} have taken all of it")
        with function.location:
            lower_to_bridges(function, Tiling.read(function))
        edit.run_upstream_alone(function, "one-shot-bufferize{allow-unknown-ops},canonicalize,cse")


def lower_to_bridges(function: func.FuncOp, tiling: Tiling) -> None:
    """Lower all that one-shot bufferization does not know, between casts to and from tensors."""
    output = take_buffers(function)
    for op in edit.find(function, linalg.TransposeOp):
        with ir.InsertionPoint(op):
            edit.replace(op, as_tensor(transposed(as_buffer(op.input, op), list(op.permutation))))
    for op in edit.find(function, dma.WaitForTensorCopyOp):
        copy_in(op, tiling)
    for op in edit.find(function, tensor.InsertSliceOp):
        copy_out(op, output, tiling)
    for op in edit.find(function, tensor.EmptyOp):
        if name := name_of(op):
            space = dma.Space(tiling.accumulator) if name == Name.SUMS else dma.Space.REGISTERS
            with ir.InsertionPoint(op):
                edit.replace(op, as_tensor(allocate(op.result.type, space, name), writable=True))


def take_buffers(function: func.FuncOp) -> ir.Value:
    """Make the arguments buffers, and add one for the result."""
    block = function.entry_block
    with ir.InsertionPoint.at_block_begin(block):
        for argument in block.arguments:
            argument.set_type(ir.MemRefType.get(argument.type.shape, argument.type.element_type))
            cast = as_tensor(argument)
            argument.replace_all_uses_except(cast, cast.owner.operation)
    result = function.type.results[0]
    output = block.add_argument(
        ir.MemRefType.get(result.shape, result.element_type), function.location
    )
    edit.erase(block.operations[-1])
    func.ReturnOp([], ip=ir.InsertionPoint(block))
    signature = ir.FunctionType.get([argument.type for argument in block.arguments], [])
    function.attributes["function_type"] = ir.TypeAttr.get(signature)
    return output


def copy_in(wait: dma.WaitForTensorCopyOp, tiling: Tiling) -> None:
    start, name = wait.start, name_of(wait.start)
    if start.window is None:
        raise IRError(start, "must name a window in a kernel")
    if len(edit.users(start.token)) > 1:
        raise IRError(start, "must be waited for once in a kernel")
    with ir.InsertionPoint(start):
        source = as_buffer(start.source, start)
        tile = dma.WindowOp(wait.result.type.shape, source, start.padding, start.window).result
        token = None
        if name not in tiling.in_place:
            window, tile = tile, allocate(wait.result.type, dma.Space.L1, name)
            token = dma.StartTransferOp(window, tile).result
    with ir.InsertionPoint(wait):
        if token is not None:
            dma.WaitForTransferOp(token)
        edit.replace(wait, as_tensor(tile))
    edit.erase(start)


def copy_out(insert: tensor.InsertSliceOp, output: ir.Value, tiling: Tiling) -> None:
    epilogue, kind = insert.source.owner, insert.source.type
    if not isinstance(epilogue, linalg.GenericOp) or not isinstance(
        epilogue.outputs[0].owner, tensor.EmptyOp
    ):
        raise IRError(insert, "must store the result of an epilogue in a kernel")
    rounding = [whole - n for whole, n in zip(insert.dest.type.shape, output.type.shape)]
    padding = dma.Padding([0] * kind.rank, rounding, dma.Mode.POISON)
    with ir.InsertionPoint(insert):
        window = dma.WindowOp(kind.shape, output, padding, pads.read_window(insert)).result
        in_place = Name.OUTPUT in tiling.in_place
        tile = window if in_place else allocate(kind, dma.Space.L1, Name.OUTPUT)
        unused = epilogue.outputs[0].owner
        edit.replace(unused, destination := as_tensor(tile, writable=True))
        epilogue.move_after(destination.owner)
        # This use keeps the epilogue alive, and holds its result to the tile's buffer.
        keep = {"writable": ir.UnitAttr.get()}
        ir.Operation.create(
            "bufferization.materialize_in_destination", [], [epilogue.result, tile], keep
        )
        if not in_place:
            dma.WaitForTransferOp(dma.StartTransferOp(tile, window).result)
    edit.replace(insert, insert.dest)


def allocate(kind: ir.RankedTensorType, space: dma.Space, name: str | None) -> ir.Value:
    buffer = dma.buffer_type(kind.shape, kind.element_type, space)
    return named(memref.AllocOp(buffer, [], []), name).result


def transposed(buffer: ir.Value, order: list[int]) -> ir.Value:
    strides, _ = buffer.type.get_strides_and_offset()
    layout = ir.StridedLayoutAttr.get(0, [strides[axis] for axis in order])
    shape = [buffer.type.shape[axis] for axis in order]
    result = ir.MemRefType.get(shape, buffer.type.element_type, layout)
    return memref.transpose(result, buffer, ir.AffineMap.get_permutation(order))


def as_tensor(buffer: ir.Value, *, writable: bool = False) -> ir.Value:
    kind = ir.RankedTensorType.get(buffer.type.shape, buffer.type.element_type)
    flags = {name: ir.UnitAttr.get() for name in ["restrict", *["writable"] * writable]}
    return ir.Operation.create("bufferization.to_tensor", [kind], [buffer], flags).result


def as_buffer(value: ir.Value, reader: ir.OpView) -> ir.Value:
    """Undo `as_tensor`."""
    if getattr(value.owner, "name", None) != "bufferization.to_tensor":
        raise IRError(reader, "must read an argument of its kernel, or a transpose of one")
    return value.owner.operands[0]
