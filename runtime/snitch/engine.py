"""The Xdma engine. Bytes move when a transfer starts, and are off limits until it is waited for."""

from bisect import bisect_right
from collections import deque
from dataclasses import dataclass

import numpy as np

from padc.runtime.snitch import banks, timing
from padc.runtime.snitch.hardware import (
    DMA_BYTES,
    DMA_CORE,
    DMA_QUEUE,
    L1,
    MAIN_MEMORY,
    TWO_DIMENSIONS,
    Fault,
    Status,
    Xdma,
)
from padc.runtime.snitch.isa import Instruction
from padc.runtime.snitch.memory import READ, TRANSFER, WRITE, Bytes, Memory
from padc.runtime.snitch.streams import signed
from padc.runtime.snitch.trace import DMA_ENGINE, Span

# Cycles from a transfer's last beat until it is complete.
LATENCY_IN, LATENCY_OUT = 15, 10
SPIN = 6  # the most cycles that a loop of a poll and a branch takes
BURST_BYTES = 4096  # the most in one
BURSTS_AHEAD = 6  # how many may wait for main memory in front of another request


@dataclass(frozen=True)
class Transfer:
    end: int  # the cycle
    target: int
    in_l1: list[tuple[Bytes, bool]]  # what it touches there, and whether it writes


@dataclass(frozen=True)
class Traffic:
    """The cycles in which a transfer moves data."""

    begin: int
    end: int
    burst: float  # the cycles of each of its reads of main memory
    beats: bytes  # in its first cycles, as `banks.engine_beats` gives them


