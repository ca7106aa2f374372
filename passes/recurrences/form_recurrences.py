"""A loop over time, with its product and its cell, becomes one dispatch."""

from contextlib import suppress

from iree.compiler import ir
from iree.compiler.dialects import flow, func, linalg, scf, tensor

from padc.dialects.diagnostics import IRError, remark
from padc.passes.recurrences.recurrence import (
    RECURRENCE,
    Declined,
    Recurrence,
    matrix_product,
    read_loop,
    read_step,
)
from padc.passes.support import dispatch, edit, views


def form_recurrences(module: ir.Operation, *, f64: bool = True, step_rows: int = 0) -> None:
    """Outline each loop whose step is a product of a state and a cell, as a `flow.dispatch`.

        %h, %c, %all = scf.for %t (%h = %h0, %c = %c0)
          %s = matmul(%h, %w)                         ->    %h, %c, %all = flow.dispatch
          %h, %c = cell(slices of %s, %x[%t], %h, %c)         @padc_recurrence_0(%h0, %c0, %w, %x)

    The cell may be any elementwise ops, on any number of gates and states. A state in f64 is taken
    only with `f64`. A step with no loop round it is taken too, with all its products, if it has
    several gates and at most `step_rows` rows.
    """
    if module.name != "builtin.module":
        raise IRError(module, "is no module, so it cannot hold the kernels")
    outliner = dispatch.Outliner(module)

    def take(found: Recurrence) -> None:
        if not f64 and any(str(result.type.element_type) == "f64" for result in found.results):
            raise Declined("the target has no recurrence in f64")
        form(found, outliner)

    for loop in reversed(outliner.find(scf.ForOp)):  # An outer loop may erase an inner one.
        if any(map(matrix_product, loop.body.operations)):
            try:
                take(read_loop(loop))
            except Declined as reason:
                remark(loop, f"left as a loop on the host: {reason}")
    if step_rows and outliner.find(tensor.ExtractSliceOp):
        roots = dict.fromkeys(op.operation for op in outliner.find(linalg.GenericOp))
        while roots:
            with suppress(Declined):
                found = read_step(roots.popitem()[0].opview)
                if found.rows <= step_rows and any(p.gates > 1 for p in found.products):
                    for op in found.ops:
                        roots.pop(op.operation, None)
                    take(found)
    edit.erase_unused(module)


def form(found: Recurrence, outliner: dispatch.Outliner) -> None:
    root = found.ops[0]
    for product in [op for top in found.ops for op in edit.find(top, ir.OpView)]:
        if matrix_product(product):  # Its zeros may also be a state, which becomes an argument.
            product.operands[2] = product.operands[2].owner.clone(ir.InsertionPoint(product)).result
    with ir.InsertionPoint(root), root.location:
        function, operands = build_function(found)
        name = outliner.outline(function, "padc_recurrence")
        results = [result.type for result in found.results]
        call = flow.DispatchOp(results, [], [[name, name]], operands, [], [])
    for old, new in zip(found.results, call.results):
        old.replace_all_uses_with(new)
    for op in found.ops:
        edit.erase(op)


def build_function(found: Recurrence) -> tuple[func.FuncOp, list[ir.Value]]:
    """A function with copies of the ops, and the values that it takes."""
    function = func.FuncOp("recurrence", ([], []), ip=False)
    function.attributes[RECURRENCE] = ir.UnitAttr.get()
    block, operands = function.add_entry_block(), []
    bases, copies = {operand.base for operand in found.operands}, {}

    def is_copied(value: ir.Value) -> bool:
        op = value.owner
        if value in bases or isinstance(op, ir.Block):
            return False
        is_number = edit.is_constant(value) and not isinstance(value.type, ir.ShapedType)
        is_free = is_number or isinstance(op, tensor.EmptyOp | linalg.FillOp)
        return is_free or op in found.ops or views.viewed(op) is not None

    def copy(value: ir.Value) -> ir.Value:
        if value not in copies and not is_copied(value):
            operands.append(value)
            copies[value] = block.add_argument(value.type, ir.Location.unknown())
        elif value not in copies:
            clone = value.owner.clone(ip=False)
            nested = edit.find(clone, ir.OpView)
            own = {x for op in nested for x in op.results}
            own |= {x for op in nested for r in op.regions for b in r.blocks for x in b.arguments}
            for op in nested:
                for number, operand in enumerate(op.operands):
                    op.operands[number] = operand if operand in own else copy(operand)
            block.append(clone)
            copies.update(zip(value.owner.results, clone.results))
        return copies[value]

    results = list(map(copy, found.results))
    with ir.InsertionPoint(block):
        func.return_(results)
    kind = ir.FunctionType.get([x.type for x in operands], [x.type for x in results])
    function.attributes["function_type"] = ir.TypeAttr.get(kind)
    return function, operands
