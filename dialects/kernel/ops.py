"""The ops of the `kernel` dialect."""

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects._ods_common import _cext

from padc.dialects.base import CheckedOp
from padc.dialects.kernel.loops import Loop, Role


@_cext.register_dialect
class KernelDialect(ir.Dialect):
    DIALECT_NAMESPACE = "kernel"


register = _cext.register_operation(KernelDialect)


@register
class ComputeOp(CheckedOp):
    """One loop nest, whose stages are tiled together.

        %y = "kernel.compute"() ({
          %padded = tensor.pad %x
          %accumulator = linalg.generic ins(%padded, %w)
          %result = linalg.generic ins(%accumulator, %bias)
          "kernel.yield"(%result)
        }) {loops = [#kernel.loop<p0 : pixel, 56>, #kernel.loop<k : feature, 64>, ...]}

    Its results are what the region yields. The stages work on whole tensors, so inlining the region
    keeps the meaning. Each stage names, in `padc.loops`, those of the loops that it runs over.
    """

    OPERATION_NAME = "kernel.compute"
    REGIONS = 1

    def __init__(self, results: Sequence[ir.Type], loops: Sequence[Loop]) -> None:
        attributes = {"loops": ir.ArrayAttr.get([loop.attribute() for loop in loops])}
        super().__init__(self.build_generic(list(results), [], attributes, regions=1))
        self.regions[0].blocks.append()

    @property
    def body(self) -> ir.Block:
        return self.regions[0].blocks[0]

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
        self.check_kinds("operand", self.operands, ())
        self.check_kinds("result", self.results, ["tensor"] * max(len(self.results), 1))
        for loop in self.loops:
            role = Role.of(loop.name)
            self.require(loop.role is role, f"has a loop {loop.name}, whose role must be {role}")
        names = [loop.name for loop in self.loops]
        self.require(len(set(names)) == len(names), "has two loops of one name")
        has_one_block = len(self.regions) == 1 and len(self.regions[0].blocks) == 1
        self.require(has_one_block and not len(self.body.arguments), "needs one block")
        last = list(self.body.operations)[-1:]
        self.require(last and isinstance(last[0], YieldOp), "must end with a kernel.yield")
        kinds = [value.type for value in self.yielded]
        self.require(kinds == list(self.results.types), "must yield the types of its results")


@register
class YieldOp(CheckedOp):
    """Ends a `kernel.compute`, and names its results."""

    OPERATION_NAME = "kernel.yield"
    OPERANDS = None

    def __init__(self, values: Sequence[ir.Value]) -> None:
        super().__init__(self.build_generic([], list(values)))

    def check(self) -> None:
        super().check()
        ends_block = self.operation.block.operations[-1] == self
        is_in_compute = isinstance(self.operation.parent.opview, ComputeOp)
        self.require(ends_block and is_in_compute, "must end a kernel.compute")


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
