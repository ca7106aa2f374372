"""Reading a recurrence from a loop on tensors, or from the ops of a single step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import arith, scf, tensor

from padc.dialects.kernel import STEP
from padc.passes.fusion.expression import Apply
from padc.passes.fusion.fusible import MAX_OPS, elementwise
from padc.passes.recurrences.recurrence import (
    CHANNEL,
    GATE,
    ROW,
    UNIT,
    Gate,
    Operand,
    Product,
    Recurrence,
    State,
)
from padc.passes.support import edit, maps, views
from padc.passes.support.maps import Structured, Terms
from padc.passes.support.symbolic import fixed
from padc.passes.support.views import Axis, View

FLOATS = ("f16", "bf16", "f32", "f64")
MAX_DEPTH = 16384  # of all products together, so that a row of their factors fits any L1

ONE = "one"  # A coordinate is a sum of loops and of this, each times a number.


class Declined(Exception):
    """The ops are no recurrence."""


class Carried(NamedTuple):
    """The values that stand for one `iter_arg` of an `scf.for`."""

    current: ir.Value
    initial: ir.Value
    next: ir.Value
    last: ir.Value


class Counter(NamedTuple):
    """The induction variable of a loop. If the loop goes `backwards`, time falls as it rises."""

    value: ir.Value | None = None
    steps: int = 1
    backwards: bool = False

    @property
    def terms(self) -> Terms:
        time = along(STEP, self.steps)
        return add({ONE: self.steps - 1}, negated(time)) if self.backwards else time


def read_loop(loop: scf.ForOp) -> Recurrence:
    start, steps, stride = map(number_in, list(loop.operands)[:3])
    if (start, stride) != (0, 1) or steps is None or not 0 < steps < 2**24:
        raise Declined("its steps must be counted from zero to a constant")
    *body, end = loop.body.operations
    if not all(op.name.startswith(("arith.", "tensor.", "linalg.")) for op in body) or any(
        isinstance(value.type, ir.MemRefType) for op in body for value in op.operands
    ):
        raise Declined("its body must be arithmetic on tensors")
    carried = list(map(Carried, loop.inner_iter_args, loop.initArgs, end.operands, loop.results))
    if not all(views.is_static(entry.current) for entry in carried):
        raise Declined("it must carry only tensors of static sizes")
    sequences = [entry for entry in carried if isinstance(entry.next.owner, tensor.InsertSliceOp)]
    factors = {product.inputs[0][0] for product in map(matrix_product, body) if product}
    states = [entry for entry in carried if entry not in sequences]
    states.sort(key=lambda state: state.current not in factors)
    if not states or len(sequences) > 1:
        raise Declined("it must carry states, and may carry the sequence of one")
    new = states[0].next
    if any(state.next.type.shape != new.type.shape for state in states):
        raise Declined("its states must have one shape")
    counter = loop.induction_variable
    backwards = any(isinstance(op, arith.SubIOp) and op.rhs == counter for op in body)
    reader = Reader(body, new, states, Counter(counter, steps, backwards))
    for sequence in sequences:
        insert, shape = sequence.next.owner, [steps, *new.type.shape]
        if not (
            (insert.source, insert.dest, insert.dest.type.shape) == (new, sequence.current, shape)
            and list(insert.static_sizes) == [1, *shape[1:]]
            and reader.offsets(insert)[0] == along(STEP, steps)
        ):
            raise Declined("each step must put the multiplied state next in the sequence")
    return reader.finish([loop], sequences[0].last if sequences else None)


def read_step(root: ir.OpView) -> Recurrence:
    """The step that ends in `root`, with all the ops before it that nothing else needs."""
    if elementwise(root) is None:
        raise Declined("it must end in elementwise ops")
    ops, pending = [root], list(root.operands)
    inner = {root.operation}
    while pending and len(ops) < MAX_OPS:
        op = pending.pop().owner
        if isinstance(op, ir.Block) or op in ops or len(op.results) != 1:
            continue
        private = all(user.operation in inner for user in edit.users(op.results[0]))
        if not private or op.operation.block != root.operation.block:
            continue
        if matrix_product(op):
            ops.append(op)
        elif elementwise(op) or is_slice(op) or only_moves_units(op):
            ops.append(op)
            inner.add(op.operation)
            pending += op.operands
    return Reader(ops, root.results[0], [], Counter()).finish(ops, None)


class Reader:
    """Follows one element of `result`, and of each other state, back through `ops`."""

    def __init__(
        self,
        ops: Sequence[ir.OpView],
        result: ir.Value,
        states: Sequence[Carried],
        counter: Counter,
    ) -> None:
        self.ops, self.result = {op.operation for op in ops}, result
        self.counter, self.states = counter, states
        self.loop_arguments = [] if counter.value is None else list(counter.value.owner.arguments)
        *outer, self.units = result.type.shape or [1]
        self.rows = max(outer, default=1)
        if not result.type.rank or sum(extent > 1 for extent in outer) > 1:
            raise Declined("its state must be a matrix")
        self.whole = [*(along(ROW, extent) for extent in outer), along(UNIT, self.units)]
        self.seen: dict[tuple[ir.Value, str], Any] = {}

    def finish(self, ops: Sequence[ir.OpView], sequence: ir.Value | None) -> Recurrence:
        updated = [state.next for state in self.states] or [self.result]
        if any(str(value.type.element_type) not in FLOATS for value in updated):
            raise Declined("its states must be floats")
        cell = [self.trace(value, self.whole) for value in updated]
        leaves = list(dict.fromkeys(self.seen.values()))
        found = Recurrence(
            self.counter.steps,
            self.rows,
            self.units,
            self.counter.backwards,
            cell,
            [leaf for kind in (Gate, Operand, State) for leaf in leaves if isinstance(leaf, kind)],
            [self.dense(state.initial, self.whole) for state in self.states],
            [state.last for state in self.states] or [self.result],
            sequence,
            ops,
        )
        if not found.products:
            raise Declined("its next states must be elementwise functions of products")
        if self.states and len(found.products) > 1:
            raise Declined("a step must have one product")
        if sum(product.depth for product in found.products) > MAX_DEPTH:
            raise Declined(f"its products sum more than {MAX_DEPTH} terms")
        return found

    def trace(self, value: ir.Value, at: Sequence[Terms]) -> Any:
        key = value, repr(at)
        if key not in self.seen:
            self.seen[key] = self.expression(value, at)
        return self.seen[key]

    def expression(self, value: ir.Value, at: Sequence[Terms]) -> Any:
        op = value.owner
        for number, state in enumerate(self.states):
            if value == state.current and at == self.whole:
                return State(number)
        if not isinstance(value.type, ir.ShapedType) and edit.is_constant(value):
            return Apply(lambda: op.clone().result, [])
        if not self.is_inner(value):
            return operand(self.view(value), at)
        if product := matrix_product(op):
            return self.gate(product, at)
        if is_slice(op):
            inside = respread(at, value.type.shape, list(op.static_sizes))
            return self.trace(op.source, list(map(add, inside, self.offsets(op))))
        if only_moves_units(op):
            return self.trace(op.src, respread(at, value.type.shape, op.src.type.shape))
        if (structured := elementwise(op)) is None:
            raise Declined(f"a step cannot hold '{op.name}'")
        loops = {loop: place for terms, place in zip(structured.output[1], at) for loop in terms}
        arguments = [
            self.trace(operand, [loops[next(iter(terms))] if terms else {} for terms in axes])
            if edit.has_uses(argument)
            else None
            for (operand, axes), argument in zip(
                [*structured.inputs, structured.output], structured.body.arguments
            )
        ]
        return Apply(structured.body, arguments)

    def is_inner(self, value: ir.Value) -> bool:
        return not isinstance(value.owner, ir.Block) and value.owner.operation in self.ops

    def view(self, value: ir.Value) -> views.View:
        """`value`, as a view of a tensor that no step changes."""
        if not views.is_static(value) or str(value.type.element_type) not in FLOATS:
            raise Declined("its operands must be tensors of floats, of static sizes")
        view = views.views_of(value)[0]
        is_carried = any(view.base == argument for argument in self.loop_arguments)
        if is_carried or self.is_inner(view.base):
            raise Declined("only the product may mix the elements of a state")
        return view

    def dense(self, value: ir.Value, at: Sequence[Terms]) -> Operand:
        """`value` in row-major order. It is copied only if it is a transpose or a broadcast."""
        seen, copied = operand(self.view(value), at), operand(View.whole(value), at)
        return seen if seen.loops == copied.loops else copied

    def gate(self, op: Structured, at: Sequence[Terms]) -> Gate:
        (factor, _), (weights, axes) = op.inputs
        (rows, columns), depth = op.output[0].type.shape, factor.type.shape[1]
        number = at[1].get(ONE, 0) // self.units
        wanted = [along(ROW, rows), add(along(UNIT, self.units), {ONE: number * self.units})]
        if rows != self.rows or columns % self.units or list(at) != wanted:
            raise Declined("each gate must be a whole block of the product's columns")
        if self.states and factor != self.states[0].current:
            raise Declined("a step may multiply only one state, and nothing else")
        if op.op.results[0].type.element_type != edit.accumulator_type(
            self.result.type.element_type
        ):
            raise Declined("its accumulators must have the type in which its state is summed")
        view, gates = self.view(weights), columns // self.units
        if any(axis.extent > 1 and not axis.stride for axis in view.axes):
            raise Declined("its weights must not be a broadcast")
        column, channel = view.axes if axes[0] == op.output[1][1] else reversed(view.axes)
        split = Axis(gates, column.stride * self.units), Axis(self.units, column.stride), channel
        product = Product(
            self.dense(
                self.states[0].initial if self.states else factor, maps.identity([ROW, CHANNEL])
            ),
            operand(View(view.base, split), maps.identity([GATE, UNIT, CHANNEL])),
            gates,
            depth,
        )
        return Gate(product, number)

    def offsets(self, op: ir.OpView) -> list[Terms]:
        return [self.index(offset) for offset in edit.mixed(op.static_offsets, op.offsets)]

    def index(self, value: int | ir.Value) -> Terms:
        known = value if isinstance(value, int) else number_in(value)
        if known is not None:
            return add({}, {ONE: known})
        assert isinstance(value, ir.Value)
        if edit.same(value, self.counter.value):
            return self.counter.terms
        if isinstance(op := value.owner, arith.SubIOp):
            return add(self.index(op.lhs), negated(self.index(op.rhs)))
        raise Declined("a slice must move with the step, forwards or backwards")


def operand(view: View, at: Sequence[Terms]) -> Operand:
    """The element of `view` at the coordinates `at`, as one of the tensor in memory."""
    stored = [number for number in view.storage_order() if view.axes[number].is_stored]
    moves = [{loop: n for loop, n in at[number].items() if loop != ONE} for number in stored]
    if not maps.is_projection(moves) or any(n < 0 for terms in moves for n in terms.values()):
        raise Declined("its operands must move along axes of their own, all one way in time")
    return Operand(
        view.base,
        tuple(fixed(view.axes[number].extent) for number in stored),
        tuple(next(iter(terms), None) for terms in moves),
        tuple(at[number].get(ONE, 0) for number in stored),
    )


def matrix_product(op: ir.OpView) -> Structured | None:
    """`op`, if it gives [row, column] from [row, c] and weights that lie either way round."""
    product = Structured.match(op) if len(op.results) == 1 else None
    if product is None or (len(product.inputs), len(product.loops)) != (2, 3):
        return None
    (_, left), (_, right), (start, kept) = *product.inputs, product.output
    if not all(map(views.is_static, op.operands)) or (len(left), len(kept)) != (2, 2):
        return None
    (row, c), column = left, kept[1]
    if sorted(map(repr, [row, column, c])) != sorted(map(repr, maps.identity(product.loops))):
        return None
    if row != kept[0] or list(right) not in ([c, column], [column, c]):
        return None
    *factors, total = product.body.arguments
    end = edit.yielded(product.body).owner
    terms = [x.owner for x in end.operands if x != total] if isinstance(end, arith.AddFOp) else []
    if len(terms) != 1 or not isinstance(terms[0], arith.MulFOp):
        return None
    narrow = [x.owner.in_ if isinstance(x.owner, arith.ExtFOp) else x for x in terms[0].operands]
    return (
        product if set(narrow) == set(factors) and edit.is_zero(edit.constant_fill(start)) else None
    )


def is_slice(op: ir.OpView) -> bool:
    is_static = isinstance(op, tensor.ExtractSliceOp) and views.is_static(op.result)
    return is_static and views.is_static(op.source) and set(op.static_strides) <= {1}


def only_moves_units(op: ir.OpView) -> bool:
    """Whether `op` is a reshape that adds or drops axes of size 1."""
    if not isinstance(op, tensor.ExpandShapeOp | tensor.CollapseShapeOp):
        return False
    before, after = ([n for n in x.type.shape if n != 1] for x in (op.src, op.result))
    return before == after and views.is_static(op.src)


def respread(at: Sequence[Terms], old: Sequence[int], new: Sequence[int]) -> list[Terms]:
    """Coordinates in the shape `old` as those in `new`, which differs by axes of size 1."""
    moving = (terms for terms, extent in zip(at, old) if extent != 1)
    return [{} if extent == 1 else next(moving) for extent in new]


def along(key: str, extent: int) -> Terms:
    return {key: 1} if extent > 1 else {}


def add(first: Terms, second: Terms) -> Terms:
    sums = {key: first.get(key, 0) + second.get(key, 0) for key in (ONE, STEP, ROW, UNIT)}
    return {key: n for key, n in sums.items() if n}


def negated(terms: Terms) -> Terms:
    return {key: -n for key, n in terms.items()}


def number_in(value: ir.Value) -> int | None:
    return value.owner.value.value if isinstance(value.owner, arith.ConstantOp) else None
