"""The cluster as pulp-platform/snitch_cluster configures it by default, and its extensions."""

from enum import IntEnum

from padc.errors import Error

COMPUTE_CORES = 8
DMA_CORE = COMPUTE_CORES  # its number within the cluster
CORES = COMPUTE_CORES + 1

MAIN_MEMORY = 0x8000_0000
L1 = 0x1000_0000
L1_BYTES = 128 * 1024
BANKS = 32  # of L1, which hold successive 64-bit words in turn
STACK_BYTES = 1024  # of each core
STACKS = L1 + L1_BYTES - CORES * STACK_BYTES  # where the first stack begins
# A kernel's buffers take at most this much of the start of L1. The rest is the runtime's: snRuntime
# keeps its thread-local and cluster-local storage there, beside the stacks.
PLAN_BYTES = 112 * 1024

DMA_BYTES = 64  # in each cycle
DMA_QUEUE = 8  # transfers
SEQUENCER_DEPTH = 32  # instructions
STREAMS = 3  # they stand in for ft0, ft1 and ft2
STREAM_LOOPS = 4
STREAM_WORD = 8  # bytes

CUSTOM_0, CUSTOM_1 = 0x0B, 0x2B  # the opcodes of FREP, and of Xssr and Xdma
SCFGWI = 2  # its funct3
OP, VFMAC_S = 0x33, 0x48  # the opcode and funct7 of an FMA on two f32 lanes


class Csr(IntEnum):
    INTERRUPTS = 0x304
    TRAP_VECTOR = 0x305
    STREAMS = 0x7C0
    BARRIER = 0x7C2
    CYCLE = 0xB00
    HART = 0xF14


class StreamRegister(IntEnum):
    """The registers that configure an SSR stream.

    All but `REPEAT` start a group of four: one for each loop, or for each number of loops.
    """

    REPEAT = 1
    BOUND = 2
    STRIDE = 6
    READ_POINTER = 24
    WRITE_POINTER = 28


class Xdma(IntEnum):
    """The funct7 of each instruction."""

    SOURCE = 0
    TARGET = 1
    COPY = 2
    STATUS = 4
    STRIDES = 6
    ROWS = 7


TWO_DIMENSIONS = 2  # a flag of Xdma.COPY


class Status(IntEnum):
    """What Xdma.STATUS can ask for."""

    COMPLETED = 0
    NEXT = 1
    BUSY = 2
    FULL = 3


class Fault(Error):
    """A core did something that would trap, hang or give a wrong result on the cluster."""

    def __init__(self, core: int, what: str) -> None:
        super().__init__(f"core {core} {what}")
