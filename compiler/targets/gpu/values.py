"""Integers, pointers, shared memory and variables in device code."""

from collections.abc import Callable

from iree.compiler import ir
from iree.compiler.dialects import arith, gpu, llvm, memref

from padc.codegen import fp8
from padc.passes.support import edit, index
from padc.passes.support.edit import int_type
from padc.passes.support.index import Int

GENERIC, GLOBAL, SHARED = 0, 1, 3  # address spaces, which NVPTX and AMDGPU number alike
DYNAMIC_INDEX = -(2**31)  # marks an index of `llvm.getelementptr` that is an operand


def i32(number: int) -> ir.Value:
    return index.constant(number, int_type(32))


def i64(number: int) -> ir.Value:
    return index.constant(number, int_type(64))


def shared_type(size: int, element: ir.Type) -> ir.MemRefType:
    space = ir.Attribute.parse("#gpu.address_space<workgroup>")
    return ir.MemRefType.get([size], element, memory_space=space)


def shared_memory(size: int, alignment: int) -> ir.Value:
    """All of a kernel's shared memory, as bytes."""
    return memref.alloc(shared_type(size, int_type(8)), [], [], alignment=alignment)


def view_as(shared: ir.Value, element: ir.Type) -> ir.Value:
    """The bytes of `shared` as a flat buffer of `element`."""
    size = shared.type.shape[0] // edit.element_bytes(element)
    return memref.view(shared_type(size, element), shared, index.constant(0), [])


def base_address(memory: ir.Value, bits: int) -> ir.Value:
    return Int.of(memref.extract_aligned_pointer_as_index(memory)).cast(bits)


def pointer(memory: ir.Value, offset: Int, space: int) -> ir.Value:
    """A pointer to the element `offset` of the flat buffer `memory`, which is in `space`."""
    base = llvm.inttoptr(llvm.PointerType.get(space), base_address(memory, 64))
    return advanced(base, offset, edit.element_bytes(memory.type.element_type))


def advanced(pointer: ir.Value, count: Int, itemsize: int = 1) -> ir.Value:
    """`pointer`, moved on by `count` elements of `itemsize` bytes."""
    offsets, element = [count.cast(64)], int_type(8 * itemsize)
    return llvm.getelementptr(pointer.type, pointer, offsets, [DYNAMIC_INDEX], element, None)


def across_warp(
    combine: Callable[[ir.Value, ir.Value], ir.Value], part: ir.Value, threads: int, warp: int
) -> ir.Value:
    """Give each run of so many `threads` in a warp, a power of two, the total of their parts."""
    for bit in range(threads.bit_length() - 1):
        other = gpu.ShuffleOp(part, i32(1 << bit), i32(warp), gpu.ShuffleMode.XOR)
        part = combine(part, other.shuffleResult)
    return part


class Variable:
    """A thread's own mutable value. LLVM keeps it in registers."""

    def __init__(self, initial: ir.Value) -> None:
        self.kind = initial.type
        # LLVM has no 8-bit floats.
        self.held = fp8.like(initial, int_type(8)) if fp8.format_of(initial) else self.kind
        self.address = llvm.alloca(llvm.PointerType.get(), i32(1), self.held)
        self.set(initial)

    def get(self) -> ir.Value:
        value = llvm.load(self.held, self.address)
        return value if self.held == self.kind else arith.bitcast(self.kind, value)

    def set(self, value: ir.Value) -> None:
        stored = value if self.held == self.kind else arith.bitcast(self.held, value)
        llvm.store(stored, self.address)
