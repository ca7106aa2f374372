"""Normalisations and softmaxes. Statistics are in at least f32, whatever `stash_type` says."""

from collections.abc import Callable, Sequence

from padc.frontends.onnx.ops.operands import dtype_of, require, require_choice
from padc.frontends.onnx.ops.table import lowers
from padc.frontends.primitives import arithmetic, convolutions, functions, reductions, views
from padc.frontends.primitives.arithmetic import equal, rsqrt, where
from padc.frontends.primitives.reductions import widened
from padc.frontends.primitives.tensor import Tensor, map_elements, tabulate, volume


def affine(x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    """`x * scale + bias`, in the type of `x`."""
    scaled = x * scale.astype(x.dtype)
    return scaled if bias is None else scaled + bias.astype(x.dtype)


def standardised(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    _, centred, variance = reductions.moments(x, axes)
    return centred * rsqrt(variance + epsilon)


def by_channel(x: Tensor, parameter: Tensor) -> Tensor:
    return views.reshape(parameter, [*parameter.shape, *[1] * (x.ndim - 1 - parameter.ndim)])


@lowers("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    is_test: int = 1,
    spatial: int = 1,
) -> tuple[Tensor, ...]:
    wide_x = widened(x)
    factor, offset, centre, spread = (
        by_channel(x, parameter.astype(wide_x.dtype)) for parameter in (scale, bias, mean, variance)
    )
    if not training_mode:
        factor = factor * rsqrt(spread + epsilon)
        return (affine(wide_x, factor, offset - centre * factor).astype(x.dtype),)
    centre, centred, spread = reductions.moments(x, [0, *range(2, x.ndim)])
    running = (
        (
            widened(old) * momentum
            + views.reshape(new, old.shape).astype(widened(old).dtype) * (1 - momentum)
        ).astype(old.dtype)
        for old, new in ((mean, centre), (variance, spread))
    )
    return affine(centred * rsqrt(spread + epsilon), factor, offset).astype(x.dtype), *running


@lowers("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    normal = standardised(x, range(2, x.ndim), epsilon)
    return affine(normal, by_channel(x, scale), by_channel(x, bias)).astype(x.dtype)


@lowers("GroupNormalization")
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    """The parameters are for each channel, or before opset 21 for each group."""
    groups = convolutions.grouped(x, 1, num_groups)
    normal = standardised(groups, range(2, groups.ndim), epsilon)
    factor, offset = (by_channel(groups, views.reshape(p, [num_groups, -1])) for p in (scale, bias))
    return views.reshape(affine(normal, factor, offset).astype(x.dtype), x.shape)


@lowers("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    mean, centred, variance = reductions.moments(x, range(views.axis_of(x, axis), x.ndim))
    inverse, stash = rsqrt(variance + epsilon), dtype_of(stash_type)
    return (
        affine(centred * inverse, scale, bias).astype(x.dtype),
        mean.astype(stash),
        inverse.astype(stash),
    )


@lowers("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    """ONNX Runtime's name for it has the second result."""
    wide_x, axes = widened(x), range(views.axis_of(x, axis), x.ndim)
    inverse = rsqrt(reductions.mean(wide_x * wide_x, axes, keepdims=True) + epsilon)
    return affine(wide_x * inverse, scale, None).astype(scale.dtype), inverse


@lowers("MeanVarianceNormalization", since=9)
def mean_variance_norm(
    x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    _, centred, variance = reductions.moments(x, axes or None)
    return (centred / (arithmetic.sqrt(variance) + epsilon)).astype(x.dtype)


@lowers("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    require_choice("p", p, (1, 2))
    wide_x = widened(x)
    total = reductions.sum(functions.power(arithmetic.absolute(wide_x), p), [axis], keepdims=True)
    norm = arithmetic.sqrt(total) if p == 2 else total
    return map_elements(lambda a, n: where(equal(n, 0), 0, a / n).astype(x.dtype), wide_x, norm)


@lowers("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    require(size > 0, "a positive size")
    wide_x, extents = widened(x), [x.shape[1], volume(x.shape[2:])]
    squares = views.reshape(wide_x * wide_x, [x.shape[0], 1, *extents])
    window = convolutions.SlidingWindow([size, 1], [1, 1], [1, 1], [(size - 1) // 2, 0])
    totals = views.reshape(convolutions.sum_pool(squares, window, extents), x.shape)
    return (wide_x * functions.power(totals * (alpha / size) + bias, -beta)).astype(x.dtype)


def hardmax(x: Tensor, axis: int) -> Tensor:
    places = reductions.argmax(x, axis, keepdims=True)
    return tabulate(x.shape, lambda at, place: equal(at[axis], place).astype(x.dtype), places)


def over_the_rest(function: Callable[[Tensor, int], Tensor], x: Tensor, axis: int) -> Tensor:
    """Before opset 13, a softmax ran over all the axes from `axis` on."""
    axis = views.axis_of(x, axis)
    rows = views.reshape(x, [*x.shape[:axis], volume(x.shape[axis:])])
    return views.reshape(function(rows, -1), x.shape)


def register_softmax(op: str, function: Callable[[Tensor, int], Tensor]) -> None:
    lowers(op)(lambda x, *, axis=1: over_the_rest(function, x, axis))
    lowers(op, since=13)(lambda x, *, axis=-1: function(x, axis))


register_softmax("Softmax", reductions.softmax)
register_softmax("LogSoftmax", reductions.log_softmax)
register_softmax("Hardmax", hardmax)
