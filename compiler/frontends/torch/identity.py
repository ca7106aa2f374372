"""A digest of a torch module, which takes a fraction of the time that importing it does."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from padc.frontends.torch import TorchSource, tf32_kinds
from padc.frontends.torch.export import Exported
from padc.frontends.torch.export.by_call import OWN_NAMESPACES
from padc.frontends.torch.export.open_axes import guards_of
from padc.support import fingerprint


def identity(source: TorchSource, inputs: Sequence[Any] | None) -> str | None:
    """Of the exported graph, its weights, its state and its inputs. None if there is more to it."""
    exported = source.export(inputs)
    source.keyed = exported, inputs
    return fingerprint.digest(parts(exported)) if is_self_contained(exported.program) else None


def is_self_contained(exported: ExportedProgram) -> bool:
    """Whether the graph is flat, calls only known ops, and is handed only plain tensors."""
    inner = [node for node in exported.graph.nodes if node.op not in ("placeholder", "output")]
    calls = all(node.op == "call_function" and is_known(node.target) for node in inner)
    return calls and all(map(is_plain, weights(exported).values()))


def is_known(target: object) -> bool:
    if isinstance(target, torch._ops.OpOverload):
        return target.namespace in OWN_NAMESPACES
    return target is operator.getitem


def is_plain(weight: Any) -> bool:
    dense = type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.layout is torch.strided
    return dense and not (weight.is_meta or weight.is_quantized or weight.is_nested)


def weights(exported: ExportedProgram) -> dict[str, Any]:
    return {**exported.state_dict, **exported.constants}


def parts(flat: Exported) -> Iterator[str | memoryview]:
    yield repr((torch.__version__, tf32_kinds(), torch.get_default_dtype()))
    yield repr([type(x) for x in flat.arguments.inputs])
    yield repr((flat.arguments.parameters, flat.tree, flat.state))
    exported = flat.program
    if flat.axes:
        yield repr((flat.axes, [x.shape for x in flat.inputs], guards_of(exported.graph)))
    yield repr((exported.graph_signature, exported.call_spec))
    yield exported.graph_module.print_readable(False, include_stride=True, include_device=True)
    for name, weight in weights(exported).items():
        yield repr((name, weight.dtype, weight.shape, weight.stride()))
        in_memory_order = weight.detach().permute(weight.dim_order())
        dense = in_memory_order.cpu().resolve_conj().resolve_neg().contiguous()
        yield dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data
