"""Tiled kernels move from tensors to buffers."""

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import func, linalg, memref, tensor

from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.dialects.kernel import PreviousOp
from padc.passes.support import edit, maps, pads, stages
from padc.passes.support.kernel import (
    RESULTS,
    Name,
    is_attention,
    is_tiled,
    kernels,
    name_of,
    named,
    size_count,
)
from padc.passes.support.stages import Stage
from padc.passes.support.tiling import Tiling, to_attribute

WHOLE_TENSOR_OPS = (tensor.PadOp, dma.PadOp, dma.UnpadOp, linalg.PackOp)


def bufferize(module: ir.Operation) -> None:
    """Give each tile a buffer, and turn each tensor copy into a transfer from a window.

        %t, %token = dma.start_tensor_copy %x      %w = dma.window %x, padding, window
        %a = dma.wait_for_tensor_copy %t      ->   %a = memref.alloc in L1
                                                   dma.wait_for_transfer(dma.start_transfer %w, %a)

    Each result becomes a last argument, and each of its tiles goes out through a window that drops
    what lies past the end. An operand that the tiling keeps in place is used through its window,
    with no buffer and no transfer. Upstream's one-shot bufferization does the rest.
    """
    for function in kernels(module, bufferized=False):
        if is_attention(function):
            continue
        if not is_tiled(function) or edit.find(function, WHOLE_TENSOR_OPS):
            needed = "--tile-for-l1, --pack-constants and --promote-pads-to-l1"
            raise IRError(function, f"cannot be bufferized before {needed} have taken all of it")
        with function.location:
            lower_to_bridges(function, Tiling.read(function))
        edit.run_upstream_alone(function, "one-shot-bufferize{allow-unknown-ops},canonicalize,cse")


def lower_to_bridges(function: func.FuncOp, tiling: Tiling) -> None:
    """Lower all that one-shot bufferization does not know, between casts to and from tensors."""
    outputs = take_buffers(function)
    for op in edit.find(function, PreviousOp):
        view_previous(op, outputs)
    for op in stages.find(function, Stage.PROLOGUE):
        defer_prologue(maps.Structured.read(op))
    for op in edit.find(function, linalg.TransposeOp):
        with ir.InsertionPoint(op):
            edit.replace(op, as_tensor(transposed(as_buffer(op.input, op), list(op.permutation))))
    for op in edit.find(function, dma.WaitForTensorCopyOp):
        copy_in(op, tiling)
    for op in edit.find(function, tensor.InsertSliceOp):
        if name_of(op) == Name.FACTOR_SUMS:
            store_sums(op, outputs.pop())
    if inserts := edit.find(function, tensor.InsertSliceOp):
        copy_out(inserts, outputs, tiling)
    for op in edit.find(function, tensor.EmptyOp):
        if name := name_of(op):
            space = (
                dma.Space(tiling.accumulator) if name == Name.ACCUMULATOR else dma.Space.REGISTERS
            )
            with ir.InsertionPoint(op):
                edit.replace(op, as_tensor(allocate(op.result.type, space, name), writable=True))


def take_buffers(function: func.FuncOp) -> list[ir.Value]:
    """Make the arguments buffers, and add one for each result."""
    block = function.entry_block
    with ir.InsertionPoint.at_block_begin(block):
        for argument in list(block.arguments)[size_count(function) :]:
            argument.set_type(in_main_memory(argument.type))
            cast = as_tensor(argument)
            argument.replace_all_uses_except(cast, cast.owner.operation)
    kinds = map(in_main_memory, function.type.results)
    outputs = [block.add_argument(kind, function.location) for kind in kinds]
    if len(outputs) > 1:
        function.attributes[RESULTS] = to_attribute(len(outputs))
    edit.erase(block.operations[-1])
    func.ReturnOp([], ip=ir.InsertionPoint(block))
    signature = ir.FunctionType.get([argument.type for argument in block.arguments], [])
    function.attributes["function_type"] = ir.TypeAttr.get(signature)
    return outputs


