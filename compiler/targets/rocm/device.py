"""AMD's own instructions: buffer loads, waits and barriers."""

from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import amdgpu, arith, llvm, rocdl

from padc.passes.support import edit, index
from padc.passes.support.edit import int_type
from padc.passes.support.index import Condition, Int
from padc.targets.gpu.values import GLOBAL, i32, i64, pointer
from padc.targets.rocm.cdna import CHUNK, THREADS, WAVE

PRIVATE, BUFFER_RESOURCE = 5, 8  # address spaces
RAW_WORDS = 7 << 12 | 4 << 15  # the last word of a resource: 32-bit data, with no conversion
# A buffer has at most so many bytes, so that a load from this offset is out of bounds.
OUT_OF_BOUNDS = 2**31


def thread_number() -> Int:
    limits = ir.Attribute.parse(f"#llvm.constant_range<i32, 0, {THREADS}>")
    return Int.of(rocdl.ThreadIdXOp(int_type(32), range=limits).result)


def wave_number(thread: Int) -> Int:
    """The number of the wave of `thread`, in a scalar register. LLVM hoists it out of no loop."""
    return Int.of(rocdl.readfirstlane(int_type(32), (thread // WAVE).cast(32)))


def barrier() -> None:
    """Wait for the workgroup, and for what it wrote to LDS. Loads from memory stay in flight."""
    amdgpu.lds_barrier()


def wait_for_loads() -> None:
    amdgpu.memory_counter_wait(load=0)


def keep_order() -> None:
    """Stop the scheduler from moving any instruction across this point."""
    llvm.CallIntrinsicOp(None, "llvm.amdgcn.sched.barrier", [i32(0)], [], [])


def place_variables(kernel: ir.OpView) -> None:
    """Put each `Variable` in a thread's private memory, as LLVM asks. It then becomes registers."""
    for op in edit.find(kernel, llvm.AllocaOp):
        op.result.set_type(llvm.PointerType.get(PRIVATE))


def words(size: int) -> ir.Type:
    """The type in which `size` bytes are moved."""
    return int_type(32) if size == 4 else ir.VectorType.get([size // 4], int_type(32))


@dataclass(frozen=True)
class BufferResource:
    """A binding whose bounds the hardware checks. A load from outside them gives zeros."""

    memory: ir.Value

    @property
    def itemsize(self) -> int:
        return edit.element_bytes(self.memory.type.element_type)

    @property
    def size(self) -> int:
        return self.memory.type.shape[0] * self.itemsize

    @property
    def is_addressable(self) -> bool:
        return self.size <= OUT_OF_BOUNDS

    def descriptor(self) -> ir.Value:
        base, stride = pointer(self.memory, Int(), GLOBAL), index.constant(0, int_type(16))
        kind = llvm.PointerType.get(BUFFER_RESOURCE)
        return rocdl.MakeBufferRsrcOp(kind, base, stride, i64(self.size), i32(RAW_WORDS)).result

    def byte_offset(self, element: Int, found: Condition) -> ir.Value:
        inside = arith.muli(element.cast(32), i32(self.itemsize))
        return arith.select(index.as_value(found), inside, i32(-OUT_OF_BOUNDS))

    def load(self, element: Int, found: Condition, size: int) -> ir.Value:
        """The `size` bytes from `element` on, or zeros unless `found`."""
        offset = self.byte_offset(element, found)
        return rocdl.RawPtrBufferLoadOp(words(size), self.descriptor(), offset, i32(0)).result

    def load_to_lds(self, element: Int, found: Condition, target: ir.Value) -> None:
        """Start loading a chunk for each thread of a wave, to successive places from `target`.

        LLVM does not wait for these loads: `wait_for_loads` does.
        """
        offsets = self.byte_offset(element, found), i32(0), i32(0)
        rocdl.RawPtrBufferLoadAsyncLdsOp(self.descriptor(), target, i32(CHUNK), *offsets)
