"""The function that a kernel starts out as: a prologue, a pad, a reduction and an epilogue."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from iree.compiler import ir
from iree.compiler.dialects import arith, flow, func, linalg, tensor

from padc.dialects import dma
from padc.dialects.kernel import ComputeOp, Loop, ReverseOp, Role, YieldOp
from padc.passes.fusion.expression import Accumulator, Expression, evaluate, operands_of
from padc.passes.fusion.layout import Argument, Problem
from padc.passes.support import constants, edit, factor_sums, maps, pads, shapes, views
from padc.passes.support.kernel import CONSTANT, KERNEL, is_reduction
from padc.passes.support.maps import Structured
from padc.passes.support.shapes import shape_of
from padc.passes.support.symbolic import Size, Symbolic, fixed, is_open, open_among


@dataclass(frozen=True)
class Blueprint:
    """What a kernel computes. With no `reduction`, the accumulator is an element of the image."""

    kind: str
    problem: Problem
    prologue: ir.Block | None  # It takes the image, and then the problem's prologue inputs.
    reduction: Structured | None
    epilogues: Sequence[Expression]  # one for each output
    element: ir.Type  # of every output
    constant: ir.Value | None = None  # The accumulator equals this, so the image is not read.
    summed: int | None = None  # the number of the factor whose sums are a last result

    @property
    def takes_fill(self) -> bool:
        fill = self.problem.image.fill
        return fill is not None and not edit.is_constant(fill)

    @property
    def open_axes(self) -> list[Symbolic]:
        """The size of each `?` in the kernel's type."""
        arguments = [*self.problem.inputs, *self.problem.outputs]
        return open_among(size for argument in arguments for size in argument.shape)

    @property
    def sizes(self) -> list[Symbolic]:
        """The open sizes, which are the kernel's first arguments."""
        return list(dict.fromkeys([*open_among(self.problem.extents.values()), *self.open_axes]))

    @property
    def result_shapes(self) -> list[list[Size]]:
        problem, sizes = self.problem, [output.shape for output in self.problem.outputs]
        if self.summed is None:
            return sizes
        factor = problem.inputs[self.summed]
        return [*sizes, [problem.extents[n] for n in factor_sums.kept_loops(factor.axes)]]

    def build_operands(self) -> list[ir.Value]:
        """The kernel's tensors, in host code."""
        operands = [(argument.base, argument.shape) for argument in self.problem.inputs]
        operands += [(self.problem.image.fill, [])] * self.takes_fill
        return [views.build_reshape(to_stored(value), shape) for value, shape in operands]

    def build_function(self, operands: Sequence[ir.Value]) -> func.FuncOp:
        problem, element = self.problem, stored_type(self.element)
        elements = [*[element] * len(problem.outputs), ir.F32Type.get()]
        results = list(map(shapes.tensor_type, self.result_shapes, elements))
        sizes, kinds = self.sizes, [value.type for value in operands]
        function = new_kernel(self.kind, sizes, self.open_axes, kinds, results)
        if problem.filter and constants.is_constant(problem.filter.base):
            function.attributes[CONSTANT] = ir.UnitAttr.get()
        arguments = list(function.entry_block.arguments)
        own: dict[Size, Size] = dict(zip(sizes, map(shapes.read, arguments)))
        extents = {loop: own.get(n, n) for loop, n in problem.extents.items()}
        loops = [
            Loop(loop, Role.of(loop), None if is_open(n) else fixed(n))
            for loop, n in extents.items()
        ]
        with ir.InsertionPoint(function.entry_block):
            compute = ComputeOp(results, loops, shapes.dynamic(list(extents.values())))
            func.return_(list(compute.results))
        with ir.InsertionPoint(compute.body):
            image, *rest = arguments[len(sizes) :]
            image = self.build_prologue(image, [rest.pop(0) for _ in problem.prologue_inputs])
            fill = tensor.extract(rest.pop(), []) if self.takes_fill else self.constant_fill(image)
            image = pads.build_pad(image, replace(problem.image.padding, fill=fill))
            weights = in_tap_order(rest.pop(0), problem.filter) if problem.filter else None
            accumulator = self.build_reduction(image, weights, extents)
            factors = Structured.read(accumulator[0].owner).inputs
            summed = [] if self.summed is None else [factors[self.summed]]
            sums = [factor_sums.build(factor, extents, is_named=True) for factor in summed]
            YieldOp([*self.build_epilogue(accumulator, rest, extents), *sums])
        return function

    def build_prologue(self, image: ir.Value, inputs: Sequence[ir.Value]) -> ir.Value:
        if self.prologue is None:
            return image
        axes = [argument.axes for argument in self.problem.prologue_inputs]
        return build_map(
            [(image, self.problem.image.axes), *zip(inputs, axes)],
            edit.yielded(self.prologue).type,
            lambda *elements: edit.inline(self.prologue, elements),
        )

    def constant_fill(self, image: ir.Value) -> ir.Value | None:
        fill = self.problem.image.fill
        if fill is None and self.problem.image.mode == dma.Mode.CONSTANT:
            return edit.zero(image.type.element_type)
        if edit.is_zero(fill):  # It may be of a wider type, if the pad came after a cast.
            return edit.zero(image.type.element_type)
        if fill is not None and fill.type != image.type.element_type:
            return arith.constant(image.type.element_type, 1)  # true, as it is stored
        return None if fill is None else fill.owner.clone().result

    def build_reduction(
        self, image: ir.Value, weights: ir.Value | None, extents: Mapping[str, Size]
    ) -> maps.Access:
        problem, reduction = self.problem, self.reduction
        kept = [loop for loop in extents if not is_reduction(loop)]
        if problem.filter:
            second = weights, problem.filter.axes
        else:
            second = unread_window({n: extents[n] for n in extents if is_reduction(n)})
        start = edit.constant_fill(reduction.output[0]) if reduction else None
        initial = (
            edit.zero(image.type.element_type) if start is None else start.owner.clone().result
        )
        empty = shapes.empty([extents[loop] for loop in kept], initial.type)
        output = linalg.fill(initial, outs=[empty]), maps.identity(kept)

        def body(*elements: ir.Value) -> ir.Value:
            if reduction is None:
                return elements[0]
            return edit.inline(reduction.body, elements, copy=copy_widening)

        op = maps.generic(list(extents), [(image, problem.image.axes), second], output, body)
        return op.result, output[1]

    def build_epilogue(
        self, accumulator: maps.Access, inputs: Sequence[ir.Value], extents: Mapping[str, Size]
    ) -> list[ir.Value]:
        problem, leaves = self.problem, operands_of(*self.epilogues)

        def loaded(element: ir.Value, argument: Argument) -> ir.Value:
            return recast(element, edit.element_of(argument.base.type))

        def body(total: ir.Value, *elements: ir.Value) -> list[ir.Value]:
            def load(leaf: Accumulator | views.View) -> ir.Value:
                if isinstance(leaf, views.View):
                    number = leaves.index(leaf)
                    return loaded(elements[number], problem.epilogue_inputs[number])
                if self.constant is not None:
                    return self.constant.owner.clone().result
                return total if self.reduction else loaded(total, problem.image)

            return list(map(to_stored, evaluate(self.epilogues, load)))

        reads = [accumulator, *map(zero_padded, inputs, problem.epilogue_inputs)]
        element = stored_type(self.element)
        outputs = [
            (shapes.empty([maps.span(terms, extents) for terms in each.axes], element), each.axes)
            for each in problem.outputs
        ]
        loops = maps.loops_in(accumulator[1])
        return list(maps.generic_with_outputs(loops, reads, outputs, body).results)


