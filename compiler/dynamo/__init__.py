"""The back end of `torch.compile(model, backend="padc")`.

AOTAutograd makes each of dynamo's graphs functional, and derives its backward. `specialise`
chooses whether such a graph keeps its symbolic sizes, `partition` cuts it around the ops that stay
in torch, `stages` cuts a backward further, and `parts` compiles the pieces. With the option
"freeze", `freeze` first turns the weights of an inference graph into constants.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch.export import exported_program
from torch.utils import _pytree as pytree

from padc.dynamo import mutations, overlap, placement, training, weights
from padc.dynamo.attention import Attentions
from padc.dynamo.freeze import Freezer
from padc.dynamo.mutations import Boxed
from padc.dynamo.specialise import AnySize, Specialisations
from padc.errors import Error
from padc.frontends.torch.export.layouts import as_in_eager

# Without this, dynamo hands over no graph for a model with a GRU, an LSTM or an RNN. A back end
# has no hook that runs before tracing, and a plain assignment would hold for this thread alone.
torch._dynamo.config._config["allow_rnn"].default = True  # type: ignore[attr-defined]


def backend(module: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    freeze = asks_to_freeze(**settings)
    if reason := placement.unusable_gpu(module.graph):
        placement.warn("the graphs on this GPU", reason)
        return module.forward
    return overlap.guarded(module, inputs, partial(compile_graph, freeze=freeze))


def asks_to_freeze(options: Mapping[str, Any] | None = None, **others: Any) -> bool:
    if others:
        raise Error(f"the padc back end takes only options, but got {others}")
    unknown = dict(options or {})
    freeze = unknown.pop("freeze", False)
    if unknown:
        raise Error(f"the padc back end has only the option 'freeze', but got {unknown}")
    if not isinstance(freeze, bool):
        raise Error(f"the option 'freeze' must be True or False, but is {freeze!r}")
    return freeze


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], freeze: bool
) -> Callable[..., Any]:
    decompose = needs_decomposing(module.graph)
    kind = Specialisations if decompose else AnySize  # The kernels of gradients need static sizes.
    to_freeze = weights.identities(module, inputs) if freeze else set()

    def for_training(graph: fx.GraphModule, _: Any) -> Boxed:
        if to_freeze:
            placement.warn_once(
                "padc does not freeze the weights of a graph that computes gradients: "
                "for inference, call the model under `torch.no_grad()`"
            )
        return mutations.batched(graph, kind)

    def for_backward(graph: fx.GraphModule, _: Any) -> Boxed:
        return mutations.batched(graph, partial(kind, is_backward=True))

    def for_inference(graph: fx.GraphModule, _: Any) -> Boxed:
        return Freezer(graph, kind, to_freeze) if freeze else mutations.batched(graph, kind)

    trace = aot_autograd(
        fw_compiler=for_training,
        bw_compiler=for_backward,
        inference_compiler=for_inference,
        partition_fn=training.split,
        keep_inference_input_mutations=decompose and not freeze,
        decompositions=training.DECOMPOSITIONS if decompose else None,
    )
    with as_in_eager(), tracing_for_gradients() if decompose else keeping_ops_whole():
        return trace(module, inputs)


def needs_decomposing(graph: fx.Graph) -> bool:
    """Autograd and autocast know a composite op, such as a GRU, only by the ops that it calls."""
    computed = [node for node in graph.nodes if node.op != "placeholder"]
    values = pytree.tree_leaves([node.meta.get("example_value") for node in computed])
    return (
        any(getattr(value, "grad_fn", None) for value in values)
        or torch._C._is_any_autocast_enabled()
        or any(node.target is torch.amp._enter_autocast for node in computed)
    )


@contextlib.contextmanager
def tracing_for_gradients() -> Iterator[None]:
    with training.WholeUpsamplings(), training.WholeCircularPads(), Attentions():
        yield


def keeping_ops_whole() -> contextlib.AbstractContextManager[None]:
    """Trace as `torch.export` does, so that the front end meets the same ops as from a module."""
    kept, _ = exported_program._split_decomp_table_to_cia_and_python_decomp({})
    return exported_program._override_composite_implicit_decomp(kept)
