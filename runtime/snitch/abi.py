"""What a program's start-up code, which the compiler emits, and its linker agree on.

Main memory begins with the control block. That points to the launch records, one for each launch
and then one of zeros. The DMA core copies each in turn to L1, where all cores read it:

    the kernel's address | IREE's dispatch state | each binding's address | each binding's size
"""

import struct
from collections.abc import Sequence
from enum import IntEnum

from padc.runtime.snitch.hardware import CORES, L1, MAIN_MEMORY, PLAN_BYTES, STACK_BYTES, STACKS

RUNTIME = "padc_runtime"  # the export that holds these two functions; nothing calls it
START = "padc_start"  # the entry point, for every core
COPY = "padc_copy"  # a kernel that copies its first binding to its second

CONTROL, CONTROL_BYTES = MAIN_MEMORY, 32


class Control(IntEnum):
    """The offsets in the control block."""

    TOHOST = 0  # RISC-V's host interface: 64 bits each way
    FROMHOST = 8
    RECORDS = 16  # the address of the first
    RECORD_BYTES = 20
    CYCLES = 24  # where `mcycle` is stored, before each launch and after the last
    HOST_CALLS = 28  # system calls to make at the end, up to one whose number is 0; or null


HOST_CALL = struct.Struct("<8Q")  # its number, which the result replaces, then its arguments
EXITED, TRAPPED = 1, 3  # in `tohost`: the exit statuses 0 and 1

# In L1, between the kernels' plans and the stacks.
HARTS = L1 + PLAN_BYTES  # each core's `mhartid`
RECORD = HARTS + 64
SHARED = range(HARTS, STACKS)
assert HARTS + 4 * CORES <= RECORD

# A core's stack begins this much lower than the one before, so that they start in different banks.
STACK_SKEW = 16

# IREE's `dispatch_state` and `workgroup_state` on a 32-bit machine. A core is a workgroup, and the
# first word of its state is its number.
DISPATCH, WORKGROUP_BYTES = struct.Struct("<IIHHIIHBBIII"), 32
FRAME_BYTES = STACK_BYTES - WORKGROUP_BYTES - STACK_SKEW * (CORES - 1)  # that every core has
BINDINGS = 4 + DISPATCH.size  # their offset in a record
MAX_BINDINGS = 255


def dispatch_state(address: int, bindings: Sequence[range]) -> bytes:
    """The state that is to lie at `address`, followed by the two lists that it points to."""
    count, lists = len(bindings), address + DISPATCH.size
    state = DISPATCH.pack(1, 1, 1, 0, CORES, 1, 1, 1, count, 0, lists, lists + 4 * count)
    numbers = [*(binding.start for binding in bindings), *map(len, bindings)]
    return state + struct.pack(f"<{2 * count}I", *numbers)


def record(kernel: int, bindings: Sequence[range]) -> bytes:
    return struct.pack("<I", kernel) + dispatch_state(RECORD + 4, bindings)
