"""Matrix products, Einstein sums and determinants."""

import collections
import functools
from collections.abc import Collection
from typing import NamedTuple

from padc.frontends.onnx.ops.operands import require, require_rank
from padc.frontends.onnx.ops.table import lowers
from padc.frontends.primitives import determinants, products, reductions, views
from padc.frontends.primitives.arithmetic import equal
from padc.frontends.primitives.dtypes import FLOAT64, is_float
from padc.frontends.primitives.tensor import Tensor, broadcast_shapes, tabulate, volume

lowers("MatMul")(lambda a, b: products.matmul(a, b))


def transposed(x: Tensor, flag: int) -> Tensor:
    return views.swapaxes(x, -1, -2) if flag and x.ndim > 1 else x


def scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    return x * factor if is_float(x.dtype) else (x.astype(FLOAT64) * factor).astype(x.dtype)


@lowers("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 1,
) -> Tensor:
    require_rank(b, 2, "a second operand")
    total = scaled(
        products.matmul_accumulators(transposed(a, transA), transposed(b, transB)), alpha
    )
    if c is not None and beta:
        total = total + scaled(c.astype(total.dtype), beta)
    return total.astype(a.dtype)


class Term(NamedTuple):
    """An operand of an Einstein sum, and a label for each of its axes."""

    x: Tensor
    labels: list[str]

    def arranged(self, labels: list[str]) -> Tensor:
        return views.transpose(self.x, [self.labels.index(label) for label in labels])

    def keeping(self, wanted: Collection[str]) -> "Term":
        """The sum over every axis whose label is not `wanted`."""
        others = [axis for axis, label in enumerate(self.labels) if label not in wanted]
        x = reductions.sum(self.x, others) if others else self.x
        return Term(x, [label for label in self.labels if label in wanted])

    def diagonal(self) -> "Term":
        """With each label only once."""
        extents = dict(zip(self.labels, self.x.shape))
        if len(extents) == len(self.labels):
            return self
        for label, extent in zip(self.labels, self.x.shape):
            require(equal(extent, extents[label]), f"one size for the label '{label}'")
        order = [list(extents).index(label) for label in self.labels]
        x = tabulate(list(extents.values()), lambda at: self.x.read(*(at[n] for n in order)))
        return Term(x, list(extents))


def labels_of(subscripts: str, rank: int) -> list[str]:
    """The axes under an ellipsis are labelled by their distance from its end, so they broadcast."""
    before, ellipsis, after = subscripts.partition("...")
    hidden = range(rank - len(before) - len(after) if ellipsis else 0, 0, -1)
    return [*before, *map(str, hidden), *after]


@lowers("Einsum")
def einsum(*xs: Tensor, equation: str) -> Tensor:
    """Operands are multiplied from the left, each pair as a batched matrix product."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [Term(x, labels_of(text, x.ndim)) for x, text in zip(xs, left.split(","), strict=True)]
    require(all(len(t.labels) == t.x.ndim for t in terms), f"operands of the ranks in '{equation}'")
    counts = collections.Counter(label for term in terms for label in term.labels)
    if not arrow:
        right = "..." + "".join(sorted(k for k, n in counts.items() if n == 1 and k.isalpha()))
    result = labels_of(right, len(right.replace("...", "")) + sum(map(str.isdigit, counts)))
    product, *rest = (term.diagonal() for term in terms)
    while rest:
        term, *rest = rest
        product = multiply(product, term, {*result, *(k for later in rest for k in later.labels)})
    return product.keeping(result).arranged(result)


def multiply(a: Term, b: Term, wanted: set[str]) -> Term:
    a, b = a.keeping({*wanted, *b.labels}), b.keeping({*wanted, *a.labels})
    shared = [label for label in a.labels if label in b.labels]
    batch, summed = [k for k in shared if k in wanted], [k for k in shared if k not in wanted]
    rows, columns = ([k for k in term.labels if k not in shared] for term in (a, b))
    extents = dict(zip(a.labels, a.x.shape))
    for label, extent in zip(b.labels, b.x.shape):
        (extents[label],) = broadcast_shapes([extents.get(label, 1)], [extent])

    def as_matrices(term: Term, *groups: list[str]) -> Tensor:
        labels = functools.reduce(list.__add__, groups)
        whole = views.broadcast_to(term.arranged(labels), [extents[k] for k in labels])
        return views.reshape(whole, [volume([extents[k] for k in group]) for group in groups])

    x = products.matmul(as_matrices(a, batch, rows, summed), as_matrices(b, batch, summed, columns))
    labels = [*batch, *rows, *columns]
    return Term(views.reshape(x, [extents[label] for label in labels]), labels)


@lowers("Det")
def determinant(x: Tensor) -> Tensor:
    require(equal(x.shape[-2], x.shape[-1]), f"square matrices, not {x}")
    return determinants.determinant(x)
