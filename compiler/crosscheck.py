"""Whether a compiled model computes what its own framework does."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from padc import api, frontends
from padc.check import Verdict, compare, tolerance_of
from padc.errors import Error
from padc.frontends.mlir import MlirSource
from padc.runtime import Model
from padc.runtime.signature import leaves


def crosscheck(model: Model, source: Any, inputs: Sequence[Any]) -> Verdict:
    """Compare `model` on NumPy `inputs` with `source`, which is what it was compiled from."""
    source, signature = frontends.read(source), model.signature
    tolerance = tolerance_of(signature, model.tf32)
    actual = outcome(model, inputs, signature.mutated)

    def against(name: str, reference: Callable[..., Any], given: Sequence[Any]) -> Verdict:
        return compare(actual, outcome(reference, given, signature.mutated), name, tolerance)

    if isinstance(source, MlirSource):
        return against("stock IREE", api.compile_stock(source, inputs), inputs)
    verdict = against(source.FRAMEWORK, source.run, inputs)
    if verdict.wrong and hasattr(source, "run_in_f64"):
        # The rounding may be torch's own. A model that cannot run in f64 keeps its verdict.
        with contextlib.suppress(Error):
            wide = [x.astype(np.float64) if is_real(x) else x for x in inputs]
            precise = against(f"{source.FRAMEWORK} in f64", source.run_in_f64, wide)
            return verdict if precise.wrong else precise
    return verdict


def is_real(array: np.ndarray) -> bool:
    return "float" in array.dtype.name


def outcome(function: Callable[..., Any], inputs: Sequence[Any], mutated: Sequence[int]) -> list:
    """The results of a call on copies of `inputs`, then the copies that it changes."""
    copies = [np.array(x) for x in inputs]
    return leaves(function(*copies)) + [copies[number] for number in mutated]