def new_kernel(
    kind: str,
    sizes: list[Symbolic],
    open_axes: Sequence[Symbolic],
    inputs: Sequence[ir.Type],
    results: Sequence[ir.Type],
) -> func.FuncOp:
    """An empty kernel that takes `sizes` and then `inputs`. `open_axes` are those of each `?`."""
    arguments = [*[ir.IndexType.get()] * len(sizes), *inputs]
    function = func.FuncOp("kernel", (arguments, list(results)), ip=False)
    function.attributes[KERNEL] = ir.StringAttr.get(kind)
    if sizes:
        numbers, likely = map(sizes.index, open_axes), map(shapes.likely, sizes)
        function.attributes[shapes.SIZES] = ir.DenseI64ArrayAttr.get(list(numbers))
        function.attributes[shapes.LIKELY] = ir.DenseI64ArrayAttr.get(list(likely))
    function.add_entry_block()
    return function


def build_map(
    inputs: Sequence[maps.Access], element: ir.Type, body: Callable[..., ir.Value]
) -> ir.Value:
    """An elementwise op in the shape of its first input, along some of whose axes the rest lie."""
    first, first_axes = inputs[0]
    number = {loop: axis for axis, terms in enumerate(first_axes) for loop in terms}
    reads = [(x, [{number[loop]: 1 for loop in terms} for terms in axes]) for x, axes in inputs]
    loops = range(len(first_axes))
    output = shapes.empty(shape_of(first), element), maps.identity(loops)
    return maps.generic(loops, reads, output, body).result


def in_tap_order(weights: ir.Value, argument: Argument) -> ir.Value:
    axes = [list(argument.axes).index({tap: 1}) for tap in argument.reversed_taps]
    return ReverseOp(weights, axes).result if axes else weights


def unread_window(taps: Mapping[str, Size]) -> maps.Access:
    """As in linalg's poolings, an operand that is never read gives the extents of the taps."""
    return shapes.empty(list(taps.values()), ir.F32Type.get()), maps.identity(taps)


def zero_padded(value: ir.Value, argument: Argument) -> maps.Access:
    """An input of the epilogue, padded with zeros as far as `argument` says."""
    if any(axis.is_padded for axis in argument.stored):
        padding = replace(argument.padding, fill=edit.zero(value.type.element_type))
        value = pads.build_pad(value, padding)
    return value, argument.axes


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
        sizes = shapes.dynamic(shape_of(value))
        return flow.TensorBitCastOp(kind, value, sizes, sizes).result
    return (arith.extui if value.type.width < element.width else arith.trunci)(element, value)
