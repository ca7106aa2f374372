"""The ops that read a window of a padded source: on tensors, and in place on buffers."""

from collections.abc import Sequence

from iree.compiler import ir

from padc.dialects.base import CheckedOp
from padc.dialects.dma.base import (
    Space,
    buffer_type,
    register,
    space_of,
    token_type,
)
from padc.dialects.dma.padding import DYNAMIC, Index, Mode, Padding, Slice, merge


class PaddedRead(CheckedOp):
    """An op that reads a window of its padded source.

    Its operands are the source, a value for each hole in `low`, `high`, `offsets` and `sizes`,
    and in constant mode the fill. With no `offsets`, the window is the whole padded source.
    """

    OPERANDS = None
    MIXED = ("low", "high", "offsets", "sizes")

    def build(
        self, results: list[ir.Type], source: ir.Value, padding: Padding, window: Slice | None
    ) -> ir.Operation:
        lists: dict[str, Sequence[Index]] = {"low": padding.low, "high": padding.high}
        if window:
            lists |= {"offsets": window.offsets, "sizes": window.sizes, "strides": window.strides}
        optional = {"tail": padding.tail, "interior": padding.interior}
        lists |= {name: amounts for name, amounts in optional.items() if any(amounts)}
        attributes = {
            name: ir.DenseI64ArrayAttr.get([i if isinstance(i, int) else DYNAMIC for i in mixed])
            for name, mixed in lists.items()
        }
        attributes["mode"] = ir.StringAttr.get(padding.mode)
        holes = [i for mixed in lists.values() for i in mixed if isinstance(i, ir.Value)]
        fill = [] if padding.fill is None else [padding.fill]
        return self.build_generic(results, [source, *holes, *fill], attributes)

    def static(self, name: str) -> list[int]:
        return list(self.attributes[name]) if name in self.attributes else []

    def mixed(self) -> list[list[Index]]:
        holes = iter(self.operands[1:])
        return [merge(self.static(name), holes) for name in self.MIXED]

    @property
    def source(self) -> ir.Value:
        return self.operands[0]

    @property
    def mode(self) -> Mode:
        return Mode(self.attributes["mode"].value)

    @property
    def padding(self) -> Padding:
        low, high, *_ = self.mixed()
        fill = self.operands[-1] if self.mode == Mode.CONSTANT else None
        return Padding(low, high, self.mode, fill, self.static("tail"), self.static("interior"))

    @property
    def window(self) -> Slice | None:
        *_, offsets, sizes = self.mixed()
        strides = self.static("strides")
        return Slice(offsets, sizes, strides) if "offsets" in self.attributes else None

    def check(self) -> None:
        super().check()
        self.check_kinds("operand", self.operands[:1], self.RESULTS[:1])
        self.check_attributes()
        source, result = self.source.type, self.results[0].type
        element = source.element_type
        holes = sum(self.static(name).count(DYNAMIC) for name in self.MIXED)
        fill = [str(element)] * (self.mode == Mode.CONSTANT)
        self.check_kinds("operand", self.operands, [self.RESULTS[0], *["index"] * holes, *fill])
        self.require(
            (result.rank, result.element_type) == (source.rank, element),
            f"result {result} must have the rank and element type of the source {source}",
        )
        self.require(
            not self.padding.mode.is_backward or isinstance(element, ir.FloatType | ir.IntegerType),
            f"cannot add up elements of {element}",
        )
        for axis, (extent, size) in enumerate(zip(source.shape, result.shape)):
            self.check_amounts(axis, extent)
            self.check_axis(axis, extent, size)

    def check_attributes(self) -> None:
        attributes, rank = self.attributes, self.source.type.rank
        mode = attributes["mode"] if "mode" in attributes else None  # noqa: SIM401 (no dict)
        self.require(
            isinstance(mode, ir.StringAttr) and mode.value in list(Mode),
            f"'mode' must be one of {', '.join(Mode)}",
        )
        names, window = ["low", "high"], ["offsets", "sizes", "strides"]
        names += window * any(name in attributes for name in window)
        for name in names + [name for name in ("tail", "interior") if name in attributes]:
            self.require(
                name in attributes
                and isinstance(attributes[name], ir.DenseI64ArrayAttr)
                and len(attributes[name]) == rank,
                f"'{name}' must be an array<i64> with an entry for each of {rank} axes",
            )
        self.require(min(self.static("strides"), default=1) > 0, "'strides' must be positive")
        for name in ("tail", "interior"):
            self.require(min(self.static(name), default=0) >= 0, f"'{name}' must not be negative")
        sizes = [size for size in self.static("sizes") if size != DYNAMIC]
        self.require(min(sizes, default=0) >= 0, "'sizes' must not be negative")
        self.require(
            self.mode == Mode.CONSTANT or not any(self.static("interior")),
            f"cannot have interior padding in {self.mode} mode",
        )

    def check_amounts(self, axis: int, extent: int) -> None:
        """Check that the source has the elements which the mode takes from it."""
        mode, padding = self.padding.mode, self.padding
        amounts = [n for n in (padding.low[axis], padding.high[axis]) if isinstance(n, int)]
        crops = mode.is_backward
        if mode.is_backward:  # It is the pad of the result that must be possible.
            self.require(len(amounts) == 2, "needs static amounts to add up what a pad filled")
            if extent == DYNAMIC or extent + sum(amounts) < 0:
                return
            mode, extent, amounts = mode.adjoint, extent + sum(amounts), [-n for n in amounts]
        left = extent + sum(min(n, 0) for n in amounts) * crops
        limits = {Mode.REFLECT: max(extent - 1, 0), Mode.CIRCULAR: max(left, 0)}
        for amount in amounts if mode.reads_source else ():
            most = amount if extent == DYNAMIC else limits.get(mode, amount if extent else 0)
            elements = "" if extent == DYNAMIC else f" of {extent} elements"
            self.require(
                (crops or amount >= 0) and amount <= most,
                f"cannot pad axis {axis}{elements} by {amount} in {mode} mode",
            )

    def check_axis(self, axis: int, extent: int, size: int) -> None:
        padding, padded = self.padding, DYNAMIC
        low, high = padding.low[axis], padding.high[axis]
        if known := isinstance(low, int) and isinstance(high, int) and extent != DYNAMIC:
            extent = padding.spread(axis, extent)
            self.require(
                low + extent + high >= 0,
                f"cannot crop {-low - high} elements from axis {axis}, which has {extent}",
            )
            padded = low + extent + high + padding.tail_of(axis)
        window = self.window
        expected = self.static("sizes")[axis] if window else padded
        self.require(
            DYNAMIC in (size, expected) or size == expected,
            f"result axis {axis} has {size} elements, but should have {expected}",
        )
        if window and known and expected not in (DYNAMIC, 0):
            offset = window.offsets[axis]
            first = offset if isinstance(offset, int) else 0
            last = first + (expected - 1) * window.strides[axis]
            self.require(
                first >= 0 and last < padded,
                f"window reads elements {first} to {last} of axis {axis}, which has {padded}",
            )


