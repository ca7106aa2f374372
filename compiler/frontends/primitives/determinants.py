"""Determinants."""

from padc.frontends.primitives import arithmetic, control, reductions, views
from padc.frontends.primitives.arithmetic import equal, where
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Size, Tensor, full, tabulate, volume


def determinant(x: Tensor) -> Tensor:
    """Of square matrices, by Gaussian elimination, with partial pivoting."""
    *batch, order, _ = x.shape
    count, wide_x = volume(batch), reductions.widened(x)

    def eliminate(k: Size, states: list[Tensor]) -> control.Results:
        matrices, product = states

        def candidate(at: list[Scalar]) -> Scalar:
            return where(at[1] < k, -1, arithmetic.absolute(matrices.read(*at, k)))

        pivots = reductions.argmax(tabulate([count, order], candidate), 1)

        def element(at: list[Scalar], pivot_row: Scalar) -> Scalar:
            """Only the rows below `k` matter from here on. Row `k` takes the pivot's place."""
            number, row, column = at
            source, pivot = (
                where(equal(row, pivot_row), k, row),
                matrices.read(number, pivot_row, k),
            )
            factor = where(equal(pivot, 0), 0, matrices.read(number, source, k) / pivot)
            above = matrices.read(number, pivot_row, column)
            return matrices.read(number, source, column) - factor * above

        def multiplied(at: list[Scalar], so_far: Scalar, pivot_row: Scalar) -> Scalar:
            return where(equal(pivot_row, k), so_far, -so_far) * matrices.read(at[0], pivot_row, k)

        reduced = tabulate(matrices.shape, element, views.along(pivots, 0, 3))
        return [reduced, tabulate([count], multiplied, product, pivots)], []

    start = [views.reshape(wide_x, [count, order, order]), full([count], 1, wide_x.dtype)]
    (_, product), _ = control.scan(order, start, eliminate)
    return views.reshape(product, batch).astype(x.dtype)
