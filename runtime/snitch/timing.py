"""An estimate of when each instruction of a core issues.

The integer core issues one instruction in a cycle, in order, once its operands are ready. It hands
FP instructions to a queue and runs on; the FPU takes them from there by the same rule.
"""

from collections import deque
from collections.abc import Sequence

from padc.runtime.snitch.hardware import SEQUENCER_DEPTH
from padc.runtime.snitch.isa import F0, NOWHERE, Instruction

OFFLOAD = 2  # cycles from the integer core to the FPU
STREAM_START = 6  # from the write of a pointer to the first word
SEQUENCER_START = 2  # that the FPU loses to each FREP
MAIN_MEMORY_LATENCY = 20
BARRIER = 4  # from the last arrival to the release
SETTLED = 3  # the iterations after which each takes as long as the one before


class Pipeline:
    def __init__(self) -> None:
        self.clock = 0  # the next cycle in which the integer core can issue
        self.fpu = 0  # likewise for the FPU
        self.ready = [0] * (NOWHERE + 1)  # by register
        self.queue = deque([0] * SEQUENCER_DEPTH, SEQUENCER_DEPTH)  # when each place is free

    def issue(self, instruction: Instruction) -> None:
        now, ready = self.clock, self.ready
        for register in instruction.reads:
            if ready[register] > now:
                now = ready[register]
        if instruction.offloaded:
            now = max(now, self.queue[0])
            self.fpu = max(self.fpu, now + OFFLOAD)
            self.execute(instruction)
            self.queue.append(self.fpu)
        else:
            ready[instruction.writes] = now + instruction.latency
        self.clock = now + 1

    def execute(self, instruction: Instruction) -> None:
        now, ready = self.fpu, self.ready
        for register in instruction.fp_reads:
            if ready[register] > now:
                now = ready[register]
        ready[instruction.writes] = now + instruction.latency
        self.fpu = now + 1

    def repeat(self, body: Sequence[Instruction], iterations: int) -> tuple[int, int]:
        """The core issues `body` once, and the sequencer the rest. Gives the FPU's span."""
        self.fpu = start = before = max(self.fpu + SEQUENCER_START, self.clock + OFFLOAD)
        for instruction in body:
            self.issue(instruction)
        for _ in range(1, min(iterations, SETTLED)):
            before = self.fpu
            for instruction in body:
                self.execute(instruction)
        rest = max(iterations - SETTLED, 0) * (self.fpu - before)
        self.fpu += rest
        for register in {instruction.writes for instruction in body}:
            self.ready[register] += rest
        for place in range(1, len(body) + 1):
            self.queue[-place] = self.fpu - place
        return start, self.fpu

    def start_stream(self, number: int) -> None:
        self.ready[F0 + number] = self.clock + STREAM_START

    def load_from_main_memory(self, load: Instruction) -> None:
        self.ready[load.writes] += MAIN_MEMORY_LATENCY
