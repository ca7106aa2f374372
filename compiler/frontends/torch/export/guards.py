"""Keeps torch from guarding on open sizes where the answer decides nothing but a layout.

A convolution asks whether each size is more than 1, only to choose its result's strides. As a
guard, that would refuse a batch of 1 if the example has more, and any other if it has not.
"""

import contextlib
import functools
import operator
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import sympy
from torch import _meta_registrations
from torch.fx.experimental import _config
from torch.fx.experimental.symbolic_shapes import ShapeEnv

# The ops and functions whose results have one shape and one meaning, whatever they are told of a
# size. What they need of it, padc's lowerings check.
UNGUARDED = frozenset(
    name.replace("#", rank)
    for name in """
    _convolution convolution conv#d conv_transpose#d adaptive_avg_pool#d _adaptive_avg_pool#d
    batch_norm native_batch_norm _native_batch_norm_legit_no_training group_norm native_group_norm
    instance_norm layer_norm native_layer_norm reflection_pad#d replication_pad#d pixel_shuffle
    pixel_unshuffle copy copy_ contiguous clone reshape reshape_as flatten unflatten linear matmul
    scaled_dot_product_attention
    """.split()  # noqa: SIM905
    for rank in "123"
)

_has_open_sizes = ContextVar("has_open_sizes", default=False)
_is_unguarded = ContextVar("is_unguarded", default=False)


@contextlib.contextmanager
def setting(variable: ContextVar[bool]) -> Iterator[None]:
    token = variable.set(True)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def with_open_sizes() -> Iterator[None]:
    """By default, torch fixes a size of 1, and takes any other for more with no guard."""
    wrap_evaluation()
    # Torch 2.11's is the same division, but guards on the remainder of a pooling's stride.
    _meta_registrations.div_rtn = operator.floordiv
    with setting(_has_open_sizes), _config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        yield


def unguarded(function: Any = None) -> contextlib.AbstractContextManager[None]:
    """The context for a call of `function`, or without one for padc's own look at a layout."""
    if not _has_open_sizes.get():
        return contextlib.nullcontext()
    applies = function is None or getattr(function, "__name__", "").split(".")[0] in UNGUARDED
    return setting(_is_unguarded) if applies else contextlib.nullcontext()


@functools.cache
def wrap_evaluation() -> None:
    """Torch's `suppress_guards` would also hide that a size was fixed, or made an integer."""
    evaluate = ShapeEnv.evaluate_expr

    def evaluate_unguarded(env: ShapeEnv, question: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_unguarded.get() and getattr(question, "kind", None) is sympy.true.kind:
            with env.suppress_guards():
                answer = evaluate(env, question, *args, **kwargs)
            if not fixes_size(question if answer else ~question):
                return answer
        return evaluate(env, question, *args, **kwargs)

    ShapeEnv.evaluate_expr = evaluate_unguarded  # type: ignore[method-assign, assignment]


def fixes_size(fact: sympy.Basic) -> bool:
    """Whether it is such as `channels == 64`. Layouts ask only about 0 and 1."""
    return isinstance(fact, sympy.Eq) and any(side.is_Integer and side > 1 for side in fact.args)
