"""NVIDIA's own instructions: barriers, fences, shuffles and loads."""

from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, nvvm

from padc.passes.support import edit, index
from padc.passes.support.edit import int_type
from padc.passes.support.index import Int
from padc.targets.cuda.hopper import HOPPER, QUAD, WARP
from padc.targets.gpu.rewrites import by_lanes
from padc.targets.gpu.values import GLOBAL, SHARED, advanced, base_address, i32, i64, pointer

CLUSTER_SHARED = 7  # an address space
DYNAMIC_SHARED = "__dynamic_shared_memory__"  # IREE's name for a kernel's shared memory
SUSPEND_TICKS = 10_000_000  # how long a waiting thread may sleep before it asks again


def thread_number(threads: int) -> Int:
    limits = ir.Attribute.parse(f"#llvm.constant_range<i32, 0, {threads}>")
    return Int.of(nvvm.ThreadIdXOp(range=limits).result)


def align_shared_memory(module: ir.Operation) -> None:
    """Restore the alignment of shared memory in kernels that IREE has translated to LLVM.

    IREE replaces each allocation by one external array, which it aligns to 16 bytes.
    """
    for array in edit.find(module, llvm.GlobalOp):
        if array.addr_space.value == SHARED and array.sym_name.value == DYNAMIC_SHARED:
            array.alignment = ir.IntegerAttr.get(int_type(64), HOPPER.l1_alignment)


def truncate_bits_explicitly(module: ir.Operation) -> None:
    """Take the low bits of a float by an instruction of their own.

    LLVM would leave that to the store, and ptxas then stores the float's value as an integer.
    """

    def low_half(bits: ir.Value) -> ir.Value:
        kind, constraints = int_type(16), "=h,r" if bits.type.width == 32 else "=h,l"
        return llvm.inline_asm(kind, [bits], f"cvt.u16.u{bits.type.width} $0, $1;", constraints)

    in_main = edit.find(module, arith.TruncIOp, host_only=True)
    on_host = {op for op in in_main if not edit.in_scalar_code(op)}
    for op in edit.find(module, arith.TruncIOp):
        wide, narrow = (edit.element_of(value.type).width for value in (op.in_, op.out))
        if isinstance(op.in_.owner, arith.BitcastOp) and wide > 16 >= narrow and op not in on_host:
            with ir.InsertionPoint(op), op.location:
                half = by_lanes(low_half, op.in_)
                edit.replace(op, half if narrow == 16 else arith.trunci(op.out.type, half))


def trap_if_misaligned(shared: ir.Value) -> None:
    """Check the alignment at run time, for the plugin, which cannot run `align_shared_memory`.

    Where that has run, LLVM drops the test.
    """
    with index.when(Int.of(base_address(shared, 32)) % HOPPER.l1_alignment >= 1):
        llvm.intr_trap()


def wait_for_predecessor() -> None:
    """Block until the kernel before this one has ended. Until then, memory may still change.

    A compiler may move the load of a read-only binding past this wait, but not past a branch that
    depends on the clock. That branch is never taken.
    """
    nvvm.GriddepcontrolOp(nvvm.GridDepActionKind.wait)
    with index.when(arith.cmpi(arith.CmpIPredicate.slt, nvvm.Clock64Op().result, i64(0))):
        llvm.intr_trap()


def let_successor_start() -> None:
    """Let the next kernel set itself up on whatever multiprocessors become free."""
    nvvm.GriddepcontrolOp(nvvm.GridDepActionKind.launch_dependents)


def comment(text: str) -> None:
    """Leave a comment in the PTX, for the runtime."""
    llvm.inline_asm(None, [], text, "", has_side_effects=True)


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


def load_now(memory: ir.Value, offset: Int, kind: ir.Type, alignment: int) -> ir.Value:
    """A load that no compiler moves past a barrier, as it would one from a read-only binding."""
    base = llvm.inline_asm(int_type(64), [base_address(memory, 64)], "", "=l,0")
    base = llvm.inttoptr(llvm.PointerType.get(GLOBAL), base)
    itemsize = edit.element_bytes(memory.type.element_type)
    return llvm.load(kind, advanced(base, offset, itemsize), alignment=alignment)


def prefetch(memory: ir.Value, offset: Int) -> None:
    """Start bringing the line of the element `offset` from main memory to L2."""
    nvvm.PrefetchOp(pointer(memory, offset, GLOBAL), cacheLevel=nvvm.PrefetchCacheLevel.L2)


def fence_shared_for_async() -> None:
    """Order ordinary reads and writes of shared memory before those of `wgmma` and TMA."""
    nvvm.FenceProxyOp(nvvm.ProxyKind.async_shared, space=nvvm.SharedSpace.shared_cta)


def uniform(value: Int) -> Int:
    """`value`, which all lanes of a warp share, in a form that shows them to."""
    shared = nvvm.ShflOp(i32(-1), value.cast(32), i32(0), i32(31), nvvm.ShflKind.idx).result
    return Int.of(arith.index_castui(ir.IndexType.get(), shared))


def transposed_in_quad(values: list[ir.Value], thread: Int) -> list[ir.Value]:
    """Transpose four values over the threads of a quad: thread t's j-th becomes thread j's t-th."""
    values = list(values)
    for bit in (1, 2):
        keeps_low = index.as_value(thread % (2 * bit) < bit)
        for low in (number for number in range(QUAD) if not number & bit):
            sent = arith.select(keeps_low, values[low + bit], values[low])
            got = nvvm.ShflOp(i32(-1), sent, i32(bit), i32(WARP - 1), nvvm.ShflKind.bfly).result
            values[low] = arith.select(keeps_low, values[low], got)
            values[low + bit] = arith.select(keeps_low, got, values[low + bit])
    return values
