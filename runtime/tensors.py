"""Calls with torch tensors. This module is imported only once a caller has passed one."""

import ctypes
import functools
import mmap
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, strided
from torch._subclasses import FakeTensor
from torch.utils import _pytree as pytree

from padc.errors import Error
from padc.runtime.arrays import ALIGNMENT, checked_scalar, takes_number
from padc.runtime.cpu.open_calls import OpenCalls
from padc.runtime.cuda import graphs
from padc.runtime.cuda.program_calls import ProgramCalls
from padc.runtime.cuda.session import CudaSession
from padc.runtime.fixed_call import REMEMBERED_SHAPES, FixedCall, Shapes
from padc.runtime.host_program import HostProgram
from padc.runtime.records import Output
from padc.runtime.session import Call, Runner, Session, has_commands
from padc.runtime.signature import Mismatch, Signature, Value, describe

# For the shapes of the inputs, how to run a call and what it then takes and gives.
InPlace = Callable[[Shapes], tuple[Runner, Signature] | None]

FRESH_BYTES = 32 << 20  # glibc maps a block of this size anew each time
# What Inductor's code allocates with. It takes a third of the time of `torch.empty_strided`.
empty_on_host = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
TensorGuards = torch._C._dynamo.guards.TensorGuards  # type: ignore[attr-defined]
MANY_INPUTS = 16  # as when a model's weights are among them

pytree.register_pytree_node(
    Output,
    lambda output: (list(output.values()), (list(output), output._absent)),
    lambda values, names: Output(zip(names[0], values), names[1]),
    flatten_with_keys_fn=lambda output: (
        [(pytree.MappingKey(name), value) for name, value in output.items()],
        (list(output), output._absent),
    ),
)


class Layout:
    """A static `Value` in torch's terms, worked out once so that a call need not."""

    def __init__(self, value: Value, device: torch.device) -> None:
        self.dtype: torch.dtype = getattr(torch, value.dtype)
        self.shape, self.device = cast(tuple[int, ...], value.shape), device
        self.strides = torch.empty_permuted(self.shape, value.order, device="meta").stride()
        self.on_host, self.complex = device.type == "cpu", self.dtype.is_complex
        self.is_fresh = value.nbytes >= FRESH_BYTES and hasattr(mmap, "MADV_HUGEPAGE")

    def empty(self) -> Tensor:
        if self.on_host:
            x = empty_on_host(self.shape, self.strides, self.dtype)
            if self.is_fresh:
                ask_for_huge_pages(x)
            return x
        if torch._C._cuda_getDevice() == self.device.index:
            return empty_on_current_gpu(self.shape, self.strides, self.dtype)
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def address(self, x: Any) -> int:
        """Where a kernel can read `x` as it is, or 0 if it cannot or `x` is not such a value."""
        if not (
            isinstance(x, Tensor)
            and x.dtype is self.dtype
            and x.layout is strided
            and x.shape == self.shape
            and (x.is_cpu if self.on_host else x.device == self.device)
            and (x.stride() == self.strides or self.has_order_of(x))
            and not (x.is_neg() or (self.complex and x.is_conj()))
        ):
            return 0
        address = x.data_ptr()  # 0 for a tensor that has none, as autograd's zeros do
        return 0 if address % ALIGNMENT else address

    def has_order_of(self, x: Tensor) -> bool:
        axes = zip(self.shape, x.stride(), self.strides)
        return all(size == 1 or given == wanted for size, given, wanted in axes)

    def admits(self, x: Any) -> bool:
        """Whether `x` is such a value, in any layout."""
        dense = isinstance(x, Tensor) and not oddity(x)
        return dense and (x.dtype, x.shape, x.device) == (self.dtype, self.shape, self.device)


def ask_for_huge_pages(x: Tensor) -> None:
    """Back `x` with huge pages. Faults on small ones take several times as long as writing it."""
    skipped = -x.data_ptr() % mmap.PAGESIZE
    start, size = ctypes.c_void_p(x.data_ptr() + skipped), ctypes.c_size_t(x.nbytes - skipped)
    ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)


