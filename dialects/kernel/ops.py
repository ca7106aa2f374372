"""The ops of the `kernel` dialect."""

from collections.abc import Sequence
from math import inf

from iree.compiler import ir
from iree.compiler.dialects._ods_common import _cext

from padc.dialects.base import CheckedOp
from padc.dialects.kernel.loops import Loop, Role


@_cext.register_dialect
class KernelDialect(ir.Dialect):
    DIALECT_NAMESPACE = "kernel"


register = _cext.register_operation(KernelDialect)

BACKWARDS = "backwards"


def direction(backwards: bool) -> dict[str, ir.Attribute]:
    return {BACKWARDS: ir.UnitAttr.get()} if backwards else {}


@register
class ComputeOp(CheckedOp):
    """One loop nest, whose stages are tiled together.

        %y = "kernel.compute"() ({
          %padded = tensor.pad %x
          %accumulator = linalg.generic ins(%padded, %w)
          %result = linalg.generic ins(%accumulator, %bias)
          "kernel.yield"(%result)
        }, {}) {loops = [#kernel.loop<p0 : pixel, 56>, #kernel.loop<k : feature, 64>, ...]}

    Its results are what the region yields, and its operands are the values of the symbolic extents,
    in the order of their loops. The stages work on whole tensors. Each names, in `padc.loops`,
    those of the loops that it runs over.

    The trips of a step loop run in order, or last first if the op is marked `backwards`. A result
    with no axis for that loop is overwritten by each step.
    """

    OPERATION_NAME = "kernel.compute"
    # The second region is empty. MLIR suspects an unregistered op with exactly one of being a
    # symbol table, and `symbol-dce` and `inline` then refuse the whole module.
    REGIONS = 2
    _ODS_REGIONS = (REGIONS, True)  # what the bindings check an op against as they build it

    def __init__(
        self,
        results: Sequence[ir.Type],
        loops: Sequence[Loop],
        symbols: Sequence[ir.Value] = (),
        *,
        backwards: bool = False,
    ) -> None:
        attributes = {"loops": ir.ArrayAttr.get([loop.attribute() for loop in loops])}
        attributes |= direction(backwards)
        super().__init__(self.build_generic(list(results), list(symbols), attributes, regions=2))
        self.regions[0].blocks.append()

    @property
    def body(self) -> ir.Block:
        return self.regions[0].blocks[0]

    @property
    def backwards(self) -> bool:
        return BACKWARDS in self.attributes

    @property
    def yielded(self) -> list[ir.Value]:
        return list(self.body.operations[-1].operands)

    @property
    def loops(self) -> list[Loop]:
        listed = self.attributes["loops"] if "loops" in self.attributes else None  # noqa: SIM401
        self.require(isinstance(listed, ir.ArrayAttr), "needs an array 'loops'")
        loops = [Loop.read(attribute) for attribute in listed or ()]
        self.require(all(loops), "needs each loop to be as #kernel.loop<p0 : pixel, 56>")
        return [loop for loop in loops if loop]

    def check(self) -> None:
        symbols = ["index" for loop in self.loops if loop.extent is None]
        self.check_kinds("operand", self.operands, symbols)
        self.check_kinds("result", self.results, ["tensor"] * max(len(self.results), 1))
        for loop in self.loops:
            role = Role.of(loop.name)
            self.require(loop.role is role, f"has a loop {loop.name}, whose role must be {role}")
        names = [loop.name for loop in self.loops]
        self.require(len(set(names)) == len(names), "has two loops of one name")
        has_one_block = [len(region.blocks) for region in self.regions] == [1, 0]
        is_plain = has_one_block and not len(self.body.arguments)
        self.require(is_plain, "needs a region of one block with no arguments, and an empty one")
        last = list(self.body.operations)[-1:]
        self.require(last and isinstance(last[0], YieldOp), "must end with a kernel.yield")
        kinds = [value.type for value in self.yielded]
        self.require(kinds == list(self.results.types), "must yield the types of its results")


