"""The second entry point, which allocates nothing: its caller brings every buffer."""

from iree.compiler import ir
from iree.compiler.dialects import hal

from padc.frontends.program import find
from padc.runtime.signature import MAIN_INTO, Signature


def add_main_into(main: ir.OpView, signature: Signature) -> None:
    """Copy `main`, as IREE's flow phase leaves it, if its memory can be planned in advance.

    main(%x):                   main_into(%x, %storage, %scratch):
      %t = import %x              %t = import buffer(%x)
      %y = dispatch(%t)           %y = dispatch(%t)
      return export %y            return export transients(alias(%y, %storage), %scratch)

    The copy takes the bytes of its arguments and ignores their shapes, which the runtime checks.
    """
    if not plannable(main, signature):
        return
    view, buffer = ir.Type.parse("!hal.buffer_view"), ir.Type.parse("!hal.buffer")
    function = main.operation.clone(ir.InsertionPoint.after(main))
    body = function.regions[0].blocks[0]
    *storages, scratch = (
        body.add_argument(kind, main.location)
        for kind in [view] * len(signature.results) + [buffer]
    )
    function.attributes["sym_name"] = ir.StringAttr.get(MAIN_INTO)
    function_type = ir.FunctionType.get(body.arguments.types, [view] * len(storages))
    function.attributes["function_type"] = ir.TypeAttr.get(function_type)
    for stale in ("arg_attrs", "iree.reflection"):
        if stale in function.attributes:
            del function.attributes[stale]

    for load in find(function, "hal.tensor.import"):
        with ir.InsertionPoint(load):
            load.operands[0] = hal.buffer_view_buffer(buffer, load.operands[0])
    end = body.operations[-1]
    for number, storage in enumerate(storages):
        export = end.operands[number].owner
        with ir.InsertionPoint(export):
            result = export.operands[0]
            result = hal.tensor_alias(result, [], storage)
            export.operands[0] = hal.tensor_transients(result, [], scratch)


def plannable(main: ir.OpView, signature: Signature) -> bool:
    """Whether `main` is straight-line code on tensors of static, non-zero size."""
    values = signature.inputs + signature.results
    if not signature.results or not all(v.static and 0 not in v.shape for v in values):
        return False
    blocks = main.regions[0].blocks
    return len(blocks) == 1 and all(plain(op) for op in blocks[0].operations)


def plain(op: ir.OpView) -> bool:
    tensors = [result.type for result in op.results if isinstance(result.type, ir.ShapedType)]
    branches = op.regions or op.operation.name == "util.call"
    return not branches and all(tensor.has_static_shape for tensor in tensors)
