"""The function that a kernel starts out as: a pad, a reduction and an epilogue, on tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from iree.compiler import ir
from iree.compiler.dialects import arith, flow, func, linalg, tensor

from padc.dialects import dma
from padc.dialects.kernel import ComputeOp, Loop, Role, YieldOp
from padc.passes.fusion.expression import Accumulator, Expression, evaluate, operands_of
from padc.passes.fusion.layout import Argument, Problem
from padc.passes.support import constants, edit, maps, pads, views
from padc.passes.support.kernel import CONSTANT, KERNEL, REDUCE, is_reduction
from padc.passes.support.maps import Structured


@dataclass(frozen=True)
class Blueprint:
    """What a kernel computes. With no `reduction`, each sum is one cell of the image."""

    kind: str
    problem: Problem
    reduction: Structured | None
    expression: Expression
    element: ir.Type  # of the result
    known: ir.Value | None = None  # a constant that every sum equals, which saves reading it

    @property
    def takes_fill(self) -> bool:
        fill = self.problem.image.fill
        return fill is not None and not edit.is_constant(fill)

    def build_operands(self) -> list[ir.Value]:
        """The kernel's arguments, in host code."""
        operands = [(argument.base, argument.shape) for argument in self.problem.inputs]
        operands += [(self.problem.image.fill, [])] * self.takes_fill
        return [views.build_reshape(to_stored(value), shape) for value, shape in operands]

    def build_function(self, operands: Sequence[ir.Value]) -> func.FuncOp:
        result = ir.RankedTensorType.get(self.problem.output.shape, stored_type(self.element))
        function = func.FuncOp("kernel", ([value.type for value in operands], [result]), ip=False)
        function.attributes[KERNEL] = ir.StringAttr.get(self.kind)
        weights = self.problem.filter
        if weights and self.kind != REDUCE and constants.is_constant(weights.base):
            function.attributes[CONSTANT] = ir.UnitAttr.get()
        loops = [Loop(name, Role.of(name), n) for name, n in self.problem.extents.items()]
        with ir.InsertionPoint(function.add_entry_block()):
            compute = ComputeOp([result], loops)
            func.return_(list(compute.results))
        with ir.InsertionPoint(compute.body):
            image, *rest = function.arguments
            fill = tensor.extract(rest.pop(), []) if self.takes_fill else self.constant_fill(image)
            image = pads.build_pad(image, replace(self.problem.image.padding, fill=fill))
            sums = self.reduce(image, rest.pop(0) if self.problem.filter else None)
            YieldOp([self.finish(sums, rest, result)])
        return function

    def constant_fill(self, image: ir.Value) -> ir.Value | None:
        fill = self.problem.image.fill
        if fill is None and self.problem.image.mode == dma.Mode.CONSTANT:
            return edit.zero(image.type.element_type)
        if edit.is_zero(fill):  # It may be of a wider type, if the pad came after a cast.
            return edit.zero(image.type.element_type)
        if fill is not None and fill.type != image.type.element_type:
            return arith.constant(image.type.element_type, 1)  # true, as it is stored
        return None if fill is None else fill.owner.clone().result

    def reduce(self, image: ir.Value, weights: ir.Value | None) -> maps.Access:
        problem, reduction, extents = self.problem, self.reduction, self.problem.extents
        kept = [loop for loop in extents if not is_reduction(loop)]
        if problem.filter:
            second = weights, problem.filter.axes
        else:  # As in linalg's poolings, an operand that is never read gives the taps' extents.
            taps = [loop for loop in extents if is_reduction(loop)]
            shape = [extents[tap] for tap in taps]
            second = tensor.empty(shape, ir.F32Type.get()), maps.identity(taps)
        start = edit.constant_fill(reduction.output[0]) if reduction else None
        initial = (
            edit.zero(image.type.element_type) if start is None else start.owner.clone().result
        )
        sums = linalg.fill(initial, outs=[tensor.empty([extents[n] for n in kept], initial.type)])

        def body(*cells: ir.Value) -> ir.Value:
            return edit.inline(reduction.body, cells, copy=copy_widening) if reduction else cells[0]

        axes = maps.identity(kept)
        op = maps.generic(list(extents), [(image, problem.image.axes), second], (sums, axes), body)
        return op.result, axes

    def finish(self, sums: maps.Access, sides: Sequence[ir.Value], result: ir.Type) -> ir.Value:
        problem, leaves = self.problem, operands_of(self.expression)

        def loaded(cell: ir.Value, argument: Argument) -> ir.Value:
            return recast(cell, edit.element_of(argument.base.type))

        def body(total: ir.Value, *cells: ir.Value) -> ir.Value:
            def load(leaf: Accumulator | views.View) -> ir.Value:
                if isinstance(leaf, views.View):
                    return loaded(
                        cells[leaves.index(leaf)], problem.epilogue_inputs[leaves.index(leaf)]
                    )
                if self.known is not None:
                    return self.known.owner.clone().result
                return total if self.reduction else loaded(total, problem.image)

            return to_stored(evaluate(self.expression, load))

        inputs = [
            sums,
            *((padded(x, side), side.axes) for x, side in zip(sides, problem.epilogue_inputs)),
        ]
        output = tensor.empty(result.shape, result.element_type), problem.output.axes
        return maps.generic(maps.loops_in(sums[1]), inputs, output, body).result


def padded(value: ir.Value, side: Argument) -> ir.Value:
    """A side operand is padded only with zeros."""
    if not any(axis.is_padded for axis in side.stored):
        return value
    return pads.build_pad(value, replace(side.padding, fill=edit.zero(value.type.element_type)))


def copy_widening(op: ir.OpView, operands: Sequence[ir.Value]) -> ir.OpView:
    """Clone `op` onto `operands`, which may be narrower floats than its own."""
    if not isinstance(op, arith.ExtFOp):
        operands = [
            new if new.type == old.type else arith.extf(old.type, new)
            for new, old in zip(operands, op.operands)
        ]
    return edit.copy_op(op, operands)


def stored_type(element: ir.Type) -> ir.Type:
    """What a kernel sees in memory: a bool is a byte there."""
    return ir.IntegerType.get_signless(8) if str(element) == "i1" else element


def to_stored(value: ir.Value) -> ir.Value:
    return recast(value, stored_type(edit.element_of(value.type)))


def recast(value: ir.Value, element: ir.Type) -> ir.Value:
    """Convert a scalar to or from its stored type. A tensor keeps its bytes."""
    if edit.element_of(value.type) == element:
        return value
    if isinstance(value.type, ir.ShapedType):
        kind = ir.RankedTensorType.get(value.type.shape, element)
        return flow.TensorBitCastOp(kind, value, [], []).result
    return (arith.extui if value.type.width < element.width else arith.trunci)(element, value)