@register
class YieldOp(CheckedOp):
    """Ends a `kernel.compute` and names its results, or gives a `kernel.attention` its score."""

    OPERATION_NAME = "kernel.yield"
    OPERANDS = None

    def __init__(self, values: Sequence[ir.Value]) -> None:
        super().__init__(self.build_generic([], list(values)))

    def check(self) -> None:
        super().check()
        ends_block = self.operation.block.operations[-1] == self
        is_in_kernel = self.operation.parent.name in ("kernel.compute", "kernel.attention")
        self.require(ends_block and is_in_kernel, "must end a kernel.compute or a kernel.attention")


@register
class AllReduceOp(CheckedOp):
    """In an epilogue, combines a value over the loop `g`, and gives every trip the result.

        %sum = "kernel.all_reduce"(%x) {combiner = "arith.addf", extent = 768} : (f32) -> f32

    A tile must hold the whole loop. Its trips from `extent` on only round it up, and do not count.
    A loop of open extent has no `extent`, and ends where the result does.
    """

    OPERATION_NAME = "kernel.all_reduce"
    OPERANDS = RESULTS = ("f32",)
    LOOP = "g"
    # Each combiner, with its neutral element.
    COMBINERS = {"arith.addf": 0.0, "arith.maximumf": -inf, "arith.minimumf": inf}

    def __init__(self, value: ir.Value, combiner: str, extent: int | None) -> None:
        attributes = {"combiner": ir.StringAttr.get(combiner)}
        if extent is not None:
            attributes["extent"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), extent)
        super().__init__(self.build_generic([value.type], [value], attributes))

    @property
    def combiner(self) -> str:
        return self.attribute("combiner", ir.StringAttr).value

    @property
    def is_open(self) -> bool:
        return "extent" not in self.attributes

    @property
    def extent(self) -> int:
        return self.attribute("extent", ir.IntegerAttr).value

    def check(self) -> None:
        super().check()
        self.require(self.combiner in self.COMBINERS, f"cannot combine by '{self.combiner}'")
        self.require(self.is_open or self.extent > 0, "needs a positive 'extent'")
        self.require(self.operation.parent.name == "linalg.generic", "must be in a generic")


@register
class LookupOp(CheckedOp):
    """In an epilogue, another element of one of its inputs.

        %y = "kernel.lookup"(%element, %row, %column) : (f16, i64, i64) -> f16

    `element` is the block argument of an input that has axes along which no loop runs. The indices
    are the coordinates along those, and are clamped to them.
    """

    OPERATION_NAME = "kernel.lookup"

    def __init__(self, element: ir.Value, indices: Sequence[ir.Value]) -> None:
        super().__init__(self.build_generic([element.type], [element, *indices]))

    @property
    def input_number(self) -> int:
        return self.operands[0].arg_number

    def check(self) -> None:
        self.require(self.operation.parent.name == "linalg.generic", "must be in a generic")
        element, *indices = list(self.operands) or [None]
        is_input = element is not None and isinstance(element.owner, ir.Block)
        self.require(is_input, "must take an argument of its block")
        self.check_kinds("result", self.results, [str(self.operands[0].type)])
        are_integers = all(isinstance(value.type, ir.IntegerType) for value in indices)
        self.require(indices and are_integers, "needs integers as its indices")


@register
class ReverseOp(CheckedOp):
    """Before a product, its filter with some of the taps in reverse order, as an adjoint reads it.

        %reversed = "kernel.reverse"(%w) {axes = array<i64: 1, 2>} : (tensor<..>) -> tensor<..>

    Nothing moves: a tiling takes those taps one at a time, and from the far end.
    """

    OPERATION_NAME = "kernel.reverse"
    OPERANDS = RESULTS = ("tensor",)

    def __init__(self, source: ir.Value, axes: Sequence[int]) -> None:
        attributes = {"axes": ir.DenseI64ArrayAttr.get(list(axes))}
        super().__init__(self.build_generic([source.type], [source], attributes))

    @property
    def source(self) -> ir.Value:
        return self.operands[0]

    @property
    def axes(self) -> list[int]:
        return list(self.attribute("axes", ir.DenseI64ArrayAttr))

    def check(self) -> None:
        super().check()
        self.require(self.result.type == self.source.type, "must keep the type of its source")
        self.require(set(self.axes) <= set(range(self.source.type.rank)), "names an axis it lacks")


