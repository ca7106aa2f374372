"""The ops that move tiles between buffers, and hand them from one side to the other."""

from typing import ClassVar

from iree.compiler import ir

from padc.dialects.base import CheckedOp
from padc.dialects.dma.base import Space, register, ring_type, space_of, token_type


@register
class StartTransferOp(CheckedOp):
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
class WaitForTransferOp(CheckedOp):
    """Block until the transfer that gave the token is complete."""

    OPERATION_NAME = "dma.wait_for_transfer"
    OPERANDS = ("!dma.token",)

    def __init__(self, token: ir.Value) -> None:
        super().__init__(self.build_generic([], [token]))


@register
class RingOp(CheckedOp):
    """`depth` L1 buffers of type `slot`, which pass from a copying side to a computing side.

    Each side takes the slots in turn and keeps its own place, which runs on across tiles.
    A ring may also carry finished tiles out, and then all its slots start with the computing side.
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


class RingUser(CheckedOp):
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
class SidesOp(CheckedOp):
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
class EndOp(CheckedOp):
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
