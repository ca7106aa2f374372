"""What the simulator needs to know of an instruction: who runs it, on what, and for how long."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cache

from padc.runtime.snitch import hardware
from padc.runtime.snitch.hardware import Csr

# Registers are numbered x0 to x31, then f0 to f31.
F0, NOWHERE = 32, 64
RA, SP, A0 = 1, 2, 10
WFI = 0x1050_0073

# The cycles from an instruction's issue until another can use its result.
LOAD, MULTIPLY, DIVIDE = 3, 5, 20
ARITHMETIC, CONVERSION, MOVE, COMPARISON = 4, 3, 2, 1
TO_INTEGER_CORE = 1
DMA_STATUS = 4


class Kind(Enum):
    BASE = auto()  # Unicorn runs it
    ARITHMETIC = auto()  # likewise, but it uses FP registers only, so FREP can repeat it
    MULTIPLY = auto()  # Unicorn runs it. All cores share one unit for these, and for divisions.
    PACKED_FMA = auto()
    REPEAT = auto()
    CONFIGURE_STREAM = auto()
    SWITCH_STREAMS = auto()
    DMA = auto()
    FENCE = auto()
    BARRIER = auto()
    HART = auto()
    CYCLE = auto()
    TRAP_SETUP = auto()  # which has no effect, since a trap is a fault
    SLEEP = auto()
    ILLEGAL = auto()


READ_CSRS: dict[int, Kind] = {Csr.BARRIER: Kind.BARRIER, Csr.HART: Kind.HART, Csr.CYCLE: Kind.CYCLE}


@dataclass(frozen=True, slots=True)
class Instruction:
    word: int
    kind: Kind
    reads: tuple[int, ...] = ()  # integer registers
    fp_reads: tuple[int, ...] = ()
    writes: int = NOWHERE
    latency: int = 1
    offloaded: bool = False  # whether the FPU's queue takes it

    @property
    def rs1(self) -> int:
        return self.word >> 15 & 31

    @property
    def rs2(self) -> int:
        return self.word >> 20 & 31

    @property
    def funct3(self) -> int:
        return self.word >> 12 & 7

    @property
    def funct7(self) -> int:
        return self.word >> 25

    @property
    def immediate(self) -> int:
        return self.word >> 20

    @property
    def names_stream(self) -> bool:
        return any(F0 <= r < F0 + hardware.STREAMS for r in (*self.fp_reads, self.writes))


@cache
def decode(word: int) -> Instruction:
    fields = Instruction(word, Kind.ILLEGAL)
    rs1, rs2, funct3, number = fields.rs1, fields.rs2, fields.funct3, word >> 7 & 31
    rd, fd = number or NOWHERE, F0 + number

    def integer(kind: Kind, *reads: int, writes: int = rd, latency: int = 1) -> Instruction:
        return Instruction(word, kind, reads, (), writes, latency)

    match word & 0x7F:
        case 0x37 | 0x17 | 0x6F:  # lui, auipc, jal
            return integer(Kind.BASE)
        case 0x0F if funct3 == 0:
            return integer(Kind.FENCE)
        case 0x13 | 0x67:  # with an immediate, jalr
            return integer(Kind.BASE, rs1)
        case 0x03:
            return integer(Kind.BASE, rs1, latency=LOAD)
        case 0x23 | 0x63:  # stores, branches
            return integer(Kind.BASE, rs1, rs2, writes=NOWHERE)
        case hardware.OP if fields.funct7 == hardware.VFMAC_S and funct3 == 0:
            sources = F0 + rs1, F0 + rs2, fd
            return Instruction(word, Kind.PACKED_FMA, (), sources, fd, ARITHMETIC, True)
        case hardware.OP if fields.funct7 == 1:
            return integer(Kind.MULTIPLY, rs1, rs2, latency=MULTIPLY if funct3 < 4 else DIVIDE)
        case hardware.OP if fields.funct7 in (0, 0x20):
            return integer(Kind.BASE, rs1, rs2)
        case 0x07:
            return Instruction(word, Kind.BASE, (rs1,), (), fd, LOAD, True)
        case 0x27:
            return Instruction(word, Kind.BASE, (rs1,), (F0 + rs2,), offloaded=True)
        case 0x43 | 0x47 | 0x4B | 0x4F | 0x53:
            return decode_float(fields)
        case 0x73 if fields.immediate == Csr.STREAMS and funct3 in (6, 7):  # csrsi, csrci
            return Instruction(word, Kind.SWITCH_STREAMS, offloaded=True)
        case 0x73 if fields.immediate in READ_CSRS and funct3 == 2:  # csrr
            return integer(READ_CSRS[fields.immediate])
        case 0x73 if fields.immediate in (Csr.INTERRUPTS, Csr.TRAP_VECTOR) and funct3 == 1:  # csrw
            return integer(Kind.TRAP_SETUP, rs1)
        case 0x73 if word == WFI:
            return integer(Kind.SLEEP)
        case hardware.CUSTOM_0 if number == 1 and funct3 == 0:  # frep.o, with no staggering
            return integer(Kind.REPEAT, rs1, writes=NOWHERE)
        case hardware.CUSTOM_1 if funct3 == hardware.SCFGWI and number == 0:
            return integer(Kind.CONFIGURE_STREAM, rs1)
        case hardware.CUSTOM_1 if funct3 == 0 and fields.funct7 in list(hardware.Xdma):
            return integer(Kind.DMA, rs1, latency=DMA_STATUS)
    return fields


def decode_float(fields: Instruction) -> Instruction:
    """The default cluster has no unit for division and square roots."""
    word, number = fields.word, fields.word >> 7 & 31
    sources = F0 + fields.rs1, F0 + fields.rs2, F0 + (word >> 27)

    def on_floats(count: int, latency: int) -> Instruction:
        return Instruction(word, Kind.ARITHMETIC, (), sources[:count], F0 + number, latency, True)

    def to_integer(count: int, latency: int) -> Instruction:
        rd = number or NOWHERE
        return Instruction(
            word, Kind.BASE, (), sources[:count], rd, latency + TO_INTEGER_CORE, True
        )

    if word & 0x7F != 0x53:
        return on_floats(3, ARITHMETIC)
    match word >> 27:
        case 0x00 | 0x01 | 0x02:  # add, subtract, multiply
            return on_floats(2, ARITHMETIC)
        case 0x04 | 0x05:  # sign injection, minimum and maximum
            return on_floats(2, MOVE)
        case 0x08:
            return on_floats(1, CONVERSION)
        case 0x14:  # comparisons
            return to_integer(2, COMPARISON)
        case 0x18 | 0x1C:
            return to_integer(1, CONVERSION if word >> 27 == 0x18 else MOVE)
        case 0x1A | 0x1E:  # from an integer
            return Instruction(word, Kind.BASE, (fields.rs1,), (), F0 + number, CONVERSION, True)
    return fields
