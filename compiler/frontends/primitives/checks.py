"""What an op needs of sizes and numbers, which may be known only when the model runs."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from iree.compiler import ir
from iree.compiler.dialects import cf, func

from padc.frontends.primitives import polynomials
from padc.frontends.primitives.dtypes import Unsupported
from padc.frontends.primitives.scalar import Inequality, Scalar

_current_op: ContextVar[Callable[[], str]] = ContextVar(
    "current_op", default=lambda: getattr(ir.Location.current, "name_str", "an op")
)


def require(condition: Scalar | bool, need: str, who: str = "") -> None:
    """Refuse the op unless `condition` holds. An unknown one is checked as the model runs.

    Outside any branch or loop, the ops that follow then take a bound on a size for granted.
    """
    condition = Scalar.of(condition)
    if condition.known is not None:
        if not condition.known:
            raise Unsupported(f"{who or 'it'} needs {need}")
        return
    check = cf.assert_(condition.value, f"{who or _current_op.get()()} needs {need}")
    if isinstance(condition, Inequality) and isinstance(check.parent.opview, func.FuncOp):
        polynomials.assume_not_negative(condition.margin)


@contextlib.contextmanager
def naming(op: Callable[[], str]) -> Iterator[None]:
    """Say who needs what is required in here, where the location has no name."""
    token = _current_op.set(op)
    try:
        yield
    finally:
        _current_op.reset(token)
