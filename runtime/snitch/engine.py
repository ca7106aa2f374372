"""The Xdma engine. Bytes move when a transfer starts, and are off limits until it is waited for."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from padc.runtime.snitch import timing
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

LATENCY = 10  # cycles through the engine, besides those of main memory
SPIN = 5  # the most cycles that a loop of a poll and a branch takes


@dataclass(frozen=True)
class Transfer:
    end: int  # the cycle
    target: int
    in_l1: list[tuple[Bytes, bool]]  # what it touches there, and whether it writes


class Engine:
    def __init__(self, memory: Memory, pipeline: timing.Pipeline, spans: list[Span]) -> None:
        """`pipeline` is the DMA core's."""
        self.memory, self.pipeline, self.spans = memory, pipeline, spans
        self.source = self.target = self.source_stride = self.target_stride = self.rows = 0
        self.started = 0
        self.unwaited: deque[Transfer] = deque()
        self.queue = deque([0] * DMA_QUEUE, DMA_QUEUE)  # when each place is free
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
        sides = (self.source, self.source_stride, READ), (self.target, self.target_stride, WRITE)
        cells, in_l1, beats = [], [], 0
        for address, stride, writes in sides:
            last = address + (rows - 1) * stride
            self.memory.check_bounds(
                DMA_CORE, min(address, last), max(address, last) + size, writes
            )
            starts = address + np.arange(rows) * stride
            beats = max(beats, int(((starts % DMA_BYTES + size - 1) // DMA_BYTES + 1).sum()))
            is_far = address >= MAIN_MEMORY
            starts -= MAIN_MEMORY if is_far else L1
            span: Bytes = slice(starts[0], starts[0] + size)
            if rows > 1:
                span = np.add.outer(starts, np.arange(size)).ravel()
            cells.append((self.memory.main if is_far else self.memory.l1, span))
            if not is_far:
                self.memory.start_transfer(DMA_CORE, span, writes)
                in_l1.append((span, writes))
        (source, read), (target, written) = cells
        target[written] = source[read]

        self.pipeline.clock = max(self.pipeline.clock, self.queue[0])
        begin = max(self.pipeline.clock, self.queue[-1])
        self.queue.append(begin + beats)
        latency = LATENCY + timing.MAIN_MEMORY_LATENCY * (len(in_l1) < 2)
        self.unwaited.append(Transfer(begin + beats + latency, self.target, in_l1))
        name = "copy out" if self.target >= MAIN_MEMORY else "copy in"
        self.spans.append(Span(DMA_ENGINE, name, begin, begin + beats))
        self.started, self.polled_at = self.started + 1, 0
        return self.started

    def status(self, asked: Status) -> int:
        if asked == Status.NEXT:
            return self.started + 1
        if asked == Status.FULL:
            return int(self.queue[0] > self.pipeline.clock)
        self.poll()
        return int(bool(self.unwaited)) if asked == Status.BUSY else self.completed

    @property
    def completed(self) -> int:
        return self.started - len(self.unwaited)

    def poll(self) -> None:
        """A transfer has been waited for once the core has seen it complete.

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
