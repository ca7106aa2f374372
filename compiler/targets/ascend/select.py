"""Which ops and kernels the vector cores can run. The others are left to the host."""

from iree.compiler import ir
from iree.compiler.dialects import arith, flow, func, tensor

from padc.dialects.diagnostics import remark
from padc.passes.fusion.fusible import HOST
from padc.passes.support import dispatch, edit, kernel_form, maps
from padc.passes.support.kernel import Kernel, Operand, is_tiled, kernels
from padc.targets.ascend import arithmetic, tiling

ELEMENTS = (*arithmetic.FLOATS, "i8", "i16", "i32", "i64")  # the types that a copy can move
NO_REDUCTIONS = "ascend has no kernel for a convolution, a product or a reduction"


def select_for_ascend(module: ir.Operation) -> None:
    """Mark as `padc.host` each reduction, and each op whose arithmetic the vector unit lacks."""
    for op in edit.find(module, ir.OpView, host_only=True):
        if (structured := maps.Structured.match(op)) and (reason := refusal_of_op(structured)):
            op.attributes[HOST] = ir.UnitAttr.get()
            remark(op, reason)


def legalize_for_ascend(module: ir.Operation) -> None:
    """Rewrite each kernel's arithmetic with the vector unit's, or else return it to the host.

    %y = flow.dispatch @padc_pad_0(%x) : tensor<6xf64>    ->    %y = tensor.pad %x
    """
    calls = dispatch.dispatches(module)
    for function in kernels(module, bufferized=False):
        if not is_tiled(function):
            legalize(function, calls.get(function.name.value, []))


def legalize(function: func.FuncOp, calls: list[flow.DispatchOp]) -> None:
    kernel = Kernel.read(function)
    if not (reason := refusal_of_kernel(kernel)):
        return arithmetic.Rewritten(kernel.epilogue.body).replace(kernel.epilogue.body)
    kernel_form.inline_stages(function)
    for call in calls:
        remark(call, reason)
        inline(function, call)
    edit.erase(dispatch.executable_of(function) or function)


def inline(function: func.FuncOp, call: flow.DispatchOp) -> None:
    copy = function.operation.clone(ir.InsertionPoint(call)).opview
    *ops, end = copy.entry_block
    for argument, operand in zip(copy.arguments, call.arguments):
        argument.replace_all_uses_with(operand)
    for op in ops:
        op.move_before(call)
    for result, value in zip(call.results, end.operands):
        result.replace_all_uses_with(value)
    edit.erase(call)
    edit.erase(copy)


def refusal_of_op(op: maps.Structured) -> str | None:
    if len(set(maps.loops_in(op.output[1]))) < len(op.loops):
        return NO_REDUCTIONS
    if not edit.is_scalar_code(op.body):
        return (
            "ascend has no kernel for an op that indexes, or that divides by a tensor of integers"
        )
    rewritten = arithmetic.Rewritten(op.body)
    if (lacking := rewritten.lacking) is None:
        return None
    name, *kinds = arithmetic.signature(lacking)
    return f"ascend has no kernel for '{name}' on {' and '.join(dict.fromkeys(kinds))}"


def refusal_of_kernel(kernel: Kernel) -> str | None:
    is_copy = not kernel.filter and edit.same(
        edit.yielded(kernel.reduction.body), kernel.reduction.body.arguments[0]
    )
    if kernel.reduced or kernel.is_recurrent or kernel.image.prologue or not is_copy:
        return NO_REDUCTIONS
    if len(kernel.outputs) > 1:
        return "ascend has no kernel with several results"
    if not kernel.extents:
        return "a single element is not worth a kernel on ascend"
    operands = [kernel.image, *kernel.epilogue_inputs, kernel.output]
    reasons = [refusal_of_operand(operand, tiling.lanes_of(kernel)) for operand in operands]
    return next(filter(None, reasons), None) or refusal_of_op(kernel.epilogue)


def refusal_of_operand(operand: Operand, lanes: str) -> str | None:
    padding, loops = operand.padding, maps.loops_in(operand.axes)
    if str(operand.element) not in ELEMENTS:
        return f"ascend has no kernel for elements of {operand.element}"
    if any(padding.interior):
        return "ascend has no kernel for padding between elements"
    if len(set(loops)) < len(loops) or any(len(terms) > 1 for terms in operand.axes):
        return "ascend has no kernel for overlapping or diagonal views"
    if padding.mode.is_backward and str(operand.element) not in arithmetic.FLOATS:
        return f"ascend has no kernel for the backward of a pad on {operand.element}"
    if padding.mode.is_backward and not operand.has(lanes):
        return "ascend has no kernel that broadcasts the backward of a pad"
    fill = padding.fill
    if fill is not None and not isinstance(fill.owner, arith.ConstantOp | tensor.ExtractOp):
        return "ascend has no kernel for a pad whose value is computed"
    return None
