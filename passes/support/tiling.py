"""The record of how a kernel is to be tiled, which joins a cost model to the passes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import func

from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.dialects.kernel import Role
from padc.passes.support.kernel import TILING, Sizes
from padc.passes.support.maps import Terms

L1_ORDER = [Role.of(letter) for letter in "tpsrgcqk"]


@dataclass(frozen=True)
class Tiling:
    """How a kernel is tiled. A loop that a field does not name has size 1 there."""

    # The trips of each loop in one tile product.
    tile: Sizes
    # The loop that is innermost in every L1 buffer, along which vectors run.
    lanes: str
    # The trips of each loop that one thread holds in registers, or unrolls.
    block: Sizes = field(default_factory=dict)
    # The lanes of a vector.
    width: int = 1
    # The name of the target's tile product.
    product: str = "fma"
    # The taps that one copy of the image serves, although a product takes them one at a time.
    halo: Sequence[str] = ()
    # Whether a worker keeps one block of filters, copied once, for all its tiles.
    resident: bool = False
    # Whether the filter is laid out tile by tile in main memory.
    packed: bool = False
    # The output channels that are packed together, if they are fewer than a tile's.
    panel: int = 0
    # Whether successive tiles share their filters; if not, they share their pixels.
    filters_outer: bool = False
    # At most so many workers share the tiles. With 0, each tile has its own.
    workers: int = 0
    # The slots of the ring of each operand.
    depth: Sizes = field(default_factory=dict)
    # The operands that are read or written where they are, with no copy to L1.
    in_place: Sequence[str] = ()
    # Where the accumulator is kept.
    accumulator: str = dma.Space.L1
    # Whether a tile of the image that holds nothing but zero padding is left out. The cpu's
    # direct product leaves out a register block's taps, after a check that its weights are finite.
    skips_padding: bool = False
    # The threads that share a reduced loop of a tile.
    team: Sizes = field(default_factory=dict)
    # The factors without the lanes whose axes have the same order in L1 as in main memory.
    unpermuted: Sequence[str] = ()

    def size(self, loop: str) -> int:
        return self.tile.get(loop, 1)

    def attribute(self) -> ir.Attribute:
        return to_attribute({entry.name: getattr(self, entry.name) for entry in fields(self)})

    @staticmethod
    def read(function: func.FuncOp) -> "Tiling":
        if TILING not in function.attributes:
            raise IRError(function, f"has no '{TILING}': run --choose-tiles first")
        try:
            tiling = Tiling(**from_attribute(function.attributes[TILING]))
        except (TypeError, AttributeError) as error:
            raise IRError(function, f"has a malformed '{TILING}': {error}") from None
        for entry in fields(tiling):
            if not is_valid(getattr(tiling, entry.name), entry.type):
                raise IRError(function, f"has a malformed '{entry.name}' in its '{TILING}'")
        if tiling.width < 1 or tiling.accumulator not in (dma.Space.L1, dma.Space.REGISTERS):
            raise IRError(function, f"has a malformed 'width' or 'accumulator' in its '{TILING}'")
        return tiling


def l1_order(axes: Sequence[Terms], lanes: str) -> list[int]:
    """The order of an operand's axes in L1, which is `L1_ORDER` with the lanes last."""

    def place(axis: int) -> tuple[bool, int, str]:
        roles = ((L1_ORDER.index(Role.of(loop)), loop) for loop in axes[axis])
        role, loop = min(roles, default=(-1, ""))
        # Lanes along `c` run along the channels of each product.
        names = ["c" if Role.CHANNEL.has(name) else name for name in axes[axis]]
        return lanes in names, role, loop

    return sorted(range(len(axes)), key=place)


def is_valid(value: object, kind: object) -> bool:
    """Whether a field of a tiling has the type `kind`. Sizes are positive."""
    if kind == Sizes:
        return isinstance(value, dict) and all(type(n) is int and n > 0 for n in value.values())
    if kind == Sequence[str]:
        return isinstance(value, tuple) and all(isinstance(name, str) for name in value)
    if kind is int:
        return type(value) is int and value >= 0
    return not isinstance(kind, type) or isinstance(value, kind)


def to_attribute(value: object) -> ir.Attribute:
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, int):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
    if isinstance(value, str):
        return ir.StringAttr.get(value)
    if isinstance(value, Mapping):
        return ir.DictAttr.get({key: to_attribute(item) for key, item in value.items()})
    assert isinstance(value, Sequence)
    return ir.ArrayAttr.get([to_attribute(item) for item in value])


def from_attribute(attribute: ir.Attribute) -> Any:
    if isinstance(attribute, ir.DictAttr):
        named = (attribute[number] for number in range(len(attribute)))
        return {entry.name: from_attribute(entry.attr) for entry in named}
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(from_attribute(item) for item in attribute)
    return attribute.value
