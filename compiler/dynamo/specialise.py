"""Compiles a graph when it is called: once for all its symbolic sizes, or for each set of them."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, has_free_symbols
from torch.utils._python_dispatch import _disable_current_modes

from padc.dynamo import parts
from padc.errors import Error
from padc.frontends.torch.decompositions.composites import Traceable
from padc.frontends.torch.export.layouts import as_in_eager

aten = torch.ops.aten
logger = logging.getLogger("padc.dynamo")

# With open sizes, these would be loops on the host, and not one kernel.
RECURRENCES = aten.gru, aten.lstm, aten.rnn_relu, aten.rnn_tanh


class Specialisations:
    """Runs a graph of AOTAutograd's, and compiles it for each set of sizes that it meets.

    Dynamo guards all else that a program depends on, so only what is symbolic is looked at.
    """

    def __init__(
        self, module: fx.GraphModule, frozen: bool = False, is_backward: bool = False
    ) -> None:
        self.module, self.frozen, self.is_backward = module, frozen, is_backward
        self._boxed_call = True  # AOTAutograd then passes the arguments as one list
        values = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        self.numbers = [n for n, x in enumerate(values) if isinstance(x, torch.types.py_sym_types)]
        self.tensors = [
            n for n, x in enumerate(values) if isinstance(x, torch.Tensor) and has_free_symbols(x)
        ]
        self.programs: dict[tuple, parts.Program] = {}

    @property
    def is_repeatable(self) -> bool:
        """Whether any further call would compile nothing, and only compute its results."""
        return () in self.programs and self.programs[()].is_all_padc

    def __call__(self, arguments: list[Any]) -> Any:
        key = (
            *[arguments[n] for n in self.numbers],
            *[(arguments[n].shape, arguments[n].stride()) for n in self.tensors],
        )
        program = self.programs.get(key)
        if program is None:
            # AOTAutograd makes its first call under a dispatch mode, which would upset export.
            with _disable_current_modes():
                static = specialise(self.module, arguments)
                program = self.programs[key] = parts.compile(static, self.frozen, self.is_backward)
        return program.function(arguments)


class AnySize(Specialisations):
    """Compiles an inference graph once for all sizes, if its kernels can take them."""

    program: Callable[[list[Any]], Any] | None = None

    def __call__(self, arguments: list[Any]) -> Any:
        if self.program is None:
            with _disable_current_modes():
                self.program = self.compile_open() or super().__call__
        return self.program(arguments)

    def compile_open(self) -> Callable[[list[Any]], Any] | None:
        if not (self.numbers or self.tensors) or not suits_open_sizes(self.module.graph):
            return None
        try:
            return parts.compile_open(tidied(self.module), self.frozen, Specialisations)
        except Error as error:
            logger.info("compiling for each set of sizes, since %s", error)
            return None


def suits_open_sizes(graph: fx.Graph) -> bool:
    ops = {getattr(node.target, "overloadpacket", None) for node in graph.nodes}
    return ops.isdisjoint(RECURRENCES)


def tidied(module: fx.GraphModule) -> fx.GraphModule:
    """A copy of `module` as `specialise` gives one, but with its symbols."""
    return with_values(module, {node: node.meta.get("val") for node in module.graph.nodes})


def specialise(module: fx.GraphModule, arguments: Sequence[Any]) -> fx.GraphModule:
    """A copy of `module` for the sizes of `arguments`, with a number for each node that gives one.

    view(x, [s0 * 2, 3])    becomes    view(x, [8, 3])
    """
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    fakes = [mode.from_tensor(x.detach()) if isinstance(x, torch.Tensor) else x for x in arguments]
    interpreter = fx.Interpreter(module, garbage_collect_values=False)
    with mode, as_in_eager(), torch.no_grad(), Traceable():
        interpreter.run(*fakes)
    return with_values(module, interpreter.env)


def with_values(module: fx.GraphModule, values: Mapping[fx.Node, Any]) -> fx.GraphModule:
    graph = fx.Graph()
    copies: dict[fx.Node, Any] = {}
    for node, value in values.items():
        if node.target is not aten._assert_tensor_metadata.default:
            copy = graph.node_copy(node, copies.__getitem__)
            copy.meta = {"val": value, "stack_trace": node.stack_trace}
            copies[node] = value if isinstance(value, int | float) else copy
    graph.eliminate_dead_code()
    return fx.GraphModule(module, graph)
