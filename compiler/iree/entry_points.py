"""The second entry point, which allocates nothing: its caller brings every buffer."""

from iree.compiler import ir
from iree.compiler.dialects import flow, hal, util

from padc.iree.workarounds import ownership
from padc.passes.support import edit
from padc.runtime.signature import MAIN_INTO, Signature


def add_main_into(main: ir.OpView, signature: Signature) -> None:
    """Copy `main`, as IREE's flow phase leaves it, if its memory can be planned in advance.

    main(%x):                   main_into(%x, %storage, %scratch):
      %t = import %x              %t = import buffer(%x)
      %y = dispatch(%t)           %y = alias(dispatch(%t), %storage)
      return export %y            return export transients(%y, %scratch)

    The copy takes the bytes of its arguments and ignores their shapes, which the runtime checks.
    """
    if not plannable(main, signature):
        return
    view, buffer = ir.Type.parse("!hal.buffer_view"), ir.Type.parse("!hal.buffer")
    function = main.operation.clone(ir.InsertionPoint.after(main))
    body = function.regions[0].blocks[0]
    storages = [body.add_argument(view, main.location) for _ in signature.results]
    scratch = body.add_argument(buffer, main.location)
    function_type = ir.FunctionType.get(body.arguments.types, [view] * len(storages))
    function.attributes["sym_name"] = ir.StringAttr.get(MAIN_INTO)
    function.attributes["function_type"] = ir.TypeAttr.get(function_type)
    for stale in ("arg_attrs", "iree.reflection"):
        if stale in function.attributes:
            del function.attributes[stale]

    end = body.operations[-1]
    with ir.InsertionPoint(end):
        # All are stored first: IREE would allocate a copy of a result that is read once exported.
        stored = [
            store(exported(end.operands[number], value.nbytes), storage)
            for number, (storage, value) in enumerate(zip(storages, signature.results))
        ]
        for number, result in enumerate(stored):
            result = hal.tensor_transients(result, [], scratch)
            end.operands[number] = hal.tensor_export(view, result, result.type, [])
    for reader in edit.find(function, util.OptimizationBarrierOp):
        if not edit.is_used(reader):  # See `ownership`.
            reader.move_before(end)
    for export in edit.find(function, hal.TensorExportOp):
        if not edit.is_used(export):
            edit.erase(export)
    for load in edit.find(function, hal.TensorImportOp):
        with ir.InsertionPoint(load):
            load.operands[0] = hal.buffer_view_buffer(buffer, load.operands[0])


def exported(view: ir.Value, size: int) -> ir.Value:
    """The tensor in a returned buffer view. IREE returns an unchanged argument as it came."""
    if isinstance(view, ir.OpResult):
        return view.owner.operands[0]
    raw = ir.RankedTensorType.get([size], ir.IntegerType.get_signless(8))
    return hal.tensor_import(raw, view, raw, [])


def store(result: ir.Value, storage: ir.Value) -> ir.Value:
    """Put `result` in `storage`. A dispatch writes there itself only if nothing reads it before."""
    source = result
    while isinstance(source.owner, flow.TensorReshapeOp):
        source = source.owner.source
    # To write to a stored result in place, IREE would allocate a copy outside the scratch.
    if not isinstance(source.owner, flow.DispatchOp) or ownership.is_written(source):
        return hal.tensor_alias(result, [], storage)
    with ir.InsertionPoint.after(source.owner):
        alias = hal.TensorAliasOp(source, [], storage)
    source.replace_all_uses_except(alias.result, alias.operation)
    return alias.result


def plannable(main: ir.OpView, signature: Signature) -> bool:
    """Whether `main` is straight-line code on tensors of static, non-zero size."""
    values = signature.inputs + signature.results
    if not signature.results or not all(v.static and v.nbytes for v in values):
        return False
    blocks = main.regions[0].blocks
    return len(blocks) == 1 and all(plain(op) for op in blocks[0].operations)


def plain(op: ir.OpView) -> bool:
    tensors = [result.type for result in op.results if isinstance(result.type, ir.ShapedType)]
    branches = op.regions or op.operation.name in ("util.call", "flow.tensor.load")
    return not branches and all(tensor.has_static_shape for tensor in tensors)
