"""The ops of the `kernel` dialect for attention: the whole of it, and its step on tiles."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir

from padc.dialects.base import CheckedOp
from padc.dialects.dma import DYNAMIC, Index, merge
from padc.dialects.kernel.ops import YieldOp, register

# The last four loops of an attention. Those before them are its batch, which includes the heads.
QUERY, KEY, CHANNEL, FEATURE = range(-4, 0)
ZERO_IF_MASKED, UNNORMALISED, PAIRED = "zero_if_masked", "unnormalised", "paired"


@dataclass(frozen=True)
class Strided:
    """A flat tensor, whose element at some trips of the loops is `offset + trips · strides`."""

    value: ir.Value
    strides: Sequence[Any]  # Each is an `Index` in an op, and may be any size in a pass.
    offset: Any = 0

    def is_known_to_overrun(self, extents: Sequence[Any]) -> bool:
        if not (is_static([*extents, *self.strides]) and self.value.type.has_static_shape):
            return False
        last = self.offset + sum(stride * (n - 1) for stride, n in zip(self.strides, extents))
        return min(self.offset, *self.strides) < 0 or last >= self.value.type.shape[0]


def is_static(sizes: Iterable[Any]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def static_part(sizes: Sequence[Index]) -> ir.Attribute:
    return ir.DenseI64ArrayAttr.get([n if isinstance(n, int) else DYNAMIC for n in sizes])


@register
class AttentionOp(CheckedOp):
    """Two products round a softmax, whose scores are never in main memory.

        score[b.., m, n]  = region(sum(query[b.., m, c] * key[b.., n, c] for c), input[b.., m, n]..)
        result[b.., m, k] = sum(softmax(score[b.., m, :])[n] * value[b.., n, k] for n)

    `extents` lists the loops (b.., m, n, c, k). Every tensor is flat. For each operand, and last
    for the result, `layouts` has a stride along each loop and then an offset. The extents of the
    batch, m and n, and the strides, may be dynamic. Their values then follow the tensors, in order.

    The sums and the region's first argument and result are f32. The softmax is rounded to the type
    of `value`. A query whose scores are all -inf gives NaN, or zeros if `zero_if_masked` is set.

    Training needs three more forms:

    - A second result has, for each query, the logarithm of the sum of `exp(score)`.
    - If it is `unnormalised`, there is no softmax: what the region gives weighs the values.
    - If that is also `paired`, a second query and key stand in place of the value, and the region's
      second argument is their product. The first key serves as the value.
    """

    OPERATION_NAME = "kernel.attention"
    REGIONS = 2  # The second is empty, as in `kernel.compute`.
    _ODS_REGIONS = (REGIONS, True)

    def __init__(
        self,
        result: ir.Type,
        result_strides: Sequence[Index],
        operands: Sequence[Strided],
        extents: Sequence[Index],
        *,
        zero_if_masked: bool,
        unnormalised: bool = False,
        paired: bool = False,
        log_totals: tuple[ir.Type, Sequence[Index]] | None = None,
    ) -> None:
        results = [(result, result_strides), *filter(None, [log_totals])]
        layouts = [*([*x.strides, x.offset] for x in operands), *([*at, 0] for _, at in results)]
        flags = {ZERO_IF_MASKED: zero_if_masked, UNNORMALISED: unnormalised, PAIRED: paired}
        attributes = {
            "extents": static_part(extents),
            "layouts": ir.ArrayAttr.get(list(map(static_part, layouts))),
            **{name: ir.UnitAttr.get() for name, is_set in flags.items() if is_set},
        }
        values = [x.value for x in operands]
        sizes = [n for listed in (extents, *layouts) for n in listed if isinstance(n, ir.Value)]
        kinds = [kind for kind, _ in results]
        super().__init__(self.build_generic(kinds, [*values, *sizes], attributes, regions=2))
        elements = [x.type.element_type for x in values[self.factor_count :]]
        self.regions[0].blocks.append(*[ir.F32Type.get()] * self.pair_count, *elements)

    @property
    def body(self) -> ir.Block:
        return self.regions[0].blocks[0]

    @property
    def inputs(self) -> list[ir.Value]:
        """The operands that are tensors."""
        return [x for x in self.operands if not isinstance(x.type, ir.IndexType)]

    def numbers(self) -> list[list[Index]]:
        """The extents, and then each layout."""
        arrays = [self.attribute("extents", ir.DenseI64ArrayAttr)]
        arrays += self.attribute("layouts", ir.ArrayAttr)
        self.require(all(isinstance(x, ir.DenseI64ArrayAttr) for x in arrays), "needs i64 layouts")
        sizes = list(self.operands)[len(self.inputs) :]
        dynamic = sum(list(array).count(DYNAMIC) for array in arrays)
        self.check_kinds("size", sizes, ["index"] * dynamic)
        values = iter(sizes)
        return [merge(list(array), values) for array in arrays]

    @property
    def extents(self) -> list[Index]:
        return self.numbers()[0]

    @property
    def zero_if_masked(self) -> bool:
        return ZERO_IF_MASKED in self.attributes

    @property
    def is_normalised(self) -> bool:
        return UNNORMALISED not in self.attributes

    @property
    def pair_count(self) -> int:
        """How many products of a query and a key the region takes."""
        return 2 if PAIRED in self.attributes else 1

    @property
    def factor_count(self) -> int:
        return 4 if PAIRED in self.attributes else 3

    @property
    def region_inputs(self) -> list[Strided]:
        return self.tensors[self.factor_count : len(self.inputs)]

    @property
    def tensors(self) -> list[Strided]:
        """The query, the key, the value or the second pair, the region's inputs and the results."""
        values, (extents, *layouts) = [*self.inputs, *self.results], self.numbers()
        fits = [len(layout) - 1 for layout in layouts] == [len(extents)] * len(values)
        fits = fits and all(isinstance(layout[-1], int) for layout in layouts)
        self.require(fits, "needs, for each tensor, a stride along each loop and an offset")
        return [Strided(x, at[:-1], at[-1]) for x, at in zip(values, layouts)]

    def check(self) -> None:
        self.check_kinds(
            "operand", self.inputs, ["tensor"] * max(len(self.inputs), self.factor_count)
        )
        has_log_totals = self.is_normalised and len(self.results) == 2
        self.check_kinds("result", self.results, ["tensor"] * (1 + has_log_totals))
        self.require(self.pair_count == 1 or not self.is_normalised, f"needs '{UNNORMALISED}'")
        extents = self.extents
        are_positive = all(n > 0 for n in extents if isinstance(n, int))
        self.require(len(extents) >= 4 and are_positive, "needs four or more positive extents")
        self.require(is_static(extents[CHANNEL:]), "needs static extents for c and k")
        inputs, pair = self.inputs[self.factor_count :], [[KEY, FEATURE], [QUERY, FEATURE]]
        absent = [*pair, *(pair if self.pair_count == 2 else [[QUERY, CHANNEL]])]
        absent += [*[[CHANNEL, FEATURE]] * len(inputs), [KEY, CHANNEL], [KEY, CHANNEL, FEATURE]]
        for number, (x, loops) in enumerate(zip(self.tensors, absent)):
            is_inside = x.value.type.rank == 1 and not x.is_known_to_overrun(extents)
            self.require(is_inside, f"must stay within its flat tensor number {number}")
            varies = not is_static(x.strides[n] for n in loops) or any(x.strides[n] for n in loops)
            self.require(not varies, f"has a stride along a loop that tensor {number} lacks")
        has_one_block = [len(region.blocks) for region in self.regions] == [1, 0]
        self.require(has_one_block, "needs a region of one block, and an empty one")
        kinds = [*["f32"] * self.pair_count, *(str(x.type.element_type) for x in inputs)]
        self.check_kinds("block argument", self.body.arguments, kinds)
        last_ops = list(self.body.operations)[-1:]
        self.require(last_ops and isinstance(last_ops[0], YieldOp), "must end with a kernel.yield")
        self.check_kinds("score", last_ops[0].operands, ["f32"])


