"""A function whose body is built from primitives, and code of other modules inside it."""

from collections.abc import Callable, Sequence

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import func

from padc.dialects import dma
from padc.frontends.primitives.dtypes import element_type
from padc.frontends.primitives.tensor import Tensor
from padc.passes.support import edit
from padc.runtime.signature import MAIN

# An argument's type and shape, with None for a dynamic size.
Argument = tuple[np.dtype, Sequence[int | None]]


def define(arguments: Sequence[Argument], body: Callable[..., Sequence[Tensor]]) -> ir.Module:
    """A module, in the current context, whose `main` gives what `body` makes of its arguments."""
    module = ir.Module.create()
    types = [
        ir.RankedTensorType.get(
            [dma.DYNAMIC if n is None else n for n in shape], element_type(dtype)
        )
        for dtype, shape in arguments
    ]
    main = func.FuncOp(MAIN, (types, []), ip=ir.InsertionPoint(module.body))
    with ir.InsertionPoint(main.add_entry_block()):
        inputs = [Tensor.of(value, dtype) for value, (dtype, _) in zip(main.arguments, arguments)]
        results = [result.value for result in body(*inputs)]
        func.return_(results)
    kind = ir.FunctionType.get(types, [result.type for result in results])
    main.attributes["function_type"] = ir.TypeAttr.get(kind)
    edit.erase_unused(module.operation)
    dma.verify(module.operation)
    edit.run_upstream(module.operation, "canonicalize,cse")
    return module


def inline(callee: func.FuncOp, operands: Sequence[Tensor]) -> list[ir.Value]:
    """Move the body of `callee`, a function of the same context, to the insertion point."""
    body = callee.entry_block
    for argument, operand in zip(body.arguments, operands):
        argument.replace_all_uses_with(edit.cast_to(operand.value, argument.type))
    *ops, end = body.operations
    results = list(end.operands)
    edit.erase(end)
    for op in ops:
        ir.InsertionPoint.current.insert(op.detach_from_parent())
    return results
