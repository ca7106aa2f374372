"""A loop over time, with its product and its cell, becomes one kernel."""

from contextlib import suppress

from iree.compiler import ir
from iree.compiler.dialects import flow, linalg, scf, tensor

from padc.dialects.diagnostics import IRError, remark
from padc.passes.recurrences.kernel_body import KernelBuilder
from padc.passes.recurrences.match import Declined, matrix_product, read_loop, read_step
from padc.passes.recurrences.recurrence import Recurrence
from padc.passes.support import dispatch, edit, views


def form_recurrences(module: ir.Operation, *, f64: bool = True, step_rows: int = 0) -> None:
    """Make a kernel with a step loop of each loop whose step is a product of a state and a cell.

        scf.for %t (%h = %h0, %c = %c0)            kernel.compute {loops = [t, p0, q, k, c]}
          %s = matmul(%h, %w)                ->      %h, %c = kernel.carried %h0, kernel.carried %c0
          %h, %c = cell(slices of %s,                %s = generic(%h[t, p0, c], %w[q, k, c])
                        %x[%t], %h, %c)              kernel.yield generic(gates of %s, %x, %h, %c)

    The cell may be any elementwise ops, on any number of gates and states. A state in f64 is taken
    only with `f64`. A step with no loop round it is taken too, with all its products, if it has
    several gates and at most `step_rows` rows.
    """
    if module.name != "builtin.module":
        raise IRError(module, "is no module, so it cannot hold the kernels")
    outliner = dispatch.Outliner(module)

    def take(found: Recurrence) -> None:
        if not f64 and any(str(result.type.element_type) == "f64" for result in found.lasts):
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
    with ir.InsertionPoint(root), root.location:
        builder = KernelBuilder(found)
        name = outliner.outline(builder.function, "padc_recurrence")
        call = flow.DispatchOp(builder.types, [], [[name, name]], builder.build_operands(), [], [])
        for old, new in builder.replacements(list(call.results)).items():
            old.replace_all_uses_with(views.build_reshape(new, old.type.shape))
    for op in found.ops:
        edit.erase(op)
