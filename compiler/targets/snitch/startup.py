"""The start-up code of a bare-metal program, which makes the launches that its records list.

It comes before any stack exists, so it is assembly. `runtime/snitch/abi.py` has its data.
"""

from collections.abc import Sequence

from iree.compiler import ir

from padc.codegen import executable
from padc.passes.support.index import Int
from padc.runtime.snitch import abi
from padc.runtime.snitch.abi import Control
from padc.runtime.snitch.hardware import (
    CORES,
    DMA_CORE,
    L1,
    PLAN_BYTES,
    STACK_BYTES,
    STACKS,
    Csr,
    Xdma,
)
from padc.targets.snitch import instructions
from padc.targets.snitch.instructions import BARRIER, waiting, xdma


def transfer(source: str, target: str, size: str) -> str:
    """Copy between the addresses in two registers, and wait. It overwrites t5 and t6."""
    start = xdma(Xdma.SOURCE, source), xdma(Xdma.TARGET, target), xdma(Xdma.COPY, size)
    return "\n".join([*start, *waiting("t5", "t6")])


def function(name: str) -> str:
    return f".globl {name}\n.type {name}, @function\n{name}:"


# Kernels keep these registers:
#   s0 the control block    s1 the record in L1    s2 the core's number, less the DMA core's
#   s3 the next record      s4 a record's size     s5 where the next reading of the clock goes
START = f"""
{function(abi.START)}
    csrw {Csr.INTERRUPTS:#x}, zero
    lla t0, .Ltrap
    csrw {Csr.TRAP_VECTOR:#x}, t0
    li s0, {abi.CONTROL}
    li s1, {abi.RECORD}

    # Hart IDs run on from any first one. A core's number is how many are below its own.
    csrr t0, {Csr.HART:#x}
    li t1, {CORES}
    remu t1, t0, t1
    slli t1, t1, 2
    li t2, {abi.HARTS}
    add t1, t1, t2
    sw t0, 0(t1)
    fence
    {BARRIER}
    li s2, 0
    addi t3, t2, {4 * CORES}
.Lcount:
    lw t1, 0(t2)
    sltu t1, t1, t0
    add s2, s2, t1
    addi t2, t2, 4
    bne t2, t3, .Lcount

    # The core's workgroup state lies at the top of its stack.
    li t0, {STACK_BYTES - abi.STACK_SKEW}
    mul t0, t0, s2
    li sp, {STACKS + STACK_BYTES - abi.WORKGROUP_BYTES}
    add sp, sp, t0
    sw s2, 0(sp)
    addi s2, s2, -{DMA_CORE}
    bnez s2, .Lmeet
    lw s3, {Control.RECORDS:d}(s0)
    lw s4, {Control.RECORD_BYTES:d}(s0)
    lw s5, {Control.CYCLES:d}(s0)

.Lfetch:
    {transfer("s3", "s1", "s4")}
    add s3, s3, s4
.Lmeet:
    {BARRIER}
    lw t0, 0(s1)
    bnez s2, .Lcall
    csrr t1, {Csr.CYCLE:#x}
    sw t1, 0(s5)
    addi s5, s5, 4
.Lcall:
    beqz t0, .Lend
    addi a1, s1, 4
    mv a2, sp
    jalr t0
    bnez s2, .Lmeet
    j .Lfetch

    # The first system call opens a file, and its result is the first argument of the others.
.Lend:
    bnez s2, .Lsleep
    lw s3, {Control.HOST_CALLS:d}(s0)
    mv s4, s3
    beqz s3, .Lexit
.Lask:
    fence
    sw s3, {Control.TOHOST:d}(s0)
.Lanswer:
    lw t0, {Control.FROMHOST:d}(s0)
    beqz t0, .Lanswer
    sw zero, {Control.FROMHOST:d}(s0)
    addi s3, s3, {abi.HOST_CALL.size}
    lw t0, 0(s4)
    sw t0, 8(s3)
    lw t0, 0(s3)
    bnez t0, .Lask
.Lexit:
    li t0, {abi.EXITED}
    j .Lreport
.Ltrap:
    li t0, {abi.TRAPPED}
.Lreport:
    li s0, {abi.CONTROL}
    fence
    sw t0, {Control.TOHOST:d}(s0)
.Lsleep:
    wfi
    j .Lsleep
"""

# The engine cannot read and write main memory at once, so the bytes go through L1, piece by piece.
# The barrier keeps the record in place until every core has read it.
COPY = f"""
{function(abi.COPY)}
    {BARRIER}
    bnez s2, .Lcopied
    lw a0, {abi.BINDINGS}(s1)
    lw a1, {abi.BINDINGS + 4}(s1)
    lw a2, {abi.BINDINGS + 12}(s1)
    li a3, {L1}
    li a4, {PLAN_BYTES}
.Lpiece:
    bgeu a2, a4, .Lmove
    mv a4, a2
.Lmove:
    {transfer("a0", "a3", "a4")}
    {transfer("a3", "a1", "a4")}
    add a0, a0, a4
    add a1, a1, a4
    sub a2, a2, a4
    bnez a2, .Lpiece
.Lcopied:
    ret
"""


class Runtime:
    workers = 1

    def attributes(self) -> dict[str, ir.Attribute]:
        return {"translation_info": executable.no_pipeline()}

    def build(self, bindings: Sequence[ir.Value], worker: Int) -> None:
        instructions.assembly([START, COPY])


def build() -> ir.OpView:
    """An executable that holds the start-up code, at the insertion point."""
    byte = ir.IntegerType.get_signless(8)
    return executable.build_source(abi.RUNTIME, Runtime(), [(1, byte)], [executable.WRITTEN])
