"""Builders for HIVM, the MLIR dialect of Huawei's compiler. To padc its ops are unregistered."""

from collections.abc import Sequence
from math import prod

from iree.compiler import ir
from iree.compiler.dialects import func, memref

from padc.dialects import dma
from padc.errors import Error
from padc.passes.support import edit
from padc.passes.support.index import Int

ENTRY = "hacc.entry"  # on a function: it is a kernel that the host launches
BLOCK_DIM = "hacc.block_dim"  # on a kernel: how many cores it must be launched on
BLOCK_INDEX = "hivm.hir.get_block_idx"
GLOBAL, UNIFIED = "gm", "ub"  # the address spaces: global memory, and the unified buffer


def memref_type(shape: Sequence[int], element: ir.Type, space: str) -> ir.MemRefType:
    attribute = ir.Attribute.parse(f"#hivm.address_space<{space}>")
    return ir.MemRefType.get(list(shape), element, memory_space=attribute)


def i32(number: int) -> ir.Attribute:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(32), number)


def entry(name: str, buffers: Sequence[ir.MemRefType], cores: int) -> func.FuncOp:
    """A kernel with no body yet, which takes each of `buffers` flat, in global memory."""
    flat = [memref_type([prod(kind.shape)], kind.element_type, GLOBAL) for kind in buffers]
    function = func.FuncOp(name, (flat, []))
    function.attributes[ENTRY] = ir.UnitAttr.get()
    function.attributes["hacc.function_kind"] = ir.Attribute.parse("#hacc.function_kind<DEVICE>")
    function.attributes[BLOCK_DIM] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), cores)
    return function


def entries(module: ir.Operation) -> list[func.FuncOp]:
    return [op for op in edit.find(module, func.FuncOp) if ENTRY in op.attributes]


def export(module: ir.Module) -> bytes:
    """The kernels of a model after `lower-to-ascend`, as a file for `bishengir-compile`."""
    kernels = entries(module.operation)
    if not kernels:
        raise Error("this model has no kernel for ascend: --explain says why")
    return "\n".join(kernel.get_asm(use_local_scope=True) for kernel in kernels).encode()


def block_index() -> Int:
    """The number of the core that runs the kernel."""
    return Int.of(ir.Operation.create(BLOCK_INDEX, [ir.IntegerType.get_signless(64)]).result)


def allocate(shape: Sequence[int], element: ir.Type, depth: int = 1) -> ir.Value:
    """Room in the unified buffer. Successive trips of the loop around it rotate `depth` slots."""
    buffer = memref.alloc(memref_type(shape, element, UNIFIED), [], [])
    if depth > 1:
        ir.Operation.create("annotation.mark", [], [buffer], {"hivm.multi_buffer": i32(depth)})
    return buffer


def flattened(buffer: ir.Value) -> ir.Value:
    kind = buffer.type
    if kind.rank == 1:
        return buffer
    flat = memref_type([prod(kind.shape)], kind.element_type, UNIFIED)
    return memref.collapse_shape(flat, buffer, [list(range(kind.rank))])


def view_type(
    buffer: ir.Value, sizes: Sequence[int], strides: Sequence[int], offset: int
) -> ir.MemRefType:
    layout, kind = ir.StridedLayoutAttr.get(offset, list(strides)), buffer.type
    return ir.MemRefType.get(list(sizes), kind.element_type, layout, kind.memory_space)


def global_view(
    memory: ir.Value, offset: Int, sizes: Sequence[Int], strides: Sequence[int]
) -> ir.Value:
    """A strided box of a flat argument."""
    offsets, static_offsets = edit.split([offset.mixed])
    counts, static_counts = edit.split([size.mixed for size in sizes])
    kind = view_type(memory, static_counts, strides, *static_offsets)
    return memref.ReinterpretCastOp(
        kind, memory, offsets, counts, [], static_offsets, static_counts, list(strides)
    ).result


def subview(buffer: ir.Value, offsets: Sequence[Int], sizes: Sequence[Int]) -> ir.Value:
    """A box of what `allocate` gave."""
    starts, static_starts = edit.split([offset.mixed for offset in offsets])
    counts, static_counts = edit.split([size.mixed for size in sizes])
    if static_counts == buffer.type.shape:
        return buffer
    strides, _ = buffer.type.get_strides_and_offset()
    offset = dma.DYNAMIC if starts else sum(map(int.__mul__, static_starts, strides))
    kind, steps = view_type(buffer, static_counts, strides, offset), [1] * len(sizes)
    return memref.SubViewOp(
        kind, buffer, starts, counts, [], static_starts, static_counts, steps
    ).result


def build(name: str, groups: Sequence[Sequence[ir.Value]], **attributes: ir.Attribute) -> None:
    """An op whose operands come in `groups` of varying length."""
    attributes["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get(list(map(len, groups)))
    operands = [value for group in groups for value in group]
    ir.Operation.create(f"hivm.hir.{name}", [], operands, attributes)


def load(source: ir.Value, target: ir.Value, fill: ir.Value | None = None) -> None:
    """Copy in. The engine also overwrites the rest of each row's last block, with any `fill`."""
    if fill is None:
        return build("load", [[source], [target], [], [], [], []])
    mode = ir.Attribute.parse("#hivm.padmode<PadValue>")
    build("load", [[source], [target], [fill], [], [], []], pad_mode=mode)


def store(source: ir.Value, target: ir.Value) -> None:
    ir.Operation.create("hivm.hir.store", [], [source, target])


def broadcast(source: ir.Value, target: ir.Value) -> None:
    """Spread a scalar, or a buffer along each axis where `target` is longer."""
    shape = source.type.shape if isinstance(source.type, ir.MemRefType) else []
    axes = [axis for axis, size in enumerate(shape) if size < target.type.shape[axis]]
    attributes = {"broadcast_dims": ir.DenseI64ArrayAttr.get(axes)}
    ir.Operation.create("hivm.hir.vbrc", [], [source, target], attributes)


def elementwise(name: str, operands: Sequence[ir.Value], result: ir.Value) -> None:
    """A vector op. The vendor's compiler adds the temporary buffer, which is the last group."""
    build(name, [operands, [result], []])


def compare(predicate: str, operands: Sequence[ir.Value], result: ir.Value) -> None:
    mode = ir.Attribute.parse(f"#hivm.compare_mode<{predicate}>")
    build("vcmp", [operands, [result]], compare_mode=mode)
