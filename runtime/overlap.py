"""A model is compiled for inputs that lie apart, which matters only if it changes one of them."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from padc.errors import Error
from padc.runtime.signature import Signature

MOST_WORK = 10_000  # of NumPy's exact test. Views that need more are taken to overlap.


def pairs_that_matter(signature: Signature) -> list[tuple[int, int]]:
    """Each changed input, with each other one that is read or changed."""
    used = set(range(len(signature.inputs))).difference(signature.unread).union(signature.mutated)
    return [(changed, other) for changed in signature.mutated for other in sorted(used - {changed})]


def require_apart(pairs: Sequence[tuple[int, int]], inputs: Sequence[Any]) -> None:
    places = list(map(array_over, inputs))
    for changed, other in pairs:
        if overlap(places[changed], places[other]):
            raise Error(
                f"input {changed}, which the model changes in place, shares memory with "
                f"input {other}: pass a copy of one of them"
            )


def array_over(given: Any) -> np.ndarray | None:
    """An array at the addresses of `given`. They may be a GPU's, so it is never read."""
    if isinstance(given, np.ndarray):
        return given
    try:
        layout = {
            "data": (given.data_ptr(), True),
            "shape": tuple(given.shape),
            "strides": tuple(stride * given.itemsize for stride in given.stride()),
            "typestr": f"|V{given.itemsize}",
        }
    except (AttributeError, RuntimeError):  # It is no dense tensor, which the call will tell.
        return None
    return np.asarray(SimpleNamespace(__array_interface__=layout)) if given.data_ptr() else None


def overlap(first: np.ndarray | None, second: np.ndarray | None) -> bool:
    if first is None or second is None:
        return False
    return np.may_share_memory(first, second, max_work=MOST_WORK)  # type: ignore[arg-type]
