"""Lists of axes, which a model may leave unknown until it runs."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from padc.frontends.onnx.ops.operands import Integers, require, sizes
from padc.frontends.primitives import control
from padc.frontends.primitives.arithmetic import equal, where
from padc.frontends.primitives.tensor import Shape, Size, Tensor


def from_front(axes: Integers, rank: int) -> list[Size]:
    """`axes`, none of them negative."""
    listed = sizes(axes)
    for axis in listed:
        require((axis >= -rank) & (axis < rank), f"axes within a rank of {rank}")
    return [where(axis < 0, axis + rank, axis) for axis in listed]


def by_axis(values: Sequence[Any], axes: Shape, defaults: Sequence[Any]) -> list[Any]:
    """For each axis, the one of `values` that `axes` lists for it, or else its default."""
    require(len(values) == len(axes), f"a value for each of {len(axes)} axes, not {len(values)}")
    result = list(defaults)
    for value, listed in zip(values, axes):
        if isinstance(listed, int):
            result[listed] = value
        else:
            result = [where(equal(listed, axis), value, old) for axis, old in enumerate(result)]
    return result


def count_below(axes: Shape, limit: int) -> Size:
    return sum(where(axis < limit, 1, 0) for axis in axes)


def without(shape: Shape, axes: Shape) -> list[Size]:
    """`shape`, less its sizes along `axes`."""
    rank = len(shape) - len(axes)
    are_dropped = by_axis([True] * len(axes), axes, [False] * len(shape))
    places = [where(drop, rank, n - count_below(axes, n)) for n, drop in enumerate(are_dropped)]
    return by_axis(shape, places, [1] * (rank + 1))[:rank]


def with_ones(shape: Shape, axes: Shape) -> list[Size]:
    """`shape`, with a size of 1 inserted at each of `axes`."""
    rank = len(shape) + len(axes)
    return by_axis(shape, without(range(rank), axes), [1] * rank)


def along_any(axis: Size, candidates: Sequence[int], body: Callable[[int], Tensor]) -> Tensor:
    """`body(axis)`. If `axis` is not known, there is a branch for each of the `candidates`."""
    matches = [equal(axis, candidate) for candidate in candidates]
    require(functools.reduce(operator.or_, matches, False), f"an axis among {list(candidates)}")
    if isinstance(axis, int):
        return body(axis)

    def from_candidate(number: int) -> list[Tensor]:
        if number == len(candidates) - 1:
            return [body(candidates[number])]
        return control.branch(
            matches[number], lambda: [body(candidates[number])], lambda: from_candidate(number + 1)
        )

    return from_candidate(0)[0]