class Engine:
    def __init__(self, memory: Memory, pipeline: timing.Pipeline, spans: list[Span]) -> None:
        """`pipeline` is the DMA core's."""
        self.memory, self.pipeline, self.spans = memory, pipeline, spans
        self.source = self.target = self.source_stride = self.target_stride = self.rows = 0
        self.started = 0
        self.unacknowledged: int | None = None  # the target of a copy out that may be in flight
        self.unwaited: deque[Transfer] = deque()
        self.queue = deque([0] * DMA_QUEUE, DMA_QUEUE)  # when each place is free
        self.traffic: list[Traffic] = []  # since the last barrier, or still under way
        self.polled_at = 0  # the cycle of the last poll that found a transfer under way

    def execute(self, instruction: Instruction, first: int, second: int) -> int:
        """Run an Xdma instruction on the values of its registers, and give its result."""
        if instruction.funct7 in (Xdma.COPY, Xdma.STATUS) and instruction.rs2 >> 2:
            raise Fault(DMA_CORE, f"names DMA channel {instruction.rs2 >> 2}, but there is one")
        match instruction.funct7:
            case Xdma.SOURCE:
                self.source = second << 32 | first
            case Xdma.TARGET:
                self.target = second << 32 | first
            case Xdma.STRIDES:
                self.source_stride, self.target_stride = signed(first), signed(second)
            case Xdma.ROWS:
                self.rows = first
            case Xdma.COPY:
                return self.start(first, self.rows if instruction.rs2 & TWO_DIMENSIONS else 1)
            case Xdma.STATUS:
                return self.status(Status(instruction.rs2))
        return 0

    def start(self, size: int, rows: int) -> int:
        if not size or not rows:
            raise Fault(DMA_CORE, f"starts an empty transfer to {self.target:#010x}")
        if self.source >= MAIN_MEMORY:
            self.require_no_copy_out()
        if self.target >= MAIN_MEMORY:
            self.unacknowledged = self.target
        ends = (self.source, self.source_stride, READ), (self.target, self.target_stride, WRITE)
        regions, in_l1, lines = [], [], []
        for address, stride, writes in ends:
            last = address + (rows - 1) * stride
            self.memory.check_bounds(
                DMA_CORE, min(address, last), max(address, last) + size, writes
            )
            starts = address + np.arange(rows) * stride
            lines.append((starts % DMA_BYTES + size - 1) // DMA_BYTES + 1)
            is_far = address >= MAIN_MEMORY
            starts -= MAIN_MEMORY if is_far else L1
            span: Bytes = slice(starts[0], starts[0] + size)
            if rows > 1:
                span = np.add.outer(starts, np.arange(size)).ravel()
            regions.append((self.memory.main if is_far else self.memory.l1, span))
            if not is_far:
                self.memory.start_transfer(DMA_CORE, span, writes)
                in_l1.append((span, writes))
        (source, read), (target, written) = regions
        target[written] = source[read]
        self.unwaited.append(Transfer(self.schedule(*lines), self.target, in_l1))
        self.started, self.polled_at = self.started + 1, 0
        return self.started

    def schedule(self, read: np.ndarray, written: np.ndarray) -> int:
        """When a transfer is complete whose rows take so many beats to read and to write."""
        is_out = self.target >= MAIN_MEMORY
        counts = enumerate(np.bincount(written if is_out else read).tolist())
        bursts = sum(n * timing.burst_cycles(each, writes=is_out) for each, n in counts if n)
        in_l1 = read if is_out else written
        cycles = max(round(bursts), int(in_l1.sum()))
        first, stride = (
            (self.source, self.source_stride) if is_out else (self.target, self.target_stride)
        )
        starts = first + np.arange(len(in_l1)) * stride
        self.pipeline.clock = max(self.pipeline.clock, self.queue[0])
        begin = max(self.pipeline.clock, self.queue[-1])
        self.queue.append(begin + cycles)
        burst = 0 if is_out else min(cycles / len(read), BURST_BYTES // DMA_BYTES)
        self.traffic.append(
            Traffic(begin, begin + cycles, burst, banks.engine_beats(starts, in_l1, cycles))
        )
        self.spans.append(
            Span(DMA_ENGINE, "copy out" if is_out else "copy in", begin, begin + cycles)
        )
        return begin + cycles + (LATENCY_OUT if is_out else LATENCY_IN)

    def port_free(self, now: int) -> int:
        """When main memory gets to a read that the instruction cache makes `now`."""
        free, bursts = float(now), float(BURSTS_AHEAD)
        for each in self.traffic[bisect_right(self.traffic, now, key=lambda each: each.end) :]:
            if each.begin > free or not each.burst or bursts < 1:
                break
            waited = min(each.end - free, bursts * each.burst)
            free, bursts = free + waited, bursts - waited / each.burst
        return round(free)

    def beats_between(self, start: int, end: int) -> tuple[bytes, int]:
        """A sample of the engine's beats in these cycles, and in how many of them it is busy."""
        busy = [max(min(each.end, end) - max(each.begin, start), 0) for each in self.traffic]
        scale = min(banks.SAMPLE / max(sum(busy), 1), 1)
        sample = b"".join(t.beats[: round(cycles * scale)] for t, cycles in zip(self.traffic, busy))
        return sample, sum(busy)

    def pass_barrier(self) -> None:
        self.traffic = [each for each in self.traffic if each.end > self.pipeline.clock]
        self.mark()

    def require_no_copy_out(self) -> None:
        """The testbench's memory deadlocks if the engine reads it with a write outstanding."""
        if self.unacknowledged is not None and not self.memory.in_order:
            out = f"its copy out to {self.unacknowledged:#010x}"
            what = f"starts a copy in from {self.source:#010x} before it has seen {out} complete"
            raise Fault(DMA_CORE, f"{what}, which hangs the engine")

    def status(self, asked: Status) -> int:
        if asked == Status.NEXT:  # A transfer takes its ID only when it leaves the queue.
            return self.started + 1 - sum(t.begin + 1 >= self.pipeline.clock for t in self.traffic)
        if asked == Status.FULL:
            return int(self.queue[0] > self.pipeline.clock)
        self.poll()
        if asked == Status.BUSY:  # This does not cover the acknowledgement of a write.
            return int(bool(self.unwaited))
        if not any(transfer.target >= MAIN_MEMORY for transfer in self.unwaited):
            self.unacknowledged = None
        return self.completed

    @property
    def completed(self) -> int:
        return self.started - len(self.unwaited)

    def poll(self) -> None:
        """Read a status. A transfer counts as waited for once the core has seen it complete.

        A core that does nothing but poll is moved on to the next cycle in which the answer changes.
        """
        pipeline, before = self.pipeline, self.completed
        if self.unwaited and self.polled_at and pipeline.clock - self.polled_at <= SPIN:
            pipeline.clock = max(pipeline.clock, self.unwaited[0].end)
        while self.unwaited and self.unwaited[0].end <= pipeline.clock:
            for span, writes in self.unwaited.popleft().in_l1:
                self.memory.mark_transfer(span, writes, 0)
        if self.completed > before:
            self.mark(writing=False)  # Two transfers may read the same bytes.
        self.polled_at = pipeline.clock

    def mark(self, *, writing: bool = True) -> None:
        """Put what the unwaited transfers read off limits, and what they are `writing`."""
        for transfer in self.unwaited:
            for span, writes in transfer.in_l1:
                if writing or not writes:
                    self.memory.mark_transfer(span, writes, TRANSFER)

    def finish(self) -> None:
        if self.unwaited:
            target = self.unwaited[0].target
            raise Fault(
                DMA_CORE, f"ends, but its transfer to {target:#010x} has not been waited for"
            )
