"""An estimate of when each instruction of a core issues.

The integer core issues one instruction in a cycle, in order, once its operands are ready. It hands
FP instructions to a queue and runs on; the FPU takes them from there by the same rule. Those that
FREP cannot repeat bypass the queue once it is empty, and hold up the core until then.

The latencies are those of the RTL, with the testbench's main memory.
"""

import heapq
from collections import deque
from collections.abc import Sequence

from padc.runtime.snitch.hardware import MAIN_MEMORY, SEQUENCER_DEPTH, STREAM_WORD
from padc.runtime.snitch.isa import F0, NOWHERE, Instruction, Kind

OFFLOAD = 2  # cycles from the integer core to the FPU
OFFLOAD_DEPTH = 2  # instructions on that way
STREAM_START = 6  # from the write of a pointer to the first word
SEQUENCER_START = 2  # that the FPU loses to each FREP
MAIN_MEMORY_LATENCY = 8  # of a load, beyond L1's
STORE = 4  # until a fence knows that it has landed
BARRIER = 1  # from the last arrival to the release
READ_BURST, WRITE_BURST, TWO_BEAT_WRITE = 1.5, 3, 33  # the least for a row, and see `burst_cycles`
CLEARING, CLEARING_PERIOD = 0.8, 32
SETTLED = 3  # the iterations after which each takes as long as the one before
QUEUED = (Kind.ARITHMETIC, Kind.PACKED_FMA)


class Pipeline:
    def __init__(self) -> None:
        self.clock = 0  # the next cycle in which the integer core can issue
        self.fpu = 0  # likewise for the FPU
        self.ready = [0] * (NOWHERE + 1)  # by register
        self.queue = deque([0] * SEQUENCER_DEPTH, SEQUENCER_DEPTH)  # when each place is free
        self.offloads = deque([0] * OFFLOAD_DEPTH, OFFLOAD_DEPTH)  # likewise, on the way there
        self.landed = 0  # when all loads and stores so far are done
        self.fp_accesses: dict[int, tuple[int, bool]] = {}  # by word: its end, and if it writes

    def issue(self, instruction: Instruction) -> None:
        now, ready = self.clock, self.ready
        for register in instruction.reads:
            if ready[register] > now:
                now = ready[register]
        if instruction.offloaded:
            now = max(now, self.queue[0], self.offloads[0])
            self.fpu = max(self.fpu, now + OFFLOAD)
            self.execute(instruction)
            self.queue.append(self.fpu)
            self.offloads.append(0 if instruction.kind in QUEUED else self.fpu - 1)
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

    def repeat(self, body: Sequence[Instruction], iterations: int) -> tuple[int, int, int]:
        """The core issues `body` once, and the sequencer the rest.

        Gives the FPU's first and last cycle, and the cycles of an iteration.
        """
        self.fpu = start = before = max(self.fpu + SEQUENCER_START, self.clock + OFFLOAD)
        for instruction in body:
            self.issue(instruction)
        for _ in range(1, min(iterations, SETTLED)):
            before = self.fpu
            for instruction in body:
                self.execute(instruction)
        period = self.fpu - before
        rest = max(iterations - SETTLED, 0) * period
        self.fpu += rest
        for register in {instruction.writes for instruction in body}:
            self.ready[register] += rest
        for place in range(1, len(body) + 1):
            self.queue[-place] = self.fpu - place
        return start, self.fpu, period

    def start_stream(self, number: int) -> None:
        self.clock = max(self.clock, self.offloads[0])
        self.ready[F0 + number] = self.clock + STREAM_START

    def access(self, instruction: Instruction, address: int, writes: bool) -> None:
        """`instruction`, which has just issued, is a load or a store."""
        delay, word = MAIN_MEMORY_LATENCY * (address >= MAIN_MEMORY), address // STREAM_WORD
        if instruction.offloaded:
            after = self.fpu - OFFLOAD
            self.fp_accesses[word] = after + STORE, writes
        else:
            # The integer core waits for the FPU's access to the same word, unless both are loads.
            done, fpu_writes = self.fp_accesses.get(word, (0, False))
            wait = max(done + 1 - self.clock, 0) if writes or fpu_writes else 0
            self.clock = after = self.clock + wait
            self.ready[instruction.writes] += wait
        self.ready[instruction.writes] += delay
        self.landed = max(self.landed, after + STORE + delay)

    def fence(self) -> None:
        self.clock = max(self.clock, self.landed)


def multiplier_delays(requests: Sequence[Sequence[int]]) -> list[int]:
    """What each core loses to the one multiplier, which takes an operation in each cycle.

    `requests` are the cycles in which each core would use it if it never had to wait.
    """
    delays, free = [0] * len(requests), 0
    waiting = [(cycles[0], core, 0) for core, cycles in enumerate(requests) if cycles]
    heapq.heapify(waiting)
    while waiting:
        asked, core, number = heapq.heappop(waiting)
        served = max(asked, free)
        delays[core], free = delays[core] + served - asked, served + 1
        if number + 1 < len(requests[core]):
            heapq.heappush(waiting, (requests[core][number + 1] + delays[core], core, number + 1))
    return delays


def burst_cycles(beats: int, *, writes: bool) -> float:
    """How long the engine takes for a row of so many beats, on the testbench's main memory.

    That memory also clears its reservations for each write, in a time that is fitted here.
    """
    if not writes:
        return max(beats, READ_BURST)
    if beats == 2:
        return TWO_BEAT_WRITE
    return max(beats + CLEARING * (beats % CLEARING_PERIOD), WRITE_BURST)
