"""Reads `main` as a fixed list of launches, which a cluster can make with no host."""

from math import prod

from iree.compiler import ir
from iree.compiler.dialects import arith, flow, hal, util

from padc.passes.support import edit, reflection
from padc.runtime.signature import Manifest
from padc.runtime.snitch import abi
from padc.runtime.snitch.hardware import PLAN_BYTES
from padc.runtime.snitch.schedule import Place, Schedule, Step, constant_name, input_name

# The result of each is the same bytes as its first operand.
ALIASES = (
    flow.TensorBitCastOp,
    flow.TensorCloneOp,
    flow.TensorReshapeOp,
    hal.TensorExportOp,
    hal.TensorImportOp,
    util.OptimizationBarrierOp,
)


def size_of(value: ir.Value) -> int:
    return prod(value.type.shape) * edit.element_bytes(value.type.element_type)


def is_constant(op: ir.OpView) -> bool:
    """Whether `op` has the same result in every call."""
    if isinstance(op, util.GlobalLoadOp):
        return op.is_immutable
    if isinstance(op, flow.TensorSplatOp):
        return all(map(edit.is_constant, op.operands))
    return isinstance(op, arith.ConstantOp | flow.TensorConstantOp)


class Scheduler:
    """Turns `main` into a `Schedule`.

    Every value has bytes of its own or is a view, and nothing is written twice but a concat.
    """

    def __init__(self, main: util.FuncOp) -> None:
        self.symbols = ir.SymbolTable(main.operation.parent)
        self.schedule = Schedule()
        self.constants: list[ir.Value] = []
        self.places: dict[ir.Value, Place] = {}
        body = main.body.blocks[0]
        signature = Manifest.from_reflection(reflection.read(main)).signature
        for number, (argument, value) in enumerate(zip(body.arguments, signature.inputs)):
            self.places[argument] = Place(input_name(number), 0, value.nbytes)
        ops = [op for block in main.body for op in block]
        host_ops = [name for op in ops if (name := self.host_op(op))]
        values = signature.inputs + signature.results
        host_ops += [f"the handling of {value}" for value in values if not value.static]
        if host_ops:
            self.schedule.host_ops = list(dict.fromkeys(host_ops))
            return
        for op in ops:
            self.add(op)

    def host_op(self, op: ir.OpView) -> str | None:
        """What to call `op`, if only the host can run it."""
        kinds = [value.type for value in op.results if isinstance(value.type, ir.ShapedType)]
        if isinstance(op, flow.DispatchOp):
            executable, *_, export = op.entry_points[0].value
            if executable.startswith("padc_"):
                return None
            inside = edit.find_named(self.symbols[executable], "math.", "iree_linalg_ext.")
            names = ", ".join(sorted({each.operation.name for each in inside}))
            return f"{export} ({names})" if names else export
        if not all(kind.has_static_shape for kind in kinds):
            return f"{op.operation.name} of a dynamic size"
        views = *ALIASES, flow.TensorEmptyOp, flow.TensorSliceOp, flow.TensorUpdateOp, util.ReturnOp
        return None if isinstance(op, views) or is_constant(op) else op.operation.name

    def add(self, op: ir.OpView) -> None:
        places = self.places
        match op:
            case flow.DispatchOp():
                result, l1 = op.results
                bindings = [*(places[value] for value in op.arguments), self.allocate(result)]
                self.schedule.steps.append(Step(op.entry_points[0].value[0], bindings, size_of(l1)))
            case flow.TensorEmptyOp():
                self.allocate(op.result)
            case flow.TensorSliceOp():
                places[op.result] = self.part(op.source, op.start_indices, size_of(op.result))
            case flow.TensorUpdateOp():
                if self.is_spare(op.target):
                    places[op.result] = places[op.target]
                else:
                    self.copy(places[op.target], self.allocate(op.result))
                self.copy(
                    places[op.update], self.part(op.result, op.start_indices, size_of(op.update))
                )
            case util.ReturnOp():
                self.schedule.results = [places[value] for value in op.operands]
            case _ if isinstance(op, ALIASES):
                pairs = zip(op.results, op.operands)
                places.update(
                    {result: places[source] for result, source in pairs if source in places}
                )
            case _ if isinstance(op.result.type, ir.RankedTensorType):
                self.allocate(op.result, constant_name(len(self.constants)))
                self.constants.append(op.result)

    def allocate(self, value: ir.Value, name: str | None = None) -> Place:
        name = name or f"padc_buffer_{len(self.schedule.sizes)}"
        self.schedule.sizes[name] = size_of(value)
        self.places[value] = Place(name, 0, size_of(value))
        return self.places[value]

    def part(self, whole: ir.Value, start: list[ir.Value], size: int) -> Place:
        """IREE's slices and updates are contiguous."""
        shape, (buffer, offset, _) = whole.type.shape, self.places[whole]
        elements = sum(i.owner.value.value * prod(shape[n + 1 :]) for n, i in enumerate(start))
        return Place(buffer, offset + elements * edit.element_bytes(whole.type.element_type), size)

    def is_spare(self, value: ir.Value) -> bool:
        """Whether the one user of `value` may write to it."""
        owns_bytes = flow.DispatchOp | flow.TensorEmptyOp | flow.TensorUpdateOp
        return isinstance(value.owner, owns_bytes) and len(list(value.uses)) == 1

    def copy(self, source: Place, target: Place) -> None:
        if source.size:
            self.schedule.steps.append(Step(abi.COPY, [source, target], PLAN_BYTES))
