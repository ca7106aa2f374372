"""Branches and loops on the host, whose bodies are built from primitives.

A body is a function that builds ops. That of a loop is also called on trial, to learn which sizes
change from trip to trip, so it must have no other effect.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import scf, tensor

from padc.dialects.dma import DYNAMIC
from padc.frontends.primitives import views
from padc.frontends.primitives.dtypes import Unsupported, element_type
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Size, Tensor, empty, mixed, scratch_block
from padc.passes.support import edit, index

# The states after a trip, and the trip's outputs, which are stacked.
Results = tuple[Sequence[Tensor], Sequence[Tensor]]
Step = Callable[[Size, list[Tensor]], Results]  # from the trip's number and the states


class Form(NamedTuple):
    """What several tensors have in common. A size in which they may differ is None."""

    example: Tensor
    shape: list[Any]

    @staticmethod
    def of(x: Tensor) -> "Form":
        return Form(x, list(x.shape))

    def joined(self, other: Tensor) -> "Form":
        if (self.example.dtype, self.example.ndim) != (other.dtype, other.ndim):
            raise Unsupported(
                f"a result may be {self.example} or {other}, but must have one type and rank"
            )
        # Equal sizes that are two objects may each have been computed inside a body.
        sizes = zip(self.shape, other.shape)
        shape = [a if a is b or (isinstance(a, int) and a == b) else None for a, b in sizes]
        return Form(self.example, shape)

    @property
    def type(self) -> ir.RankedTensorType:
        sizes = [size if isinstance(size, int) else DYNAMIC for size in self.shape]
        return ir.RankedTensorType.get(sizes, element_type(self.example.dtype))

    def wrap(self, value: ir.Value) -> Tensor:
        x = Tensor.of(value, self.example.dtype)
        shape = [own if size is None else size for own, size in zip(x.shape, self.shape)]
        return Tensor(value if x.known is None else x.known, x.dtype, shape)


def wrapped(forms: Sequence[Form], values: Sequence[ir.Value]) -> list[Tensor]:
    return [form.wrap(value) for form, value in zip(forms, values)]


def unwrapped(forms: Sequence[Form], tensors: Sequence[Tensor]) -> list[ir.Value]:
    return [edit.cast_to(x.value, form.type) for form, x in zip(forms, tensors)]


def joined(forms: Sequence[Form], tensors: Sequence[Tensor]) -> list[Form]:
    if len(forms) != len(tensors):
        raise Unsupported(f"it must give {len(forms)} results, but gives {len(tensors)}")
    return [form.joined(x) for form, x in zip(forms, tensors)]


def branch(
    condition: Scalar | bool,
    then: Callable[[], Sequence[Tensor]],
    otherwise: Callable[[], Sequence[Tensor]],
) -> list[Tensor]:
    """The results of one of two bodies. If `condition` is known, the other is not built."""
    condition = Scalar.of(condition)
    if condition.known is not None:
        return list(then() if condition.known else otherwise())
    # The bodies decide the types of the results, so they are built in an op that has none.
    test = condition.value
    draft = ir.Operation.create("scf.if", operands=[test], regions=2)
    try:
        blocks, results = [region.blocks.append() for region in draft.regions], []
        for block, body in zip(blocks, (then, otherwise)):
            with ir.InsertionPoint(block):
                results.append(body())
        forms = joined(list(map(Form.of, results[0])), results[1])
        op = ir.Operation.create("scf.if", [form.type for form in forms], [test], regions=2)
        for block, region, tensors in zip(blocks, op.regions, results):
            with ir.InsertionPoint(block):
                scf.yield_(unwrapped(forms, tensors))
            block.append_to(region)
    finally:
        edit.erase(draft)
    return wrapped(forms, op.results)


def survey(states: Sequence[Tensor], step: Step) -> tuple[list[Form], list[Form]]:
    """The forms that the states and the outputs have on every trip."""

    def trial(forms: list[Form]) -> Results:
        with scratch_block():
            stand_ins = [edit.poison(form.type) for form in forms]
            return step(Scalar(index.constant(0)), wrapped(forms, stand_ins))

    forms = list(map(Form.of, states))
    while True:
        following, outputs = trial(forms)
        if (wider := joined(forms, following)) == forms:
            break
        forms = wider
    output_forms = list(map(Form.of, outputs))
    if any(isinstance(size, Scalar) for x in outputs for size in x.shape):
        # A size that two trials share comes from outside the loop.
        output_forms = joined(output_forms, trial(forms)[1])
    return forms, output_forms


def scan(
    count: Size, states: Sequence[Tensor], step: Step, backwards: bool = False, unroll: int = 1
) -> tuple[list[Tensor], list[Tensor]]:
    """The states after `count` trips, and each output stacked along a new first axis.

    `backwards` numbers the trips from the last down. Up to `unroll` trips make no loop.
    """
    if isinstance(count, int) and 0 < count <= unroll:
        by_trip: list[Sequence[Tensor]] = [()] * count
        for number in reversed(range(count)) if backwards else range(count):
            states, by_trip[number] = step(number, list(states))
        return list(states), [views.stack(outputs, 0) for outputs in zip(*by_trip)]
    forms, output_forms = survey(states, step)
    if any(None in form.shape for form in output_forms):

        def renumbered(trip: Size, given: list[Tensor]) -> Results:
            return step(count - 1 - trip if backwards else trip, given)

        last, stacks = repeat_while(lambda trip, _: trip < count, states, renumbered)
        return last, [views.flip(x, [0] if backwards else []) for x in stacks]
    stack_forms = [Form(form.example, [count, *form.shape]) for form in output_forms]
    storage = [empty(form.shape, form.example.dtype) for form in stack_forms]
    bounds = (Scalar.of(bound).index for bound in (0, count, 1))
    op = scf.ForOp(*bounds, [*unwrapped(forms, states), *storage])
    with ir.InsertionPoint(op.body):
        trip, carried = Scalar(op.induction_variable), list(op.inner_iter_args)
        trip = count - 1 - trip if backwards else trip
        following, outputs = step(trip, wrapped(forms, carried))
        stored = [put(x, stack, trip) for x, stack in zip(outputs, carried[len(forms) :])]
        scf.yield_([*unwrapped(forms, following), *stored])
    results = wrapped([*forms, *stack_forms], op.results)
    return results[: len(forms)], results[len(forms) :]


def put(x: Tensor, stack: ir.Value, place: Scalar) -> ir.Value:
    """`stack`, with `x` at `place` along its first axis."""
    offsets, static_offsets = edit.split(mixed([place, *[0] * x.ndim]))
    sizes, static_sizes = edit.split(mixed([1, *x.shape]))
    strides = [1] * (x.ndim + 1)
    return tensor.insert_slice(
        x.value, stack, offsets, sizes, [], static_offsets, static_sizes, strides
    )


def repeat_while(
    test: Callable[[Scalar, list[Tensor]], Scalar], states: Sequence[Tensor], step: Step
) -> tuple[list[Tensor], list[Tensor]]:
    """As `scan`, for as long as `test(trip, states)` holds. Each trip copies the stacks to grow."""
    state_forms, output_forms = survey(states, step)
    stack_forms = [Form(form.example, [None, *form.shape]) for form in output_forms]
    stacks = [
        Tensor.of(empty([0 if n is None else n for n in shape], example.dtype), example.dtype)
        for example, shape in stack_forms
    ]
    forms, count = [*state_forms, *stack_forms], len(states)
    initial = [*unwrapped(forms, [*states, *stacks]), index.constant(0)]
    types = [value.type for value in initial]
    op = scf.WhileOp(types, initial)
    before, after = op.before.blocks.append(*types), op.after.blocks.append(*types)
    with ir.InsertionPoint(before):
        goes_on = test(Scalar(before.arguments[-1]), wrapped(state_forms, before.arguments))
        scf.condition(goes_on.value, list(before.arguments))
    with ir.InsertionPoint(after):
        trip, carried = Scalar(after.arguments[-1]), wrapped(forms, after.arguments)
        following, outputs = step(trip, carried[:count])
        grown = list(map(appended, carried[count:], outputs))
        scf.yield_([*unwrapped(forms, [*following, *grown]), (trip + 1).index])
    results = wrapped(forms, op.results)
    return results[:count], results[count:]


def appended(stack: Tensor, x: Tensor) -> Tensor:
    """An empty `stack` takes its other sizes from `x`."""
    shape = (stack.shape[0], *x.shape)
    earlier = stack if stack.shape == shape else views.regroup_flat(stack, shape)
    return views.concat([earlier, views.unsqueeze(x, 0)], 0)
