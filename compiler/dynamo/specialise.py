"""Fixes the sizes of a graph when it is called, since padc's kernels have static shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, has_free_symbols
from torch.utils._python_dispatch import _disable_current_modes

from padc.dynamo import parts
from padc.frontends.torch.decompositions.composites import Traceable
from padc.frontends.torch.export.layouts import as_in_eager

aten = torch.ops.aten


class Specialisations:
    """Runs a graph of AOTAutograd's, and compiles it for each set of sizes that it meets.

    Dynamo guards all else that a program depends on, so only what is symbolic is looked at.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        self._boxed_call = True  # AOTAutograd then passes the arguments as one list
        values = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        self.numbers = [n for n, x in enumerate(values) if isinstance(x, torch.types.py_sym_types)]
        self.tensors = [
            n for n, x in enumerate(values) if isinstance(x, torch.Tensor) and has_free_symbols(x)
        ]
        self.programs: dict[tuple, Callable[..., Any]] = {}

    def __call__(self, arguments: list[Any]) -> Any:
        key = (
            *[arguments[n] for n in self.numbers],
            *[(arguments[n].shape, arguments[n].stride()) for n in self.tensors],
        )
        program = self.programs.get(key)
        if program is None:
            # AOTAutograd makes its first call under a dispatch mode, which would upset export.
            with _disable_current_modes():
                program = self.programs[key] = parts.compile(specialise(self.module, arguments))
        return program(*arguments)


def specialise(module: fx.GraphModule, arguments: Sequence[Any]) -> fx.GraphModule:
    """A copy of `module` for the sizes of `arguments`, with a number for each node that gives one.

    view(x, [s0 * 2, 3])    becomes    view(x, [8, 3])
    """
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    fakes = [mode.from_tensor(x.detach()) if isinstance(x, torch.Tensor) else x for x in arguments]
    interpreter = fx.Interpreter(module, garbage_collect_values=False)
    with mode, as_in_eager(), torch.no_grad(), Traceable():
        interpreter.run(*fakes)
    graph = fx.Graph()
    copies: dict[fx.Node, Any] = {}
    for node, value in interpreter.env.items():
        if node.target is not aten._assert_tensor_metadata.default:
            copy = graph.node_copy(node, copies.__getitem__)
            copy.meta = {"val": value, "stack_trace": node.stack_trace}
            copies[node] = value if isinstance(value, int | float) else copy
    graph.eliminate_dead_code()
    return fx.GraphModule(module, graph)
