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
from itertools import cycle
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import no_python_dispatcher
from torch._prims_common import suggest_memory_format
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from padc.frontends.torch.export.guards import unguarded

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
    keeps = gpu_keeps_channels_last if x.is_cuda else host_keeps_channels_last
    return shared_format(x, weight) if keeps(x, weight, options[:6]) else torch.contiguous_format


def gpu_keeps_channels_last(x: Tensor, weight: Tensor, options: Sequence[Any]) -> bool:
    """Only cuDNN does, and not in f64. It takes no output padding as large as the stride."""
    stride, _, _, _, output_padding, _ = options
    has_large_padding = any(extra >= step for extra, step in zip(output_padding, cycle(stride)))
    return x.dtype != torch.float64 and not has_large_padding


def host_keeps_channels_last(x: Tensor, weight: Tensor, options: Sequence[Any]) -> bool:
    """In 3-D only oneDNN does. Whether it takes 16 bits depends on the processor: assume so."""
    if x.ndim < 5 or x.dtype.itemsize <= 2:
        return True
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(True)
    try:
        return "Slow" not in torch._C._select_conv_backend(x, weight, None, *options).name
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


def kept_on_the_host(x: Tensor, *_: Any) -> Layout:
    """The host has a kernel for channels last, and the GPU has none."""
    return shared_format(x) if x.is_cpu else torch.contiguous_format


def batch_norm(x: Tensor, weight: Tensor | None, *_: Any) -> Layout:
    """Where cuDNN cannot take it, the GPU's kernel keeps any layout, as the fake op does."""
    suits_cudnn = weight is not None and weight.itemsize >= 4 and x.dtype != torch.bfloat16
    return shared_format(x) if x.is_cpu or suits_cudnn else None


def batch_norm_gradient(_: Tensor, x: Tensor, *rest: Any) -> Layout:
    *_statistics, is_training, _epsilon, _wanted = rest
    return shared_format(x) if x.is_cpu or is_training else torch.contiguous_format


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
    aten.pixel_unshuffle.default: kept_on_the_host,
    aten.glu_backward.default: lambda *_: torch.contiguous_format,
    aten.log_sigmoid_forward.default: lambda x: torch.contiguous_format if x.is_cpu else None,
    aten.max_unpool2d.default: kept_on_the_host,
    aten.native_batch_norm.default: batch_norm,
    aten._native_batch_norm_legit.default: batch_norm,
    aten._native_batch_norm_legit.no_stats: batch_norm,
    aten._native_batch_norm_legit_functional.default: batch_norm,
    aten._native_batch_norm_legit_no_training.default: batch_norm,
    aten.native_batch_norm_backward.default: batch_norm_gradient,
    aten.copysign.Tensor: elementwise,
    aten.div.Tensor_mode: elementwise,
    aten.floor_divide.default: elementwise,
    aten.special_xlog1py.default: elementwise,
    aten.xlogy.Tensor: elementwise,
}

MAX_POOLS_1D = (F.max_pool1d, torch.max_pool1d, aten.max_pool1d)
RESIZES = (
    F.interpolate,
    *(aten.upsample_bilinear2d, aten.upsample_bicubic2d, aten.upsample_trilinear3d),
    *(getattr(aten, f"upsample_nearest{rank}d") for rank in (1, 2, 3)),
    *(getattr(aten, f"_upsample_nearest_exact{rank}d") for rank in (1, 2, 3)),
)

VIEWS = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)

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
        with unguarded(op):
            results: Any = run(mode, op, types, args, kwargs or {})
        if op in VIEWS and is_strided_image_of_one(results):
            with mode:
                return with_real_view_strides(results, args[0])
        if op not in RULES:
            return results
        with mode, unguarded():
            layout = RULES[op](*args, **(kwargs or {}))
            if isinstance(results, Tensor):
                return laid_out(results, layout)
            return tuple(laid_out(y, layout) for y in results)

    FakeTensorMode.dispatch = dispatch_as_in_eager  # type: ignore[assignment]


def is_strided_image_of_one(x: Tensor) -> bool:
    is_static = all(isinstance(size, int) for size in (*x.shape, *x.stride()))
    return is_static and x.ndim >= 4 and x.shape[0] == 1 and not x.is_contiguous()


def with_real_view_strides(view: Tensor, base: Tensor) -> Tensor:
    """Fake and real views give an axis of one element different strides.

    That of a batch of one decides whether the next op takes an image to be channels last.
    """
    with _disable_current_modes(), no_python_dispatcher():
        real = torch.empty_strided(base.shape, base.stride(), device="meta")
        strides = real.reshape(view.shape).stride()
    return view.as_strided(view.shape, strides)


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
    """Corrects what no rule for a fake op can, by calls that are traced."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        # A program that was traced with other strides has turned some reshapes into views.
        is_view = function in (aten.view.default, Tensor.view) and not kwargs
        if is_view and not isinstance(args[1], torch.dtype) and not can_view(function, args):
            return args[0].reshape(*args[1:])
        with unguarded(function):
            result = function(*args, **(kwargs or {}))
        with unguarded():
            layout = decomposed_early(function, args, kwargs or {})
            return result.contiguous(memory_format=layout) if layout else result


def decomposed_early(
    function: Any, args: tuple, kwargs: Mapping[str, Any]
) -> torch.memory_format | None:
    """The layout of a call that reaches fake tensors as other ops than it reaches real ones."""
    op = getattr(function, "overloadpacket", function)
    if op in RESIZES and args and kwargs.get("mode") != "area":
        return shared_format(args[0])
    if op in MAX_POOLS_1D and args and args[0].is_cpu:
        needs_indices = args[0].requires_grad and torch.is_grad_enabled()
        return None if needs_indices else torch.contiguous_format
    return None


def can_view(view: Callable[..., Any], args: tuple) -> bool:
    """A tracer would record the attempt even if it failed."""
    try:
        with unguarded(), disable_proxy_modes_tracing():
            if not args[0].is_contiguous():
                view(*args)
    except (RuntimeError, ValueError):
        return False
    return True
