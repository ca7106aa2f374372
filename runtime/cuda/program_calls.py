"""Runs a host program on torch's current stream. The host waits only where it reads a number."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from ctypes import c_size_t, c_uint, c_void_p
from functools import partial

import torch
from torch import Tensor

from padc.errors import Error
from padc.runtime.arena import Arena
from padc.runtime.commands import Command, Copy, Fill, Launch
from padc.runtime.cuda.driver import check, library
from padc.runtime.cuda.queue import Code, CudaQueue, Step
from padc.runtime.cuda.session import CudaSession
from padc.runtime.host_program import HostProgram, Ref
from padc.runtime.interpreter import Getter, Interpreter, Values, address_getter, unplaced


class ProgramCalls:
    def __init__(self, program: HostProgram, session: CudaSession, device: torch.device) -> None:
        self.session, self.device = session, device
        self.lock, self.stream = threading.Lock(), c_void_p()
        code, self.constants = session.loaded
        queue_of = partial(SegmentQueue, code, self.stream)
        arena, read = Arena(partial(new_chunk, device)), partial(fetch, self.stream)
        self.interpreter = Interpreter(program, arena, queue_of, read)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Each input must be dense, in the order that the signature gives."""
        signature, results = self.session.signature, []
        stored = [x.permute(value.order) for x, value in zip(inputs, signature.inputs)]
        buffers = [(x.data_ptr(), x.shape) for x in stored]
        with self.lock, self.session.current:
            self.stream.value = torch._C._cuda_getCurrentRawStream(self.device.index)
            try:
                found = self.interpreter.run([*buffers, *((n, ()) for n in self.constants)])
                for (address, shape), value in zip(found, signature.results):
                    y = torch.empty(shape, dtype=getattr(torch, value.dtype), device=self.device)
                    copy(self.stream, c_void_p(y.data_ptr()), c_void_p(address), y.nbytes)
                    results.append(y.permute(value.inverse_order))
            finally:  # Torch's allocator knows the stream, so it may have memory that is in use.
                self.interpreter.arena.clear()
        return results


def new_chunk(device: torch.device, size: int) -> tuple[Tensor, int]:
    try:
        chunk = torch.empty(size, dtype=torch.uint8, device=device)
    except RuntimeError as error:
        raise Error(f"the model failed: cannot allocate {size} bytes on {device}") from error
    return chunk, chunk.data_ptr()


def fetch(stream: c_void_p, address: int, size: int) -> bytes:
    host = ctypes.create_string_buffer(size)
    check(library().cuMemcpyDtoHAsync_v2(host, c_void_p(address), c_size_t(size), stream))
    check(library().cuStreamSynchronize(stream))
    return host.raw


def copy(stream: c_void_p, target: c_void_p, source: c_void_p, size: int) -> None:
    if size:
        check(library().cuMemcpyDtoDAsync_v2(target, source, c_size_t(size), stream))


class SegmentQueue(CudaQueue):
    """Commands whose addresses, grids and numbers are filled in before each run."""

    def __init__(
        self,
        code: Code,
        stream: c_void_p,
        listed: list[Command],
        getter: Callable[[Sequence[int]], Getter],
    ) -> None:
        self.getter = getter
        self.runs: list[tuple[Callable[..., None], Getter]] = []
        super().__init__(code, list(map(unplaced, listed)), [])
        self.stream = stream
        self.addresses_in = address_getter(listed, getter)

    def prepare(self, command: Command, addresses: list[c_void_p], after_kernel: bool) -> Step:
        """No kernel starts early, since it would write memory that the arena may have in use."""
        step = super().prepare(command, addresses, False)
        match command:
            case Copy(size=size):
                self.runs.append(
                    (partial(self.copy, addresses[0], addresses[1]), self.getter([size]))
                )
            case Fill(bits=bits, pattern=pattern, count=count):
                fill = partial(self.fill, bits, addresses[0])
                self.runs.append((fill, self.getter([pattern, count])))
            case Launch(grid=grid, numbers=numbers):
                own = self.numbers[len(self.numbers) - len(numbers) :]
                is_open = any(isinstance(count, Ref) for count in grid)
                launch = partial(self.launch, step, len(self.configs) - 1, own, is_open)
                self.runs.append((launch, self.getter([*grid, *numbers])))
        return step

    def copy(self, target: c_void_p, source: c_void_p, size: int) -> None:
        copy(self.stream, target, source, size)

    def fill(self, bits: int, target: c_void_p, pattern: int, count: int) -> None:
        if count:
            memset = library()[f"cuMemsetD{bits}Async"]
            check(memset(target, c_uint(pattern), c_size_t(count), self.stream))

    def launch(
        self, step: Step, number: int, numbers: list[c_uint], is_open: bool, *values: int
    ) -> None:
        config, grid = self.configs[number], values[:3]
        config.stream = self.stream.value
        if is_open:
            config.grid[:] = grid
        for held, value in zip(numbers, values[3:]):
            held.value = value
        if all(grid):
            check(step.queue())

    def run_with(self, values: Values) -> None:
        self.addresses.array[:] = self.addresses_in(values)
        for run, numbers in self.runs:
            run(*numbers(values))
