"""The `dma` dialect: asynchronous copies that pad as they bring a tile to fast memory (L1).

The bindings cannot load a dialect from Python, so these ops are unregistered. They print in
generic form, and `verify` stands in for MLIR's verifier. Each op's docstring is its contract.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar, TypeAlias

from iree.compiler import ir
from iree.compiler.dialects._ods_common import _cext

from padc.dialects.diagnostics import IRError

Index: TypeAlias = int | ir.Value
DYNAMIC: int = ir.ShapedType.get_dynamic_size()


class Mode(StrEnum):
    """What the cells around the source hold."""

    CONSTANT = "constant"  # the fill value
    POISON = "poison"  # anything: they need not be written
    REFLECT = "reflect"  # the source mirrored about its edge cell
    REPLICATE = "replicate"  # the edge cell
    CIRCULAR = "circular"  # the far side of the source
    # The backward of a pad, whose amounts are negated: it crops, and adds each cell that it cuts
    # off to the cell which the pad took it from.
    UNREFLECT = "unreflect"
    UNREPLICATE = "unreplicate"
    UNCIRCULAR = "uncircular"

    @property
    def reads_source(self) -> bool:
        return self not in (Mode.CONSTANT, Mode.POISON)

    @property
    def sums(self) -> bool:
        return self.startswith("un")

    @property
    def adjoint(self) -> "Mode":
        return Mode(self.removeprefix("un") if self.sums else f"un{self}")


class Space(StrEnum):
    """The memory spaces of a kernel's buffers. Its arguments, in main memory, have none."""

    L1 = "l1"
    REGISTERS = "registers"
    WINDOW = "window"


@dataclass(frozen=True)
class Padding:
    """`low` and `high` cells around each axis of a source, then `tail` cells of zero.

    The tail rounds an extent up to whole tiles, and is zero in every mode but poison.
    A negative amount crops, in constant and poison mode. In constant mode, `interior` cells of
    the fill may first go between each two cells of the source.
    """

    low: Sequence[Index]
    high: Sequence[Index]
    mode: Mode
    fill: ir.Value | None = None
    tail: Sequence[int] = ()
    interior: Sequence[int] = ()

    def interior_of(self, axis: int) -> int:
        return self.interior[axis] if self.interior else 0

    def spread(self, axis: int, extent: int) -> int:
        """The extent of a source's axis with its interior padding."""
        return extent + max(extent - 1, 0) * self.interior_of(axis)

    def transposed(self, order: Sequence[int]) -> "Padding":
        """The padding of a source whose axis `order[i]` has moved to position `i`."""
        low, high = ([side[axis] for axis in order] for side in (self.low, self.high))
        tail, interior = ([of(axis) for axis in order] for of in (self.tail_of, self.interior_of))
        return Padding(low, high, self.mode, self.fill, tail, interior)

    def adjoint(self) -> "Padding":
        """The backward of a reflect, replicate or circular pad, or the pad of that backward."""
        return Padding([-n for n in self.low], [-n for n in self.high], self.mode.adjoint)

    def tail_of(self, axis: int) -> int:
        return self.tail[axis] if self.tail else 0


@dataclass(frozen=True)
class Window:
    """A strided box, in the coordinates of the padded source."""

    offsets: Sequence[Index]
    sizes: Sequence[Index]
    strides: Sequence[int]


@_cext.register_dialect
class DmaDialect(ir.Dialect):
    DIALECT_NAMESPACE = "dma"


register = _cext.register_operation(DmaDialect)


def token_type() -> ir.Type:
    return ir.OpaqueType.get("dma", "token")


def ring_type() -> ir.Type:
    return ir.OpaqueType.get("dma", "ring")


def buffer_type(shape: Sequence[int], element: ir.Type, space: Space) -> ir.MemRefType:
    return ir.MemRefType.get(list(shape), element, memory_space=ir.StringAttr.get(space))


