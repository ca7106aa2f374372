"""Gives fake tensors the strides that eager torch gives real ones, while padc traces a model.

Strides decide more than the layout of a result: whether `contiguous` is traced at all, whether
`reshape` shares memory, and how a product is decomposed. So they must be right during the trace.
Torch's own are not: export turns cuDNN and oneDNN off, and some fake ops ignore their operands'
layout. `RULES` has the right layout for each op that differs, on the device of its operands.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

aten = torch.ops.aten

# A memory format, a tensor whose layout to take, or None where the fake op is right.
Layout = torch.memory_format | Tensor | None


def shared_format(*operands: Tensor) -> torch.memory_format:
    """Channels last if any of `operands` is."""
    formats = map(suggest_memory_format, operands)
    return next((f for f in formats if f != torch.contiguous_format), torch.contiguous_format)


def convolution(x: Tensor, weight: Tensor, _: Any, *options: Any) -> Layout:
    if weight.ndim == 3:  # It runs as a 2-D one on a contiguous image.
        x = weight = weight.unsqueeze(2)
    if x.is_cuda and x.dtype == torch.float64:
        return torch.contiguous_format
    # With 16 bits, the host's choice also depends on the processor. These follow the GPU's.
    is_wide_3d = x.ndim == 5 and x.dtype.itemsize > 2
    if x.is_cpu and is_wide_3d and not goes_to_onednn(x, weight, options[:6]):
        return torch.contiguous_format
    return shared_format(x, weight)


def goes_to_onednn(x: Tensor, weight: Tensor, options: Sequence[Any]) -> bool:
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(True)
    try:
        return "Mkldnn" in torch._C._select_conv_backend(x, weight, None, *options).name
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


def kept_on_the_host(x: Tensor, *_: Any) -> Layout:
    """The host has a kernel for channels last, and the GPU has none."""
    return shared_format(x) if x.is_cpu else torch.contiguous_format


def batch_norm(x: Tensor, *_: Any) -> Layout:
    return shared_format(x) if x.is_cpu else None


def elementwise(x: Tensor, y: Tensor, **_: Any) -> Layout:
    """Where two operands differ in layout, the first decides."""
    return torch.eq(x, y) if isinstance(y, Tensor) else None


PADS = [f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)]
PAD_GRADIENTS = [getattr(aten, f"{name}_backward") for name in PADS]

# For each op, the layout of its results as a function of its arguments.
RULES: dict[Any, Callable[..., Layout]] = {
    aten.convolution.default: convolution,
    aten._convolution.default: convolution,
    aten.convolution_backward.default: lambda _, *operands: convolution(*operands),
    aten.constant_pad_nd.default: lambda x, *_: shared_format(x) if x.ndim == 5 else None,
    **{getattr(aten, name).default: kept_on_the_host for name in PADS},
    **{op.default: lambda _, x, sizes: kept_on_the_host(x) for op in PAD_GRADIENTS},
    aten.channel_shuffle.default: kept_on_the_host,
    aten.max_unpool2d.default: kept_on_the_host,
    aten.native_batch_norm.default: batch_norm,
    aten._native_batch_norm_legit.default: batch_norm,
    aten._native_batch_norm_legit.no_stats: batch_norm,
    aten._native_batch_norm_legit_functional.default: batch_norm,
    aten._native_batch_norm_legit_no_training.default: batch_norm,
    aten.native_batch_norm_backward.default: lambda _, x, *rest: batch_norm(x),
    aten.copysign.Tensor: elementwise,
    aten.div.Tensor_mode: elementwise,
    aten.floor_divide.default: elementwise,
    aten.special_xlog1py.default: elementwise,
    aten.xlogy.Tensor: elementwise,
}

MAX_POOLS_1D = (F.max_pool1d, torch.max_pool1d, aten.max_pool1d.default)

_is_tracing = ContextVar("is_tracing", default=False)


@contextlib.contextmanager
def as_in_eager() -> Iterator[None]:
    """Apply `RULES` to the fake ops of this thread."""
    wrap_fake_dispatch()
    token = _is_tracing.set(True)
    try:
        with EagerCalls():
            yield
    finally:
        _is_tracing.reset(token)


@functools.cache
def wrap_fake_dispatch() -> None:
    """Torch has no hook below its tracers, and what a dispatch mode did would be traced."""
    dispatch = FakeTensorMode.dispatch

    def dispatch_as_in_eager(
        mode: FakeTensorMode,
        op: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if not _is_tracing.get():
            return dispatch(mode, op, types, args, kwargs or {})
        # The process's cache of results would hide the ops that a composite one calls.
        run = FakeTensorMode._dispatch_impl if is_composite(op) else dispatch
        results = run(mode, op, types, args, kwargs or {})
        if op not in RULES:
            return results
        with mode:
            layout = RULES[op](*args, **(kwargs or {}))
            if isinstance(results, Tensor):
                return laid_out(results, layout)
            return tuple(laid_out(y, layout) for y in results)

    FakeTensorMode.dispatch = dispatch_as_in_eager  # type: ignore[assignment]


@functools.cache
def is_composite(op: Any) -> bool:
    return op.namespace == "aten" and op._can_decompose()


def laid_out(result: Tensor | None, layout: Layout) -> Tensor | None:
    if result is None or layout is None:
        return result
    if isinstance(layout, Tensor):
        return torch.empty_like(layout, dtype=result.dtype)
    if layout == torch.contiguous_format or result.ndim in (4, 5):
        return torch.empty_like(result, memory_format=layout)
    if result.ndim == 3:  # of a 1-D convolution
        return torch.empty_permuted(
            result.shape, (0, 2, 1), dtype=result.dtype, device=result.device
        )
    return result


class EagerCalls(TorchFunctionMode):
    """Corrects the two calls that no rule for a fake op can."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        # A program that was traced with other strides has turned some reshapes into views.
        is_view = function in (aten.view.default, Tensor.view) and not kwargs
        if is_view and not isinstance(args[1], torch.dtype) and not can_view(function, args):
            return args[0].reshape(*args[1:])
        result = function(*args, **(kwargs or {}))
        # The host has a kernel for a 1-D pooling with no gradient, which fake tensors never take.
        is_host_pool = function in MAX_POOLS_1D and result.is_cpu and not result.requires_grad
        return result.contiguous() if is_host_pool else result


def can_view(view: Callable[..., Any], args: tuple) -> bool:
    """A tracer would record the attempt even if it failed."""
    if args[0].is_contiguous():
        return True
    try:
        with disable_proxy_modes_tracing():
            view(*args)
    except (RuntimeError, ValueError):
        return False
    return True
