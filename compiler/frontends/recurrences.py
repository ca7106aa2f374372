"""Recurrent layers as an `scf.for` over time, whose step is a product and an elementwise cell."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith, math, tensor

from padc.frontends import torch_values as values
from padc.frontends import windows
from padc.passes.support import edit, index, maps
from padc.passes.support.index import Int

# The next state, from the input's share of each gate, the state's share of each, and the state.
Cell = Callable[[Sequence[ir.Value], Sequence[ir.Value], ir.Value], ir.Value]


def sigmoid(x: ir.Value) -> ir.Value:
    one = arith.constant(x.type, 1.0)
    return arith.divf(one, arith.addf(math.exp(arith.negf(x)), one))


def relu(x: ir.Value) -> ir.Value:
    zero = edit.zero(x.type)
    return arith.select(arith.cmpf(arith.CmpFPredicate.UGT, x, zero), x, zero)


ACTIVATIONS: dict[str, Callable[[ir.Value], ir.Value]] = {
    "Sigmoid": sigmoid,
    "Tanh": math.tanh,
    "Relu": relu,
}


@dataclass(frozen=True)
class Gru:
    """The cell whose reset gate comes after the product."""

    reset: int = 0  # which of the first two gates it is; the other is the update
    gate: str = "Sigmoid"
    candidate: str = "Tanh"
    clip: float | None = None

    def __call__(self, x: Sequence[ir.Value], h: Sequence[ir.Value], state: ir.Value) -> ir.Value:
        reset, update = (self.activate(self.gate, x[n], h[n]) for n in (self.reset, 1 - self.reset))
        new = self.activate(self.candidate, x[2], arith.mulf(reset, h[2]))
        return arith.addf(new, arith.mulf(update, arith.subf(state, new)))

    def activate(self, function: str, first: ir.Value, second: ir.Value) -> ir.Value:
        total = arith.addf(first, second)
        if self.clip is not None:
            least, most = (arith.constant(total.type, sign * self.clip) for sign in (-1, 1))
            total = arith.select(arith.cmpf(arith.CmpFPredicate.OLT, total, least), least, total)
            total = arith.select(arith.cmpf(arith.CmpFPredicate.OGT, total, most), most, total)
        return ACTIVATIONS[function](total)


# The cells of `padc::recurrence`.
CELLS: dict[str, Cell] = {
    "gru": Gru(),
    "tanh": lambda x, h, _: math.tanh(arith.addf(x[0], h[0])),
    "relu": lambda x, h, _: relu(arith.addf(x[0], h[0])),
}


def capture(module: ir.Module) -> None:
    for op in edit.find_named(module.operation, "torch.operator"):
        if values.name_of(op) == "torch.padc.recurrence":
            *tensors, cell, backwards = op.operands
            with ir.InsertionPoint(op), op.location:
                x, initial, weights, bias = map(values.optional, tensors)
                options = CELLS[values.constant(cell)], bool(values.constant(backwards))
                values.replace(op, *loop(x, initial, weights, bias, *options))


def product(x: ir.Value, weights: ir.Value) -> ir.Value:
    """The sums of `x` times the transpose of `weights`."""
    shape = [x.type.shape[0], weights.type.shape[0]]
    operands = (x, maps.identity([0, 2])), (weights, maps.identity([1, 2]))
    return windows.sum_of_products(*operands, shape, [0, 1])


def loop(
    x: ir.Value,
    initial: ir.Value,
    weights: ir.Value,
    bias: ir.Value | None,
    cell: Cell,
    backwards: bool,
) -> list[ir.Value]:
    """The last state and all the states. `x` is the input's share of the gates at each step."""
    (steps, rows, columns), units = x.type.shape, initial.type.shape[1]
    element, starts = initial.type.element_type, range(0, columns, units)

    def body(*cells: ir.Value) -> ir.Value:
        state, *rest = (edit.convert_float(c, edit.sum_type(element)) for c in cells)
        from_x, from_state, biases = (rest[n * len(starts) :][: len(starts)] for n in range(3))
        return cell(from_x, list(map(arith.addf, from_state, biases)) or from_state, state)

    def step(counter: Int, carried: list[ir.Value]) -> list[ir.Value]:
        state, sequence = carried
        now = arith.subi(index.constant(steps - 1), counter.value) if backwards else counter.value
        sums = product(state, weights)
        gates = [part(x, [now, 0, start], [rows, units]) for start in starts]
        gates += [part(sums, [0, start], [rows, units]) for start in starts]
        sides = [(gate, maps.identity([0, 1])) for gate in gates]
        if bias is not None:
            sides += [(part(bias, [start], [units]), [{1: 1}]) for start in starts]
        state = windows.elementwise(state, element, body, *sides)
        moving, offsets = edit.split([now, 0, 0])
        sizes = [1, rows, units]
        return [
            state,
            tensor.insert_slice(state, sequence, moving, [], [], offsets, sizes, [1] * 3),
        ]

    return index.loop(0, steps, 1, [initial, tensor.empty([steps, rows, units], element)], step)


def part(x: ir.Value, offsets: Sequence[int | ir.Value], shape: Sequence[int]) -> ir.Value:
    """A slice of `x`, less its first axes if `shape` has none for them."""
    kind, rank = ir.RankedTensorType.get(shape, x.type.element_type), x.type.rank
    moving, fixed = edit.split(offsets)
    sizes = [1] * (rank - len(shape)) + list(shape)
    return tensor.extract_slice(kind, x, moving, [], [], fixed, sizes, [1] * rank)
