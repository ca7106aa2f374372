"""Which ops stay in torch, however well they would import."""

import warnings
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils import _pytree as pytree

from padc.dynamo import constants
from padc.dynamo.partition import is_size, value, with_items
from padc.errors import Error
from padc.runtime.cuda import driver

aten = torch.ops.aten

TARGETS = ("cpu", "cuda")

# These address the memory under a tensor, which padc may lay out in its own way.
READ_STORAGE = (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter, aten._reshape_alias)

# Torch has computed the indices of these itself.
OWN_INDICES = (
    *(aten._unsafe_index, aten._unsafe_index_put),
    *(aten.max_pool2d_with_indices_backward, aten.max_pool3d_with_indices_backward),
)

# Python's own record would not do: any use of `catch_warnings` clears it.
warned: set[str] = set()


def warn(name: str, reason: str) -> None:
    warn_once(f"padc leaves {name} to torch: {reason}", name)


def warn_once(message: str, subject: str | None = None) -> None:
    if (subject or message) not in warned:
        warned.add(subject or message)
        warnings.warn(message, stacklevel=1)


def unusable_gpu(graph: fx.Graph) -> str | None:
    """Why padc's kernels cannot run on a GPU that dynamo's `graph` uses, if there is one."""
    values = pytree.tree_leaves([node.meta.get("example_value") for node in graph.nodes])
    for index in {x.device.index or 0 for x in values if isinstance(x, torch.Tensor) and x.is_cuda}:
        try:
            need = driver.HOPPER_ISA.unmet_need(driver.gpu(index))
        except Error as error:
            return str(error)
        if need:
            return f"padc's kernels need {need}"
    return None


def objection(op: fx.Node, frozen: bool) -> str | None:
    """Why `op` must run in torch, if it must. A `frozen` graph is cut as seldom as can be."""
    if is_size(value(op)):
        return None
    values = values_of(op)
    tensors = [x for x in values if isinstance(x, torch.Tensor)]
    if not isinstance(op.target, torch._ops.OpOverload):
        return "it is not a plain operator"
    if op.target.overloadpacket in READ_STORAGE:
        return "it addresses memory by strides"
    if "scaled_dot_product" in op.target.name() and not (frozen and is_whole_attention(op)):
        return "torch's attention is fused, and padc's would store its scores"
    if is_random(op):
        return "it draws from torch's random numbers"
    if op.is_impure(impure_random=False) or not values:
        return "it has an effect"
    if any(x.layout is not torch.strided for x in tensors):
        return "it has a sparse operand or result"
    if len(tensors) < len(values) or free_unbacked_symbols(tensors):
        return "it has a size or a number that depends on the data"
    indices = indices_of(op)
    if indices and not (frozen and constants.accepts_constant_indices(op, indices)):
        return "only torch checks that its indices are in range"
    # A batch norm has empty results that nothing reads.
    used = [value(node) for node in (*op.all_input_nodes, *with_items([op]))]
    if any(isinstance(x, torch.Tensor) and statically_known_true(x.numel() == 0) for x in used):
        return "it has an empty operand or result"
    # As in torch, a 0-d operand may be on the host.
    if any(x.device != device_of(op) and (x.ndim or not x.is_cpu) for x in tensors):
        return "it moves data between devices"
    if device_of(op).type not in TARGETS:
        return f"padc has no target for {device_of(op)}"
    return None


def values_of(op: fx.Node) -> list[Any]:
    """The results of `op`, then those of its operands that are not constants or sizes."""
    leaves = pytree.tree_leaves([value(node) for node in (op, *op.all_input_nodes)])
    return [leaf for leaf in leaves if leaf is not None and not is_size(leaf)]


def device_of(op: fx.Node) -> torch.device:
    """That of an operand if `op` has one off the host, and else that of its result."""
    result, *operands = values_of(op)
    return next((x.device for x in operands if not x.is_cpu), result.device)


def arguments_of(op: Any) -> dict[str, Any]:
    given = {parameter.name: parameter.default_value for parameter in op.target._schema.arguments}
    return given | dict(zip(given, op.args)) | op.kwargs


def is_whole_attention(op: fx.Node) -> bool:
    """Autocast leaves only the op of one of torch's own kernels."""
    return op.target is aten.scaled_dot_product_attention.default


def is_random(op: Any) -> bool:
    """Attention and the recurrent layers are tagged as random for their dropout alone."""
    switches = map(arguments_of(op).get, ("dropout", "dropout_p", "train", "training"))
    return torch.Tag.nondeterministic_seeded in op.target.tags and 0 not in switches


def indices_of(op: Any) -> list[fx.Node]:
    """The operands that `op` indexes with, unless they are sure to be in range."""
    if op.target.overloadpacket in OWN_INDICES:
        return []
    given = pytree.tree_leaves([*map(arguments_of(op).get, ("index", "indices", "target"))])
    nodes = [node for node in given if isinstance(node, fx.Node)]
    return [node for node in nodes if value(node).dtype in (torch.int32, torch.int64)]
