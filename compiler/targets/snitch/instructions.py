"""Snitch's own instructions. LLVM does not know them, so each is an `.insn` in inline assembly."""

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, memref

from padc.codegen.memory import Buffer
from padc.passes.support import edit, index
from padc.passes.support.index import Int
from padc.runtime.snitch import hardware
from padc.runtime.snitch.hardware import CUSTOM_0, CUSTOM_1, Csr, Status, Xdma

BARRIER = f"csrr x0, {Csr.BARRIER:#x}"


def assembly(
    lines: Sequence[str],
    constraints: Sequence[str] = (),
    operands: Sequence[ir.Value] = (),
    results: Sequence[ir.Type] = (),
) -> list[ir.Value]:
    """Lines that LLVM keeps in order with each other and with every access to memory."""
    several = len(results) > 1
    kind = llvm.StructType.get_literal(list(results)) if several else next(iter(results), None)
    text, listed = "\n".join(lines), ",".join([*constraints, "~{memory}"])
    op = llvm.InlineAsmOp(kind, list(operands), text, listed, has_side_effects=True)
    if several:
        return [llvm.extractvalue(each, op.res, [n]) for n, each in enumerate(results)]
    return list(op.results)


def on_integers(line: str, *operands: Int | int) -> None:
    assembly([line], ["r"] * len(operands), [Int.of(each).cast(32) for each in operands])


def with_register(*lines: str) -> Int:
    """Lines that write the integer register `$0`."""
    return Int.of(assembly(lines, ["=r"], results=[ir.IntegerType.get_signless(32)])[0])


class Variable:
    """A core's own mutable scalar, which LLVM keeps in a register."""

    def __init__(self, value: ir.Value) -> None:
        self.memory = memref.alloca(ir.MemRefType.get([], value.type), [], [])
        self.store(value)

    def load(self) -> ir.Value:
        return memref.load(self.memory, [])

    def store(self, value: ir.Value) -> None:
        memref.store(value, self.memory, [])


def address(buffer: Buffer) -> Int:
    """The address of the first element of `buffer`, in bytes."""
    base = memref.extract_aligned_pointer_as_index(buffer.memory)
    return Int.of(base) + buffer.offset * buffer.itemsize


def view(memory: ir.Value, element: ir.Type) -> ir.Value:
    """The bytes of `memory` as elements."""
    count = memory.type.shape[0] // edit.element_bytes(element)
    kind = ir.MemRefType.get([count], element, memory_space=memory.type.memory_space)
    return memref.view(kind, memory, index.constant(0), [])


def opaque(value: ir.Value) -> ir.Value:
    """`value`, of which LLVM then knows nothing, if it fits a register.

    Stores of a known value would become a call of `memset`, which goes byte by byte.
    """
    register = {"f32": "f", "f64": "f", "i32": "r"}.get(str(value.type))
    return llvm.InlineAsmOp(value.type, [value], "", f"={register},0").res if register else value


def select(condition: ir.Value, then: ir.Value, otherwise: ir.Value) -> ir.Value:
    """Select a float by a branch that is hidden from LLVM, which would move work into it."""
    move = f"fmv.{'d' if str(then.type) == 'f64' else 's'} $0, $2"
    operands = [arith.extui(ir.IntegerType.get_signless(32), condition), then, otherwise]
    return llvm.InlineAsmOp(then.type, operands, f"beqz $1, 1f\n{move}\n1:", "=f,r,f,0").res


def fence() -> None:
    """Wait until the core's stores have landed. The barrier does not."""
    assembly(["fence"])


def wait_for_fpu() -> None:
    """The FPU runs behind the core, so the core waits for a value from it."""
    with_register("fmv.x.w $0, fa0", "mv $0, $0")


def barrier() -> None:
    assembly([BARRIER])


def xdma(function: Xdma, rs1: str, rs2: str = "x0", rd: str = "x0") -> str:
    """An immediate goes in the place of `rs2`."""
    return f".insn r {CUSTOM_1:#x}, 0, {function:d}, {rd}, {rs1}, {rs2}"


def set_rows(rows: Int, source_stride: int, target_stride: int) -> None:
    on_integers(xdma(Xdma.STRIDES, "$0", "$1"), source_stride, target_stride)
    on_integers(xdma(Xdma.ROWS, "$0"), rows)


def start_transfer(source: Int, target: Int, size: Int, *, has_rows: bool) -> None:
    on_integers(xdma(Xdma.SOURCE, "$0"), source)
    on_integers(xdma(Xdma.TARGET, "$0"), target)
    on_integers(xdma(Xdma.COPY, "$0", f"x{hardware.TWO_DIMENSIONS * has_rows}"), size)


def waiting(last: str, completed: str) -> list[str]:
    """Lines that wait for all transfers, and overwrite two registers.

    The engine stops being busy before its writes are acknowledged, so they also compare IDs. That
    alone would not do either: a transfer takes its ID only when it leaves the queue.
    """
    return [
        "1: " + xdma(Xdma.STATUS, "x0", f"x{Status.BUSY:d}", last),
        f"bnez {last}, 1b",
        xdma(Xdma.STATUS, "x0", f"x{Status.NEXT:d}", last),
        "2: " + xdma(Xdma.STATUS, "x0", f"x{Status.COMPLETED:d}", completed),
        f"addi {completed}, {completed}, 1",
        f"bne {completed}, {last}, 2b",
    ]


def wait_for_transfers() -> None:
    assembly(waiting("$0", "$1"), ["=&r"] * 2, results=[ir.IntegerType.get_signless(32)] * 2)


def configure_stream(stream: int, register: int, value: Int | int) -> None:
    immediate = register << 5 | stream
    on_integers(f".insn i {CUSTOM_1:#x}, {hardware.SCFGWI}, x0, $0, {immediate}", value)


def repeat_fmas(totals: Sequence[ir.Value], iterations: int, *, packed: bool) -> list[ir.Value]:
    """Add the product of the next words of ft0 and ft1 to each of `totals`, in an FREP loop.

    A packed word is two f32 lanes, held as an f64.
    """
    count = len(totals)
    fma = "fmadd.d {0}, ft0, ft1, {0}"
    if packed:
        fma = f".insn r {hardware.OP:#x}, 0, {hardware.VFMAC_S:#x}, {{0}}, ft0, ft1"
    lines = [
        f"csrsi {Csr.STREAMS:#x}, 1",
        f".insn i {CUSTOM_0:#x}, 0, x1, ${2 * count}, {count - 1}",
        *(fma.format(f"${number}") for number in range(count)),
        f"csrci {Csr.STREAMS:#x}, 1",
    ]
    streams = [f"~{{f{number}}}" for number in range(hardware.STREAMS)]
    constraints = [*["=f"] * count, *map(str, range(count)), "r", *streams]
    operands = [*totals, Int.of(iterations - 1).cast(32)]
    return assembly(lines, constraints, operands, [each.type for each in totals])
