"""The things that device code is made of: pointers, variables and barriers."""

from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, memref, nvvm

from padc.codegen import fp8
from padc.passes.support import edit, index
from padc.passes.support.index import Int
from padc.targets.cuda.hopper import HOPPER, QUAD, WARP

GENERIC, GLOBAL, SHARED, CLUSTER_SHARED = 0, 1, 3, 7  # address spaces
DYNAMIC_SHARED = "__dynamic_shared_memory__"  # IREE's name for a kernel's shared memory
SUSPEND_TICKS = 10_000_000  # how long a waiting thread may sleep before it asks again


def int_type(bits: int) -> ir.IntegerType:
    return ir.IntegerType.get_signless(bits)


def i32(number: int) -> ir.Value:
    return index.constant(number, int_type(32))


def i64(number: int) -> ir.Value:
    return index.constant(number, int_type(64))


def thread_number(threads: int) -> Int:
    limits = ir.Attribute.parse(f"#llvm.constant_range<i32, 0, {threads}>")
    return Int.of(nvvm.ThreadIdXOp(range=limits).result)


def shared_type(cells: int, element: ir.Type) -> ir.MemRefType:
    space = ir.Attribute.parse("#gpu.address_space<workgroup>")
    return ir.MemRefType.get([cells], element, memory_space=space)


def shared_memory(size: int) -> ir.Value:
    """All of a kernel's shared memory, as bytes."""
    return memref.alloc(shared_type(size, int_type(8)), [], [], alignment=HOPPER.l1_alignment)


def align_shared_memory(module: ir.Operation) -> None:
    """Restore the alignment of shared memory in kernels that IREE has translated to LLVM.

    IREE replaces each allocation by one external array, which it aligns to 16 bytes.
    """
    for array in edit.find(module, llvm.GlobalOp):
        if array.addr_space.value == SHARED and array.sym_name.value == DYNAMIC_SHARED:
            array.alignment = ir.IntegerAttr.get(int_type(64), HOPPER.l1_alignment)


def trap_if_misaligned(shared: ir.Value) -> None:
    """For the plugin, which cannot run `align_shared_memory`. After that, LLVM drops the test."""
    with index.when(Int.of(base_address(shared, 32)) % HOPPER.l1_alignment >= 1):
        llvm.intr_trap()


def as_cells(shared: ir.Value, element: ir.Type) -> ir.Value:
    cells = shared.type.shape[0] // edit.element_bytes(element)
    return memref.view(shared_type(cells, element), shared, index.constant(0), [])


def base_address(memory: ir.Value, bits: int) -> ir.Value:
    return Int.of(memref.extract_aligned_pointer_as_index(memory)).cast(bits)


def pointer(memory: ir.Value, cell: Int, space: int) -> ir.Value:
    """A pointer to a cell of the flat buffer `memory`, which is in `space`."""
    base = llvm.inttoptr(llvm.PointerType.get(space), base_address(memory, 64))
    return moved(base, cell, edit.element_bytes(memory.type.element_type))


def moved(pointer: ir.Value, cells: Int, itemsize: int = 1) -> ir.Value:
    dynamic, cell = -(2**31), int_type(8 * itemsize)  # The first marks an index that is an operand.
    return llvm.getelementptr(pointer.type, pointer, [cells.cast(64)], [dynamic], cell, None)


class Variable:
    """A thread's own mutable value. LLVM keeps it in registers."""

    def __init__(self, initial: ir.Value) -> None:
        self.kind = initial.type
        # LLVM has no 8-bit floats.
        self.held = fp8.like(initial, int_type(8)) if fp8.format_of(initial) else self.kind
        self.cell = llvm.alloca(llvm.PointerType.get(), i32(1), self.held)
        self.set(initial)

    def get(self) -> ir.Value:
        value = llvm.load(self.held, self.cell)
        return value if self.held == self.kind else arith.bitcast(self.kind, value)

    def set(self, value: ir.Value) -> None:
        llvm.store(value if self.held == self.kind else arith.bitcast(self.held, value), self.cell)


@dataclass(frozen=True)
class Barrier:
    """An mbarrier: eight bytes of shared memory."""

    address: ir.Value

    def initialize(self, arrivals: int) -> None:
        nvvm.MBarrierInitOp(self.address, i32(arrivals))

    def arrive(self) -> None:
        nvvm.MBarrierArriveOp(self.address)

    def arrive_expecting(self, size: int) -> None:
        """Arrive, and keep the phase open until TMA has brought `size` bytes."""
        nvvm.MBarrierArriveExpectTxOp(self.address, i32(size))

    def arrive_after_copies(self) -> None:
        """Arrive when all of this thread's `cp.async` have landed."""
        nvvm.CpAsyncMBarrierArriveOp(self.address, noinc=True)

    def wait(self, parity: ir.Value) -> None:
        nvvm.MBarrierTryWaitParityOp(self.address, parity, i32(SUSPEND_TICKS))


def load_now(memory: ir.Value, cell: Int, kind: ir.Type, alignment: int) -> ir.Value:
    """A load that no compiler moves past a barrier, as it would one from a read-only binding."""
    base = llvm.inline_asm(int_type(64), [base_address(memory, 64)], "", "=l,0")
    base = llvm.inttoptr(llvm.PointerType.get(GLOBAL), base)
    itemsize = edit.element_bytes(memory.type.element_type)
    return llvm.load(kind, moved(base, cell, itemsize), alignment=alignment)


def prefetch(memory: ir.Value, cell: Int) -> None:
    """Start bringing the line of `cell` from main memory to L2."""
    nvvm.PrefetchOp(pointer(memory, cell, GLOBAL), cacheLevel=nvvm.PrefetchCacheLevel.L2)


def fence_shared_for_async() -> None:
    """Order ordinary reads and writes of shared memory before those of `wgmma` and TMA."""
    nvvm.FenceProxyOp(nvvm.ProxyKind.async_shared, space=nvvm.SharedSpace.shared_cta)


def uniform(value: Int) -> Int:
    """`value`, which all lanes of a warp share, in a form that shows them to."""
    shared = nvvm.ShflOp(i32(-1), value.cast(32), i32(0), i32(31), nvvm.ShflKind.idx).result
    return Int.of(arith.index_castui(ir.IndexType.get(), shared))


def transposed_in_quad(cells: list[ir.Value], thread: Int) -> list[ir.Value]:
    """Thread t's cell j becomes thread j's cell t."""
    cells = list(cells)
    for bit in (1, 2):
        keeps_low = index.as_value(thread % (2 * bit) < bit)
        for low in (number for number in range(QUAD) if not number & bit):
            sent = arith.select(keeps_low, cells[low + bit], cells[low])
            got = nvvm.ShflOp(i32(-1), sent, i32(bit), i32(WARP - 1), nvvm.ShflKind.bfly).result
            cells[low] = arith.select(keeps_low, cells[low], got)
            cells[low + bit] = arith.select(keeps_low, got, cells[low + bit])
    return cells