@register
class RunningSoftmaxOp(CheckedOp):
    """Takes one more block of keys into a softmax, for a tile of queries.

        "kernel.running_softmax"(%scores, %maxima, %totals, %accumulator, %first, %keys)

    The block starts at the key `first`, and scores past the last of the `keys` do not count. A
    row's maximum takes the others in. Each becomes `exp(score - maximum)`, and is added to the
    row's total. That and the accumulator's row are first scaled by `exp(old maximum - maximum)`.
    """

    OPERATION_NAME = "kernel.running_softmax"
    OPERANDS = ("memref", "memref", "memref", "memref", "index", "index")

    def __init__(
        self,
        scores: ir.Value,
        maxima: ir.Value,
        totals: ir.Value,
        accumulator: ir.Value,
        first: ir.Value,
        keys: ir.Value,
    ) -> None:
        super().__init__(self.build_generic([], [scores, maxima, totals, accumulator, first, keys]))

    @property
    def first(self) -> ir.Value:
        return self.operands[4]

    @property
    def keys(self) -> ir.Value:
        return self.operands[5]


@register
class ClearTailOp(CheckedOp):
    """Sets to zero those of a block's scores that lie past the last of the `keys`.

        "kernel.clear_tail"(%scores, %first, %keys)

    The block starts at the key `first`. It is what an attention with no softmax does in its place.
    """

    OPERATION_NAME = "kernel.clear_tail"
    OPERANDS = ("memref", "index", "index")

    def __init__(self, scores: ir.Value, first: ir.Value, keys: ir.Value) -> None:
        super().__init__(self.build_generic([], [scores, first, keys]))

    @property
    def first(self) -> ir.Value:
        return self.operands[1]

    @property
    def keys(self) -> ir.Value:
        return self.operands[2]
