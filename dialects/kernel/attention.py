"""The ops of the `kernel` dialect for attention: the whole of it, and its step on tiles."""

from collections.abc import Sequence
from dataclasses import dataclass

from iree.compiler import ir

from padc.dialects.base import CheckedOp
from padc.dialects.kernel.ops import YieldOp, register

# The last four loops of an attention. Those before them are its batch, which includes the heads.
QUERY, KEY, CHANNEL, FEATURE = range(-4, 0)
ZERO_IF_MASKED = "zero_if_masked"


@dataclass(frozen=True)
class Strided:
    """A flat tensor, whose element at some trips of the loops is `offset + trips · strides`."""

    value: ir.Value
    strides: Sequence[int]
    offset: int = 0


@register
class AttentionOp(CheckedOp):
    """Two products round a softmax, whose scores are never in main memory.

        score[b.., m, n]  = region(sum(query[b.., m, c] * key[b.., n, c] for c), input[b.., m, n]..)
        result[b.., m, k] = sum(softmax(score[b.., m, :])[n] * value[b.., n, k] for n)

    `extents` lists the loops (b.., m, n, c, k). Every tensor is flat. For each operand, and last
    for the result, `layouts` has a stride along each loop and then an offset.

    The sums and the region's first argument and result are f32. The softmax is rounded to the type
    of `value`. A query whose scores are all -inf gives NaN, or zeros if `zero_if_masked` is set.
    """

    OPERATION_NAME = "kernel.attention"
    REGIONS = 2  # The second is empty, as in `kernel.compute`.
    _ODS_REGIONS = (REGIONS, True)

    def __init__(
        self,
        result: ir.Type,
        result_strides: Sequence[int],
        operands: Sequence[Strided],
        extents: Sequence[int],
        *,
        zero_if_masked: bool,
    ) -> None:
        layouts = [*([*x.strides, x.offset] for x in operands), [*result_strides, 0]]
        attributes = {
            "extents": ir.DenseI64ArrayAttr.get(list(extents)),
            "layouts": ir.ArrayAttr.get(list(map(ir.DenseI64ArrayAttr.get, layouts))),
            **({ZERO_IF_MASKED: ir.UnitAttr.get()} if zero_if_masked else {}),
        }
        values = [x.value for x in operands]
        super().__init__(self.build_generic([result], values, attributes, regions=2))
        self.regions[0].blocks.append(ir.F32Type.get(), *(x.type.element_type for x in values[3:]))

    @property
    def body(self) -> ir.Block:
        return self.regions[0].blocks[0]

    @property
    def extents(self) -> list[int]:
        return list(self.attribute("extents", ir.DenseI64ArrayAttr))

    @property
    def zero_if_masked(self) -> bool:
        return ZERO_IF_MASKED in self.attributes

    @property
    def tensors(self) -> list[Strided]:
        """The query, the key, the value, the inputs of the region, and the result."""
        values, layouts = [*self.operands, *self.results], self.attribute("layouts", ir.ArrayAttr)
        are_arrays = all(isinstance(layout, ir.DenseI64ArrayAttr) for layout in layouts)
        lengths = [len(layout) - 1 for layout in layouts] if are_arrays else []
        fits = lengths == [len(self.extents)] * len(values)
        self.require(fits, "needs, for each tensor, a stride along each loop and an offset")
        return [Strided(x, list(at)[:-1], list(at)[-1]) for x, at in zip(values, layouts)]

    def check(self) -> None:
        self.check_kinds("operand", self.operands, ["tensor"] * max(len(self.operands), 3))
        self.check_kinds("result", self.results, ["tensor"])
        extents = self.extents
        self.require(len(extents) >= 4 and min(extents) > 0, "needs four or more positive extents")
        inputs = list(self.operands)[3:]
        absent = [[KEY, FEATURE], [QUERY, FEATURE], [QUERY, CHANNEL]]
        absent += [*[[CHANNEL, FEATURE]] * len(inputs), [KEY, CHANNEL]]
        for number, (x, loops) in enumerate(zip(self.tensors, absent)):
            last = x.offset + sum(stride * (n - 1) for stride, n in zip(x.strides, extents))
            shape = x.value.type.shape
            is_inside = len(shape) == 1 and min(x.offset, *x.strides) >= 0 and last < shape[0]
            self.require(is_inside, f"must stay within its flat tensor number {number}")
            varies = any(x.strides[loop] for loop in loops)
            self.require(not varies, f"has a stride along a loop that tensor {number} lacks")
        has_one_block = [len(region.blocks) for region in self.regions] == [1, 0]
        self.require(has_one_block, "needs a region of one block, and an empty one")
        kinds = ["f32", *(str(x.type.element_type) for x in inputs)]
        self.check_kinds("block argument", self.body.arguments, kinds)
        last_ops = list(self.body.operations)[-1:]
        self.require(last_ops and isinstance(last_ops[0], YieldOp), "must end with a kernel.yield")
        self.check_kinds("score", last_ops[0].operands, ["f32"])


@register
class RunningSoftmaxOp(CheckedOp):
    """Takes one more block of keys into a softmax, for a tile of queries.

        "kernel.running_softmax"(%scores, %maxima, %totals, %accumulator, %first) {keys = 1500}

    The block starts at the key `first`, and scores past the last of the `keys` do not count. A
    row's maximum takes the others in. Each becomes `exp(score - maximum)`, and is added to the
    row's total. That and the accumulator's row are first scaled by `exp(old maximum - maximum)`.
    """

    OPERATION_NAME = "kernel.running_softmax"
    OPERANDS = ("memref", "memref", "memref", "memref", "index")

    def __init__(
        self,
        scores: ir.Value,
        maxima: ir.Value,
        totals: ir.Value,
        accumulator: ir.Value,
        first: ir.Value,
        keys: int,
    ) -> None:
        attributes = {"keys": ir.IntegerAttr.get(ir.IntegerType.get_signless(64), keys)}
        operands = [scores, maxima, totals, accumulator, first]
        super().__init__(self.build_generic([], operands, attributes))

    @property
    def first(self) -> ir.Value:
        return self.operands[4]

    @property
    def keys(self) -> int:
        return self.attribute("keys", ir.IntegerAttr).value
