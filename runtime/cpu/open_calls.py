"""Calls with open sizes on the caller's thread and its team, where the inputs lie."""

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import accumulate

import numpy as np

from padc.errors import Error
from padc.runtime import arrays
from padc.runtime.arrays import ALIGNMENT
from padc.runtime.cpu.queue import Code, Steps
from padc.runtime.cpu.spares import Spares
from padc.runtime.fixed_call import REMEMBERED_SHAPES, FixedCall, Shapes
from padc.runtime.plan import Call, Plan
from padc.runtime.session import Runner
from padc.runtime.signature import Signature


class Scratch:
    """The scratch memory of one call at a time. It grows to what the largest has needed."""

    def __init__(self) -> None:
        self.memory = allocated(0)
        self.address = self.memory.ctypes.data

    def make_room(self, size: int) -> None:
        if size > self.memory.size:
            memory = allocated(size)
            self.memory, self.address = memory, memory.ctypes.data

    def allocate(self, wanted: Sequence[tuple[int, bool]]) -> list[np.ndarray]:
        *starts, total = scratch_starts(wanted)
        self.make_room(total)
        return [
            allocated(size) if lasts else self.memory[start:]
            for (size, lasts), start in zip(wanted, starts)
        ]


class OpenCalls:
    def __init__(
        self,
        plan: Plan,
        signature: Signature,
        code: Code,
        constants: Sequence[np.ndarray],
        threads: int | None,
    ) -> None:
        self.signature, self.code, self.constants = signature, code, constants
        self.plan, self.threads = plan, threads
        self.scratches = Spares(Scratch)

        @lru_cache(REMEMBERED_SHAPES)
        def prepare(shapes: Shapes) -> tuple[Call, Spares[Steps]]:
            call, addresses = plan.call_for(shapes), [x.ctypes.data for x in constants]
            return call, Spares(partial(Steps, code, call.commands, addresses, threads))

        self.prepare = prepare

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        values = self.signature.inputs
        buffers = [arrays.dense(x.transpose(value.order)) for x, value in zip(inputs, values)]
        call, spares = self.prepare(tuple([x.shape for x in buffers]))
        steps, scratch = spares.take(), self.scratches.take()
        buffers += scratch.allocate(call.allocates)
        steps([x.ctypes.data for x in buffers])
        results = self.results(call, [*buffers, *self.constants])
        spares.give_back(steps)
        self.scratches.give_back(scratch)
        return results

    def in_place(self, shapes: Shapes) -> tuple[Runner, Signature] | None:
        """The call for inputs of these logical shapes, on the addresses of torch's tensors."""
        if (fixed := FixedCall.of(self.plan, self.signature, shapes)) is None:
            return None
        constants = [x.ctypes.data for x in self.constants]
        spares = Spares(partial(Steps, self.code, fixed.commands, constants, self.threads))

        def run(addresses: list[int]) -> None:
            steps, scratch = spares.take(), self.scratches.take()
            scratch.make_room(fixed.scratch_bytes)
            steps([*addresses, scratch.address])
            spares.give_back(steps)
            self.scratches.give_back(scratch)

        return run, fixed.signature

    def results(self, call: Call, buffers: Sequence[np.ndarray]) -> list[np.ndarray]:
        """A result is copied only if it would share memory with an input, a weight or another."""
        first = len(self.signature.inputs)
        new = {first + number for number, (_, lasts) in enumerate(call.allocates) if lasts}
        results: list[np.ndarray] = []
        for ((buffer, offset), shape), value in zip(call.results, self.signature.results):
            memory = buffers[buffer].reshape(-1).view(np.uint8)
            y = np.ndarray(
                buffers[buffer].shape if shape is None else shape, value.dtype, memory[offset:]
            )
            is_own = buffer in new and not any(np.may_share_memory(y, x) for x in results)
            y = y.transpose(value.inverse_order)
            results.append(y if is_own else arrays.laid_out(y, value))
        return results


def allocated(size: int) -> np.ndarray:
    try:
        return arrays.empty([size], "uint8")
    except (MemoryError, ValueError) as error:
        raise Error(f"the model failed: {error}") from error


def rounded_up(size: int) -> int:
    return size + -size % ALIGNMENT


def scratch_starts(wanted: Sequence[tuple[int, bool]]) -> list[int]:
    """Each allocation's offset in the scratch memory, then its size. A lasting one takes none."""
    return [0, *accumulate(0 if lasts else rounded_up(size) for size, lasts in wanted)]
