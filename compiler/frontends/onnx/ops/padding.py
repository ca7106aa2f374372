"""Pad, which crops before it pads and may wrap round its input many times."""

from padc.dialects.dma import Mode
from padc.frontends.onnx.ops import axes as axis_lists
from padc.frontends.onnx.ops.operands import Integers, require, require_choice, sizes
from padc.frontends.onnx.ops.table import lowers
from padc.frontends.primitives import indexing, views
from padc.frontends.primitives.arithmetic import clip, maximum, minimum, where
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import (
    Shape,
    Size,
    Tensor,
    constant,
    is_empty,
    is_static,
    tabulate,
)

MODES = {
    "constant": Mode.CONSTANT,
    "reflect": Mode.REFLECT,
    "edge": Mode.REPLICATE,
    "wrap": Mode.CIRCULAR,
}


@lowers("Pad", since=2)
def pad(
    x: Tensor,
    pads: Integers,
    value: Tensor | float | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    require_choice("mode", mode, MODES)
    amounts, listed = (
        sizes(pads),
        axis_lists.from_front(range(x.ndim) if axes is None else axes, x.ndim),
    )
    require(
        len(amounts) == 2 * len(listed),
        f"2 amounts for each of {len(listed)} axes, not {len(amounts)}",
    )
    low = axis_lists.by_axis(amounts[: len(listed)], listed, [0] * x.ndim)
    high = axis_lists.by_axis(amounts[len(listed) :], listed, [0] * x.ndim)
    if not isinstance(value, Tensor) or is_empty(value.shape):
        value = constant(value if isinstance(value, float) else 0, x.dtype)
    fill = views.reshape(value, [])
    is_foldable = x.known is not None and not is_empty(x.shape)
    if is_foldable or not all(fits_a_copy(*axis, MODES[mode]) for axis in zip(low, x.shape, high)):
        return gather(x, low, high, MODES[mode], fill)
    if mode == "constant":
        return views.pad(x, low, high, fill=fill.read())
    # As a pad, the crop folds into a kernel's copy too.
    cropped = views.pad(x, [min(n, 0) for n in low], [min(n, 0) for n in high])
    return views.pad(cropped, [max(n, 0) for n in low], [max(n, 0) for n in high], MODES[mode])


def fits_a_copy(low: Size, extent: Size, high: Size, mode: Mode) -> bool:
    """Whether `views.pad` takes these amounts for an axis."""
    if not isinstance(low, int) or not isinstance(high, int):
        return False
    if low == high == 0 or (mode == Mode.CONSTANT and min(low, high) >= 0):
        return True
    if not isinstance(extent, int):
        return False
    if mode == Mode.CONSTANT:
        return True
    kept = extent + min(low, 0) + min(high, 0)
    wraps_once = max(low, high) <= kept - (mode == Mode.REFLECT)
    return kept > 0 and (mode == Mode.REPLICATE or wraps_once)


def gather(x: Tensor, low: Shape, high: Shape, mode: Mode, fill: Tensor) -> Tensor:
    """Any pad at all. Whatever the amounts turn out to be, it reads only elements of `x`."""
    shape = [extent + (before + after) for before, extent, after in zip(low, x.shape, high)]
    for extent in shape:
        require(extent >= 0, f"amounts that crop no more than {x} has")
    if is_static(shape) and is_empty(x.shape):
        return views.broadcast_to(fill, shape)

    def element(at: list[Scalar], outside: Scalar) -> Scalar:
        inner = [i - before for i, before in zip(at, low)]
        if mode == Mode.CONSTANT:
            return indexing.read_or(x, inner, outside)
        return x.read(*(folded(*axis, mode) for axis in zip(inner, low, x.shape, high)))

    return tabulate(shape, element, fill)


def folded(at: Scalar, low: Size, extent: Size, high: Size, mode: Mode) -> Scalar:
    """The index of the element that shows at `at`, which may lie outside the input."""
    if low == 0 and high == 0:
        return at
    first = minimum(maximum(-low, 0), extent - 1)
    kept = maximum(extent - first - maximum(-high, 0), 1)
    if mode == Mode.CIRCULAR:
        return first + (at - first) % kept
    if mode == Mode.REFLECT:
        period = maximum((kept - 1) * 2, 1)
        phase = (at - first) % period
        return first + where(phase < kept, phase, period - phase)
    return clip(at, first, first + kept - 1)
