"""Refuses what eager torch refuses. Export checks less, and often leaves the numbers out."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from padc.errors import Error
from padc.frontends.torch.aten.places import users_line
from padc.runtime.signature import describe

aten = torch.ops.aten


UNIQUE = (aten._unique2.default, aten.unique_consecutive.default)


class NamingFailedCalls(TorchFunctionMode):
    """Notes on an exception which torch function raised it, for what arguments and where."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        try:
            return function(*args, **(kwargs or {}))
        except Exception as error:
            given = [*map(show, args), *(f"{k}={show(v)}" for k, v in (kwargs or {}).items())]
            call = f"in {getattr(function, '__name__', function)}({', '.join(given)})"
            stack = reversed(traceback.extract_stack())
            line = users_line((frame.filename, frame.lineno) for frame in stack)
            error.add_note(f"{call} at {line}" if line else call)
            raise


def show(argument: Any) -> str:
    if isinstance(argument, torch.Tensor):
        return describe(argument.dtype, argument.shape)
    if isinstance(argument, list | tuple):
        return f"[{', '.join(map(show, argument))}]"
    return repr(argument).partition("\n")[0]


def require_valid(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if check := CHECKS.get(node.target):
            check(*fx.map_arg(node.args, lambda operand: operand.meta["val"]))
        if node.target in UNIQUE:
            check_unique(node)


def check_unique(node: fx.Node) -> None:
    """Torch 2.11 traces the inverse and the counts with the type of the input."""
    extras = [item.meta["val"] for item in node.users if item.users and item.args[1]]
    if any(extra.dtype != torch.int64 for extra in extras):
        raise Error(f"torch {torch.__version__} traces {node.target} wrongly: use torch 2.13")


def check_convolution(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    extra: Sequence[int],
    groups: int,
) -> None:
    operands = [operand for operand in (x, weight, bias) if operand is not None]
    if len({operand.dtype for operand in operands}) > 1:
        raise Error(f"a convolution's operands must have one type, but are {show(operands)}")
    if min(dilation) < 1:
        raise Error(f"a convolution's dilation must be positive, but is {show(dilation)}")
    if transposed and any(n >= max(s, d) for n, s, d in zip(extra, stride, dilation)):
        limits = f"the stride {show(stride)} or the dilation {show(dilation)}"
        raise Error(f"output_padding {show(extra)} must be less than {limits}")


def check_gradients(
    gradient: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, _: Any, *options: Any
) -> None:
    check_convolution(x, weight, None, *options[:-1])
    result = show(aten.convolution(x, weight, None, *options[:-1]))
    if show(gradient) != result:
        raise Error(f"the convolution gives {result}, but its gradient is {show(gradient)}")


def check_fill(x: torch.Tensor, value: Any) -> None:
    try:
        torch.empty(2, dtype=x.dtype).fill_(value)
    except RuntimeError as error:
        raise Error(f"cannot fill {show(x)} with {value}: {error}") from error


CHECKS: dict[Any, Callable[..., None]] = {
    aten.convolution.default: check_convolution,
    aten.convolution_backward.default: check_gradients,
    aten.fill.Scalar: check_fill,
    aten.fill_.Scalar: check_fill,
}
