"""Whether a compiled model computes what its own framework does."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from padc import api, frontends
from padc.errors import Error
from padc.frontends.mlir import MlirSource
from padc.runtime import Model
from padc.runtime.signature import Signature, describe, leaves

# Both `rtol` and `atol`, on values of order one. Integers must be equal.
TOLERANCES = {
    "float64": 1e-10,
    "complex128": 1e-10,
    "float32": 2e-4,
    "complex64": 2e-4,
    "float16": 4e-3,
    "bfloat16": 3e-2,
}
TF32_TOLERANCE = 4e-3


@dataclass(frozen=True)
class Verdict:
    reference: str
    tolerance: float
    error: float  # the largest absolute difference
    wrong: int  # how many elements are out of tolerance

    def __str__(self) -> str:
        numbers = f"max error {self.error:.3g}, tolerance {self.tolerance:g}"
        if self.wrong:
            return f"MISMATCH with {self.reference} in {self.wrong} element(s): {numbers}"
        return f"matches {self.reference}: {numbers}"


def check(model: Model, source: Any, inputs: Sequence[Any]) -> Verdict:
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


def tolerance_of(signature: Signature, tf32: bool) -> float:
    """That of the narrowest float type among the inputs and results."""
    kinds = {value.dtype for value in signature.inputs + signature.results}
    least = TF32_TOLERANCE if tf32 and "float32" in kinds else 0.0
    return max([least, *(TOLERANCES.get(kind, 0.0) for kind in kinds)])


def is_real(array: np.ndarray) -> bool:
    return "float" in array.dtype.name


def outcome(function: Callable[..., Any], inputs: Sequence[Any], mutated: Sequence[int]) -> list:
    """The results of a call on copies of `inputs`, then the copies that it changes."""
    copies = [np.array(x) for x in inputs]
    return leaves(function(*copies)) + [copies[number] for number in mutated]


def compare(actual: Sequence[Any], expected: Sequence[Any], name: str, tolerance: float) -> Verdict:
    """NaN equals NaN, and an infinity equals itself."""
    if [y.shape for y in actual] != [y.shape for y in expected]:
        ours, theirs = (
            ", ".join(describe(y.dtype, y.shape) for y in ys) for ys in (actual, expected)
        )
        raise Error(f"the model returns {ours}, but {name} returns {theirs}")
    error, wrong = 0.0, 0
    for mine, right in zip(actual, expected):
        kind = np.complex128 if np.iscomplexobj(right) else np.float64
        a, b = np.ravel(mine).astype(kind), np.ravel(right).astype(kind)
        if mine.dtype.kind in "biu":
            close = mine == right
        else:
            close = np.isclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=True)
        differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
        error = float(np.max(np.abs(a[differs] - b[differs]), initial=error))
        wrong += int(np.count_nonzero(~close))
    return Verdict(name, tolerance, error, wrong)
