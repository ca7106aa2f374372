"""A kernel reads only tensors, so a lookup gets the numbers of the host in tensors too."""

from iree.compiler import ir
from iree.compiler.dialects import linalg, tensor

from padc.passes.support import edit, maps, shapes


def captures_to_inputs(module: ir.Operation) -> None:
    """Pass each integer that a lookup's body takes from outside it as an input of no axes.

    linalg.generic ins(%indices) {              linalg.generic ins(%indices, tensor of %size) {
      tensor.extract %x[%index + %size]    ->     tensor.extract %x[%index + %element]
    """
    tensors: dict[ir.Value, ir.Value] = {}
    for op in edit.find(module, linalg.GenericOp, host_only=True):
        is_lookup = maps.LOOPS not in op.attributes and edit.find(op, tensor.ExtractOp)
        structured = maps.Structured.match(op) if is_lookup else None
        if structured and structured.is_elementwise and (captured := captures(structured.body)):
            for value in captured:
                tensors[value] = tensors.get(value) or as_tensor(value)
            with ir.InsertionPoint(op), op.location:
                edit.replace(op, with_inputs(structured, {x: tensors[x] for x in captured}))


def captures(body: ir.Block) -> list[ir.Value]:
    """The integers that ops outside `body` compute for it. It must hold no further regions."""
    if any(op.regions for op in body.operations):
        return []
    return [
        value
        for value in dict.fromkeys(operand for op in body.operations for operand in op.operands)
        if isinstance(value.type, ir.IntegerType)
        and isinstance(value.owner, ir.OpView)
        and value.owner.operation.block != body
        and not edit.is_constant(value)
    ]


def as_tensor(value: ir.Value) -> ir.Value:
    with ir.InsertionPoint.after(value.owner), value.owner.location:
        return maps.generic(
            range(0), [], (shapes.empty([], value.type), []), lambda _: value
        ).result


def with_inputs(op: maps.Structured, tensors: dict[ir.Value, ir.Value]) -> ir.Value:
    *inputs, output = op.body.arguments

    def body(*elements: ir.Value) -> ir.Value:
        known = dict(zip([*inputs, *tensors, output], elements))
        *ops, end = op.body.operations
        for each in ops:
            clone = edit.copy_op(each, [known.get(x, x) for x in each.operands])
            known.update(zip(each.results, clone.results))
        return known.get(end.operands[0], end.operands[0])

    added: list[maps.Access] = [(value, []) for value in tensors.values()]
    return maps.generic(range(len(op.loops)), [*op.inputs, *added], op.output, body).result
