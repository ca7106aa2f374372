"""The part of the last step that all targets share.

A kernel on buffers is rebuilt op by op as a function that IREE hands straight to LLVM. Loops, index
arithmetic and views are the same everywhere. A target subclasses `Lowering` with the five things
that differ: copy in, tile product, epilogue, copy out and synchronisation.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, ClassVar

from iree.compiler import ir
from iree.compiler.dialects import arith, func, linalg, memref, scf

from padc.codegen import fp8, lookups
from padc.codegen.blocks import Generic
from padc.codegen.memory import Buffer
from padc.codegen.prologues import Computed
from padc.codegen.windows import Border, Operand, Window
from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.dialects.kernel import PreviousOp, Role
from padc.passes.memory.plan_l1 import SLOT_BYTES
from padc.passes.support import edit, index, maps, pads, shapes, stages
from padc.passes.support.index import Int
from padc.passes.support.kernel import L1_BYTES, OFFSET, STEPS, WORKERS, result_count, size_count
from padc.passes.support.stages import Stage
from padc.passes.support.symbolic import Size
from padc.passes.support.tiling import Tiling

# Index arithmetic with a constant on the right, which `Int` follows to learn alignments.
ARITHMETIC: dict[type, Callable[[Int, int], Int]] = {
    arith.MulIOp: Int.__mul__,
    arith.DivUIOp: Int.__floordiv__,
    arith.RemUIOp: Int.__mod__,
}


class Lowering(ABC):
    MASKS: ClassVar[bool]  # whether the target has masked loads and stores
    # What it lowers beyond one product and an epilogue with one result.
    PROLOGUES: ClassVar[bool] = False  # It reads the image only through `load`.
    SEVERAL_RESULTS: ClassVar[bool] = False  # It stores by `blocks.finish`.
    FACTOR_SUMS: ClassVar[bool] = False  # It adds up a factor's tiles, and stores those sums.
    SEVERAL_STAGES: ClassVar[bool] = False  # It takes transforms, gates and several products.
    OPEN_SIZES: ClassVar[bool] = False  # It takes buffers and borders with `Symbolic` sizes.

    def __init__(self, kernel: func.FuncOp) -> None:
        self.kernel, self.tiling = kernel, Tiling.read(kernel)
        self.check_stages()
        require_plan(kernel)
        self.values: dict[ir.Value, Any] = {}  # what each value of the kernel has become
        self.sizes = list(kernel.arguments)[: size_count(kernel)]
        self.buffer_arguments = list(kernel.arguments)[len(self.sizes) :]
        self.grid = worker_grid(kernel)
        self.worker: dict[int, Int] = {}

    def check_stages(self) -> None:
        generics = edit.find(self.kernel, linalg.GenericOp)
        counts = Counter(map(stages.stage_of, generics))
        has_several = counts[Stage.PRODUCT] > 1 and counts[Stage.EPILOGUE] == 1
        if not (self.SEVERAL_STAGES and has_several):
            stages.plain_form(self.kernel)
        for op in generics:
            if stages.stage_of(op) != Stage.PROLOGUE and maps.LOOPS not in op.attributes:
                raise IRError(op, f"needs '{maps.LOOPS}' in a kernel")
        if Role.GATE.among(self.tiling.tile) and not self.SEVERAL_STAGES:
            raise IRError(self.kernel, "has gates, which this target cannot lower")
        if counts[Stage.PROLOGUE] and not self.PROLOGUES:
            raise IRError(self.kernel, "has a prologue, which this target cannot lower")
        if counts[Stage.FACTOR_SUMS] and not self.FACTOR_SUMS:
            raise IRError(self.kernel, "has the sums of a factor, which this target cannot lower")
        if size_count(self.kernel) and not self.OPEN_SIZES:
            raise IRError(self.kernel, "has an open size, which this target cannot lower")
        if result_count(self.kernel) > 1 and not self.SEVERAL_RESULTS:
            raise IRError(self.kernel, "has several results, which this target cannot lower")

    @property
    def workers(self) -> int:
        """0 if each of an open number of tiles has its own."""
        return prod(self.grid)

    def count_workers(self, sizes: Sequence[ir.Value]) -> Size:
        """How many workers a launch with these open `sizes` has."""
        if self.workers:
            return self.workers
        (tiles,) = (op for op in edit.find(self.kernel, scf.ForOp) if WORKERS in op.attributes)
        return shapes.read(tiles.upperBound, dict(zip(self.sizes, map(shapes.read, sizes))))

    @property
    def scratch_bytes(self) -> int:
        """The size of a further binding, which the kernel has to itself."""
        return 0

    @property
    def flag_words(self) -> int:
        """How many 64-bit words the workers share, as `flags`. Each launch finds them zero."""
        return 0

    @abstractmethod
    def attributes(self) -> dict[str, ir.Attribute]:
        """The attributes of the new function."""

    @abstractmethod
    def start(self, scratch: ir.Value | None) -> None:
        """Set up L1 and whatever else comes before the first op."""

    def take_sizes(self, sizes: Sequence[ir.Value]) -> None:
        """Learn the values of the open sizes, which `build` needs."""
        self.values |= {own: Int.of(size) for own, size in zip(self.sizes, sizes)}

    def shape_of(self, buffer: ir.Value) -> list[Size]:
        """The shape of an argument of the kernel, in the function that is being built."""
        return list(shapes.argument_shape(buffer, self.given_sizes()) or buffer.type.shape)

    def given_sizes(self) -> dict[ir.Value, Size]:
        return {own: shapes.read(self.values[own].value) for own in self.sizes}

    def build(self, bindings: Sequence[ir.Value], worker: Int) -> None:
        """Emit the kernel's work at the insertion point. Each binding is a flat buffer."""
        buffers, inputs = list(bindings), len(self.buffer_arguments) - result_count(self.kernel)
        self.flags = buffers.pop(inputs) if self.flag_words else None
        for argument, binding in zip(self.buffer_arguments, buffers):
            self.values[argument] = Buffer.dense(binding, self.shape_of(argument))
        self.worker_number = worker
        # Neighbouring workers differ in the outer loop, so that they share their pixels.
        grid = dict(reversed(list(enumerate(self.grid))))
        self.worker = index.unravel(worker, grid) if self.workers else {0: worker}
        self.start(bindings[-1] if self.scratch_bytes else None)
        self.run()
        if fp8.is_used_in(self.kernel):
            fp8.expand(ir.InsertionPoint.current.block.owner)

    def run(self) -> None:
        """Emit what follows `start`."""
        self.block(self.kernel.entry_block)

    def block(self, block: ir.Block) -> None:
        self.emit(list(block.operations)[:-1])

    def emit(self, ops: Sequence[ir.OpView]) -> None:
        for op in ops:
            with op.location:
                result = self.lower(op)
            if op.results:
                self.values[op.results[0]] = result

    def lower(self, op: ir.OpView) -> Any:
        """Emit `op`, and give what its result stands for."""
        match op:
            case arith.ConstantOp():
                return Int.of(op.value.value) if str(op.type) == "index" else op.clone().result
            case arith.AddIOp() if str(op.result.type) == "index":
                return self.values[op.lhs] + self.values[op.rhs]
            case arith.SubIOp() if str(op.result.type) == "index":
                return self.values[op.lhs] - self.values[op.rhs]
            case arith.MulIOp() | arith.DivUIOp() | arith.RemUIOp() if edit.is_constant(op.rhs):
                return ARITHMETIC[type(op)](self.values[op.lhs], self.values[op.rhs].offset)
            case arith.MulIOp() | arith.DivUIOp() | arith.RemUIOp() | arith.FloorDivSIOp():
                return Int.of(edit.copy_op(op, [self.values[x].value for x in op.operands]).result)
            case arith.CmpIOp() | arith.AndIOp():
                known = [self.values[operand] for operand in op.operands]
                return edit.copy_op(
                    op, [x.value if isinstance(x, Int) else x for x in known]
                ).result
            case scf.ForOp():
                return self.steps(op) if STEPS in op.attributes else self.loop(op)
            case PreviousOp():
                return self.previous(op)
            case memref.SubViewOp() if self.values[op.source] is None:
                return None  # a gate of an accumulator in registers
            case memref.LoadOp():
                return self.values[op.memref].load([self.values[i] for i in op.indices])
            case memref.TransposeOp():
                order = [expression.position for expression in op.permutation.value.results]
                return self.values[op.in_].transposed(order)
            case memref.SubViewOp():
                window = pads.read_window(op)
                offsets = self.indices(window.offsets)
                return self.values[op.source].part(offsets, window.sizes, window.strides)
            case dma.WindowOp():
                return self.window(op)
            case memref.ReinterpretCastOp() if not len(op.offsets):
                flat, (offset,) = self.values[op.source], op.static_offsets
                listed: Any = (op.static_sizes, op.sizes), (op.static_strides, op.strides)
                sizes: Any = [
                    [shapes.read(n, self.given_sizes()) for n in edit.mixed(*each)]
                    for each in listed
                ]
                return Buffer(flat.memory, sizes[0], sizes[1], flat.offset + offset)
            case scf.IfOp() if not op.results and not len(op.elseRegion.blocks):
                with index.when(self.values[op.condition]):
                    return self.block(op.then_block)
            case linalg.GenericOp() if stages.stage_of(op) == Stage.PROLOGUE:
                return self.prologue(maps.Structured.read(op))
            case linalg.GenericOp() if stages.stage_of(op) == Stage.PRODUCT:
                return self.product(op)
            case linalg.GenericOp() if stages.stage_of(op) == Stage.EPILOGUE:
                return self.epilogue(op)
        raise IRError(op, "cannot be lowered for this target")

    @abstractmethod
    def product(self, op: linalg.GenericOp) -> None: ...

    @abstractmethod
    def epilogue(self, op: linalg.GenericOp) -> None: ...

    def steps(self, op: scf.ForOp) -> None:
        """Run a loop whose every trip must see what all the workers wrote in the trip before."""
        raise IRError(op, "is a loop over steps, which this target cannot lower")

    def previous(self, op: PreviousOp) -> Buffer:
        initial, state, step = (self.values[value] for value in op.operands)
        is_first, offset = step < 1, Int()
        if len(state.shape) > len(initial.shape):  # It holds every step.
            before = step * -1 + state.shape[0] if op.backwards else step - 1
            offset = index.choose(is_first, Int(), before * state.strides[0])
        space = state.memory.type.memory_space
        any_size = ir.MemRefType.get([dma.DYNAMIC], state.element, memory_space=space)
        either = (memref.cast(any_size, buffer.memory) for buffer in (initial, state))
        return Buffer.dense(arith.select(index.as_value(is_first), *either), initial.shape, offset)

    def prologue(self, op: maps.Structured) -> None:
        inputs = [(self.values[value], axes) for value, axes in op.inputs]
        self.values[op.output[0]] = Computed.of(op.body, inputs)

    def indices(self, mixed: Sequence[dma.Index]) -> list[Int]:
        return [Int.of(i) if isinstance(i, int) else self.values[i] for i in mixed]

    def loop(self, op: scf.ForOp) -> None:
        constants = [op.lowerBound, op.step] if self.sizes else op.operands
        if op.results or not all(map(edit.is_constant, constants)):
            raise IRError(op, "must have constant bounds and carry nothing in a kernel")
        start, stop, step = (self.values[bound] for bound in op.operands)
        if WORKERS in op.attributes:
            start, step = self.worker[worker_level(op)], Int.of(op.attributes[WORKERS].value)

        def body(counter: Int, carried: list[ir.Value]) -> list[ir.Value]:
            self.values[op.induction_variable] = counter
            self.trip(op)
            return carried

        has_own_worker = step.offset == 0
        if has_own_worker or (stop.variable is None and step.offset >= stop.offset):
            body(start, [])
        else:
            index.loop(start, stop, step.offset, [], body)

    def trip(self, loop: scf.ForOp) -> None:
        """Emit one trip of `loop`."""
        self.block(loop.body)

    def window(self, op: dma.WindowOp) -> Window:
        source, padding, window = self.values[op.source], op.padding, op.window
        assert window
        low, high = pads.static(padding.low), pads.static(padding.high)
        if dma.DYNAMIC in [*low, *high, *op.result.type.shape] or not isinstance(source, Buffer):
            raise IRError(op, "must have static amounts and sizes, and a buffer as its source")
        tail = [padding.tail_of(axis) for axis in range(len(low))]
        extents = [padding.spread(axis, extent) for axis, extent in enumerate(source.shape)]
        interior = [padding.interior_of(axis) for axis in range(len(low))]
        borders = list(map(Border, extents, low, high, tail, interior))
        origin = [offset - before for offset, before in zip(self.indices(window.offsets), low)]
        is_zero = padding.fill is None or edit.is_zero(padding.fill)
        fill = None if is_zero else self.values[padding.fill]
        shape = op.result.type.shape
        return Window(source, borders, op.mode, fill, origin, shape, window.strides, self.MASKS)

    def generic(self, op: linalg.GenericOp) -> Generic:
        structured = maps.Structured.read(op)
        inputs = list(map(self.operand, structured.inputs))
        output, *further = map(self.operand, structured.outputs)
        return Generic(structured, inputs, output, further)

    def operand(self, access: maps.Access) -> Operand | None:
        """The memory that a generic's operand stands for, if it is in any."""
        memory = self.values.get(access[0])
        if isinstance(memory, Window):
            memory = lookups.along_open_axes(memory, access[1]).simplified()
        return Operand(memory, access[1]) if isinstance(memory, Buffer | Window) else None

    def point(self, point: stages.Point) -> Operand:
        """The memory that a transform's operand stands for."""
        operand = self.operand((point.buffer, point.axes))
        assert operand
        memory, offsets = operand.memory, self.indices(point.offsets)
        return Operand(memory.part(offsets, memory.shape, [1] * len(offsets)), point.axes)


