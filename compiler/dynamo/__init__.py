"""The back end of `torch.compile(model, backend="padc")`.

AOTAutograd makes each of dynamo's graphs functional, and derives its backward. `specialise`
chooses whether such a graph keeps its symbolic sizes, `partition` cuts it around the ops that stay
in torch, and `parts` compiles the rest.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch.export import exported_program
from torch.utils import _pytree as pytree

from padc.dynamo import overlap, placement
from padc.dynamo.specialise import AnySize, Specialisations
from padc.errors import Error
from padc.frontends.torch.decompositions import GRADIENTS
from padc.frontends.torch.export.layouts import as_in_eager

# Without this, dynamo hands over no graph for a model with a GRU, an LSTM or an RNN. A back end
# has no hook that runs before tracing, and a plain assignment would hold for this thread alone.
torch._dynamo.config._config["allow_rnn"].default = True  # type: ignore[attr-defined]

# Decomposed before the backward is split off, so that the forward saves only what is then read.
FOR_TRAINING = GRADIENTS | get_decompositions(
    [torch.ops.aten._native_batch_norm_legit_no_training, torch.ops.aten._native_batch_norm_legit]
)


def backend(module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
    if options:
        raise Error(f"the padc back end takes no mode or options, but got {options}")
    if reason := placement.unusable_gpu(module.graph):
        placement.warn("the graphs on this GPU", reason)
        return module.forward
    return overlap.guarded(module, inputs, compile_graph)


def compile_graph(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    if needs_decomposing(module.graph):  # The kernels of gradients need static sizes.
        trace = aot_autograd(
            fw_compiler=lambda graph, _: Specialisations(graph), decompositions=FOR_TRAINING
        )
        with as_in_eager():
            return trace(module, inputs)
    with as_in_eager(), keeping_ops_whole():
        return aot_autograd(fw_compiler=lambda graph, _: AnySize(graph))(module, inputs)


def needs_decomposing(graph: fx.Graph) -> bool:
    """Autograd and autocast know a composite op, such as a GRU, only by the ops that it calls."""
    computed = [node for node in graph.nodes if node.op != "placeholder"]
    values = pytree.tree_leaves([node.meta.get("example_value") for node in computed])
    return (
        any(getattr(value, "grad_fn", None) for value in values)
        or torch._C._is_any_autocast_enabled()
        or any(node.target is torch.amp._enter_autocast for node in computed)
    )


def keeping_ops_whole() -> contextlib.AbstractContextManager[None]:
    """Trace as `torch.export` does, so that the front end meets the same ops as from a module."""
    kept, _ = exported_program._split_decomp_table_to_cia_and_python_decomp({})
    return exported_program._override_composite_implicit_decomp(kept)
