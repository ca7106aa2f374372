"""A stable merge sort, each of whose passes finds every element of its result on its own."""

from padc.frontends.primitives import arithmetic, indexing, views
from padc.frontends.primitives.loops import in_passes
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Size, Tensor, tabulate


def precedes(a: Scalar, b: Scalar) -> Scalar:
    """Whether `a` is less than `b`. As in torch and NumPy, a NaN is greater than any number."""
    return (a < b) | (arithmetic.isnan(b) & ~arithmetic.isnan(a))


def argsort(x: Tensor, axis: int, descending: bool = False) -> Tensor:
    """The indices that sort `x` along `axis`. Equal elements keep their order."""
    axis = views.axis_of(x, axis)
    extent = x.shape[axis]

    def merged(order: Tensor, length: Size) -> Tensor:
        """From sorted runs of `length`, sorted runs of twice that."""

        def element(at: list[Scalar]) -> Scalar:
            left = at[axis] // (2 * length) * (2 * length)
            right, end = (arithmetic.minimum(left + n * length, extent) for n in (1, 2))
            rank = at[axis] - left

            def source(place: Scalar) -> Scalar:
                return order.read(*views.replaced(at, axis, arithmetic.clip(place, 0, extent - 1)))

            def right_goes_first(first: Scalar, second: Scalar) -> Scalar:
                """Of a place in the left run and one in the right. Either run may have ended."""
                a, b = (x.read(*views.replaced(at, axis, source(i))) for i in (first, second))
                overtakes = precedes(a, b) if descending else precedes(b, a)
                return (first >= right) | ((second < end) & overtakes)

            def is_enough(taken: Scalar) -> Scalar:
                """Whether the `rank` elements before this one hold no more of the left run."""
                return (taken >= rank) | right_goes_first(left + taken, right + rank - taken - 1)

            taken = indexing.first_true(length, is_enough)
            first, second = left + taken, right + rank - taken
            return source(arithmetic.where(right_goes_first(first, second), second, first))

        return tabulate(order.shape, element)

    return in_passes(tabulate(x.shape, lambda at: at[axis]), extent, 2, merged)


def search_sorted(boundaries: Tensor, x: Tensor, right: bool = False) -> Tensor:
    """Where each element of `x` belongs along the last axis of the sorted `boundaries`."""

    def place(at: list[Scalar], element: Scalar) -> Scalar:
        def is_past(i: Scalar) -> Scalar:
            boundary = boundaries.read(*at[: boundaries.ndim - 1], i)
            return boundary > element if right else boundary >= element

        return indexing.first_true(boundaries.shape[-1], is_past)

    return tabulate(x.shape, place, x)