def require_plan(kernel: func.FuncOp) -> None:
    rings = edit.find(kernel, dma.RingOp)
    planned = [(kernel, L1_BYTES), *((op, name) for op in rings for name in (OFFSET, SLOT_BYTES))]
    for op, name in planned:
        if name not in op.attributes or not isinstance(op.attributes[name], ir.IntegerAttr):
            raise IRError(op, f"has no integer '{name}': run --plan-l1 first")


def trip_count(loop: scf.ForOp) -> int:
    if not all(map(edit.is_constant, loop.operands)):
        raise IRError(loop, "must have constant bounds and carry nothing in a kernel")
    return len(range(*(bound.owner.value.value for bound in loop.operands)))


def worker_level(loop: scf.ForOp) -> int:
    """How many loops that workers share lie around `loop`."""
    level, op = 0, loop.operation.parent
    while op is not None:
        level, op = level + (WORKERS in op.attributes), op.parent
    return level


def worker_grid(kernel: func.FuncOp) -> list[int]:
    """The workers of each loop that is shared, the outermost first."""
    shared = [loop for loop in edit.find(kernel, scf.ForOp) if WORKERS in loop.attributes]
    for loop in shared:
        count = loop.attributes[WORKERS]
        may_be_open = len(shared) == 1 and not edit.is_constant(loop.upperBound)
        if not isinstance(count, ir.IntegerAttr) or count.value < (0 if may_be_open else 1):
            raise IRError(loop, f"needs '{WORKERS}' to be a positive integer")
    return list({worker_level(loop): loop.attributes[WORKERS].value for loop in shared}.values())