def space_of(buffer: ir.Type) -> Space | None:
    space = buffer.memory_space if isinstance(buffer, ir.MemRefType) else None
    name = space.value if isinstance(space, ir.StringAttr) else None
    return next((known for known in Space if known == name), None)


def merge(static: Sequence[int], dynamic: Iterator[ir.Value]) -> list[Index]:
    """Decode indices as MLIR stores them: constants with holes, and a value for each hole."""
    return [next(dynamic) if index == DYNAMIC else index for index in static]


class DmaOp(ir.OpView):
    """An op whose verifier first checks the kinds of its operands and results."""

    OPERANDS: ClassVar[tuple[str, ...] | None] = ()  # None: the op counts them itself
    RESULTS: ClassVar[tuple[str, ...]] = ()
    REGIONS: ClassVar[int] = 0

    def require(self, condition: object, message: str) -> None:
        if not condition:
            raise IRError(self, message)

    def check_kinds(self, what: str, values: Sequence[ir.Value], kinds: Sequence[str]) -> None:
        found = len(values)
        self.require(found == len(kinds), f"needs {len(kinds)} {what}(s), but has {found}")
        for number, (value, kind) in enumerate(zip(values, kinds)):
            shaped = {"tensor": ir.RankedTensorType, "memref": ir.MemRefType}.get(kind)
            right = isinstance(value.type, shaped) if shaped else str(value.type) == kind
            self.require(right, f"{what} {number} must be a {kind}, but is {value.type}")

    def check(self) -> None:
        if self.OPERANDS is not None:
            self.check_kinds("operand", self.operands, self.OPERANDS)
        self.check_kinds("result", self.results, self.RESULTS)
        self.require(self.REGIONS or not len(self.regions), "takes no region")


