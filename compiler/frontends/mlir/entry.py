"""A module's entry point: choosing it, fixing its shapes and reading its signature."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import func, tensor

from padc.dialects.dma import DYNAMIC
from padc.errors import Error
from padc.frontends import dynamic_shapes, open_sizes
from padc.frontends.dynamic_shapes import OpenAxes
from padc.passes.support import edit
from padc.runtime.signature import MAIN, Parameter, Signature, Value, describe, flat_tree

DTYPES = {
    "i1": "bool",
    "index": "int64",
    "bf16": "bfloat16",
    "f8E4M3FN": "float8_e4m3fn",
    "f8E5M2": "float8_e5m2",
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{sign}i{bits}": f"int{bits}" for sign in ("", "s") for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def choose(module: ir.Module) -> ir.OpView:
    """The function `main`, or else the only public one."""
    functions = {
        op.attributes["sym_name"].value: op
        for op in module.body.operations
        if op.operation.name in ("func.func", "util.func") and op.regions[0].blocks
    }
    public = [n for n, op in functions.items() if n == MAIN or visibility(op) == "public"]
    if MAIN not in public and len(public) != 1:
        found = ", ".join(public) or "none"
        raise Error(f"expected a function named main, or one public function, but found {found}")
    return functions[MAIN if MAIN in public else public[0]]


def visibility(op: ir.OpView) -> str:
    return op.attributes["sym_visibility"].value if "sym_visibility" in op.attributes else "public"


def make_main(module: ir.Module) -> func.FuncOp:
    """Make the entry point a plain `func.func @main`, and drop the functions it does not call."""
    entry = choose(module)
    with ir.InsertionPoint(entry), entry.location:
        main = func.FuncOp(MAIN, entry.attributes["function_type"].value)
    for block in list(entry.regions[0].blocks):
        block.append_to(main.body)
        end = block.operations[-1]
        if end.operation.name == "util.return":
            func.ReturnOp(list(end.operands), loc=end.location, ip=ir.InsertionPoint(end))
            edit.erase(end)
    edit.erase(entry)
    for op in module.body.operations:
        if op != main and op.operation.name in ("func.func", "util.func"):
            op.attributes["sym_visibility"] = ir.StringAttr.get("private")
    edit.run_upstream(module.operation, "symbol-dce")
    return main


def signature_of(main: func.FuncOp) -> Signature:
    inputs, results = (
        tuple(map(value_of, kinds)) for kinds in (main.type.inputs, main.type.results)
    )
    return Signature(inputs, results, flat_tree(len(results)))


def value_of(kind: ir.Type) -> Value:
    ranked = isinstance(kind, ir.RankedTensorType)
    dtype = DTYPES.get(str(kind.element_type if ranked else kind))
    if dtype is None:
        raise Error(f"the entry point must take and return tensors and numbers, but has a {kind}")
    if not ranked:
        return Value(dtype, scalar=True)
    shape = tuple(None if kind.is_dynamic_size(size) else size for size in kind.shape)
    return Value(dtype, shape, tuple(range(kind.rank)))


def require_shapes(signature: Signature, inputs: Sequence[Any]) -> None:
    signature.require_count(len(inputs))
    for number, (value, given) in enumerate(zip(signature.inputs, inputs)):
        if not value.admits(np.shape(given)):
            kind = getattr(given, "dtype", type(given).__name__)
            raise signature.mismatch(number, describe(kind, np.shape(given)))


def fixed_inputs(
    declared: Signature, examples: Sequence[Any] | None, kept_open: Any
) -> tuple[tuple[Value, ...], OpenAxes]:
    """A file's inputs with the sizes of any `examples`, but for the axes of `dynamic_shapes`."""
    parameters = declared.parameters or [Parameter("", n) for n in range(len(declared.inputs))]
    own = [value.shape for value in declared.inputs]
    if examples is not None:
        require_shapes(declared, examples)
    shapes: Any = own if examples is None else list(map(np.shape, examples))
    axes = dynamic_shapes.read(kept_open, parameters, shapes)
    axes = dynamic_shapes.without_fixed(axes, own, parameters)
    if examples is not None:
        open_sizes.require_fitting(shapes, axes, parameters)
    inputs = zip(declared.inputs, dynamic_shapes.opened(shapes, axes))
    return tuple(replace(value, shape=shape) for value, shape in inputs), axes


def specialise(module: ir.Module, main: func.FuncOp, inputs: Sequence[Value]) -> None:
    """Give the tensor arguments the shapes of `inputs`, and carry those through to the results."""
    body = main.entry_block
    for argument, given in zip(body.arguments, inputs):
        declared = argument.type
        shape = [DYNAMIC if size is None else size for size in given.shape]
        if isinstance(declared, ir.RankedTensorType) and declared.shape != shape:
            argument.set_type(ir.RankedTensorType.get(shape, declared.element_type))
            with ir.InsertionPoint.at_block_begin(body):
                cast = tensor.CastOp(declared, argument)
            argument.replace_all_uses_except(cast.result, cast.operation)
    if body.arguments.types == main.type.inputs:
        return
    set_type(main, main.type.results)
    # A shape passes through a generic, but not through an `arith` or `math` op on tensors.
    edit.run_upstream(module.operation, "convert-elementwise-to-linalg")
    edit.run_upstream(
        module.operation, "canonicalize,resolve-shaped-type-result-dims,canonicalize,cse"
    )
    if len(main.body.blocks) == 1:
        end = main.entry_block.operations[-1]
        for number, result in enumerate(list(end.operands)):
            if isinstance(result.owner, tensor.CastOp) and only_forgets(result.owner):
                end.operands[number] = result.owner.source
        set_type(main, [result.type for result in end.operands])
        edit.run_upstream(module.operation, "canonicalize")


def only_forgets(cast: tensor.CastOp) -> bool:
    """Whether the source of `cast` has every static size that its result has."""
    source, result = cast.source.type, cast.result.type
    is_ranked = isinstance(source, ir.RankedTensorType)
    return is_ranked and all(b in (a, DYNAMIC) for a, b in zip(source.shape, result.shape))


def set_type(main: func.FuncOp, results: Sequence[ir.Type]) -> None:
    kind = ir.FunctionType.get(main.entry_block.arguments.types, results)
    main.attributes["function_type"] = ir.TypeAttr.get(kind)
