"""Whether two results agree, to the tolerance of their types."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from padc.errors import Error
from padc.runtime.signature import Signature, describe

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
    wrong: int  # how many elements are out of tolerance, or else out of place
    cause: str = ""  # of a mismatch that is not in the values of the first call's results

    def __str__(self) -> str:
        numbers = f"max error {self.error:.3g}, tolerance {self.tolerance:g}"
        if self.wrong:
            detail = self.cause or numbers
            return f"MISMATCH with {self.reference} in {self.wrong} element(s): {detail}"
        return f"matches {self.reference}: {numbers}"


def tolerance_of(signature: Signature, tf32: bool) -> float:
    """That of the narrowest float type among the inputs and results."""
    kinds = {value.dtype for value in signature.inputs + signature.results}
    least = TF32_TOLERANCE if tf32 and "float32" in kinds else 0.0
    return max([least, *(TOLERANCES.get(kind, 0.0) for kind in kinds)])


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
