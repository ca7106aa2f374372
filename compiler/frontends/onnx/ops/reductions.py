"""Reductions and scans along axes."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from padc.frontends.onnx.ops import axes as axis_lists
from padc.frontends.onnx.ops import host
from padc.frontends.onnx.ops.operands import Integers
from padc.frontends.onnx.ops.table import Lowering, lowers
from padc.frontends.primitives import arithmetic, functions, reductions, views
from padc.frontends.primitives.arithmetic import where
from padc.frontends.primitives.dtypes import FLOAT64, is_float, wide
from padc.frontends.primitives.tensor import Tensor, is_static

# From a tensor, its axes to reduce, and whether those stay with a size of 1.
Reduce = Callable[[Tensor, list[int], bool], Tensor]


def in_floats(reduce: Reduce) -> Reduce:
    """`reduce` in at least f32, or in f64 for integers."""

    def widened(x: Tensor, axes: list[int], keep: bool) -> Tensor:
        dtype = wide(x.dtype) if is_float(x.dtype) else FLOAT64
        return reduce(x.astype(dtype), axes, keep).astype(x.dtype)

    return widened


def sum_of_squares(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    widened = reductions.widened(x)
    return reductions.sum(widened * widened, axes, keep).astype(x.dtype)


REDUCTIONS: dict[str, Reduce] = {
    "ReduceL1": lambda x, *along: reductions.sum(arithmetic.absolute(x), *along),
    "ReduceL2": in_floats(lambda *given: arithmetic.sqrt(sum_of_squares(*given))),
    "ReduceLogSum": in_floats(lambda *given: functions.log(reductions.sum(*given))),
    "ReduceLogSumExp": in_floats(reductions.logsumexp),
    "ReduceMax": reductions.amax,
    "ReduceMean": reductions.mean,
    "ReduceMin": reductions.amin,
    "ReduceProd": reductions.prod,
    "ReduceSum": reductions.sum,
    "ReduceSumSquare": sum_of_squares,
}
# How the host reduces a vector of sizes.
HOST_COMBINERS: dict[str, Callable[..., Any]] = {
    "ReduceMax": arithmetic.maximum,
    "ReduceMin": arithmetic.minimum,
    "ReduceProd": operator.mul,
    "ReduceSum": operator.add,
}


def reduction(op: str) -> Lowering:
    def lowering(
        x: Tensor, axes: Integers | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        listed: Any = [] if axes is None else axis_lists.from_front(axes, max(x.ndim, 1))
        if not listed and not noop_with_empty_axes:
            listed = list(range(x.ndim))
        is_whole_vector = x.ndim == 1 and listed == [0]
        if op in HOST_COMBINERS and is_whole_vector and host.holds(x) and not is_float(x.dtype):
            number = functools.reduce(HOST_COMBINERS[op], host.elements_of(x))
            return host.assemble([number], [1] * keepdims, x.dtype)
        if is_static(listed):
            return REDUCTIONS[op](x, listed, bool(keepdims))
        # Each axis becomes a pair, of which one is kept and one reduced. One of the two has size 1.
        are_reduced = axis_lists.by_axis([True] * len(listed), listed, [False] * x.ndim)
        kept = [where(is_reduced, 1, n) for is_reduced, n in zip(are_reduced, x.shape)]
        reduced = [where(is_reduced, n, 1) for is_reduced, n in zip(are_reduced, x.shape)]
        pairs = views.reshape(x, [n for pair in zip(kept, reduced) for n in pair])
        result = REDUCTIONS[op](pairs, list(range(1, 2 * x.ndim, 2)), False)
        return result if keepdims else views.reshape(result, axis_lists.without(x.shape, listed))

    return lowering


def place_of(find: Callable[..., Tensor]) -> Lowering:
    def lowering(
        x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        return find(x, axis, bool(keepdims), bool(select_last_index))

    return lowering


def cumulative(combine: reductions.Combine, neutral: int) -> Lowering:
    def lowering(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        def along(axis: int) -> Tensor:
            flipped = [axis] if reverse else []
            totals = reductions.scan(views.flip(x, flipped), axis, combine)
            if exclusive:
                zeros = [0] * x.ndim
                shifted = views.pad(totals, views.replaced(zeros, axis, 1), zeros, fill=neutral)
                totals = views.narrow(shifted, axis, 0, x.shape[axis])
            return views.flip(totals, flipped)

        (chosen,) = axis_lists.from_front(axis, x.ndim)
        return axis_lists.along_any(chosen, range(x.ndim), along)

    return lowering


for name in REDUCTIONS:
    lowers(name)(reduction(name))
lowers("ArgMax")(place_of(reductions.argmax))
lowers("ArgMin")(place_of(reductions.argmin))
lowers("CumSum")(cumulative(operator.add, 0))
lowers("CumProd")(cumulative(operator.mul, 1))
