"""Arithmetic on open sizes gives what arithmetic on their values gives."""

import operator

import hypothesis
import pytest
from hypothesis import strategies as st

from padc.passes.support.symbolic import Opaque, Quotient, Symbolic

N, M = (Symbolic.of(Opaque(name)) for name in "nm")


def value_of(size, given):
    if isinstance(size, int):
        return size
    if isinstance(size, Opaque):
        return given[size.value]
    if isinstance(size, Quotient):
        return value_of(size.dividend, given) // value_of(size.divisor, given)
    total = size.scale
    for factor in size.factors.elements():
        total *= factor.constant + sum(n * value_of(a, given) for a, n in factor.terms.items())
    return total


def evaluate(tree, leaves):
    if isinstance(tree, tuple):
        return tree[0](evaluate(tree[1], leaves), evaluate(tree[2], leaves))
    return leaves.get(tree, tree)


trees = st.recursive(
    st.sampled_from("nm") | st.integers(-9, 9),
    lambda inner: (
        st.tuples(st.sampled_from([operator.add, operator.sub, operator.mul]), inner, inner)
        | st.tuples(
            st.sampled_from([operator.floordiv, operator.mod]),
            inner,
            st.sampled_from([-4, -1, 1, 2, 3, 4, 6, "n", "m"]),
        )
    ),
    max_leaves=10,
)


@hypothesis.settings(max_examples=400, database=None, derandomize=True, deadline=None)
@hypothesis.given(trees, st.integers(1, 50), st.integers(1, 50))
def test_the_normal_form_keeps_the_value(tree, n, m):
    given = {"n": n, "m": m}
    assert value_of(evaluate(tree, {"n": N, "m": M}), given) == evaluate(tree, given)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((N + 2 - 3) // 2 + 1, (N - 1) // 2 + 1),
        (((N + 1) // 2 + 1) // 2, (N + 3) // 4),
        ((N - 1) * 8 + 16 - 8, 8 * N),
        (N * M * 64 // (M * 4), 16 * N),
        ((N * M + 3) - 3, M * N),
        ((2 * N + 2) * M // (N + 1), 2 * M),
        (N + M - N - M, 0),
    ],
)
def test_equal_sizes_are_found_equal(first, second):
    assert first == second
    assert hash(first) == hash(second)


def test_only_a_certain_remainder_is_zero():
    assert 64 * N % 16 == 0 and N * M % M == 0
    assert 8 * N % 16 and N % M and 64 % N


def test_strides_sort_as_they_nest():
    strides = [0, 1, 4096, N - 3, 2 * (N - 3), M * (N - 3), 64 * M * (N - 3)]
    assert sorted(reversed(strides)) == strides
