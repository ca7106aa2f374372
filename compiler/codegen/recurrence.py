"""The part of lowering a recurrence that all targets share: its bindings and its dispatches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import flow, linalg, tensor

from padc.codegen import executable, fp8
from padc.codegen.memory import SCALAR, Buffer, Lanes
from padc.dialects.diagnostics import IRError
from padc.passes.recurrences.recurrence import Product, Recurrence, State, Strided, recurrences
from padc.passes.support import constants, dispatch, edit, index, views
from padc.passes.support.index import Int
from padc.passes.support.kernel import ceil_div


class RecurrenceLowering(ABC):
    """Its bindings are the inputs, each product's weights, any flags, and the results.

    A target multiplies, and passes the first state between its workers. The other states are read
    and written in their results, by whichever thread computes that row and unit.
    """

    workers: int
    # With a tile, the weights are packed as [tile, c, gate, unit]. With 0 they are [gate, unit, c].
    tile = 0
    # How many 64-bit words the workers share. They are zero when the kernel starts.
    flag_words = 0

    def __init__(self, found: Recurrence) -> None:
        self.found, self.sum_type = found, edit.sum_type(found.element)
        read = [*(product.factor for product in found.products), *found.cell_operands]
        read += found.initial.values()
        self.inputs = list(dict.fromkeys(operand.base for operand in read))

    @abstractmethod
    def attributes(self) -> dict[str, ir.Attribute]:
        """The attributes of the new function."""

    @abstractmethod
    def run(self, worker: Int) -> None:
        """Emit all the steps."""

    def weights_shape(self, product: Product) -> list[int]:
        if not self.tile:
            return [product.gates, self.found.units, product.depth]
        return [ceil_div(self.found.units, self.tile), product.depth, product.gates, self.tile]

    def written(self) -> list[ir.RankedTensorType]:
        """Any flags, the last states, and the sequence unless one step makes it the last state."""
        found = self.found
        flags = ir.RankedTensorType.get([self.flag_words], ir.IntegerType.get_signless(64))
        sequence = ir.RankedTensorType.get([found.steps, found.rows, found.units], found.element)
        lasts = [result.type for result in found.results[: len(found.cell)]]
        has_sequence = found.steps > 1 or len(found.results) > len(lasts)
        return [*[flags] * bool(self.flag_words), *lasts, *[sequence] * has_sequence]

    def build(self, bindings: Sequence[ir.Value], worker: Int) -> None:
        found, rest = self.found, iter(bindings)
        self.memory = {base: next(rest) for base in self.inputs}
        self.weights = {p: Buffer.dense(next(rest), self.weights_shape(p)) for p in found.products}
        self.flags = next(rest) if self.flag_words else None
        shape, size = [found.steps, found.rows, found.units], found.rows * found.units
        self.lasts = [Buffer(next(rest), shape, [0, found.units, 1]) for _ in found.cell]
        # In the order of the steps.
        self.sequence = Buffer.dense(next(rest, self.lasts[0].memory), shape)
        if found.backwards:
            end = Int.of((found.steps - 1) * size)
            self.sequence = Buffer(self.sequence.memory, shape, [-size, found.units, 1], end)
        self.run(worker)

    def buffer(self, operand: Strided) -> Buffer:
        return Buffer(self.memory[operand.base], [], operand.strides, Int.of(operand.offset))

    def load(self, buffer: Buffer, at: Sequence[Int], lanes: Lanes = SCALAR) -> ir.Value:
        return buffer.load(at, lanes)

    def load_leaves(self, at: Sequence[Int], lanes: Lanes = SCALAR) -> dict[Any, ir.Value]:
        """What the cell reads at [step, row, unit], other than the gates and the first state."""
        found = self.found

        def carried(state: State) -> ir.Value:
            first, later = self.buffer(found.initial[state]), self.lasts[state.number]
            return index.branch(
                at[0] < 1,
                [lanes.kind(later.element)],
                lambda: [self.load(first, at, lanes)],
                lambda: [later.load(at, lanes)],
            )[0]

        operands = {x: self.load(self.buffer(x), at, lanes) for x in found.cell_operands}
        return {**operands, **{state: carried(state) for state in found.initial if state.number}}

    def store_states(
        self, states: Sequence[ir.Value], at: Sequence[Int], lanes: Lanes = SCALAR
    ) -> None:
        """Store what the cell gives for [step, row, unit]."""
        for buffer, state in zip([self.sequence, *self.lasts[1:]], states):
            buffer.store(state, at, lanes)
        if self.sequence.memory != self.lasts[0].memory:
            with index.when(at[0] >= self.found.steps - 1):
                self.lasts[0].store(states[0], at, lanes)


def lower_all(
    module: ir.Operation, lowering: Callable[[Recurrence], RecurrenceLowering]
) -> list[ir.OpView]:
    """Replace each recurrence by an executable that `lowering` builds."""
    calls, executables = dispatch.dispatches(module), []
    for function in recurrences(module):
        holder, name = dispatch.executable_of(function) or function, function.name.value
        lowered = lowering(Recurrence.read(function))
        kinds = [(prod(x.type.shape), x.type.element_type) for x in lowered.inputs]
        for product in lowered.found.products:
            size = prod(lowered.weights_shape(product))
            kinds.append((size, product.weights.base.type.element_type))
        roles = [executable.READ_ONLY] * len(kinds) + [executable.WRITTEN] * len(lowered.written())
        kinds += [(prod(kind.shape), kind.element_type) for kind in lowered.written()]
        with ir.InsertionPoint(holder), function.location:
            executables.append(executable.build_source(name, lowered, kinds, roles))
        for call in calls.get(name, []):
            passed = [value.type for value in call.arguments], list(call.results.types)
            if passed != (function.type.inputs, function.type.results):
                raise IRError(call, "must pass and take what its recurrence does")
            with ir.InsertionPoint(call), call.location:
                redirect(call, dict(zip(function.arguments, call.arguments)), lowered)
        edit.erase(holder)
        fp8.expand(executables[-1])
        edit.run_upstream(executables[-1], "cse")
    if executables:
        edit.erase_unused(module)
    return executables


def redirect(
    call: flow.DispatchOp, given: dict[ir.Value, ir.Value], lowered: RecurrenceLowering
) -> None:
    operands, written = [given[base] for base in lowered.inputs], lowered.written()
    operands += [pack(given[p.weights.base], p, lowered) for p in lowered.found.products]
    ties = [-1] * len(written)
    if lowered.flag_words:
        ties[0], zero = len(operands), edit.zero(written[0].element_type)
        operands.append(flow.TensorSplatOp(written[0], zero, []).result)
    new = flow.DispatchOp(written, [], call.entry_points, operands, [], [])
    new.attributes["tied_operands"] = ir.ArrayAttr.get(
        [ir.IntegerAttr.get(ir.IndexType.get(), number) for number in ties]
    )
    for old, result in zip(call.results, list(new.results)[bool(lowered.flag_words) :]):
        old.replace_all_uses_with(result)
    edit.erase(call)


def pack(base: ir.Value, product: Product, lowered: RecurrenceLowering) -> ir.Value:
    """The weights as the kernel reads them: laid out now if they are constant, or by each call."""
    shape, tile = [product.gates, lowered.found.units, product.depth], lowered.tile
    strides, element = product.weights.strides, base.type.element_type
    if not tile and strides[2] == 1:
        return base
    if constants.is_constant(base):
        bits = np.ascontiguousarray(constants.read_bits(base))
        bits = np.lib.stride_tricks.as_strided(bits, shape, [n * bits.itemsize for n in strides])
        if tile:
            bits = np.pad(bits, [(0, 0), (0, -shape[1] % tile), (0, 0)])
            bits = bits.reshape(shape[0], -1, tile, shape[2]).transpose(1, 3, 0, 2)
        return constants.build_constant(bits, element)
    weights = views.build_view(views.View(base, list(map(views.Axis, shape, strides))))
    if not tile:
        return weights
    empty = tensor.empty(lowered.weights_shape(product), element)
    return linalg.pack(
        weights, empty, [1], [tile], padding_value=edit.zero(element), outer_dims_perm=[1, 2, 0]
    )
