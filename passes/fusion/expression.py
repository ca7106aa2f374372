"""What fused ops compute for one element: a DAG of scalar bodies over the kernel's operands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from iree.compiler import ir

from padc.passes.support import edit
from padc.passes.support.views import View

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Apply:
    """A scalar body applied to `arguments`. An argument that the body never reads is None."""

    body: ir.Block | Callable[..., ir.Value]
    arguments: Sequence["Expression | None"]


@dataclass(frozen=True)
class Accumulator:
    """The element that the root yields: a finished reduction, or else the element that it loads."""


# A view is a further operand in memory, with one axis for each of the root's result.
Expression = Accumulator | View | Apply


def fold(
    expressions: Sequence[Expression],
    leaf: Callable[[Accumulator | View], Result],
    node: Callable[[Apply, list[Result | None]], Result],
) -> list[Result]:
    """Combine each expression bottom-up. A body that several paths reach is visited once."""
    done: dict[Apply, Result] = {}

    def visit(part: Expression) -> Result:
        if not isinstance(part, Apply):
            return leaf(part)
        if part not in done:
            arguments = [None if each is None else visit(each) for each in part.arguments]
            done[part] = node(part, arguments)
        return done[part]

    return list(map(visit, expressions))


def operands_of(*expressions: Expression) -> list[View]:
    """The views that `expressions` read, each once, in the order of their first use."""
    found: list[View] = []

    def collect(leaf: Accumulator | View) -> None:
        if isinstance(leaf, View) and leaf not in found:
            found.append(leaf)

    fold(expressions, collect, lambda *_: None)
    return found


def evaluate(
    expressions: Sequence[Expression], load: Callable[[Accumulator | View], ir.Value]
) -> list[ir.Value]:
    """Emit the arithmetic of `expressions`, on the elements that `load` gives."""

    def emit(part: Apply, elements: list[ir.Value | None]) -> ir.Value:
        return part.body(*elements) if callable(part.body) else edit.inline(part.body, elements)

    return fold(expressions, load, emit)


def rooted_at(expression: Expression, operand: View) -> Expression:
    """`expression` as the epilogue of a root that loads `operand`."""

    def substitute(leaf: Expression) -> Expression:
        return Accumulator() if leaf == operand else leaf

    return fold([expression], substitute, lambda part, arguments: Apply(part.body, arguments))[0]
