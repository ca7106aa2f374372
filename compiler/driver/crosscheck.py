"""Whether a compiled model computes what its own framework does."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from padc import api, frontends
from padc.errors import Error
from padc.frontends.mlir import MlirSource
from padc.runtime import Model, arrays
from padc.runtime.signature import Signature, leaves
from padc.support.check import Verdict, compare, tolerance_of

# A second call shows a weight that the first one wrote to. State takes longer to reach a result.
CALLS, CALLS_WITH_STATE = 2, 8


@dataclass(frozen=True)
class Outcome:
    given: Sequence[Any]
    results: list[Any]
    inputs: list[Any]  # after the call


def crosscheck(model: Model, source: Any, inputs: Sequence[Any]) -> Verdict:
    """Compare `model` on flat NumPy `inputs` with `source`, which is what it was compiled from.

    Both start from their initial state, and neither is changed.
    """
    source, signature = frontends.read(source), model.signature
    tolerance = tolerance_of(signature, model.tf32)
    calls = [inputs] * CALLS
    if model.state:
        calls = [
            [np.roll(x, n) if is_real(x) else x for x in inputs] for n in range(CALLS_WITH_STATE)
        ]
    actual = outcomes(partial(call_in_place, model.new_stream()), calls, signature)

    def against(name: str, reference: Callable[..., Any], calls: Sequence[Any]) -> Verdict:
        expected = outcomes(reference, calls, signature)
        verdicts = [judge(*pair, signature, name, tolerance) for pair in zip(actual, expected)]
        for number, verdict in enumerate(verdicts):
            if verdict.wrong:
                later = f"max error {verdict.error:.3g} in call {number + 1}" if number else ""
                return replace(verdict, cause=verdict.cause or later)
        return max(verdicts, key=lambda verdict: verdict.error)

    if isinstance(source, MlirSource):
        return against("stock IREE", api.compile_stock(source, inputs), calls)
    if not hasattr(source, "running"):
        return against(source.FRAMEWORK, source.run, calls)
    with source.running() as eager:
        verdict = against(source.FRAMEWORK, eager, calls)
    if verdict.wrong:
        # The rounding may be torch's own. A model that cannot run in f64 keeps its verdict.
        with contextlib.suppress(Error), source.running(f64=True) as eager:
            wide = [[x.astype(np.float64) if is_real(x) else x for x in given] for given in calls]
            precise = against(f"{source.FRAMEWORK} in f64", eager, wide)
            return verdict if precise.wrong else precise
    return verdict


def judge(
    ours: Outcome, theirs: Outcome, signature: Signature, name: str, tolerance: float
) -> Verdict:
    actual, expected = (
        [*outcome.results, *(outcome.inputs[number] for number in signature.mutated)]
        for outcome in (ours, theirs)
    )
    verdict = compare(actual, expected, name, tolerance)
    for number, (after, before) in enumerate(zip(ours.inputs, ours.given)):
        changed = compare([after], [np.asarray(before)], name, 0).wrong
        if changed and number not in signature.mutated:
            return replace(verdict, wrong=changed, cause=f"input {number} is overwritten")
    for number, (mine, right) in enumerate(zip(ours.results, theirs.results)):
        if name.startswith("torch") and not verdict.wrong and not has_order_of(mine, right):
            strides = [[stride // y.itemsize for stride in y.strides] for y in (mine, right)]
            cause = "result {} has the strides {}, not {}".format(number, *strides)
            return replace(verdict, wrong=mine.size, cause=cause)
    return verdict


def has_order_of(mine: np.ndarray, eager: np.ndarray) -> bool:
    """Whether both have their axes in the same order in memory, where eager torch has one order.

    It has none for a broadcast, and its cpu picks that of a 3-D convolution by size and processor.
    """
    axes = [axis for axis, size in enumerate(eager.shape) if size > 1]
    if not eager.size or 0 in eager.strides or eager.ndim == 5:
        return True
    return sorted(axes, key=mine.strides.__getitem__) == sorted(axes, key=eager.strides.__getitem__)


def is_real(array: Any) -> bool:
    return "float" in np.asarray(array).dtype.name


def outcomes(
    function: Callable[..., Any], calls: Sequence[Sequence[Any]], signature: Signature
) -> list[Outcome]:
    """Each call gets copies in the compiled layout, which padc reads where they lie."""
    found = []
    for given in calls:
        copies = [arrays.laid_out(np.asarray(x), v) for x, v in zip(given, signature.inputs)]
        found.append(Outcome(given, leaves(function(*copies)), copies))
    return found


def call_in_place(model: Model, *inputs: np.ndarray) -> Any:
    """Call `model` so that a write to an input shows. On a GPU, that takes torch's tensors."""
    torch = sys.modules.get("torch")
    device = torch.accelerator.current_accelerator(check_available=True) if torch else None
    if torch is None or device is None or device.type != model.target:
        return model.call_flat(inputs)
    from padc.runtime import tensors

    placed = [tensors.from_numpy(x).to(device) for x in inputs]
    results = leaves(model.call_flat(placed))
    for x, tensor in zip(inputs, placed):
        x[...] = tensors.to_numpy(tensor)
    return [tensors.to_numpy(y) if torch.is_tensor(y) else y for y in results]
