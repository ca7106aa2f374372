"""Run-time checks of what MLIR's verifier checks only where sizes are static.

IREE takes it on trust that dynamic sizes agree, and reads or writes past a buffer if they do not.

                                      %same = arith.cmpi eq, dim(%a, 1), dim(%b, 0)
%c = linalg.matmul ins(%a, %b)   ->   cf.assert %same, "'linalg.matmul' ... needs ..."
                                      %c = linalg.matmul ins(%a, %b)
"""

import functools
from collections.abc import Iterator, Sequence

from iree.compiler import ir
from iree.compiler.dialects import affine, arith, cf, func, linalg, tensor

from padc.dialects import dma
from padc.dialects.diagnostics import source_line
from padc.errors import Error
from padc.frontends.mlir import entry
from padc.frontends.safety import input_checks
from padc.passes.support import edit, index
from padc.passes.support.index import Condition, Int
from padc.passes.support.maps import evaluate, read_terms

# Conditions, each with what the op needs in words.
Needs = Iterator[tuple[Condition, str]]


def add_checks(module: ir.Module) -> None:
    """A check that fails whatever the inputs is an error now."""
    for op in edit.find(module.operation, ir.OpView, host_only=True):
        if (is_dynamic(op) or is_indexed(op)) and not edit.in_scalar_code(op):
            place = source_line(op.location)
            who = op.operation.name + ("" if place == "<unknown>" else f" at {place}")
            with ir.InsertionPoint(op), op.location:
                for condition, need in needs(op):
                    if condition is not True:
                        cf.assert_(index.as_value(condition), f"{who} needs {need}")
    if edit.find(module.operation, cf.AssertOp):
        edit.run_upstream(module.operation, "canonicalize,cse")
        for op in entry.choose(module).regions[0].blocks[0]:
            if isinstance(op, cf.AssertOp) and edit.is_zero(op.arg):
                raise Error(f"the sizes disagree: {op.msg.value}")
        input_checks.hoist(entry.choose(module))


def is_dynamic(op: ir.OpView) -> bool:
    kinds = [value.type for value in [*op.operands, *op.results]]
    return any(isinstance(k, ir.RankedTensorType) and not k.has_static_shape for k in kinds)


def is_indexed(op: ir.OpView) -> bool:
    """Whether `op` takes an index, outside any loop: a check would hide a recurrence."""
    takes_index = any(isinstance(value.type, ir.IndexType) for value in op.operands)
    return takes_index and isinstance(op.operation.parent.opview, func.FuncOp)


def needs(op: ir.OpView) -> Needs:
    match op:
        case tensor.EmptyOp() | tensor.SplatOp() | tensor.GenerateOp():
            for size in filter(lambda x: isinstance(x.type, ir.IndexType), op.operands):
                yield Int.of(size) >= 0, "sizes that are not negative"
        case tensor.CastOp() if is_ranked(op.source) and is_ranked(op.result):
            for axis, size in enumerate(op.result.type.shape):
                if size >= 0:
                    yield equal(extent(op.source, axis), Int(offset=size)), f"a {op.result.type}"
        case tensor.ConcatOp():
            yield from same_shapes(op.operands, but=op.dim.value)
        case tensor.ExpandShapeOp():
            sizes = indices(op.static_output_shape, op.output_shape)
            for axis, group in enumerate(op.reassociation):
                elements = product([sizes[part.value] for part in group])
                yield equal(extent(op.src, axis), elements), f"a size that splits on axis {axis}"
        case tensor.ReshapeOp() if is_ranked(op.source) and is_ranked(op.result):
            axes = map(index.constant, range(op.result.type.rank))
            sizes = [Int.of(tensor.extract(op.shape, [axis])) for axis in axes]
            yield equal(product(shape(op.source)), product(sizes)), "as many elements as its shape"
        case tensor.ExtractOp() | tensor.InsertOp():
            whole = op.tensor if isinstance(op, tensor.ExtractOp) else op.dest
            for axis, at in enumerate(op.indices):
                yield within(Int.of(at), extent(whole, axis)), f"an index within axis {axis}"
        case tensor.ExtractSliceOp():
            yield from slice_needs(op, op.source)
        case tensor.InsertSliceOp():
            yield from slice_needs(op, op.dest)
            sizes = indices(op.static_sizes, op.sizes)
            if op.source.type.rank < len(sizes):
                yield equal(product(shape(op.source)), product(sizes)), "a source of its sizes"
            else:
                for given, size in zip(shape(op.source), sizes):
                    yield equal(given, size), "a source of its sizes"
        case tensor.PadOp():
            for amount in [*op.low, *op.high]:
                yield Int.of(amount) >= 0, "dynamic amounts that are not negative"
        case dma.PadOp():
            yield from pad_needs(op)
        case linalg.SoftmaxOp():
            yield from same_shapes(op.operands)
        case _ if (maps := linalg.get_indexing_maps(op)) is not None:
            yield from loop_needs(op, [attribute.value for attribute in maps])
        case _ if op.operation.name.startswith(("arith.", "math.")):
            yield from same_shapes(list(filter(is_ranked, op.operands)))


