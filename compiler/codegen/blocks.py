"""The tile product and the epilogue on a block of accumulators that is held in vector registers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from iree.compiler import ir
from iree.compiler.dialects import arith, math, vector

from padc.codegen import lookups, spread_images
from padc.codegen.windows import Operand
from padc.dialects.kernel import LookupOp
from padc.passes.support import edit, index, maps
from padc.passes.support.index import Int, Span
from padc.passes.support.kernel import fused_factors, is_reduction
from padc.passes.support.tiling import Tiling

At = Mapping[str, Int]


@dataclass(frozen=True)
class Generic:
    """A tile product or an epilogue, with the memory that its operands stand for."""

    op: maps.Structured
    inputs: Sequence[Operand | None]  # None for one that is not in memory
    output: Operand | None
    further_outputs: Sequence[Operand | None] = ()


def block_steps(loops: Sequence[str], tiling: Tiling) -> dict[str, int]:
    return {loop: tiling.block.get(loop, 1) for loop in loops}


def block_vectors(loops: Sequence[str], tiling: Tiling) -> list[dict[str, Int]]:
    """Where each vector of a register block starts, within the block."""
    spans = [
        range(0, size, tiling.width if loop == tiling.lanes else 1)
        for loop, size in block_steps(loops, tiling).items()
    ]
    return [dict(zip(loops, map(Int.of, element))) for element in product(*spans)]


def accumulator_width(tiling: Tiling) -> int:
    """The lanes of each accumulator. Lanes along a reduction are added up at the end."""
    return 1 if is_reduction(tiling.lanes) else tiling.width


def accumulate(
    generic: Generic,
    tiling: Tiling,
    origin: At,
    accumulators: Sequence[ir.Value],
    taps: Mapping[str, Span] | None = None,
    each_step: Callable[[At], None] | None = None,
    instruction: Callable[..., ir.Value] | None = None,
) -> list[ir.Value]:
    """Run the whole reduction of a tile product for the register block at `origin`.

    A loop that `taps` names takes only those trips. An `instruction` does what the product's body
    does, on vectors.
    """
    op, lanes, width = generic.op, tiling.lanes, tiling.width
    reduced = [loop for loop in op.loops if is_reduction(loop)]
    vectors = block_vectors([loop for loop in op.loops if loop not in reduced], tiling)
    ordered, features = list(enumerate(vectors)), {place.get("k") for place in vectors}
    if len(features) ** 2 > len(vectors):  # The factors that are fewer stay in registers.
        ordered.sort(key=lambda pair: pair[1]["k"].offset)
    updates = [(n, place | step) for step in block_vectors(reduced, tiling) for n, place in ordered]
    image = op.inputs[0][1]
    if lanes not in ("k", "c") and "k" not in op.loops:
        # Taps and pixels meet the same elements. Taking each once keeps few values alive.
        updates.sort(key=lambda update: [maps.evaluate(terms, update[1]).offset for terms in image])
    operands = [operand and operand.shifted(origin) for operand in generic.inputs]
    update = instruction or (math.fma if fused_factors(op) else None)

    def step(at: At, carried: list[ir.Value]) -> list[ir.Value]:
        if each_step:
            each_step(at)
        here = [operand and operand.shifted(at) for operand in operands]
        loaded: dict[tuple[int, ...], ir.Value] = {}

        def load(number: int, place: At) -> ir.Value | None:
            operand = here[number]
            if operand is None:
                return None
            key = number, *(i.offset for i in operand.coordinates(place))
            if key not in loaded:
                factor = widen(op, number, operand.load(place, lanes, width))
                loaded[key] = edit.splat(factor, width)
            return loaded[key]

        is_needed = spread_images.meets_element(op, lanes, {**origin, **at})
        for number, place in (each for each in updates if is_needed(each[1])):
            terms = [load(0, place), load(1, place), carried[number]]
            carried[number] = update(*terms) if update else edit.inline(op.body, terms)
        return carried

    whole = {r: range(0, op.extents[r], size) for r, size in block_steps(reduced, tiling).items()}
    ranges: dict[str, range | Span] = {**whole, **(taps or {})}
    ranges |= spread_images.stepping(op, tiling.block, origin, ranges)
    if width == accumulator_width(tiling):
        return index.loop_nest(ranges, accumulators, step)
    partial = index.loop_nest(
        ranges, [edit.splat(edit.zero(s.type), width) for s in accumulators], step
    )
    return [add_lanes(lanes, total) for lanes, total in zip(partial, accumulators)]


def widen(op: maps.Structured, number: int, element: ir.Value) -> ir.Value:
    """A loaded element as the product takes it. A factor is widened once for all its uses."""
    factors = fused_factors(op)
    return edit.inline(op.body, [element, element], factors[number]) if factors else element


def add_lanes(lanes: ir.Value, total: ir.Value) -> ir.Value:
    order = arith.FastMathFlags.reassoc
    return vector.reduction(total.type, vector.CombiningKind.ADD, lanes, acc=total, fastmath=order)


def load_inputs(epilogue: Generic, at: At, loop: str, width: int) -> list[ir.Value]:
    return [operand.load(at, loop, width) for operand in epilogue.inputs[1:] if operand]


def finish(
    epilogue: Generic,
    accumulators: ir.Value,
    inputs: Sequence[ir.Value],
    at: At,
    loop: str,
    width: int,
) -> None:
    """Apply the epilogue to a vector of accumulators along `loop`, and store each result."""

    def copy(op: ir.OpView, operands: Sequence[ir.Value]) -> ir.OpView:
        source = epilogue.inputs[op.input_number] if isinstance(op, LookupOp) else None
        if source is None:
            return edit.copy_op(op, operands)
        return lookups.load(source, operands[1:], at, loop, width).owner

    results = edit.inline_all(epilogue.op.body, [accumulators, *inputs], copy=copy)
    for output, result in zip([epilogue.output, *epilogue.further_outputs], results):
        assert output
        output.store(result, at, loop, width)


def shifted(generic: Generic, at: At) -> Generic:
    def shift(operands: Sequence[Operand | None]) -> list[Operand | None]:
        return [operand and operand.shifted(at) for operand in operands]

    inputs, (output, *further) = map(
        shift, (generic.inputs, [generic.output, *generic.further_outputs])
    )
    return Generic(generic.op, inputs, output, further)


def apply_transform(
    body: ir.Block, operands: Sequence[Operand], at: At, loop: str, width: int
) -> None:
    """Run a transform on one vector along `loop`. The last of its operands are its outputs."""
    *ops, terminator = body.operations
    values = {
        argument: operand.load(at, loop, width)
        for argument, operand in zip(body.arguments, operands)
        if edit.has_uses(argument)
    }

    def value_of(value: ir.Value) -> ir.Value:
        return values[value] if value in values else value.owner.clone().result  # a constant

    for op in ops:
        values[op.result] = edit.copy_op(op, list(map(value_of, op.operands))).results[0]
    for result, output in zip(terminator.operands, operands[-len(terminator.operands) :]):
        output.store(value_of(result), at, loop, width)
