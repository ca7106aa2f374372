"""Calls with open sizes on the caller's thread and on torch's, where the inputs lie."""

import functools
from collections.abc import Sequence

import numpy as np

from padc.errors import Error
from padc.runtime import arrays
from padc.runtime.arrays import ALIGNMENT
from padc.runtime.cpu.queue import Code, Steps
from padc.runtime.plan import Call, Plan
from padc.runtime.signature import Signature

REMEMBERED_SHAPES = 256  # sets of shapes whose commands are kept
Shapes = tuple[tuple[int, ...], ...]


class OpenCalls:
    """Its scratch memory grows to what the largest call so far has needed."""

    def __init__(
        self,
        plan: Plan,
        signature: Signature,
        code: Code,
        constants: Sequence[np.ndarray],
        threads: int | None,
    ) -> None:
        self.signature, self.code, self.constants = signature, code, constants
        self.scratch = arrays.empty([0], "uint8")

        @functools.lru_cache(REMEMBERED_SHAPES)
        def prepare(shapes: Shapes) -> tuple[Call, Steps]:
            call, addresses = plan.call_for(shapes), [x.ctypes.data for x in constants]
            return call, Steps(code, call.commands, addresses, threads)

        self.prepare = prepare

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        values = self.signature.inputs
        buffers = [arrays.dense(x.transpose(value.order)) for x, value in zip(inputs, values)]
        call, steps = self.prepare(tuple([x.shape for x in buffers]))
        with self.code.lock:
            try:
                buffers += self.allocate(call.allocates)
            except (MemoryError, ValueError) as error:
                raise Error(f"the model failed: {error}") from error
            steps([x.ctypes.data for x in buffers])
            return self.results(call, [*buffers, *self.constants])

    def allocate(self, wanted: Sequence[tuple[int, bool]]) -> list[np.ndarray]:
        sizes = [0 if lasts else size + -size % ALIGNMENT for size, lasts in wanted]
        if sum(sizes) > self.scratch.size:
            self.scratch = arrays.empty([sum(sizes)], "uint8")
        buffers, used = [], 0
        for (size, lasts), taken in zip(wanted, sizes):
            buffers.append(arrays.empty([size], "uint8") if lasts else self.scratch[used:])
            used += taken
        return buffers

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