def same_shapes(operands: Sequence[ir.Value], but: int | None = None) -> Needs:
    for other in list(operands)[1:]:
        for axis in range(other.type.rank):
            if axis != but:
                sizes = extent(operands[0], axis), extent(other, axis)
                yield equal(*sizes), f"operands of one size on axis {axis}"


def slice_needs(op: ir.OpView, whole: ir.Value) -> Needs:
    offsets, sizes = indices(op.static_offsets, op.offsets), indices(op.static_sizes, op.sizes)
    strides = indices(op.static_strides, op.strides)
    for axis, (first, size, stride) in enumerate(zip(offsets, sizes, strides)):
        last, end = first + product([size - 1, stride]), extent(whole, axis)
        inside = index.all_of(size >= 0, within(first, end), within(last, end))
        yield any_of(equal(size, Int()), inside), f"a slice within axis {axis}"


def pad_needs(op: dma.PadOp) -> Needs:
    padding = op.padding
    for axis, size in enumerate(shape(op.source)):
        amounts = Int.of(padding.low[axis]), Int.of(padding.high[axis])
        added, gap = amounts[0] + amounts[1], padding.interior_of(axis)
        fits = size + (size - 1) * gap + added >= 0
        yield any_of(added >= 0, fits) if gap else fits, f"more elements to crop on axis {axis}"
        for amount in amounts:
            least = {dma.Mode.REFLECT: amount + 1, dma.Mode.CIRCULAR: amount}.get(op.mode, 1)
            if op.mode.reads_source:
                enough = any_of(amount < 1, size >= least)
                yield enough, f"more elements to pad from on axis {axis}"


def loop_needs(op: ir.OpView, maps: Sequence[ir.AffineMap]) -> Needs:
    """A loop has one extent in all the operands, and a window stays within its axis."""
    loops: dict[int, tuple[Int, str]] = {}
    windows = []
    for number, (operand, indexing) in enumerate(zip(op.operands, maps)):
        for axis, expression in enumerate(indexing.results):
            size, name = extent(operand, axis), f"axis {axis} of operand {number}"
            if not isinstance(expression, ir.AffineDimExpr):
                windows.append((expression, size, name))
            elif expression.position in loops:
                first, other = loops[expression.position]
                yield equal(size, first), f"{other} and {name} to have one size"
            else:
                loops[expression.position] = size, name
    extents = [loops[loop][0] for loop in sorted(loops)]
    for expression, size, name in windows:
        ends = [n - 1 for n in extents], [Int()] * len(extents)
        inside = index.all_of(*(within(coordinate(expression, at), size) for at in ends))
        yield any_of(inside, *(n < 1 for n in extents)), f"more elements on {name}"


def coordinate(expression: ir.AffineExpr, at: Sequence[Int]) -> Int:
    if (terms := read_terms(expression, range(len(at)))) is not None:
        return evaluate(terms, dict(enumerate(at)))
    return Int.of(affine.apply(ir.AffineMap.get(len(at), 0, [expression]), [i.value for i in at]))


def is_ranked(value: ir.Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def extent(value: ir.Value, axis: int) -> Int:
    """From the operands of the ops that canonicalize does not see through.

    A check then needs only the sizes of the inputs, and reads no tensor that could be fused away.
    """
    if (size := value.type.shape[axis]) >= 0:
        return Int.of(size)
    match op := value.owner:
        case tensor.PadOp():
            low, high = indices(op.static_low, op.low), indices(op.static_high, op.high)
            return extent(op.source, axis) + low[axis] + high[axis]
        case dma.PadOp():
            own, padding = extent(op.source, axis), op.padding
            gaps = Int.of(arith.maxsi((own - 1).value, index.constant(0)))
            amounts = Int.of(padding.low[axis]) + Int.of(padding.high[axis]) + padding.tail_of(axis)
            return own + gaps * padding.interior_of(axis) + amounts
        case tensor.CollapseShapeOp():
            return product([extent(op.src, part.value) for part in op.reassociation[axis]])
        case tensor.ExpandShapeOp():
            return indices(op.static_output_shape, op.output_shape)[axis]
        case tensor.ConcatOp():
            parts = op.inputs if axis == op.dim.value else [op.inputs[0]]
            return sum((extent(part, axis) for part in parts), Int())
    return Int.of(tensor.dim(value, index.constant(axis)))


def shape(value: ir.Value) -> list[Int]:
    return [extent(value, axis) for axis in range(value.type.rank)]


def indices(static: Sequence[int], dynamic: Sequence[ir.Value]) -> list[Int]:
    return [Int.of(number) for number in edit.mixed(static, dynamic)]


def product(factors: Sequence[Int]) -> Int:
    return Int.of(functools.reduce(arith.muli, [n.value for n in factors], index.constant(1)))


def equal(first: Int, second: Int) -> Condition:
    if first.variable is None and second.variable is None:
        return first.offset == second.offset
    return arith.cmpi(arith.CmpIPredicate.eq, first.value, second.value)


def within(at: Int, size: Int) -> Condition:
    return index.all_of(at >= 0, at < size)


def any_of(*conditions: Condition) -> Condition:
    if any(condition is True for condition in conditions):
        return True
    return functools.reduce(arith.ori, map(index.as_value, conditions))