class PaddedRead(DmaOp):
    """An op that reads a window of its padded source.

    Its operands are the source, a value for each hole in `low`, `high`, `offsets` and `sizes`,
    and in constant mode the fill. With no `offsets`, the window is the whole padded source.
    """

    OPERANDS = None
    MIXED = ("low", "high", "offsets", "sizes")

    def build(
        self, results: list[ir.Type], source: ir.Value, padding: Padding, window: Window | None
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
    def window(self) -> Window | None:
        *_, offsets, sizes = self.mixed()
        strides = self.static("strides")
        return Window(offsets, sizes, strides) if "offsets" in self.attributes else None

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
            not self.padding.mode.sums or isinstance(element, ir.FloatType | ir.IntegerType),
            f"cannot add up cells of {element}",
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
        """Check that the source has the cells which the mode takes from it."""
        mode, padding = self.padding.mode, self.padding
        amounts = [n for n in (padding.low[axis], padding.high[axis]) if isinstance(n, int)]
        crops = mode.sums
        if mode.sums:  # It is the pad of the result that must be possible.
            self.require(len(amounts) == 2, "needs static amounts to add up what a pad filled")
            if extent == DYNAMIC or extent + sum(amounts) < 0:
                return
            mode, extent, amounts = mode.adjoint, extent + sum(amounts), [-n for n in amounts]
        left = extent + sum(min(n, 0) for n in amounts) * crops
        limits = {Mode.REFLECT: max(extent - 1, 0), Mode.CIRCULAR: max(left, 0)}
        for amount in amounts if mode.reads_source else ():
            most = amount if extent == DYNAMIC else limits.get(mode, amount if extent else 0)
            cells = "" if extent == DYNAMIC else f" of {extent} cells"
            self.require(
                (crops or amount >= 0) and amount <= most,
                f"cannot pad axis {axis}{cells} by {amount} in {mode} mode",
            )

    def check_axis(self, axis: int, extent: int, size: int) -> None:
        padding, padded = self.padding, DYNAMIC
        low, high = padding.low[axis], padding.high[axis]
        if known := isinstance(low, int) and isinstance(high, int) and extent != DYNAMIC:
            extent = padding.spread(axis, extent)
            self.require(
                low + extent + high >= 0,
                f"cannot crop {-low - high} cells from axis {axis}, which has {extent}",
            )
            padded = low + extent + high + padding.tail_of(axis)
        window = self.window
        expected = self.static("sizes")[axis] if window else padded
        self.require(
            DYNAMIC in (size, expected) or size == expected,
            f"result axis {axis} has {size} cells, but should have {expected}",
        )
        if window and known and expected not in (DYNAMIC, 0):
            offset = window.offsets[axis]
            first = offset if isinstance(offset, int) else 0
            last = first + (expected - 1) * window.strides[axis]
            self.require(
                first >= 0 and last < padded,
                f"window reads cells {first} to {last} of axis {axis}, which has {padded}",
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
        self.require(not self.mode.sums, f"cannot be in {self.mode} mode: that is a 'dma.unpad'")


@register
class UnpadOp(PaddedRead):
    """The backward of `dma.pad`: each cell is the sum of the cells that the pad fills from it.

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
            self.mode.reads_source and not self.mode.sums,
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
        self, result: ir.Type, source: ir.Value, padding: Padding, window: Window | None = None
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
class WaitForTensorCopyOp(DmaOp):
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

    Reading a cell outside the source gives its padding, and a write to one is dropped.
    """

    OPERATION_NAME = "dma.window"
    RESULTS = ("memref",)

    def __init__(
        self, shape: Sequence[int], source: ir.Value, padding: Padding, window: Window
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


@register
class StartTransferOp(DmaOp):
    """Start copying `source` to `target`, one of which is in L1 and the other in main memory.

    Until the token is waited for, `target` holds anything and `source` must not be written.
    """

    OPERATION_NAME = "dma.start_transfer"
    OPERANDS = ("memref", "memref")
    RESULTS = ("!dma.token",)

    def __init__(self, source: ir.Value, target: ir.Value) -> None:
        super().__init__(self.build_generic([token_type()], [source, target]))

    @property
    def source(self) -> ir.Value:
        return self.operands[0]

    @property
    def target(self) -> ir.Value:
        return self.operands[1]

    def check(self) -> None:
        super().check()
        source, target = self.source.type, self.target.type
        self.require(
            (source.shape, source.element_type) == (target.shape, target.element_type),
            f"cannot copy {source} to {target}: shape and element type must agree",
        )
        self.require(
            {space_of(source), space_of(target)} in ({Space.L1, Space.WINDOW}, {Space.L1, None}),
            f"cannot copy {source} to {target}: one must be in L1 and the other in main memory",
        )


@register
class WaitForTransferOp(DmaOp):
    """Block until the transfer that gave the token is complete."""

    OPERATION_NAME = "dma.wait_for_transfer"
    OPERANDS = ("!dma.token",)

    def __init__(self, token: ir.Value) -> None:
        super().__init__(self.build_generic([], [token]))


@register
class RingOp(DmaOp):
    """`depth` L1 buffers of type `slot`, which pass from a copying side to a computing side.

    Each side takes the slots in turn and keeps its own place, which runs on across tiles.
    """

    OPERATION_NAME = "dma.ring"
    RESULTS = ("!dma.ring",)

    def __init__(self, slot: ir.MemRefType, depth: int) -> None:
        count = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), depth)
        attributes = {"slot": ir.TypeAttr.get(slot), "depth": count}
        super().__init__(self.build_generic([ring_type()], [], attributes))

    @property
    def slot(self) -> ir.MemRefType:
        return self.attributes["slot"].value

    @property
    def depth(self) -> int:
        return self.attributes["depth"].value

    def check(self) -> None:
        super().check()
        found = {name: type(self.attributes[name]) for name in self.attributes}
        self.require(
            found.get("slot") is ir.TypeAttr
            and isinstance(self.slot, ir.MemRefType)
            and self.slot.has_static_shape,
            "'slot' must be a memref type of static shape",
        )
        self.require(space_of(self.slot) == Space.L1, f"'slot' {self.slot} must be in L1")
        self.require(
            found.get("depth") is ir.IntegerAttr and self.depth > 0,
            "'depth' must be a positive integer",
        )


class RingUser(DmaOp):
    """An op on one side's current slot of a ring."""

    OPERANDS: ClassVar[tuple[str, ...]] = ("!dma.ring",)

    def __init__(self, ring: RingOp, *rest: ir.Value) -> None:
        super().__init__(self.build_generic([ring.slot] * len(self.RESULTS), [ring.result, *rest]))

    @property
    def ring(self) -> RingOp:
        return self.operands[0].owner

    def check(self) -> None:
        super().check()
        self.require(isinstance(self.ring, RingOp), "operand 0 must come from a 'dma.ring'")
        self.ring.check()  # In a graph region it may come later.
        for result in self.results:
            slot = self.ring.slot
            self.require(result.type == slot, f"result {result.type} must be the slot, {slot}")


@register
class AcquireOp(RingUser):
    """On the copying side: block until the next slot is released, and yield it."""

    OPERATION_NAME = "dma.acquire"
    RESULTS = ("memref",)


@register
class PublishOp(RingUser):
    """On the copying side: hand the slot over once the token's transfer ends. Does not block."""

    OPERATION_NAME = "dma.publish"
    OPERANDS = ("!dma.ring", "!dma.token")


@register
class WaitForSlotOp(RingUser):
    """On the computing side: block until the next slot is handed over, and yield it."""

    OPERATION_NAME = "dma.wait_for_slot"
    RESULTS = ("memref",)


@register
class ReleaseOp(RingUser):
    """On the computing side: give the slot back. It must not be read afterwards."""

    OPERATION_NAME = "dma.release"


@register
class SidesOp(DmaOp):
    """Run two regions at the same time, on different hardware. They meet only through rings."""

    OPERATION_NAME = "dma.sides"
    REGIONS = 2
    _ODS_REGIONS = (REGIONS, True)

    def __init__(self) -> None:
        super().__init__(self.build_generic([], []))
        for region in self.regions:
            region.blocks.append()

    @property
    def copying(self) -> ir.Block:
        return self.regions[0].blocks[0]

    @property
    def computing(self) -> ir.Block:
        return self.regions[1].blocks[0]

    def check(self) -> None:
        super().check()
        blocks = [len(region.blocks) for region in self.regions]
        self.require(blocks == [1, 1], "needs two regions of one block each")
        for side in (self.copying, self.computing):
            self.require(not len(side.arguments), "regions take no arguments")
            ends = len(side.operations) and isinstance(side.operations[-1], EndOp)
            self.require(ends, "regions must end with 'dma.end'")


@register
class EndOp(DmaOp):
    """Ends a region of `SidesOp`."""

    OPERATION_NAME = "dma.end"

    def __init__(self) -> None:
        super().__init__(self.build_generic([], []))

    def check(self) -> None:
        super().check()
        op = self.operation
        self.require(
            isinstance(op.parent.opview, SidesOp) and op.block.operations[-1] == op,
            "must be the last op in a region of 'dma.sides'",
        )


def verify(root: ir.Operation) -> None:
    """Raise an `IRError` for the first malformed `dma` op in `root`."""
    found: list[ir.OpView] = []

    def collect(op: ir.Operation) -> ir.WalkResult:
        if op.name.startswith("dma."):
            found.append(op.opview)
        return ir.WalkResult.ADVANCE

    root.walk(collect, ir.WalkOrder.PRE_ORDER)
    for op in found:
        if not isinstance(op, DmaOp):
            raise IRError(op, "is not an op of the dma dialect")
        op.check()


def new_context() -> ir.Context:
    """A context that accepts `dma` ops."""
    context = ir.Context()
    context.allow_unregistered_dialects = True
    return context
