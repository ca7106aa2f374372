"""The kernel function of a recurrence: a stage for each product, and the cell as its epilogue."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, func, linalg, tensor

from padc.dialects import dma
from padc.dialects.kernel import STEP, CarriedOp, ComputeOp, Loop, Role, YieldOp
from padc.passes.fusion.expression import evaluate
from padc.passes.recurrences.recurrence import (
    CHANNEL,
    GATE,
    RECURRENCE,
    ROW,
    UNIT,
    Gate,
    Operand,
    Product,
    Recurrence,
    State,
)
from padc.passes.support import constants, edit, maps, pads, views
from padc.passes.support.kernel import CONSTANT, KERNEL
from padc.passes.support.maps import Access


class KernelBuilder:
    """The kernel's results are each state, and then the first state's last value if that is used.

    With several steps the first state is its whole sequence, which the product reads a step late.
    """

    def __init__(self, found: Recurrence) -> None:
        self.found = found
        # The names that each product gives its own gate and channel loops.
        self.own = {
            product: {loop: f"{loop}{number or ''}" for loop in (GATE, CHANNEL)}
            for number, product in enumerate(found.products)
        }
        extents = {STEP: found.steps, ROW: found.rows}
        extents |= {names[GATE]: product.gates for product, names in self.own.items()}
        extents |= {UNIT: found.units}
        extents |= {names[CHANNEL]: product.depth for product, names in self.own.items()}
        self.extents = {loop: extent for loop, extent in extents.items() if extent > 1}
        # For each result, the number of its state and its loops.
        self.results = [(0, self.present(STEP, ROW, UNIT))]
        self.results += [(n, self.present(ROW, UNIT)) for n in range(1, len(found.cell))]
        if found.steps > 1 and edit.has_uses(found.lasts[0]):
            self.results.append((0, self.present(ROW, UNIT)))
        # What the host passes: a tensor and its shape. Weights may be packed, so none is shared.
        self.passed: dict[Hashable, tuple[ir.Value, Sequence[int]]] = {}
        self.function = self.build_function()

    def present(self, *loops: str) -> list[str]:
        """Those of `loops` that the kernel has. One with a single trip is absent."""
        return [loop for loop in loops if loop in self.extents]

    def build_operands(self) -> list[ir.Value]:
        """The kernel's arguments, in host code."""
        return [views.build_reshape(base, shape) for base, shape in self.passed.values()]

    def replacements(self, results: Sequence[ir.Value]) -> dict[ir.Value, ir.Value]:
        """Which of the dispatch's `results` stands for each value that the old ops gave."""
        found = self.found
        pairs = {found.lasts[state]: result for (state, _), result in zip(self.results, results)}
        if found.sequence is not None:
            pairs[found.sequence] = results[0]
        return {old: new for old, new in pairs.items() if edit.has_uses(old)}

    def build_function(self) -> func.FuncOp:
        found = self.found
        self.types = [
            self.tensor_type(loops, found.lasts[state].type.element_type)
            for state, loops in self.results
        ]
        function = func.FuncOp("recurrence", ([], []), ip=False)
        function.attributes[KERNEL] = ir.StringAttr.get(RECURRENCE)
        if all(constants.is_constant(product.weights.base) for product in found.products):
            function.attributes[CONSTANT] = ir.UnitAttr.get()
        self.block = function.add_entry_block()
        loops = [Loop(name, Role.of(name), extent) for name, extent in self.extents.items()]
        with ir.InsertionPoint(self.block):
            backwards = found.backwards and found.steps > 1
            compute = ComputeOp(self.types, loops, backwards=backwards)
            func.return_(list(compute.results))
        with ir.InsertionPoint(compute.body):
            YieldOp(self.build_stages())
        signature = ir.FunctionType.get([value.type for value in self.block.arguments], self.types)
        function.attributes["function_type"] = ir.TypeAttr.get(signature)
        return function

    def tensor_type(self, loops: Sequence[str], element: ir.Type) -> ir.RankedTensorType:
        return ir.RankedTensorType.get([self.extents[loop] for loop in loops], element)

    def build_stages(self) -> list[ir.Value]:
        found = self.found
        self.states: dict[int, ir.Value] = {}
        accumulators = {product: self.multiply(product) for product in found.products}

        def read(leaf: Gate | Operand | State) -> Access:
            if isinstance(leaf, Gate):
                return self.gate(leaf, accumulators[leaf.product])
            if isinstance(leaf, State):
                return self.state(leaf.number), maps.identity(self.results[leaf.number][1])
            return self.cropped(leaf)

        def cell(*elements: ir.Value) -> list[ir.Value]:
            given: dict[Any, ir.Value] = dict(zip(found.inputs, elements))
            states = evaluate(found.cell, given.__getitem__)
            return [states[state] for state, _ in self.results]

        inputs = list(map(read, found.inputs))
        outputs = [
            (tensor.empty(kind.shape, kind.element_type), maps.identity(loops))
            for kind, (_, loops) in zip(self.types, self.results)
        ]
        loops = self.present(STEP, ROW, UNIT)
        return list(maps.generic_with_outputs(loops, inputs, outputs, cell).results)

    def argument(self, operand: Operand, owner: Product | None = None) -> ir.Value:
        key = operand.base, operand.shape, owner
        if key not in self.passed:
            self.passed[key] = operand.base, operand.shape
            kind = ir.RankedTensorType.get(operand.shape, operand.base.type.element_type)
            self.block.add_argument(kind, ir.Location.unknown())
        return self.block.arguments[list(self.passed).index(key)]

    def state(self, number: int) -> ir.Value:
        if number not in self.states:
            value = self.argument(self.found.initial[number])
            if self.found.steps > 1:
                value = CarriedOp(self.types[number], value, number).result
            self.states[number] = value
        return self.states[number]

    def cropped(self, operand: Operand) -> Access:
        """The part of `operand` that the cell reads."""
        sizes = [self.extents[loop] if loop else 1 for loop in operand.loops]
        low = [-offset for offset in operand.offsets]
        high = [size + at - whole for size, at, whole in zip(sizes, operand.offsets, operand.shape)]
        value = pads.build_pad(self.argument(operand), dma.Padding(low, high, dma.Mode.POISON))
        return value, renamed(operand.loops, {})

    def multiply(self, product: Product) -> Access:
        own = self.own[product]
        factor = self.state(0) if self.found.initial else self.argument(product.factor)
        inputs = [
            (factor, maps.identity(self.present(STEP, ROW, own[CHANNEL]))),
            (self.argument(product.weights, product), renamed(product.weights.loops, own)),
        ]
        kept, element = (
            self.present(STEP, ROW, own[GATE], UNIT),
            edit.accumulator_type(self.types[0].element_type),
        )
        empty = tensor.empty([self.extents[loop] for loop in kept], element)
        output = linalg.fill(edit.zero(element), outs=[empty]), maps.identity(kept)
        op = maps.generic(kept + self.present(own[CHANNEL]), inputs, output, multiply_add)
        return op.result, output[1]

    def gate(self, gate: Gate, accumulator: Access) -> Access:
        if gate.product.gates == 1:
            return accumulator
        (value, axes), loop = accumulator, self.own[gate.product][GATE]
        offsets = [gate.number if loop in terms else 0 for terms in axes]
        sizes = [1 if loop in terms else size for terms, size in zip(axes, value.type.shape)]
        part = pads.build_slice(value, dma.Slice(offsets, sizes, [1] * len(sizes))).result
        return part, [{} if loop in terms else terms for terms in axes]


def multiply_add(factor: ir.Value, weight: ir.Value, total: ir.Value) -> ir.Value:
    widened = [edit.convert_float(value, total.type) for value in (factor, weight)]
    return arith.addf(total, arith.mulf(*widened))


def renamed(loops: Sequence[str | None], names: Mapping[str, str]) -> list[maps.Terms]:
    return [{names.get(loop, loop): 1} if loop else {} for loop in loops]
