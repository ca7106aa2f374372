"""A recurrent layer of open length or batch, as pieces of static sizes that are one kernel each.

A loop on the host takes as many of the largest pieces as fit, and then those of each smaller size.
"""

from collections.abc import Callable, Sequence
from functools import partial

from padc.frontends.primitives import control, views
from padc.frontends.primitives.tensor import Size, Tensor, empty

STEP_PIECES, ROW_PIECES = (64, 8, 1), (8, 1)
FINE_ROW_PIECES = 32, 8, 4, 2, 1  # for a static length, where each is only one kernel

Results = tuple[list[Tensor], Tensor]  # the last states, and the first state at every step
# A layer, on inputs of [steps, rows, ..] and initial states of [rows, units].
Layer = Callable[[Sequence[Tensor], Sequence[Tensor]], Results]


def run(
    layer: Layer, inputs: Sequence[Tensor], initial: Sequence[Tensor], backwards: bool
) -> Results:
    """What `layer` gives, which is only ever called with static sizes."""
    steps, rows = inputs[0].shape[:2]
    if isinstance(steps, int) and isinstance(rows, int):
        return layer(inputs, initial)

    def some_rows(first: Size, count: int, carried: list[Tensor]) -> list[Tensor]:
        own = [views.narrow(x, 1, first, count) for x in inputs]
        starts = [views.narrow(state, 0, first, count) for state in initial]
        lasts, outputs = run(layer, own, starts, backwards)
        states = [views.insert(whole, last, 0, first) for whole, last in zip(carried, lasts)]
        return [*states, views.insert(carried[-1], outputs, 1, first)]

    def some_steps(done: Size, count: int, carried: list[Tensor]) -> list[Tensor]:
        first = steps - done - count if backwards else done
        lasts, outputs = layer([views.narrow(x, 0, first, count) for x in inputs], carried[:-1])
        return [*lasts, views.insert(carried[-1], outputs, 0, first)]

    shape, dtype = [steps, rows, initial[0].shape[1]], initial[0].dtype
    carried = [*initial, Tensor(empty(shape, dtype), dtype, shape)]
    if isinstance(rows, int):
        *lasts, outputs = in_pieces(steps, STEP_PIECES, carried, some_steps)
    else:
        lengths = FINE_ROW_PIECES if isinstance(steps, int) else ROW_PIECES
        *lasts, outputs = in_pieces(rows, lengths, carried, some_rows)
    return lasts, outputs


def in_pieces(
    extent: Size,
    lengths: Sequence[int],
    carried: list[Tensor],
    visit: Callable[[Size, int, list[Tensor]], list[Tensor]],
) -> list[Tensor]:
    """`visit` takes how much of `extent` is done, the length of its piece, and what is carried."""

    def trip(done: Size, length: int, number: Size, carried: list[Tensor]) -> control.Results:
        return visit(done + number * length, length, carried), []

    done: Size = 0
    for length in lengths:
        count = (extent - done) // length
        carried, _ = control.scan(count, carried, partial(trip, done, length))
        done = done + count * length
    return carried
