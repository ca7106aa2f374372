"""Lowers ONNX's GRU to one product for all the inputs and a loop, where a step has one product."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import tensor

from padc.dialects.diagnostics import IRError
from padc.frontends import recurrences, windows
from padc.frontends import torch_values as values
from padc.passes.support import constants, edit, views

DEFAULT_ACTIVATIONS = ["Sigmoid", "Tanh"] * 2


def is_loop(option: Callable[[str, Any], Any], shape: Sequence[int], has_lengths: bool) -> bool:
    """Whether a GRU with these attributes, on an input of this shape, is lowered here."""
    known = set(option("activations", DEFAULT_ACTIVATIONS)) <= set(recurrences.ACTIVATIONS)
    steps = shape[bool(option("layout", 0))]
    return bool(option("linear_before_reset", 0)) and known and steps > 1 and not has_lengths


def capture(module: ir.Module) -> None:
    for op in edit.find_named(module.operation, "torch.operator"):
        given = {n: x for n, x in enumerate(op.operands) if not values.is_none(x)}
        if values.name_of(op) != "onnx.GRU" or not all(map(values.is_static, given.values())):
            continue

        def option(name: str, default: Any, op: ir.OpView = op) -> Any:
            return values.onnx_attribute(op, name, default)

        if is_loop(option, values.builtin_type(given[0]).shape, 4 in given):
            with ir.InsertionPoint(op), op.location:
                tensors = {n: values.to_builtin(x) for n, x in given.items()}
                values.replace(op, *lower(op, option, *map(tensors.get, (0, 1, 2, 3, 5))))


def lower(
    op: ir.OpView,
    option: Callable[[str, Any], Any],
    x: ir.Value,
    w: ir.Value,
    r: ir.Value,
    biases: ir.Value | None,
    initial: ir.Value | None,
) -> list[ir.Value]:
    batch_first, element = bool(option("layout", 0)), x.type.element_type
    order = [1, 0, 2] if batch_first else [0, 1, 2]
    (*outer, depth), units = x.type.shape, r.type.shape[2]
    (steps, rows), columns = (outer[axis] for axis in order[:2]), 3 * units
    directions = 1 + (option("direction", "forward") == "bidirectional")
    shapes = [[directions, columns, depth], [directions, columns, units], [directions, 2 * columns]]
    shapes.append([[directions, rows, units][axis] for axis in order])
    for given, shape in zip((w, r, biases, initial), shapes):
        if given is not None and given.type.shape != shape:
            raise IRError(op, f"needs an operand of {shape}, but has one of {given.type.shape}")
    names = option("activations", DEFAULT_ACTIVATIONS)
    if len(names) < 2 * directions:
        raise IRError(op, f"needs {2 * directions} activations, but has {len(names)}")

    frames, results = views.build_reshape(x, [steps * rows, depth]), []
    for number in range(directions):
        w_bias, r_bias = (
            None if biases is None else part(biases, 2 * number + n, [columns]) for n in (0, 1)
        )
        sums = recurrences.product(frames, part(w, number, [columns, depth]))
        gates = views.build_reshape(windows.finish(sums, w_bias, element), [*outer, columns])
        if initial is None:
            state = windows.filled([rows, units], edit.zero(element))
        else:
            state = part(views.build_transpose(initial, order), number, [rows, units])
        cell = recurrences.Gru(1, names[2 * number], names[2 * number + 1], option("clip", None))
        backwards = bool(number) or option("direction", "") == "reverse"
        operands = views.build_transpose(gates, order), state, part(r, number, [columns, units])
        results.append(recurrences.loop(*operands, r_bias, cell, backwards))
    finals, sequences = zip(*results)
    return [
        views.build_transpose(stack(sequences, 1), [2, 0, 1, 3] if batch_first else range(4)),
        views.build_transpose(stack(finals, 0), order),
    ]


def part(x: ir.Value, number: int, shape: list[int]) -> ir.Value:
    """One of the tensors of `shape` that follow each other in `x`. A constant stays one."""
    if constants.is_constant(x):
        bits = constants.read_bits(x).reshape(-1, *shape)[number]
        return constants.build_constant(bits, x.type.element_type)
    count = prod(x.type.shape) // prod(shape)
    if count == 1:
        return views.build_reshape(x, shape)
    whole = views.build_reshape(x, [count, *shape])
    return recurrences.part(whole, [number] + [0] * len(shape), shape)


def stack(parts: Sequence[ir.Value], axis: int) -> ir.Value:
    shape, element = parts[0].type.shape, parts[0].type.element_type
    single, joined = ([*shape[:axis], n, *shape[axis:]] for n in (1, len(parts)))
    parts = [views.build_reshape(x, single) for x in parts]
    if len(parts) == 1:
        return parts[0]
    return tensor.concat(ir.RankedTensorType.get(joined, element), axis, parts)
