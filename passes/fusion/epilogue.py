"""Which elementwise ops after a reduction can run on its sums before they are stored."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import prod

from iree.compiler import ir
from iree.compiler.dialects import linalg

from padc.passes.support import edit, maps, views
from padc.passes.support.views import View

# Kernels take at most so many operands besides the image and the filter.
MAX_SIDES = 8
MAX_OPS = 100  # in one epilogue

HOST = "padc.host"  # on a linalg op: no kernel may take it

STORABLE = ("f8E4M3FN", "f8E5M2", "f16", "bf16", "f32", "f64", "i1", "i8", "i16", "i32", "i64")


@dataclass(frozen=True, eq=False)
class Apply:
    """A scalar body, applied to sums, to side operands, or to the results of other bodies."""

    body: ir.Block | Callable[..., ir.Value]
    arguments: Sequence["Expression | None"]


@dataclass(frozen=True)
class Sums:
    """The result of the reduction."""


# A view is a side operand, in the shape of the reduction's result.
Expression = Sums | View | Apply


@dataclass
class Epilogue:
    """The last `value` of a chain of ops, as an `expression` of the sums.

    `view` says where each cell of `value` lies among the sums.
    """

    value: ir.Value
    view: View
    expression: Expression = field(default_factory=Sums)

    def among_sums(self, other: View) -> View | None:
        """`other`, which has the shape of `value`, in the shape and order of the sums."""
        return other.select(self.view.storage_order()).reshape(self.view.base.type.shape)


def sides_of(expression: Expression) -> list[View]:
    """The side operands of `expression`, each once."""
    found: list[View] = []
    seen: set[Apply] = set()  # A body may be reached on exponentially many paths.

    def visit(part: Expression | None) -> None:
        if isinstance(part, View) and part not in found:
            found.append(part)
        elif isinstance(part, Apply) and part not in seen:
            seen.add(part)
            for argument in part.arguments:
                visit(argument)

    visit(expression)
    return found


def evaluate(expression: Expression, load: Callable[[Sums | View], ir.Value]) -> ir.Value:
    """Emit the arithmetic of `expression`, on the cells that `load` gives."""
    done: dict[Apply, ir.Value] = {}

    def visit(part: Expression) -> ir.Value:
        if not isinstance(part, Apply):
            return load(part)
        if part not in done:
            cells = [each and visit(each) for each in part.arguments]
            done[part] = part.body(*cells) if callable(part.body) else edit.inline(part.body, cells)
        return done[part]

    return visit(expression)


def is_storable(kind: ir.Type) -> bool:
    """Whether kernels read and write elements of this type."""
    return str(edit.element_of(kind)) in STORABLE


def longest_epilogue(sums: ir.Value) -> tuple[Epilogue, list[ir.OpView]]:
    """The longest run of ops on `sums` of which only the last result is used elsewhere."""
    best = Epilogue(sums, View.whole(sums))
    chain, waiting = {sums: best}, set(edit.users(sums))
    block = sums.owner.operation.block
    while waiting and len(chain) < MAX_OPS and all(op.operation.block == block for op in waiting):
        op = next(iter(waiting))
        for other in waiting:
            op = other if other.is_before_in_block(op) else op
        step = extend(chain, op)
        if step is None or len(sides_of(step.expression)) > MAX_SIDES:
            break
        if views.widens(op) and is_contracted(step.value):
            break  # That contraction reads the narrow cells.
        if views.widens(op) and step.value.type.element_type.width == 32 and is_reduced(step.value):
            break  # So does a reduction, and so can the other users.
        if meets_later_contraction(op, chain, sums.owner):
            break  # That one's kernel takes `op`, when the layout of this result is settled.
        waiting.remove(op)
        if not waiting and is_storable(step.value.type):
            best = step
        chain[step.value] = step
        waiting.update(edit.users(step.value))
    values = list(chain)
    return best, [value.owner for value in values[: values.index(best.value) + 1]]


def meets_later_contraction(op: ir.OpView, chain: Container[ir.Value], root: ir.OpView) -> bool:
    """Whether an operand of `op` from outside `chain` comes from a contraction after `root`."""
    pending, seen = [op], set()
    while pending:
        for value in pending.pop().operands:
            source = value.owner
            if value in chain or value in seen or isinstance(source, ir.Block):
                continue
            seen.add(value)
            if source.operation.block == root.operation.block and root.is_before_in_block(source):
                if maps.LOOPS in source.attributes:
                    return True
                pending.append(source)
    return False


def is_contracted(value: ir.Value) -> bool:
    """Whether contractions alone use `value`, or views of it."""
    return all(
        maps.LOOPS in op.attributes
        or (edit.same(views.viewed(op, padded=True), value) and is_contracted(op.results[0]))
        for op in edit.users(value)
    )


def is_reduced(value: ir.Value) -> bool:
    """Whether a reduction that is no contraction uses `value`, or a view of it."""
    return any(
        is_reduced(op.results[0])
        if edit.same(views.viewed(op), value)
        else isinstance(op, linalg.GenericOp)
        and maps.LOOPS not in op.attributes
        and "reduction" in str(op.iterator_types)
        for op in edit.users(value)
    )


def extend(chain: dict[ir.Value, Epilogue], op: ir.OpView) -> Epilogue | None:
    """The result of `op` as an expression of the sums, if it is one."""
    if len(op.results) != 1 or not views.is_static(op.results[0]):
        return None
    source = views.viewed(op)
    if source is not None and source in chain:
        view = views.apply(op, chain[source].view)
        whole = view and prod(view.shape) == prod(source.type.shape)
        return Epilogue(op.results[0], view, chain[source].expression) if view and whole else None
    structured = elementwise(op)
    if structured is None:
        return None
    # Operands that come from the sums must all meet the same cell of them.
    placed = [
        in_result_shape(structured, chain[value].view, axes)
        for value, axes in used_operands(structured)
        if value in chain
    ]
    if not placed or placed[0] is None or any(not axis.stride for axis in stored(placed[0])):
        return None
    if any(view is None or stored(view) != stored(placed[0]) for view in placed):
        return None
    expression = apply_body(structured, chain, Epilogue(op.results[0], placed[0]).among_sums)
    return Epilogue(op.results[0], placed[0], expression) if expression else None


def stored(view: View) -> list[views.Axis]:
    return [axis for axis in view.axes if axis.extent > 1]


def elementwise(op: ir.OpView | ir.Block) -> maps.Structured | None:
    structured = maps.Structured.match(op)
    if structured is None or not structured.is_elementwise or len(op.results) != 1:
        return None
    shaped = [value for value in op.operands if isinstance(value.type, ir.ShapedType)]
    simple = edit.is_scalar_code(structured.body) and all(map(views.is_static, shaped))
    return structured if simple and HOST not in op.attributes else None


def used_operands(op: maps.Structured) -> list[maps.Access]:
    pairs = zip([*op.inputs, op.output], op.body.arguments)
    return [access for access, argument in pairs if edit.has_uses(argument)]


def in_result_shape(op: maps.Structured, view: View, axes: Sequence[maps.Terms]) -> View | None:
    by_loop = view.through(axes, op.extents)
    order = [op.loops.index(loop) for loop in maps.loops_in(op.output[1])]
    return by_loop and by_loop.select(order).reshape(op.output[0].type.shape)


# Brings a view of some value into the shape and order of the sums.
Placement = Callable[[View], View | None]


def apply_body(
    op: maps.Structured, chain: dict[ir.Value, Epilogue], place: Placement
) -> Apply | None:
    """The body of `op` on its operands. `place` takes a view of its result."""
    arguments: list[Expression | None] = []
    for (value, axes), argument in zip([*op.inputs, op.output], op.body.arguments):
        if not edit.has_uses(argument):
            arguments.append(None)
        elif value in chain:
            arguments.append(chain[value].expression)
        elif side := side_operand(value, then(partial(in_result_shape, op, axes=axes), place)):
            arguments.append(side)
        else:
            return None
    return Apply(op.body, arguments)


def then(first: Placement, second: Placement) -> Placement:
    return lambda view: (placed := first(view)) and second(placed)


def side_operand(value: ir.Value, place: Placement) -> Expression | None:
    """An operand that does not come from the sums. A cast or a fill in front is taken along."""
    op, found = value.owner, None
    if (source := views.viewed(op)) is not None:
        found = side_operand(source, then(partial(views.apply, op), place))
    elif (
        (cast := elementwise(op)) and len(cast.body.operations) <= 2 and reads_only_parameters(cast)
    ):
        found = apply_body(cast, {}, place)
    return found or (place(View.whole(value)) if is_storable(value.type) else None)


def reads_only_parameters(op: maps.Structured) -> bool:
    """Whether `op` reads one constant or argument at most, so that no kernel ends in it."""
    bases = [views.views_of(value)[0].base for value, _ in used_operands(op)]
    return len(bases) <= 1 and all(
        edit.is_constant(base) or isinstance(base.owner, ir.Block) for base in bases
    )
