"""How AOTAutograd splits a graph that needs gradients into a forward and a backward one.

Norms are decomposed first, so that the split may choose to compute their cheap parts again and not
to store them. An image that only the backward reads is stored with its channels last.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor, fx
from torch._decomp import get_decompositions
from torch._functorch import config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx.experimental.symbolic_shapes import has_free_symbols, statically_known_true
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointPolicy

from padc import ops
from padc.dynamo.partition import value
from padc.frontends.torch.decompositions import GRADIENTS, batch_norms, norms, trained_norms
from padc.frontends.torch.export import layouts

aten = torch.ops.aten

NORMS = (
    aten._native_batch_norm_legit_no_training,
    aten._native_batch_norm_legit,
    aten.native_layer_norm,
)
PADS = {getattr(aten, name).default for name in ["constant_pad_nd", *layouts.PADS]}
PADS.add(torch.ops.padc.circular_pad.default)
MAX_POOL_GRADIENTS = {
    2: aten.max_pool2d_with_indices_backward.default,
    3: aten.max_pool3d_with_indices_backward.default,
}
PLACE_TYPES = torch.int8, torch.int16, torch.int32, torch.int64


def is_row_major(sizes: Sequence[Any], strides: Sequence[Any]) -> bool:
    axes = enumerate(zip(sizes, strides), 1)
    return all(equal(n, 1) or equal(stride, prod(sizes[after:])) for after, (n, stride) in axes)


def equal(first: Any, second: Any) -> bool:
    """Whether two sizes are so, whatever their symbols stand for. Asking adds no guard."""
    return statically_known_true(first == second)


def is_reshape(x: Tensor, sizes: Sequence[Any], strides: Sequence[Any], offset: Any) -> bool:
    """An adaptive pooling to one pixel restrides its result so, and its backward the gradient."""
    are_dense = is_row_major(sizes, strides) and is_row_major(x.shape, x.stride())
    starts_alike = offset is None or equal(offset, x.storage_offset())
    return are_dense and equal(prod(sizes), x.numel()) and starts_alike


def as_strided(x: Tensor, sizes: list[int], strides: list[int], offset: Any = None) -> Any:
    return x.view(sizes) if is_reshape(x, sizes, strides, offset) else NotImplemented


def as_strided_scatter(
    x: Tensor, source: Tensor, sizes: list[int], strides: list[int], offset: Any = None
) -> Any:
    if not is_reshape(x, sizes, strides, offset) or source.dtype != x.dtype:
        return NotImplemented
    return source.clone(memory_format=torch.contiguous_format).view(x.shape)


DECOMPOSITIONS = {
    **GRADIENTS,
    **get_decompositions(NORMS),
    **batch_norms.DECOMPOSITIONS,
    **trained_norms.DECOMPOSITIONS,
    aten.detach.default: aten.alias.default,  # The split does not know that it is free.
    aten.as_strided.default: as_strided,
    aten.as_strided_scatter.default: as_strided_scatter,
}


class WholeUpsamplings(TorchFunctionMode):
    """Traces a resize by whole factors as a broadcast, whose backward is a sum and no scatter."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        y = function(*args, **(kwargs or {}))
        if function is not F.interpolate or not y.requires_grad or kwargs["antialias"]:
            return y
        (x,), scales = args, kwargs["scale_factor"]
        factors = norms.whole_factors(x, y.shape[2:], None)
        given = [scales] * (x.ndim - 2) if isinstance(scales, int | float) else scales
        if factors is None or (given is not None and list(given) != factors):
            return y
        if kwargs["mode"] in ("nearest", "nearest-exact"):
            return norms.gathered(norms.spread(x), x, factors).to(y.dtype)
        if kwargs["mode"] == "bilinear" and not kwargs["align_corners"]:
            return norms.bilinear(x.to(y.dtype), y.shape[2:], False, None)
        return y


