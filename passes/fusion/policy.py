"""What a target wants fused, and how that becomes the options of a pass."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps

from iree.compiler import ir

from padc.dialects.diagnostics import IRError
from padc.passes.support import dispatch, edit, shapes
from padc.passes.support.symbolic import Size, is_open


@dataclass(frozen=True)
class FusionPolicy:
    """Which ops between contractions become kernels. By default, IREE compiles them all."""

    # The smallest tensor that is worth a map or reduce kernel. With 0, none is.
    min_elements: int = 0
    # Unless it is 0, the same for a tensor of open size, on which IREE's code may be scalar.
    min_open_elements: int = 0
    # Whether a map kernel may read a large operand across the innermost axis of its result.
    transposing_maps: bool = True
    # How many threads a reduce kernel should keep busy. With 0, reductions are left to IREE.
    reduction_threads: int = 0
    # How many of them may share the reduction for one result of a kernel.
    reduction_team: int = 1
    # Whether a reduction that needs only one stage is worth a kernel.
    single_stage_reductions: bool = True
    # Whether a stage reduces the innermost elements, so that one thread reads memory in order.
    # Otherwise it reduces the outermost, so that neighbouring threads read neighbouring elements.
    reduce_innermost_first: bool = False
    # How many of the innermost elements a stage keeps apart, as the lanes of its accumulators.
    accumulator_lanes: int = 8
    # The output channels that one copy of an image's tile serves. An image that such copies would
    # transpose repeatedly is transposed once, by a kernel. With 0, none is.
    channels_per_copy: int = 0
    # How many tensors a reduce kernel's prologue may read besides the one that it reduces.
    prologue_inputs: int = 0
    # Whether it reads a second tensor of another layout as its filter, whose copy transposes it.
    transposed_factors: bool = False
    # Whether a wide filter of 16 bits that is no constant is read as it lies: with its features
    # innermost, or with its taps in reverse order.
    filters_as_they_lie: bool = False
    # Whether a contraction may store a second result, where that saves a map kernel.
    second_results: bool = False
    # Whether a map kernel may read a tensor at computed indices.
    lookups: bool = False
    # Whether that tensor and the result may have open sizes.
    open_lookups: bool = False
    # Whether a contraction reads a slice where it lies, and a map kernel makes any copy of one.
    slices: bool = False
    # Whether an epilogue reads a pad that is mostly zeros from its source.
    thin_pads: bool = False
    # The widest head of an attention that becomes one kernel. With 0, none does.
    attention_channels: int = 0
    # The most bits of its factors' elements, and the fewest queries that it may have.
    attention_bits: int = 16
    attention_queries: int = 1
    # The longest row whose reductions a map kernel computes along the way. With 0, it does none.
    row_elements: int = 0
    # Whether one pass gives two sums, such as the mean and the variance of a longer row.
    moments: bool = False
    # Whether a kernel may have sizes that are known only when it runs.
    open_sizes: bool = False
    # Whether the taps of a reduction may be among those sizes.
    open_taps: bool = False
    # Whether the length of a row may be among them. If it is static, it is at least `shortest_row`.
    open_rows: bool = False
    shortest_row: int = 1

    def is_large(self, elements: Size) -> bool:
        least = (is_open(elements) and self.min_open_elements) or self.min_elements
        return 0 < least <= shapes.likely(elements)

    def takes_rows_of(self, length: Size) -> bool:
        if is_open(length):
            return self.open_rows and shapes.likely(length) <= self.row_elements
        return self.shortest_row <= length <= self.row_elements

    def takes(self, value: ir.Value) -> bool:
        """Whether a kernel may read or write a tensor with the sizes of `value`."""
        return shapes.is_known(value) and (self.open_sizes or value.type.has_static_shape)


def options_from(*records: type) -> inspect.Signature:
    """The signature of a pass whose options are the fields of the dataclasses `records`."""
    fields = [field for each in records for field in inspect.signature(each).parameters.values()]
    return inspect.Signature([field.replace(kind=field.KEYWORD_ONLY) for field in fields])


def fusion_pass(rewrite: Callable[[dispatch.Outliner, FusionPolicy], None]) -> Callable[..., None]:
    """`rewrite` as a pass on a module, whose options are the fields of `FusionPolicy`."""

    @wraps(rewrite)
    def run(module: ir.Operation, **options: int) -> None:
        outliner = outliner_for(module)
        edit.erase_unused(module)
        rewrite(outliner, FusionPolicy(**options))  # type: ignore[arg-type]

    run.__signature__ = options_from(FusionPolicy)  # type: ignore[attr-defined]
    return run


def outliner_for(module: ir.Operation) -> dispatch.Outliner:
    if module.name != "builtin.module":
        raise IRError(module, "is no module, so it cannot hold the kernels")
    return dispatch.Outliner(module)
