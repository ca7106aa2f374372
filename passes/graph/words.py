"""The dot product of the elements in two words of 32 bits, as the body of a contraction."""

from enum import Enum

from iree.compiler import ir
from iree.compiler.dialects import arith

from padc.passes.graph.quantisation.parameters import number_of
from padc.passes.support import edit
from padc.passes.support.edit import int_type

WORD_BITS = 32


class Element(Enum):
    """What a word holds: how many bits each has, and the op that widens it."""

    UNSIGNED = 8, arith.ExtUIOp
    SIGNED = 8, arith.ExtSIOp
    BF16 = 16, arith.ExtFOp

    @property
    def bits(self) -> int:
        return self.value[0]

    @property
    def cast(self) -> type:
        return self.value[1]

    @property
    def shifts(self) -> range:
        """The first bit of each element of a word."""
        return range(0, WORD_BITS, self.bits)

    @property
    def of_filter(self) -> "Element":
        """What a filter holds, for an image that holds this."""
        return Element.SIGNED if self is Element.UNSIGNED else self

    def extract(self, word: ir.Value, shift: int, to: ir.Type) -> ir.Value:
        shifted = arith.shrui(word, arith.constant(word.type, shift)) if shift else word
        bits = arith.trunci(int_type(self.bits), shifted)
        element = arith.bitcast(ir.BF16Type.get(), bits) if self is Element.BF16 else bits
        return self.cast(to, element).result


BYTES = Element.UNSIGNED, Element.SIGNED


def build_dot(kind: Element, image: ir.Value, weights: ir.Value, total: ir.Value) -> ir.Value:
    """`total` plus the products of the elements. `kind` is that of the image."""
    add, multiply = (arith.addf, arith.mulf) if kind is Element.BF16 else (arith.addi, arith.muli)
    for shift in kind.shifts:
        a, b = (
            kind.extract(image, shift, total.type),
            kind.of_filter.extract(weights, shift, total.type),
        )
        total = add(total, multiply(a, b))
    return total


def read_dot(body: ir.Block) -> Element | None:
    """What the image holds, if `body` is what `build_dot` makes."""
    kinds = [str(argument.type) for argument in body.arguments]
    if kinds not in (["i32", "i32", "i32"], ["i32", "i32", "f32"]):
        return None
    total, terms = edit.yielded(body), list[object]()
    while isinstance(add := total.owner, arith.AddIOp | arith.AddFOp):
        if not isinstance(add.rhs.owner, arith.MulIOp | arith.MulFOp):
            return None
        total = add.lhs
        terms.insert(0, list(map(read_element, add.rhs.owner.operands)))
    image, weights, accumulator = body.arguments
    for kind in Element:
        wanted = [[(image, n, kind), (weights, n, kind.of_filter)] for n in kind.shifts]
        if total == accumulator and terms == wanted:
            return kind
    return None


def read_element(value: ir.Value) -> tuple[ir.Value, float | None, Element] | None:
    """The word that `value` is an element of, its first bit there, and its kind."""
    kind = next((kind for kind in Element if isinstance(value.owner, kind.cast)), None)
    if kind is None:
        return None
    bits = value.owner.in_
    if bits.type == ir.BF16Type.get() and isinstance(bits.owner, arith.BitcastOp):
        bits = bits.owner.in_
    if bits.type != int_type(kind.bits) or not isinstance(bits.owner, arith.TruncIOp):
        return None
    if isinstance(shift := bits.owner.in_.owner, arith.ShRUIOp):
        return shift.lhs, number_of(shift.rhs), kind
    return bits.owner.in_, 0, kind