class WholeCircularPads(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        y = function(*args, **(kwargs or {}))
        if function not in (F.pad, torch._C._nn.pad) or not y.requires_grad:
            return y
        given = dict(zip(("input", "pad", "mode"), args)) | (kwargs or {})
        is_circular = given.get("mode") == "circular"
        return ops.circular_pad(given["input"], list(given["pad"])) if is_circular else y


def split(
    joint: fx.GraphModule, inputs: Any, **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    take_signs_from_results(joint.graph)
    save_only_narrow_places(joint.graph)
    recompute_in_backward(joint.graph)
    saves = not recomputes_activations(joint.graph)
    with config.patch(
        ban_recompute_materialized_backward=saves, ban_recompute_used_far_apart=saves
    ):
        forward, backward = min_cut_rematerialization_partition(joint, inputs, **options)
    results: Any = forward.graph.output_node().args[0]
    results = list(results)
    visible = results[: options["num_fwd_outputs"]]
    readers = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    shapes = image_shapes(forward.graph)
    for number, saved in enumerate(results[len(visible) :], len(visible)):
        is_own = saved.op == "call_function" and saved not in visible and saved.name in readers
        if is_own and is_channels_first_image(value(saved), shapes):
            results[number] = store_channels_last(saved)
            load_channels_last(readers[saved.name], value(results[number]))
    forward.graph.output_node().args = (tuple(results),)
    forward.recompile()
    backward.recompile()
    return forward, backward


def recomputes_activations(joint: fx.Graph) -> bool:
    """Whether the backward may compute a layer's input again, which takes a pass over memory.

    That saves a quarter of a CNN's memory or more. On cpu, the products take far longer than it.
    """
    inputs = map(value, joint.find_nodes(op="placeholder"))
    return all(x.is_cpu for x in inputs if isinstance(x, Tensor))


def recompute_in_backward(joint: fx.Graph) -> None:
    """Save no padded or centred image, and no cast weight that the backward lays out anew."""
    images, weights = image_shapes(joint), set[fx.Node]()
    for node in joint.nodes:
        source = next(iter(node.all_input_nodes), None)
        if node.target is aten._to_copy.default and source and source.name.startswith("primals"):
            is_saved = names_of_sizes(value(node)) in images or has_channels_innermost(value(node))
            weights |= set() if is_saved else {node}
        elif source in weights and getattr(node.target, "is_view", False):
            weights.add(node)
        is_forward = node.meta.get("partitioner_tag") != "is_backward"
        if is_forward and (node in weights or node.target in PADS or is_centring(node)):
            node.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}
        if is_forward and node.target in PADS and source and source.op == "call_function":
            # It is in memory anyway.
            source.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def has_channels_innermost(weight: Tensor) -> bool:
    """Then the forward and the data gradient both read one cast of it, as it lies."""
    return weight.ndim > 1 and equal(weight.stride(1), 1)


def is_centring(node: fx.Node) -> bool:
    """Whether `node` takes a norm's mean from its input."""
    readers = node.all_input_nodes[0].users if node.target is aten.sub.Tensor else ()
    return any(reader.target is aten.var_mean.correction for reader in readers)


def take_signs_from_results(joint: fx.Graph) -> None:
    """A leaky ReLU keeps signs, so its backward can read its result, which the next layer saves."""
    for activation in joint.find_nodes(op="call_function", target=aten.leaky_relu.default):
        x, slope = activation.all_input_nodes[0], activation.args[1:]
        casts = filter(is_widening, x.users)
        for test in [user for source in (x, *casts) for user in source.users]:
            is_sign = test.target is aten.gt.Scalar and test.args[1] == 0 and activation < test
            if is_sign and all(isinstance(n, float) and n >= 0 for n in slope):
                test.update_arg(0, activation)


def save_only_narrow_places(joint: fx.Graph) -> None:
    """A max pooling's backward needs only the shape of its image, and few bits of each place."""
    for rank, target in MAX_POOL_GRADIENTS.items():
        for gradient in joint.find_nodes(op="call_function", target=target):
            image, places = value(gradient.all_input_nodes[1]), gradient.all_input_nodes[-1]
            if has_free_symbols(image):
                continue
            count = prod(image.shape[-rank:])
            dtype = next(x for x in PLACE_TYPES if count <= torch.iinfo(x).max)
            with joint.inserting_after(places):
                narrow = traced_call(joint, aten._to_copy.default, places, dtype=dtype)
            with joint.inserting_before(gradient):
                wide = traced_call(joint, aten._to_copy.default, narrow, dtype=torch.int64)
                layout = list(image.shape), list(image.stride())
                blank = traced_call(
                    joint, aten.new_empty_strided.default, gradient.args[0], *layout
                )
            gradient.update_arg(1, blank)
            gradient.replace_input_with(places, wide)


def is_widening(node: fx.Node) -> bool:
    is_cast = node.target is aten._to_copy.default and set(node.kwargs) == {"dtype"}
    return (
        is_cast
        and value(node).dtype is torch.float32
        and value(node.all_input_nodes[0]).itemsize < 4
    )


def image_shapes(graph: fx.Graph) -> set[tuple[str, ...]]:
    """Of what the convolutions read and write, by name: a symbolic size cannot be hashed."""
    layers = graph.find_nodes(op="call_function", target=aten.convolution.default)
    return {names_of_sizes(value(x)) for layer in layers for x in (layer, layer.args[0])}


def names_of_sizes(x: Tensor) -> tuple[str, ...]:
    return tuple(map(str, x.shape))


def is_channels_first_image(x: Any, shapes: set[tuple[str, ...]]) -> bool:
    is_image = isinstance(x, Tensor) and names_of_sizes(x) in shapes
    is_one_row = is_image and (equal(x.shape[1], 1) or equal(x.stride(1), 1))
    return is_image and is_row_major(x.shape, x.stride()) and not is_one_row


def store_channels_last(image: fx.Node) -> fx.Node:
    """A tensor of [batch, spatial axes.., channels]."""
    with image.graph.inserting_before(image.graph.output_node()):
        return permuted_copy(image, [0, *range(2, value(image).ndim), 1])


def load_channels_last(placeholder: fx.Node, stored: Tensor) -> None:
    """Make `placeholder` take what is `stored`. Its users see what they were traced with."""
    users, placeholder.meta["val"] = list(placeholder.users), stored
    first = next(node for node in placeholder.graph.nodes if node.op != "placeholder")
    with placeholder.graph.inserting_before(min(users, default=first)):
        image = permuted_copy(placeholder, [0, stored.ndim - 1, *range(1, stored.ndim - 1)])
    for user in users:
        user.replace_input_with(placeholder, image)


def permuted_copy(node: fx.Node, order: list[int]) -> fx.Node:
    view = traced_call(node.graph, aten.permute.default, node, order)
    return traced_call(node.graph, aten.clone.default, view, memory_format=torch.contiguous_format)


def traced_call(graph: fx.Graph, op: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
    """A new node with its fake value. The first of `args` is a tensor."""
    node = graph.call_function(op, args, kwargs)
    with value(args[0]).fake_mode:
        node.meta["val"] = op(*fx.map_arg(args, value), **kwargs)
    return node
