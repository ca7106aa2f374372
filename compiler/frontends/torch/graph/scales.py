"""Moves the scales of fp8 operands behind their product, so that kernels read fp8 as it is."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

aten = torch.ops.aten

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
TRANSPOSES = (aten.t.default, aten.permute.default, aten.transpose.int)
RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default)
PADS = (aten.pad.default, aten.constant_pad_nd.default)


@dataclass(frozen=True)
class Scaled:
    """An fp8 tensor as f32 `elements`, times any `scale` that has its rank."""

    elements: fx.Node
    scale: fx.Node | None = None


def widens_fp8(node: fx.Node) -> bool:
    from_fp8 = node.target is aten._to_copy.default and value(node.args[0]).dtype in FP8
    return from_fp8 and value(node).is_floating_point() and value(node).dtype not in FP8


def defer_scales(graph: fx.Graph) -> None:
    """conv(x8.to(t) * sx, w8.to(t) * sw, b)  ->  (conv(x8.float(), w8.float()) * sx * sw + b).to(t)

    The accumulator is f32, since products of unscaled fp8 overflow f16.
    """
    if not any(map(widens_fp8, graph.nodes)):
        return
    for node in list(graph.nodes):
        is_product = node.target in (aten.convolution.default, aten.mm.default)
        if is_product and value(node).dtype != torch.float64:
            with graph.inserting_before(node):
                rewrite(node)
    graph.eliminate_dead_code(lambda node: node.op != "call_function")


def rewrite(node: fx.Node) -> None:
    left, right = map(scaled, node.args[:2])
    if left is None or right is None:
        return
    convolves, rank = node.target is aten.convolution.default, value(node).ndim
    # A scale may vary along the result's batch or rows, and along its channels or columns.
    transposed = convolves and node.args[6]
    channels = 0 if convolves and not transposed else 1
    if not varies_only_along(left.scale, 0) or not varies_only_along(right.scale, channels):
        return
    if transposed and node.args[8] != 1 and not varies_only_along(right.scale, None):
        return
    options = (None, *node.args[3:]) if convolves else ()
    result = call(node.target, left.elements, right.elements, *options)
    for scale, axis in ((left.scale, 0), (right.scale, 1)):
        if scale is not None:
            result = call(aten.mul.Tensor, result, along(scale, axis, rank))
    if convolves and node.args[2] is not None:
        result = call(aten.add.Tensor, result, along(node.args[2], 1, rank))
    node.replace_all_uses_with(call(aten._to_copy.default, result, dtype=value(node).dtype))


def scaled(node: Any) -> Scaled | None:
    if not isinstance(node, fx.Node):
        return None
    if widens_fp8(node):
        return Scaled(call(aten._to_copy.default, node.args[0], dtype=torch.float32))
    if node.target is aten.mul.Tensor:
        return times(node, *node.args) or times(node, *reversed(node.args))
    inner = node.target in (aten._to_copy.default, *TRANSPOSES, *RESHAPES, *PADS)
    source = scaled(node.args[0]) if inner and value(node).is_floating_point() else None
    if source is None or node.target is aten._to_copy.default:
        return source if value(node).dtype not in FP8 else None
    if node.target in PADS and isinstance(node.args[-1], int | float) and node.args[-1]:
        return None
    elements, scale = call(node.target, source.elements, *node.args[1:]), source.scale
    if scale is None or value(node).shape == value(node.args[0]).shape and node.target in RESHAPES:
        return Scaled(elements, scale)
    if node.target in TRANSPOSES:
        return Scaled(elements, call(node.target, scale, *node.args[1:]))
    if node.target in PADS and varies_only_along(scale, 0):
        amounts: Any = node.args[1]  # in pairs, from the last axis back
        unpadded = not any(amounts[2 * value(node).ndim - 2 :])
        return Scaled(elements, scale) if unpadded or varies_only_along(scale, None) else None
    uniform = varies_only_along(scale, None)
    return Scaled(elements, along(scale, 0, value(node).ndim)) if uniform else None


def times(product: fx.Node, operand: Any, factor: Any) -> Scaled | None:
    source = scaled(operand)
    if source is None or source.scale or value(operand).shape != value(product).shape:
        return None
    ones = [1] * value(product).ndim
    if not isinstance(factor, fx.Node):
        filled = value(operand).new_full(ones, factor, dtype=torch.float32)
        options = {"dtype": filled.dtype, "device": filled.device}
        scale = operand.graph.call_function(aten.full.default, (ones, factor), options)
        scale.meta["val"] = filled
        return replace(source, scale=scale)
    shape = [*ones[value(factor).ndim :], *value(factor).shape]
    return replace(source, scale=call(aten.view.default, factor, shape))


def varies_only_along(scale: fx.Node | None, axis: int | None) -> bool:
    return scale is None or all(n == 1 for a, n in enumerate(value(scale).shape) if a != axis)


def along(vector: Any, axis: int, rank: int) -> fx.Node:
    shape = [value(vector).numel() if number == axis else 1 for number in range(rank)]
    return call(aten.view.default, vector, shape)


def call(target: Any, first: Any, *rest: Any, **keywords: Any) -> fx.Node:
    node = first.graph.call_function(target, (first, *rest), keywords)
    node.meta["val"] = target(*fx.map_arg(node.args, value), **keywords)
    return node


def value(node: Any) -> torch.Tensor:
    return node.meta["val"]
