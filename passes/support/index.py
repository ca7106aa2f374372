"""Index arithmetic and structured control flow that fold what is known at compile time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple, TypeAlias, TypeVar

from iree.compiler import ir
from iree.compiler.dialects import arith, scf

from padc.dialects.dma import Mode
from padc.passes.support.symbolic import Size, Symbolic

Condition: TypeAlias = bool | ir.Value
Key = TypeVar("Key")


def constant(number: int, kind: ir.Type | None = None) -> ir.Value:
    return arith.constant(kind or ir.IndexType.get(), number)


@dataclass(frozen=True)
class Int:
    """An index: `variable + offset`, where `variable` is known to be a multiple of `factor`.

    Keeping the offset apart lets it become an instruction's immediate, and the factor tells
    how an address is aligned. Division and remainder take a value that is not negative.
    """

    variable: ir.Value | None = None
    offset: int = 0
    factor: int = 0

    @staticmethod
    def of(index: "Int | Size | ir.Value") -> "Int":
        if isinstance(index, Int):
            return index
        if isinstance(index, int):
            return Int(offset=index)
        if isinstance(index, Symbolic):
            return Int(index.value, 0, abs(index.scale))
        if not isinstance(index.type, ir.IndexType):
            index = arith.index_cast(ir.IndexType.get(), index)
        return Int(index, 0, 1)

    @property
    def value(self) -> ir.Value:
        if self.variable is None:
            return constant(self.offset)
        return arith.addi(self.variable, constant(self.offset)) if self.offset else self.variable

    @property
    def mixed(self) -> int | ir.Value:
        return self.offset if self.variable is None else self.value

    @property
    def divisor(self) -> int:
        """A number that divides this one; 0 if every number does."""
        return gcd(self.factor, self.offset)

    def cast(self, bits: int) -> ir.Value:
        return arith.index_cast(ir.IntegerType.get_signless(bits), self.value)

    def __add__(self, term: "Int | Size") -> "Int":
        other = Int.of(term)
        if self.variable is None or other.variable is None:
            variable = other.variable if self.variable is None else self.variable
        else:
            variable = arith.addi(self.variable, other.variable)
        return Int(variable, self.offset + other.offset, gcd(self.factor, other.factor))

    __radd__ = __add__

    def __sub__(self, term: "Int | Size") -> "Int":
        return self + term * -1

    def __mul__(self, scale: Size) -> "Int":
        if isinstance(scale, Symbolic):
            known = Int.of(scale * self.offset)
            if self.variable is None:
                return known
            product = arith.muli(self.variable, scale.value)
            return Int(product, 0, self.factor * abs(scale.scale)) + known
        if self.variable is None or scale == 0:
            return Int(offset=self.offset * scale)
        variable = self.variable if scale == 1 else arith.muli(self.variable, constant(scale))
        return Int(variable, self.offset * scale, self.factor * abs(scale))

    def __floordiv__(self, by: Size) -> "Int":
        if isinstance(by, Symbolic):
            return Int.of(arith.divui(self.value, by.value))
        if self.variable is None:
            return Int(offset=self.offset // by)
        return self if by == 1 else Int.of(arith.divui(self.value, constant(by)))

    def __mod__(self, by: Size) -> "Int":
        if isinstance(by, Symbolic):
            return Int.of(arith.remui(self.value, by.value))
        if self.factor % by == 0:
            return Int(offset=self.offset % by)
        return Int(arith.remui(self.value, constant(by)), 0, gcd(self.divisor, by))

    def __lt__(self, bound: "Int | Size") -> Condition:
        other = Int.of(bound)
        if self.variable is None and other.variable is None:
            return self.offset < other.offset
        return arith.cmpi(arith.CmpIPredicate.slt, self.value, other.value)

    def __ge__(self, bound: "Int | Size") -> Condition:
        return Int.of(bound) - 1 < self


def as_value(condition: Condition) -> ir.Value:
    if isinstance(condition, bool):
        return constant(int(condition), ir.IntegerType.get_signless(1))
    return condition


def all_of(*conditions: Condition) -> Condition:
    result: Condition = True
    for condition in conditions:
        if condition is False:
            return False
        if condition is not True:
            result = condition if result is True else arith.andi(result, condition)
    return result


def choose(condition: Condition, then: Int, otherwise: Int) -> Int:
    if isinstance(condition, bool):
        return then if condition else otherwise
    chosen = arith.select(condition, then.value, otherwise.value)
    return Int(chosen, 0, gcd(then.divisor, otherwise.divisor) or 1)


def least(a: Int | int, b: Int | int) -> Int:
    a, b = Int.of(a), Int.of(b)
    return choose(a < b, a, b)


def count_before(distance: Int, step: int, size: int) -> Int:
    """How many of `size` elements, `step` apart from zero on, come before `distance`."""
    if distance.variable is None:
        return Int.of(min(max(-(-distance.offset // step), 0), size))
    clamped = arith.minsi(arith.maxsi(distance.value, constant(0)), constant(size * step))
    return (Int.of(clamped) + (step - 1)) // step


def fold_into_source(at: Int, extent: Int, mode: Mode) -> Int:
    """The index that a reflect, replicate or circular pad reads for the source coordinate `at`."""
    if mode == Mode.REFLECT:
        before, after = at * -1, (extent - 1) * 2 - at
    elif mode == Mode.REPLICATE:
        before, after = Int(), extent - 1
    else:
        before, after = at + extent, at - extent
    return choose(at < 0, before, choose(at < extent, at, after))


def unravel(number: Int, extents: Mapping[Key, Size]) -> dict[Key, Int]:
    """Delinearize `number` over `extents`, the last fastest. The first index is not wrapped."""
    indices = {}
    first = next((key for key, extent in extents.items() if extent > 1), None)
    for key, extent in reversed(list(extents.items())):
        indices[key] = number if key == first else number % extent
        number = Int() if key == first else number // extent
    return {key: indices[key] for key in extents}


def ravel(at: Mapping[Key, Int], ranges: Mapping[Key, range]) -> Int:
    """Linearize the iteration `at` of the loops over `ranges`, the last fastest."""
    number = Int()
    for key, span in ranges.items():
        number = number * len(span) + at[key] // span.step
    return number


def loop(
    start: Int | int,
    stop: Int | Size,
    step: int,
    carried: Sequence[ir.Value],
    body: Callable[[Int, list[ir.Value]], Sequence[ir.Value]],
    attributes: Mapping[str, ir.Attribute] | None = None,
) -> list[ir.Value]:
    """An `scf.for` that threads `carried` through `body`. A single iteration makes no loop."""
    start, stop = Int.of(start), Int.of(stop)
    if start.variable is None and stop.variable is None and 0 < stop.offset - start.offset <= step:
        return list(body(start, list(carried)))
    op = scf.ForOp(start.value, stop.value, constant(step), list(carried))
    for name, attribute in (attributes or {}).items():
        op.attributes[name] = attribute
    with ir.InsertionPoint(op.body):
        counter = Int(op.induction_variable, 0, gcd(start.divisor, step))
        scf.yield_(list(body(counter, list(op.inner_iter_args))))
    return list(op.results)


class Span(NamedTuple):
    """A `range` whose ends may be known only when it runs."""

    start: Int
    stop: Int
    step: int


def loop_nest(
    ranges: Mapping[Key, range | Span],
    carried: Sequence[ir.Value],
    body: Callable[[dict[Key, Int], list[ir.Value]], Sequence[ir.Value]],
) -> list[ir.Value]:
    """A loop for each of `ranges`, the first outermost."""
    items = list(ranges.items())

    def level(depth: int, at: dict[Key, Int], values: list[ir.Value]) -> Sequence[ir.Value]:
        if depth == len(items):
            return body(at, values)
        key, span = items[depth]
        return loop(
            span.start,
            span.stop,
            span.step,
            values,
            lambda i, v: level(depth + 1, at | {key: i}, v),
        )

    return list(level(0, {}, list(carried)))


def for_each(ranges: Mapping[Key, range | Span], body: Callable[[dict[Key, Int]], object]) -> None:
    """`loop_nest` with nothing carried."""

    def visit(at: dict[Key, Int], carried: list[ir.Value]) -> list[ir.Value]:
        body(at)
        return carried

    loop_nest(ranges, [], visit)


@contextmanager
def when(condition: Condition) -> Iterator[None]:
    if condition is True:
        yield
        return
    with ir.InsertionPoint(scf.IfOp(as_value(condition)).then_block):
        yield
        scf.yield_([])


def branch(
    condition: Condition,
    kinds: Sequence[ir.Type],
    then: Callable[[], Sequence[ir.Value]],
    otherwise: Callable[[], Sequence[ir.Value]],
) -> list[ir.Value]:
    if isinstance(condition, bool):
        return list(then() if condition else otherwise())
    op = scf.IfOp(condition, list(kinds), has_else=True)
    for block, build in ((op.then_block, then), (op.else_block, otherwise)):
        with ir.InsertionPoint(block):
            scf.yield_(list(build()))
    return list(op.results)


def either(condition: Condition, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
    """`branch` with no results."""

    def run(case: Callable[[], None]) -> list[ir.Value]:
        case()
        return []

    branch(condition, [], lambda: run(then), lambda: run(otherwise))