class InPlaceCall:
    """Reads the inputs and writes the results where torch keeps them.

    A small model takes no longer than this class does, so the usual way through it is kept short.
    """

    def __init__(self, run: Runner, signature: Signature, device: torch.device) -> None:
        self.run, self.signature, self.device = run, signature, device
        self.inputs = [Layout(value, device) for value in signature.inputs]
        self.results = [Layout(value, device) for value in signature.results]
        # For each result that replaces the whole of an input, the number of that input.
        changed = enumerate(signature.mutated, len(self.results) - len(signature.mutated))
        self.overwrites = [(y, x) for y, x in changed if x in signature.unread]
        self.guards: Any = None

    def __call__(self, inputs: Sequence[Any]) -> list[Tensor]:
        try:
            addresses = self.addresses_of(inputs)
        except RuntimeError:  # A tensor has no sizes or no storage. `laid_out` says which.
            addresses = [0] * len(inputs)
        if 0 in addresses:
            inputs = [x if addresses[n] else self.laid_out(n, x) for n, x in enumerate(inputs)]
            addresses = [x.data_ptr() for x in inputs]
        results = [*map(Layout.empty, self.results)]
        for result, number in self.overwrites:
            results[result] = inputs[number]
            torch.autograd.graph.increment_version(inputs[number])
        addresses += map(Tensor.data_ptr, results)
        self.run(addresses)
        return results

    def addresses_of(self, inputs: Sequence[Any]) -> list[int]:
        """Many inputs are compared at once with those of the last call that had no fault."""
        if self.guards and self.guards.check(*inputs):
            return [0 if n % ALIGNMENT else n for n in map(Tensor.data_ptr, inputs)]
        addresses = [*map(Layout.address, self.inputs, inputs)]
        if len(inputs) >= MANY_INPUTS and 0 not in addresses:
            self.guards = TensorGuards(*inputs, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        return addresses

    def laid_out(self, number: int, given: Any) -> Tensor:
        """A copy that kernels can read. A 0-d input may be a Python number, or on the host."""
        layout = self.inputs[number]
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # It skips copies.
            raise Error("a model cannot be called under a FakeTensorMode")
        if takes_number(self.signature, number, given):
            value = checked_scalar(self.signature, number, given)
            return torch.tensor(value, dtype=layout.dtype, device=self.device)
        if isinstance(given, Tensor) and given.is_cpu and not given.ndim:
            given = given.to(self.device)
        if not layout.admits(given):
            raise self.signature.mismatch(number, describe_input(given, self.device))
        if layout.address(given):
            return given
        dense = layout.empty()
        return dense if number in self.signature.unread else dense.copy_(given.detach())


class OpenCall:
    """An `InPlaceCall` for each set of shapes that has one. Any other call goes to `otherwise`."""

    def __init__(self, in_place: InPlace, device: torch.device, otherwise: Call) -> None:
        @functools.lru_cache(REMEMBERED_SHAPES)
        def choose(shapes: Shapes) -> Call:
            fixed = in_place(shapes)
            return InPlaceCall(*fixed, device) if fixed else otherwise

        self.choose, self.otherwise = choose, otherwise

    def __call__(self, inputs: Sequence[Any]) -> list[Tensor]:
        try:
            call = self.choose(tuple([x.shape for x in inputs]))
        except (AttributeError, RuntimeError, TypeError):  # An input is no plain tensor.
            return self.otherwise(inputs)
        try:
            return call(inputs)
        except Mismatch:  # Its message would have the sizes fixed.
            return self.otherwise(inputs)


def runner(session: Session, device: torch.device) -> Runner:
    if not isinstance(session, CudaSession):
        return session.runner()

    def run_and_wait(addresses: list[int]) -> None:
        # IREE has a stream of its own, and returns once that is done. Torch's must be done
        # first: it writes the inputs, and may still use the memory it gave the results.
        with session.current:
            torch.cuda.current_stream(device).synchronize()
            session.call_into(addresses)

    if not has_commands(session.module):
        return run_and_wait
    return on_current_stream(session.enqueue, session.scratch_bytes, device)


def on_current_stream(
    enqueue: Callable[[list[int], int], None], scratch_bytes: int, device: torch.device
) -> Runner:
    scratch = Layout(Value("uint8", (scratch_bytes,), (0,)), device)

    def run(addresses: list[int]) -> None:
        # Torch's allocator knows the stream, so the scratch can be dropped while it is in use.
        stored = scratch.empty()
        enqueue([*addresses, stored.data_ptr()], torch._C._cuda_getCurrentRawStream(device.index))

    return run


def in_place_on_gpu(
    session: CudaSession, device: torch.device, shapes: Shapes
) -> tuple[Runner, Signature] | None:
    fixed = session.plan and FixedCall.of(session.plan, session.signature, shapes)
    if not fixed:
        return None
    scratch_bytes = session.early_memory.added_to(fixed.scratch_bytes)
    enqueue = functools.partial(session.queue_of(fixed.commands, scratch_bytes), owner=session)
    return on_current_stream(enqueue, scratch_bytes, device), fixed.signature


def call_program(calls: ProgramCalls, otherwise: Call, inputs: Sequence[Any]) -> list[Tensor]:
    """Any input that is not a tensor of the right type and sizes on the GPU goes to `otherwise`."""
    readable = []
    for value, x in zip(calls.session.signature.inputs, inputs):
        if not (isinstance(x, Tensor) and not oddity(x) and value.admits(x.shape)):
            return otherwise(inputs)
        layout = Layout(replace(value, shape=tuple(x.shape)), calls.device)
        x = x if x.ndim else x.to(calls.device)
        if not layout.admits(x):
            return otherwise(inputs)
        readable.append(x if layout.address(x) else layout.empty().copy_(x.detach()))
    return calls(readable)


def open_call(session: Session, device: torch.device, otherwise: Call) -> Call:
    """The call for tensors in the memory of a `session` with open sizes."""
    if isinstance(session, CudaSession) and session.plan:
        return OpenCall(functools.partial(in_place_on_gpu, session, device), device, otherwise)
    if isinstance(session, CudaSession) and (program := HostProgram.of(session.main)):
        return functools.partial(call_program, ProgramCalls(program, session, device), otherwise)
    if isinstance(session.call_open, OpenCalls):
        return OpenCall(session.call_open.in_place, device, otherwise)
    return otherwise


def lasting_buffers(values: Sequence[Value], device: torch.device) -> list[Tensor]:
    """Tensors that later calls may write to, whether in inference mode or not."""
    if torch.cuda.is_current_stream_capturing():
        raise Error("a model with state must be called on the GPU before a CUDA graph captures it")
    with torch.inference_mode(False):
        return [Layout(value, device).empty() for value in values]


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Write to `lasting_buffers`, which must then outlive a graph that captures the copy."""
    torch._foreach_copy_(targets, sources)
    if stream := torch._C._cuda_getCurrentRawStream(targets[0].device.index):
        graphs.hold_if_capturing(stream, targets)


def oddity(x: Tensor) -> str | None:
    """What `x` is, if its elements are not a strided box in memory."""
    if x.layout is not strided:
        return f"a {x.layout} tensor"
    if x.is_nested:
        return "a nested tensor"
    if isinstance(x, FakeTensor):
        return "a fake tensor"
    if torch._C._functorch.is_functorch_wrapped_tensor(x):
        return "a tensor inside vmap or another transform of torch.func"
    return None


def describe_input(given: Any, device: torch.device) -> str:
    if not isinstance(given, torch.Tensor):
        return f"a {type(given).__name__} among torch tensors"
    if odd := oddity(given):
        return odd
    place = f" on {given.device}, not {device}" if given.device != device else ""
    return describe(given.dtype, given.shape) + place


def on_host(signature: Signature, number: int, given: Any, device: torch.device) -> Any:
    """Input `number` of a call that goes through NumPy."""
    if not isinstance(given, torch.Tensor):
        return given
    if odd := oddity(given):
        raise signature.mismatch(number, odd)
    try:
        return to_numpy(given)
    except (TypeError, RuntimeError) as error:  # It is quantized, or without memory.
        raise signature.mismatch(number, describe_input(given, device)) from error


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """`Tensor.numpy`, for the types of `ml_dtypes` too."""
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    if dtype.isbuiltin == 1:
        return tensor.numpy(force=True)
    bits = tensor.detach().resolve_neg().view(getattr(torch, f"int{8 * dtype.itemsize}"))
    return bits.numpy(force=True).view(dtype)


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """`torch.from_numpy`, for the types of `ml_dtypes` too. It copies what torch cannot share."""
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = np.array(array)
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