@register
class PadOp(PaddedRead):
    """`tensor.pad` with a mode: the whole padded source, as a value.

    A mode cannot be a mark on `tensor.pad`, which canonicalize would merge with a zero pad.
    """

    OPERATION_NAME = "dma.pad"
    RESULTS = ("tensor",)

    def __init__(self, result: ir.Type, source: ir.Value, padding: Padding) -> None:
        super().__init__(self.build([result], source, padding, None))

    def check(self) -> None:
        super().check()
        self.require(self.window is None, "takes no window")
        self.require(
            not self.mode.is_backward, f"cannot be in {self.mode} mode: that is a 'dma.unpad'"
        )


@register
class UnpadOp(PaddedRead):
    """The backward of `dma.pad`: each element is the sum of those that the pad fills from it.

    The amounts are those of the pad, and may be negative as in torch. The sum is taken in a fixed
    order and in at least f32.
    """

    OPERATION_NAME = "dma.unpad"
    RESULTS = ("tensor",)

    def __init__(self, result: ir.Type, source: ir.Value, padding: Padding) -> None:
        super().__init__(self.build([result], source, padding, None))

    @property
    def padding(self) -> Padding:
        """What this op does to its source: the adjoint of the padding that it names."""
        return super().padding.adjoint()

    def check_attributes(self) -> None:
        super().check_attributes()
        self.require(
            self.mode.reads_source and not self.mode.is_backward,
            "'mode' must be reflect, replicate or circular",
        )
        self.require(
            DYNAMIC not in self.static("low") + self.static("high"), "needs static amounts"
        )
        self.require("offsets" not in self.attributes, "takes no window")
        self.require("tail" not in self.attributes, "takes no tail")


@register
class StartTensorCopyOp(PaddedRead):
    """Start copying a window of the padded source to L1.

    The contents of `pending` are unspecified, so only `WaitForTensorCopyOp` may use it.
    """

    OPERATION_NAME = "dma.start_tensor_copy"
    RESULTS = ("tensor", "!dma.token")

    def __init__(
        self, result: ir.Type, source: ir.Value, padding: Padding, window: Slice | None = None
    ) -> None:
        super().__init__(self.build([result, token_type()], source, padding, window))

    @property
    def pending(self) -> ir.Value:
        return self.results[0]

    @property
    def token(self) -> ir.Value:
        return self.results[1]

    def check(self) -> None:
        super().check()
        for use in self.pending.uses:
            user = use.owner.operation.name
            self.require(
                user == WaitForTensorCopyOp.OPERATION_NAME,
                f"result is used by '{user}' before the copy has been waited for",
            )


@register
class WaitForTensorCopyOp(CheckedOp):
    """Yield the finished copy. It uses the source too, which is being read until now."""

    OPERATION_NAME = "dma.wait_for_tensor_copy"
    OPERANDS = ("tensor", "!dma.token", "tensor")
    RESULTS = ("tensor",)

    def __init__(self, start: StartTensorCopyOp) -> None:
        operands = [start.pending, start.token, start.source]
        super().__init__(self.build_generic([start.pending.type], operands))

    @property
    def start(self) -> StartTensorCopyOp:
        return self.operands[1].owner

    def check(self) -> None:
        super().check()
        start = self.start
        self.require(isinstance(start, StartTensorCopyOp), "token must come from a tensor copy")
        start.check()  # In a graph region it may come later.
        self.require(
            list(self.operands) == [start.pending, start.token, start.source],
            "operands must be the result, the token and the source of one copy",
        )
        self.require(
            self.result.type == start.pending.type,
            f"result {self.result.type} must have the type of the copy, {start.pending.type}",
        )


@register
class WindowOp(PaddedRead):
    """A window of a padded buffer in main memory, seen in place: no data moves.

    Reading an element outside the source gives its padding, and a write to one is dropped.
    """

    OPERATION_NAME = "dma.window"
    RESULTS = ("memref",)

    def __init__(
        self, shape: Sequence[int], source: ir.Value, padding: Padding, window: Slice
    ) -> None:
        result = buffer_type(shape, source.type.element_type, Space.WINDOW)
        super().__init__(self.build([result], source, padding, window))

    def check(self) -> None:
        super().check()
        self.require(self.window is not None, "needs 'offsets', 'sizes' and 'strides'")
        self.require(
            space_of(self.result.type) == Space.WINDOW,
            f'result {self.result.type} must be in the "{Space.WINDOW}" space',
        )
