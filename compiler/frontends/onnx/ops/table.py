"""The table of lowerings.

A lowering takes a node's operands by position, with None for one that is left out, and its
attributes by name. So one parameter serves for `axes`, which older opsets have as an attribute and
newer ones as an operand, and an attribute that a lowering does not know is refused, never ignored.
A lowering that has a parameter `outputs` is told how many results the node has. It returns a
tensor, a list for a sequence, or a tuple of several results.
"""

import collections
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from padc.frontends.primitives.dtypes import Unsupported
from padc.frontends.primitives.tensor import Tensor

# A tensor, a sequence of them, or an optional that is empty.
Value: TypeAlias = Tensor | list[Tensor] | None
Lowering: TypeAlias = Callable[..., Any]
Function = TypeVar("Function", bound=Lowering)

MICROSOFT = "com.microsoft"
# What Python or NumPy raises when a lowering meets operands that the op's definition rules out.
MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)

# For each domain and op, the lowerings by the first opset that each serves.
LOWERINGS: dict[tuple[str, str], dict[int, Lowering]] = collections.defaultdict(dict)


def lowers(*ops: str, since: int = 1, domain: str = "") -> Callable[[Function], Function]:
    def register(lowering: Function) -> Function:
        for op in ops:
            LOWERINGS[domain, op][since] = lowering
        return lowering

    return register


def find(domain: str, op: str, opset: int) -> Lowering | None:
    versions = LOWERINGS.get((domain, op), {})
    return versions.get(max((since for since in versions if since <= opset), default=0))


def apply(
    lowering: Lowering, operands: Sequence[Value], attributes: Mapping[str, Any], outputs: int
) -> tuple[Value, ...]:
    signature, operands = inspect.signature(lowering), list(operands)
    while operands and operands[-1] is None:
        operands.pop()
    # The first opset's `consumed_inputs` was a hint for a memory planner.
    keywords = {name: given for name, given in attributes.items() if name != "consumed_inputs"}
    if "outputs" in signature.parameters:
        keywords["outputs"] = outputs
    try:
        signature.bind(*operands, **keywords)
    except TypeError as error:
        raise Unsupported(f"padc does not take its operands and attributes: {error}") from None
    try:
        results = lowering(*operands, **keywords)
    except MALFORMED as error:
        given = ", ".join(map(str, operands))
        raise Unsupported(
            f"its attributes and operands ({given}) do not fit the op: {error!r}"
        ) from error
    results = results if isinstance(results, tuple) else (results,)
    if len(results) < outputs:
        raise Unsupported(f"it has {outputs} results, but padc gives only {len(results)}")
    return results
