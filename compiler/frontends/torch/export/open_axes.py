"""Exports a module with open sizes, and reads back what torch then assumed of them."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from padc.errors import Error
from padc.frontends import dynamic_shapes, open_sizes
from padc.frontends.dynamic_shapes import OpenAxes
from padc.frontends.torch.export import guards
from padc.frontends.torch.export.nesting import Arguments, is_array
from padc.frontends.torch.graph import boundary
from padc.options import OpenAxis
from padc.runtime.signature import Parameter

aten = torch.ops.aten

# Torch assumes that a size is at least this, and yet lets a program be called with less.
ASSUMED_LEAST = 2


def read(given: Any, arguments: Arguments) -> OpenAxes:
    """`given` is `dynamic_shapes`. The entries for `*args` may be in one tuple, as in torch."""
    if given is None:
        return {}
    if hasattr(given, "dynamic_shapes"):  # a `ShapesCollection` or `AdditionalInputs`
        given = given.dynamic_shapes(arguments.module, tuple(arguments.args), arguments.kwargs)
    shapes = [tuple(getattr(x, "shape", ())) for x in arguments.inputs]
    by_position, by_name = arguments.trees
    names = [*(p.name for p in arguments.parameters[: len(by_position)]), *by_name]
    one_by_one = list(map(Parameter, names, [*by_position, *by_name.values()]))
    try:
        axes = dynamic_shapes.read(given, as_bound(arguments), shapes)
    except Error as error:
        try:
            axes = dynamic_shapes.read(given, one_by_one, shapes)
        except Error:
            raise error from None
    open_sizes.require_fitting(shapes, axes, arguments.parameters)
    return axes


def as_bound(arguments: Arguments) -> list[Parameter]:
    """The arguments that were given, with one for all of `*args` and one for all of `**kwargs`."""
    (by_position, by_name), declared = arguments.trees, arguments.declared
    try:
        bound = inspect.Signature(list(declared.values())).bind(*by_position, **by_name).arguments
    except TypeError:  # Its `forward` is a builtin, or else the call will say what is wrong.
        return [Parameter("", tree) for tree in by_position]
    wrappers = {inspect.Parameter.VAR_POSITIONAL: "tuple", inspect.Parameter.VAR_KEYWORD: "dict"}
    found = []
    for name, tree in bound.items():
        if kind := wrappers.get(declared[name].kind):  # type: ignore[call-overload]
            tree = {kind: list(tree) if kind == "tuple" else tree}
        found.append(Parameter(name, tree))
    return found


def of_program(program: ExportedProgram, module: torch.nn.Module) -> list[dict[int, OpenAxis]]:
    """The open axes of each tensor that `program` takes, in the order that padc numbers them."""
    placeholders = zip(program.graph.nodes, program.graph_signature.input_specs)
    values = [n.meta.get("val") for n, spec in placeholders if spec.kind == InputKind.USER_INPUT]
    leaves = [x if isinstance(x, Tensor) else None for x in values]

    def axis_of(size: sympy.Expr) -> OpenAxis:
        (symbol, *others) = size.free_symbols
        offset, scale = size.subs(symbol, 0), size.diff(symbol)
        bounds = program.range_constraints.get(symbol)
        if others or bounds is None or not (offset.is_Integer and scale.is_Integer and scale > 0):
            return OpenAxis(optional=True)
        least = bounds.lower if bounds.lower > ASSUMED_LEAST else 0
        most = dynamic_shapes.finite(bounds.upper)
        lower, upper = (n if n is None else max(int(n * scale + offset), 0) for n in (least, most))
        return OpenAxis(lower or 0, upper, str(symbol), int(scale), int(offset), optional=True)

    return [
        {axis: axis_of(n.node.expr) for axis, n in enumerate(x.shape) if boundary.is_open(n)}
        for x in Arguments(module, *program.call_spec.in_spec.unflatten(leaves)).inputs
    ]


def numbered(own: Sequence[dict[int, OpenAxis]], arguments: Arguments) -> dict[int, Any]:
    """The result of `of_program`, as `dynamic_shapes`."""
    return dict(zip((n for n, x in enumerate(arguments.inputs) if is_array(x)), own))


def for_export(axes: OpenAxes, count: int) -> Any:
    """`dynamic_shapes` for a function of `count` inputs by position.

    Torch refuses a named `Dim` unless it can prove its guards from the range. With `AUTO` it only
    records them, and padc checks them at each call, as it does the ranges and the names.
    """
    entries: list[dict[int, Any]] = [{} for _ in range(count)]
    for (number, axis), dim in axes.items():
        entries[number][axis] = Dim.AUTO(min=dim.least, max=dim.most)
    return (tuple(entries),) if axes else None


def with_any_size(axes: OpenAxes) -> contextlib.AbstractContextManager[Any]:
    return guards.with_open_sizes() if axes else contextlib.nullcontext()


def shape_env_of(graph: fx.Graph) -> ShapeEnv | None:
    inputs = (node.meta.get("val") for node in graph.find_nodes(op="placeholder"))
    sizes = (n for x in inputs for n in getattr(x, "shape", ()) if isinstance(n, torch.SymInt))
    return next((size.node.shape_env for size in sizes), None)


def guards_of(graph: fx.Graph) -> list[sympy.Basic]:
    """All that the trace of `graph` assumed of the sizes of its inputs."""
    if (env := shape_env_of(graph)) is None:
        return []
    deferred = (check for checks in env.deferred_runtime_asserts.values() for check in checks)
    guards: list[Any] = [*env.guards, *deferred]
    found = [*(guard.expr for guard in guards), *squeeze_guards(graph)]
    return [g for g in dict.fromkeys(found) if not any(map(env.is_unbacked_symint, g.free_symbols))]


def squeeze_guards(graph: fx.Graph) -> list[sympy.Basic]:
    """Eager torch drops an axis that turns out to have one element, and export has no guard."""
    found = []
    for node in graph.nodes:
        if getattr(node.target, "overloadpacket", None) in (aten.squeeze, aten.squeeze_):
            shape = node.args[0].meta["val"].shape
            axes = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", range(len(shape)))
            sizes = [shape[axis] for axis in ([axes] if isinstance(axes, int) else axes) if shape]
            found += [sympy.Ne(size.node.expr, 1) for size in sizes if boundary.is_open(size)]
    return found
