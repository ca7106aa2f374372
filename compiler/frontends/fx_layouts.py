"""The strides that eager torch gives the results of an exported graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch._prims_common import suggest_memory_format
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram

from padc.frontends import fx_recurrences

aten = torch.ops.aten

PAD_GRADIENTS = [
    getattr(aten, f"{mode}_pad{rank}d_backward")
    for mode in ("reflection", "replication")
    for rank in (1, 2, 3)
]


class EagerLayouts(fx.Interpreter):
    """Runs a graph on fake tensors, some of which lose channels-last where real ones keep it."""

    def __init__(self, program: ExportedProgram) -> None:
        super().__init__(program.graph_module, garbage_collect_values=False)

    def values_of(self, nodes: Sequence[Any]) -> list[Any]:
        inputs = [node.meta["val"] for node in self.graph.find_nodes(op="placeholder")]
        with detect_fake_mode(inputs) or FakeTensorMode(), torch.no_grad():
            self.run(*inputs)
        return [self.env[node] if isinstance(node, fx.Node) else node for node in nodes]

    def call_function(self, target: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if target in fx_recurrences.UNROLLED:  # cuDNN's own would read the weights' addresses.
            return fx_recurrences.DECOMPOSITIONS[target](*args, **kwargs)
        # Export checked each view against the layouts that this class corrects.
        result = (aten.reshape if target is aten.view.default else target)(*args, **kwargs)
        op = getattr(target, "overloadpacket", None)
        if op is aten.pad and args[2:3] in (("reflect",), ("replicate",)):
            return keeping_channels_last(result, args[:1], rank=len(args[1]) // 2 + 2)
        if op in (aten.conv3d, aten.conv_transpose3d) or op is aten.pad and "circular" not in args:
            return keeping_channels_last(result, args[:2], rank=5)
        if op is aten.convolution_backward:
            return [keeping_channels_last(y, args[1:3], rank=5) for y in result]
        if op in PAD_GRADIENTS:
            return keeping_channels_last(result, args[1:2], rank=len(args[2]) // 2 + 2)
        return result


def keeping_channels_last(result: Any, operands: Sequence[Any], rank: int) -> Any:
    """`result`, in channels-last if it has that `rank` and any of `operands` is."""
    for layout in [suggest_memory_format(x) for x in operands if isinstance(x, torch.Tensor)]:
        if layout != torch.contiguous_format and result is not None and result.ndim == rank:
            return result.contiguous(memory_format=layout)
    return result