class StateOp(CheckedOp):
    """Reads the state that is result number `result` of its kernel, or else its initial value."""

    @staticmethod
    def naming(result: int) -> dict[str, ir.Attribute]:
        return {"result": ir.IntegerAttr.get(ir.IntegerType.get_signless(64), result)}

    @property
    def initial(self) -> ir.Value:
        return self.operands[0]

    @property
    def result_number(self) -> int:
        number = self.attributes["result"] if "result" in self.attributes else None  # noqa: SIM401
        self.require(isinstance(number, ir.IntegerAttr), "needs an integer 'result'")
        return self.attributes["result"].value

    def check_initial(self, state: ir.ShapedType) -> None:
        initial = self.initial.type
        is_one_step = initial.shape in (state.shape, state.shape[1:])
        fits = is_one_step and initial.element_type == state.element_type
        self.require(fits, f"cannot start a state {state} from {initial}")


@register
class CarriedOp(StateOp):
    """A result of the `kernel.compute` around it, as the step before left it.

        %h = "kernel.carried"(%initial) {result = 0} : (tensor<4x8xf32>) -> tensor<100x4x8xf32>

    If the result's first axis is the step, this is the result shifted by one step, and padded with
    `initial`. The first step reads `initial` in either case.
    """

    OPERATION_NAME = "kernel.carried"
    OPERANDS = RESULTS = ("tensor",)

    def __init__(self, state: ir.Type, initial: ir.Value, result: int) -> None:
        super().__init__(self.build_generic([state], [initial], self.naming(result)))

    def check(self) -> None:
        super().check()
        compute = self.operation.parent.opview
        has_steps = isinstance(compute, ComputeOp) and Role.STEP in [n.role for n in compute.loops]
        self.require(has_steps, "must be in a kernel.compute that has a step loop")
        kinds = dict(enumerate(compute.results.types))
        is_result = kinds.get(self.result_number) == self.result.type
        self.require(is_result, "must have the type of the result that it names")
        self.check_initial(self.result.type)


@register
class PreviousOp(StateOp):
    """What `kernel.carried` becomes in a tiled kernel: the state that one step starts from.

        %h = "kernel.previous"(%initial, %state, %step) {result = 0}

    It is `initial` if `step` is zero, and else the part of `state` that the step before wrote.
    Steps are counted from zero even if they go `backwards`. On buffers it is a view, not a copy.
    """

    OPERATION_NAME = "kernel.previous"

    def __init__(
        self, initial: ir.Value, state: ir.Value, step: ir.Value, result: int, *, backwards: bool
    ) -> None:
        attributes = self.naming(result) | direction(backwards)
        super().__init__(self.build_generic([initial.type], [initial, state, step], attributes))

    @property
    def state(self) -> ir.Value:
        return self.operands[1]

    @property
    def step(self) -> ir.Value:
        return self.operands[2]

    @property
    def backwards(self) -> bool:
        return BACKWARDS in self.attributes

    def check(self) -> None:
        on_buffers = any(isinstance(value.type, ir.MemRefType) for value in self.results)
        kind = "memref" if on_buffers else "tensor"
        self.check_kinds("operand", self.operands, [kind, kind, "index"])
        self.check_kinds("result", self.results, [kind])
        self.require(self.result.type == self.initial.type, "must have its initial value's type")
        self.require(self.result_number >= 0, "must name a result")
        if on_buffers:  # A tensor is rounded up to whole tiles.
            self.check_initial(self.state.type)


@register
class AnyNotFiniteOp(CheckedOp):
    """Whether a buffer of floats in L1 holds a NaN or an infinity."""

    OPERATION_NAME = "kernel.any_not_finite"
    OPERANDS, RESULTS = ("memref",), ("i1",)

    def __init__(self, buffer: ir.Value) -> None:
        result = ir.IntegerType.get_signless(1)
        super().__init__(self.build_generic([result], [buffer]))

    def check(self) -> None:
        super().check()
        element = self.operands[0].type.element_type
        self.require(isinstance(element, ir.FloatType), "needs a buffer of floats")
