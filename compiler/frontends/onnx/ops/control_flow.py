"""If, Loop and Scan. A subgraph arrives as a function from its inputs to a list of its results."""

from collections.abc import Callable, Sequence
from typing import Any

from padc.frontends.onnx.ops import host, operands
from padc.frontends.onnx.ops.operands import require
from padc.frontends.onnx.ops.table import Value, lowers
from padc.frontends.primitives import arithmetic, control, views
from padc.frontends.primitives.control import Results
from padc.frontends.primitives.dtypes import Unsupported
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Size, Tensor, constant

Graph = Callable[..., list[Any]]

UNROLLED_TRIPS = 4
MAX_UNROLLED_TRIPS = 1024  # of a loop that carries a sequence


def tensors_only(results: list[Any]) -> list[Tensor]:
    are_tensors = all(isinstance(x, Tensor) for x in results)
    require(
        are_tensors, "a condition that is known at compile time, to give a sequence or optional"
    )
    return results


@lowers("If")
def branch(condition: Tensor, *, then_branch: Graph, else_branch: Graph) -> tuple[Value, ...]:
    """A branch that cannot be lowered fails when it is taken: it may be for other input sizes."""
    test = operands.scalar(condition)
    if test.known is not None:
        return tuple(then_branch() if test.known else else_branch())
    refusals: dict[bool, Unsupported] = {}

    def build(is_then: bool) -> list[Tensor]:
        try:
            results = then_branch() if is_then else else_branch()
        except Unsupported as error:
            refusals[is_then] = error
            raise
        return tensors_only(results)

    try:
        return tuple(control.branch(test, lambda: build(True), lambda: build(False)))
    except Unsupported:
        if not refusals:
            raise
    ((is_then, refusal),) = refusals.items()
    require(~test if is_then else test, f"its other branch, because of {refusal}")
    return tuple(else_branch() if is_then else then_branch())


def is_true(condition: Tensor) -> bool:
    return condition.known is not None and bool(condition.known.all())


@lowers("Loop")
def loop(
    most: Tensor | None = None, condition: Tensor | None = None, *initial: Any, body: Graph
) -> tuple[Value, ...]:
    count = None if most is None else arithmetic.maximum(operands.size(most), 0)
    first_test = constant(True) if condition is None else condition
    if not all(isinstance(x, Tensor) for x in initial):
        return unrolled(count, first_test, initial, body)

    def run(trip: Size, states: list[Tensor]) -> tuple[Tensor, Results]:
        # On any trip that is made, the condition holds.
        holds = views.reshape(constant(True), [1] * first_test.ndim)
        test, *results = tensors_only(
            body(host.assemble([trip], [], are_sizes=True), holds, *states)
        )
        return test, (results[: len(initial)], results[len(initial) :])

    def tested_step(trip: Size, states: list[Tensor]) -> Results:
        test, (following, outputs) = run(trip, states[1:])
        always.append(is_true(test))
        return [views.reshape(test, []), *following], outputs

    def goes_on(trip: Scalar, states: list[Tensor]) -> Scalar:
        return states[0].read() if count is None else states[0].read() & (trip < count)

    always, tested = list[bool](), [views.reshape(first_test, []), *initial]
    control.survey(tested, tested_step)
    if count is not None and all(always):  # The condition can only stop it from starting.
        if not is_true(first_test):
            count = operands.as_size(arithmetic.where(operands.scalar(first_test), count, 0))
        last, stacks = control.scan(
            count, initial, lambda *trip: run(*trip)[1], unroll=UNROLLED_TRIPS
        )
    else:
        (_, *last), stacks = control.repeat_while(goes_on, tested, tested_step)
    return *last, *stacks


def unrolled(
    count: Size | None, test: Tensor, states: Sequence[Value], body: Graph
) -> tuple[Value, ...]:
    """A sequence exists only at compile time, so a loop that carries one is run then."""
    need = f"at most {MAX_UNROLLED_TRIPS} trips, known at compile time, to carry a sequence"
    by_trip: list[list[Tensor]] = []
    while len(by_trip) != count:
        is_known = test.known is not None and not isinstance(count, Scalar)
        require(is_known and len(by_trip) < MAX_UNROLLED_TRIPS, need)
        if not is_true(test):
            break
        test, *results = body(constant(len(by_trip)), test, *states)
        states = results[: len(states)]
        by_trip.append(results[len(states) :])
    return *states, *(views.stack(outputs, 0) for outputs in zip(*by_trip))


def row(x: Tensor, number: Size) -> Tensor:
    return views.squeeze(views.narrow(x, 0, number, 1), 0)


@lowers("Scan", since=9)
def scan(
    *inputs: Tensor,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    def item(values: Sequence[int], number: int) -> int:
        return values[number] if values else 0

    initial = inputs[: len(inputs) - num_scan_inputs]
    series = [
        views.flip(
            views.moveaxis(x, item(scan_input_axes, n), 0), [0] * item(scan_input_directions, n)
        )
        for n, x in enumerate(inputs[len(initial) :])
    ]
    count = series[0].shape[0]
    for x in series[1:]:
        require(arithmetic.equal(x.shape[0], count), "inputs of one length")

    def step(trip: Size, states: list[Tensor]) -> Results:
        results = tensors_only(body(*states, *(row(x, trip) for x in series)))
        return results[: len(initial)], results[len(initial) :]

    last, stacks = control.scan(count, initial, step, unroll=UNROLLED_TRIPS)
    return *last, *(
        views.moveaxis(
            views.flip(y, [0] * item(scan_output_directions, n)), 0, item(scan_output_axes, n)
        )
        for n, y in enumerate(stacks)
    )


@lowers("Scan")
def batched_scan(
    lengths: Tensor | None,
    *inputs: Tensor,
    body: Graph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    """In opset 8, every operand has a batch axis in front."""
    require(lengths is None, "no sequence_lens, in opset 8")

    def one_of_batch(number: Size, _: list[Tensor]) -> Results:
        rows = (row(x, number) for x in inputs)
        results = scan(
            *rows, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions
        )
        return [], list(results)

    return tuple(control.scan(inputs[0].shape[0], [], one_of_batch)[1])
