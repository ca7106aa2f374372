"""Nine cores that run machine code. Unicorn runs rv32imafd, and a hook adds Snitch's extensions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from padc.runtime.snitch import banks, timing
from padc.runtime.snitch.emulator import PC, REGISTERS, new_emulator, unicorn
from padc.runtime.snitch.engine import Engine
from padc.runtime.snitch.hardware import (
    CORES,
    DMA_CORE,
    L1,
    MAIN_MEMORY,
    SEQUENCER_DEPTH,
    STREAMS,
    Fault,
)
from padc.runtime.snitch.icache import LINE_BYTES, PrivateCache, SharedCache
from padc.runtime.snitch.isa import A0, NOWHERE, RA, SP, Instruction, Kind, decode
from padc.runtime.snitch.memory import PAGE, RETURN, Memory, pages, stack_of
from padc.runtime.snitch.sequencer import Sequencer
from padc.runtime.snitch.stores import PendingStores
from padc.runtime.snitch.streams import Stream
from padc.runtime.snitch.trace import FIRST_FPU, Span

WRITES = (unicorn.UC_MEM_WRITE, unicorn.UC_MEM_WRITE_UNMAPPED)
COMPUTE_ONLY = (Kind.PACKED_FMA, Kind.REPEAT, Kind.CONFIGURE_STREAM, Kind.SWITCH_STREAMS)
BASE, ARITHMETIC = Kind.BASE, Kind.ARITHMETIC


class Core:
    def __init__(self, number: int, memory: Memory, context: Any, entry: int) -> None:
        self.number, self.context, self.next = number, context, entry
        self.pipeline = timing.Pipeline()
        self.streams = [Stream(number, n, memory) for n in range(STREAMS)]
        self.streaming = False
        self.stores = PendingStores(number)
        self.line = 0  # of the latest instruction
        # Since the last barrier: its first FREP loop on streams, and the cycles of all of them.
        self.loop: banks.Loop | None = None
        self.looping = 0
        self.multiplications: list[int] = []  # likewise, the cycle of each


class Cluster:
    """Runs one function on every core, with `arguments` in a0 and up."""

    def __init__(
        self,
        memory: Memory,
        entry: int,
        arguments: Sequence[int] = (),
        *,
        first_hart: int = 0,
        cache: SharedCache | None = None,
    ) -> None:
        """`cache` holds the instructions that earlier runs have left there."""
        self.first_hart = first_hart
        self.clock_readings: list[int] = []  # of `mcycle`
        self.memory, self.last_page = memory, pages(PAGE)
        self.words = memory.main.view(np.uint32)
        self.emulator = new_emulator(
            {RETURN: self.last_page, L1: memory.l1, MAIN_MEMORY: memory.main}
        )
        self.sequencer = Sequencer()
        self.decoded: dict[int, Instruction] = {}  # by address
        self.spans: list[Span] = []
        self.missed: tuple[int, int, bool] | None = None
        self.cores = []
        for number in range(CORES):
            start = {RA: RETURN, SP: stack_of(number).stop, **dict(enumerate(arguments, A0))}
            for register, value in start.items():
                self.write(register, value)
            self.cores.append(Core(number, memory, self.emulator.context_save(), entry))
        self.core = self.cores[DMA_CORE]
        self.engine = Engine(memory, self.core.pipeline, self.spans)
        cache = cache or SharedCache()
        cache.restart_clock()
        self.caches = [PrivateCache(cache, self.word_at, self.engine.port_free) for _ in self.cores]

    def run(self) -> int:
        """Run until every core has returned, and give an estimate of the cycles."""
        accesses = unicorn.UC_HOOK_MEM_READ | unicorn.UC_HOOK_MEM_WRITE
        unmapped = unicorn.UC_HOOK_MEM_READ_UNMAPPED | unicorn.UC_HOOK_MEM_WRITE_UNMAPPED
        self.emulator.hook_add(unicorn.UC_HOOK_CODE, self.step, begin=MAIN_MEMORY, end=2**32 - 1)
        self.emulator.hook_add(accesses, self.access)
        self.emulator.hook_add(unmapped, self.miss)
        while True:
            start, first_span = self.core.pipeline.clock, len(self.spans)
            for core in reversed(self.cores):
                self.take_turn(core)
            self.add_conflicts(start, first_span)
            waiting = [core for core in self.cores if core.next != RETURN]
            if not waiting:
                self.engine.finish()
                return max(max(core.pipeline.clock, core.pipeline.fpu) for core in self.cores)
            if len(waiting) < CORES:
                gone = next(core.number for core in self.cores if core.next == RETURN)
                barrier = f"the barrier at {waiting[0].next - 4:#010x}"
                raise Fault(waiting[0].number, f"waits at {barrier}, but core {gone} has ended")
            release = max(core.pipeline.clock for core in self.cores) + timing.BARRIER
            for core in self.cores:
                core.pipeline.clock = release
            self.memory.pass_barrier()
            self.engine.pass_barrier()

    def add_conflicts(self, start: int, first_span: int) -> None:
        """Delay the cores by what they have lost to each other since the cycle `start`."""
        loops = tuple(core.loop for core in self.cores if core.loop)
        delays = timing.multiplier_delays([core.multiplications for core in self.cores])
        stretch: dict[int, float] = {}  # by track
        for core, delay in zip(self.cores, delays):
            running = max(core.pipeline.clock, core.pipeline.fpu) - start
            if core.loop:
                beats, copying = self.engine.beats_between(start, start + 2 * running)
                delay += banks.delay(loops, core.looping, running, beats, copying)
            if delay:
                core.pipeline.clock += delay
                core.pipeline.fpu += delay
                stretch[core.number] = stretch[FIRST_FPU + core.number] = 1 + delay / running
            core.loop, core.looping, core.multiplications = None, 0, []
        for number, span in enumerate(self.spans[first_span:], first_span):
            if scale := stretch.get(span.track):
                begin, end = (start + int((t - start) * scale) for t in (span.start, span.end))
                self.spans[number] = replace(span, start=begin, end=end)

    def take_turn(self, core: Core) -> None:
        """Run `core` to its next barrier, or to its end."""
        self.core, start = core, core.pipeline.clock
        address, core.next = core.next, RETURN
        self.emulator.context_restore(core.context)
        try:
            self.emulator.emu_start(address, RETURN)
        except unicorn.UcError as error:
            if self.missed:
                self.memory.access(core.number, *self.missed)
            address = self.emulator.reg_read(PC)
            raise Fault(core.number, f"traps at {address:#010x}: {error}") from error
        self.emulator.context_update(core.context)
        self.memory.end_turn()
        self.spans.append(Span(core.number, "run", start, core.pipeline.clock))

    def read(self, register: int) -> int:
        return self.emulator.reg_read(REGISTERS[register]) & 0xFFFF_FFFF

    def write(self, register: int, value: int) -> None:
        if register != NOWHERE:
            self.emulator.reg_write(REGISTERS[register], value)

    def fetch(self, address: int) -> Instruction:
        if address not in self.decoded:
            self.decoded[address] = decode(self.word_at(address))
        return self.decoded[address]

    def word_at(self, address: int) -> int:
        return int(self.words[(address - MAIN_MEMORY) // 4])

    def access(self, _: Any, kind: int, address: int, size: int, value: int, data: Any) -> None:
        writes = kind in WRITES
        self.memory.access(self.core.number, address, size, writes)
        if not self.memory.in_order:
            self.core.stores.access(address, size, writes, by_fpu=self.instruction.offloaded)
        self.core.pipeline.access(self.instruction, address, writes)

    def miss(self, _: Any, kind: int, address: int, size: int, value: int, data: Any) -> bool:
        """Note an access where there is no memory. Unicorn would hide an error raised here."""
        self.missed = address, size, kind in WRITES
        return False

    def step(self, emulator: unicorn.Uc, address: int, size: int, data: Any) -> None:
        """Called before each instruction. One that is run here is then skipped."""
        self.instruction = instruction = self.decoded.get(address) or self.fetch(address)
        core, kind = self.core, instruction.kind
        if address // LINE_BYTES != core.line:
            self.enter_line(address)
        core.pipeline.issue(instruction)
        if (kind is BASE or kind is ARITHMETIC) and not (
            core.streaming and instruction.names_stream
        ):
            return
        if kind is Kind.MULTIPLY:
            core.multiplications.append(core.pipeline.clock)
        elif kind is Kind.BARRIER:
            core.stores.reach_barrier(address)
            core.next = address + 4
            emulator.reg_write(PC, RETURN)
        elif kind is Kind.SLEEP:
            emulator.reg_write(PC, RETURN)
        else:
            emulator.reg_write(PC, address + 4 * self.extension(instruction, address))

    def enter_line(self, address: int) -> None:
        core = self.core
        core.line = address // LINE_BYTES
        core.pipeline.clock = self.caches[core.number].enter(address, core.pipeline.clock)

    def extension(self, instruction: Instruction, address: int) -> int:
        """Run an instruction that Unicorn cannot, and give how many that takes care of."""
        core, kind = self.core, instruction.kind
        copies = core.number == DMA_CORE
        match Kind.ILLEGAL if kind in (COMPUTE_ONLY if copies else [Kind.DMA]) else kind:
            case Kind.HART:
                self.write(instruction.writes, self.first_hart + core.number)
            case Kind.CYCLE:
                self.clock_readings.append(core.pipeline.clock)
                self.write(instruction.writes, core.pipeline.clock % 2**32)
            case Kind.FENCE:
                core.stores.fence()
                core.pipeline.fence()
            case Kind.TRAP_SETUP:
                pass
            case Kind.DMA:
                values = self.read(instruction.rs1), self.read(instruction.rs2)
                self.write(instruction.writes, self.engine.execute(instruction, *values))
            case Kind.CONFIGURE_STREAM if instruction.rs2 < STREAMS or instruction.rs2 == 31:
                for stream in core.streams:
                    if instruction.rs2 in (stream.number, 31):  # 31 is all of them
                        stream.configure(instruction.funct7 & 31, self.read(instruction.rs1))
                        core.pipeline.start_stream(stream.number)
            case Kind.SWITCH_STREAMS:
                if instruction.rs1 & 1:
                    core.streaming = instruction.funct3 == 6
            case Kind.ARITHMETIC | Kind.PACKED_FMA:
                self.sequence([instruction], 1)
            case Kind.REPEAT:
                return 1 + self.repeat(instruction, address)
            case Kind.BASE:
                raise Fault(core.number, f"uses a stream at {address:#010x}, but not to compute")
            case _:
                what = f"{instruction.word:#010x} at {address:#010x}"
                raise Fault(core.number, f"has no instruction {what}")
        return 1

    def repeat(self, frep: Instruction, address: int) -> int:
        core, length, iterations = self.core, frep.immediate + 1, self.read(frep.rs1) + 1
        where = f"in the FREP at {address:#010x}"
        if length > SEQUENCER_DEPTH:
            limit = f"the sequencer holds {SEQUENCER_DEPTH}"
            raise Fault(core.number, f"has {length} instructions {where}, but {limit}")
        body = [self.fetch(address + 4 * (number + 1)) for number in range(length)]
        if any(each.kind not in (Kind.ARITHMETIC, Kind.PACKED_FMA) for each in body):
            raise Fault(core.number, f"has an instruction {where} that is not FP arithmetic")
        reads = tuple(filter(None, (stream.preview() for stream in core.streams)))
        self.sequence(body, iterations)
        if (address + 4 * length) // LINE_BYTES != core.line:
            self.enter_line(address + 4 * length)
        start, end, period = core.pipeline.repeat(body, iterations)
        if core.streaming and reads:
            core.loop = core.loop or banks.Loop(reads, length, period if iterations > 1 else length)
            core.looping += end - start
        self.spans.append(Span(FIRST_FPU + core.number, "frep", start, end))
        return length

    def sequence(self, body: Sequence[Instruction], iterations: int) -> None:
        streams = self.core.streams if self.core.streaming else []
        self.sequencer.run(self.emulator, streams, body, iterations)