def view_previous(op: PreviousOp, outputs: Sequence[ir.Value]) -> None:
    if op.result_number >= len(outputs):
        raise IRError(op, "must name a result of its kernel")
    with ir.InsertionPoint(op):
        operands = as_buffer(op.initial, op), outputs[op.result_number], op.step
        view = PreviousOp(*operands, op.result_number, backwards=op.backwards)
        edit.replace(op, as_tensor(view.result))


def defer_prologue(prologue: maps.Structured) -> None:
    """Give it a buffer that stands for its result, and that no target allocates."""
    with ir.InsertionPoint(prologue.op):
        kind, sizes = in_main_memory(prologue.op.result.type), prologue.output[0].owner.operands
        result = named(memref.AllocOp(kind, list(sizes), []), Name.PROLOGUE).result
        op = maps.generic(
            range(len(prologue.loops)),
            [(as_buffer(value, prologue.op), axes) for value, axes in prologue.inputs],
            (result, prologue.output[1]),
            lambda *elements: edit.inline(prologue.body, elements),
        )
        stages.marked(op, Stage.PROLOGUE)
        edit.replace(prologue.op, as_tensor(result))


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


def copy_out(
    inserts: Sequence[tensor.InsertSliceOp], outputs: Sequence[ir.Value], tiling: Tiling
) -> None:
    """Have the epilogue write the tile of each result, through a window of its output."""
    epilogue = inserts[0].source.owner
    if not (
        isinstance(epilogue, linalg.GenericOp)
        and [insert.source for insert in inserts] == list(epilogue.results)
        and len(inserts) == len(outputs)
        and all(isinstance(tile.owner, tensor.EmptyOp) for tile in epilogue.outputs)
    ):
        raise IRError(inserts[0], "must store the result of an epilogue in a kernel")
    in_place = Name.OUTPUT in tiling.in_place
    with ir.InsertionPoint(inserts[-1]):
        windows, tiles = list(map(output_window, inserts, outputs)), []
        for window, unused in zip(windows, list(epilogue.outputs)):
            tiles.append(window if in_place else allocate(window.type, dma.Space.L1, Name.OUTPUT))
            edit.replace(unused.owner, as_tensor(tiles[-1], writable=True))
        epilogue.move_before(inserts[-1])
        for result, tile in zip(epilogue.results, tiles):
            # This use keeps the epilogue alive, and holds its result to the tile's buffer.
            materialize(result, tile)
        for tile, window in zip(tiles, windows) if not in_place else ():
            dma.WaitForTransferOp(dma.StartTransferOp(tile, window).result)
    for insert in inserts:
        edit.replace(insert, insert.dest)


def store_sums(insert: tensor.InsertSliceOp, output: ir.Value) -> None:
    """It becomes a `memref.copy`, from registers to a window."""
    with ir.InsertionPoint(insert):
        materialize(insert.source, output_window(insert, output))
    edit.replace(insert, insert.dest)


def materialize(value: ir.Value, buffer: ir.Value) -> None:
    writable = {"writable": ir.UnitAttr.get()}
    ir.Operation.create("bufferization.materialize_in_destination", [], [value, buffer], writable)


def output_window(insert: tensor.InsertSliceOp, output: ir.Value) -> ir.Value:
    sizes = zip(insert.dest.type.shape, output.type.shape, insert.source.type.shape)
    rounding = [tile - 1 if n == dma.DYNAMIC else whole - n for whole, n, tile in sizes]
    padding = dma.Padding([0] * len(rounding), rounding, dma.Mode.POISON)
    return dma.WindowOp(insert.source.type.shape, output, padding, pads.read_window(insert)).result


def in_main_memory(kind: ir.RankedTensorType) -> ir.MemRefType:
    return ir.MemRefType.get(kind.shape, kind.element_type)


def allocate(kind: ir.ShapedType, space: dma.Space, name: str | None) -> ir.Value:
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
