"""Where the tile that a product reads has the zeros between an image's elements."""

from collections.abc import Sequence
from typing import NamedTuple

from iree.compiler import ir

GAPS = "padc.gaps"  # on a product: a `Gap` for each axis of its image's tile


class Gap(NamedTuple):
    """Along an axis, the place `i` holds a zero unless `start + i` is a multiple of `step`."""

    step: int = 1
    start: int = 0


def write(product: ir.OpView, gaps: Sequence[Gap]) -> None:
    product.attributes[GAPS] = ir.ArrayAttr.get([ir.DenseI64ArrayAttr.get(gap) for gap in gaps])


def read(product: ir.OpView) -> list[Gap]:
    return [Gap(*gap) for gap in product.attributes[GAPS]] if GAPS in product.attributes else []
