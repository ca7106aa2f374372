"""The weight gradient of narrow groups, such as a depthwise one's, becomes that of wider ones.

    dw[g, k, p, c] = sum of x[.., g, c] * dy[.., g, k]
        ->    wide[G, (i k), p, (j c)] = sum of x[.., G, (j c)] * dy[.., G, (i k)]
              dw[(G i), k, p, c]       = sum over j of wide[G, (i k), p, (j c)] where j = i

Most of those products are not needed, but a tensor core takes no longer over a full tile.
"""

from collections.abc import Sequence
from math import gcd

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

from padc.dialects.kernel import Role
from padc.passes.graph.split_reductions import expanded, joined
from padc.passes.support import constants, edit, maps, shapes, weight_gradients
from padc.passes.support.kernel import divisors
from padc.passes.support.maps import Access, Structured

WIDTH = 64  # the most channels or features of a merged group
ALIGNMENT = 8  # It is copied faster if both are a multiple of this.


def merge_groups(module: ir.Operation) -> None:
    """Merge the groups of each weight gradient in 16 bits, and keep the diagonal of its result."""
    for found in edit.find(module, linalg.GenericOp, host_only=True):
        if (op := weight_gradients.match(found)) and (count := groups_to_merge(op)) > 1:
            with ir.InsertionPoint(found), found.location:
                edit.replace(found, merged(op, count))
    edit.erase_unused(module)


def groups_to_merge(op: Structured) -> int:
    extents, is_narrow = op.extents, edit.element_bytes(op.inputs[0][0].type.element_type) == 2
    if not (is_narrow and {"g", "k"} <= set(extents) and Role.TAP.among(extents)):
        return 1
    channels = Role.PIXEL.among(extents)[-1]
    if not (follows_groups(op.inputs[0], channels) and follows_groups(op.inputs[1], "k")):
        return 1
    widths = extents[channels], extents["k"]
    counts = [n for n in divisors(extents["g"]) if n * max(widths) <= WIDTH]
    return max(counts, key=lambda n: (n * gcd(*widths) % ALIGNMENT == 0, n), default=1)


def follows_groups(access: Access, loop: str) -> bool:
    axes = list(access[1])
    return axes[axes.index({"g": 1}) + 1 :][:1] == [{loop: 1}]


def merged(op: Structured, count: int) -> ir.Value:
    channels, element = Role.PIXEL.among(op.loops)[-1], op.op.result.type.element_type
    narrow = op.extents | {"g": op.extents["g"] // count, "i": count, "j": count}
    wide = narrow | {loop: narrow[loop] * count for loop in (channels, "k")}

    def regrouped(access: Access) -> Access:
        value, axes = access
        at = list(axes).index({"g": 1})
        value, _ = expanded(value, with_member(axes), narrow)
        return collapsed(value, at + 1), axes

    axes = op.output[1]
    empty = shapes.empty([maps.span(terms, wide) for terms in axes], element)
    products = maps.generic(
        op.loops,
        list(map(regrouped, op.inputs)),
        (linalg.fill(edit.zero(element), outs=[empty]), axes),
        lambda *terms: edit.inline(op.body, terms),
    ).result
    groups = [
        [*maps.identity(["i"] * ("k" in terms) + ["j"] * (channels in terms)), terms]
        for terms in axes
    ]
    blocks = on_diagonal(*expanded(products, groups, narrow), count)
    written = sum(with_member(axes), [])
    totals = shapes.empty([maps.span(terms, narrow) for terms in written], element)
    zeros = linalg.fill(edit.zero(element), outs=[totals])
    return collapsed(joined(blocks, (zeros, written)), written.index({"g": 1}))


def with_member(axes: Sequence[maps.Terms]) -> list[list[maps.Terms]]:
    """`axes`, with the loop `i` over the members of a merged group after that over the groups."""
    return [[terms, {"i": 1}] if "g" in terms else [terms] for terms in axes]


def on_diagonal(blocks: ir.Value, axes: Sequence[maps.Terms], count: int) -> Access:
    """`blocks`, with zeros wherever its loops `i` and `j` differ."""
    element, numbers = blocks.type.element_type, range(len(axes))
    members = [list(axes).index({loop: 1}) for loop in "ij"]
    ordinals = constants.build_constant(
        np.arange(count, dtype=np.int32), ir.IntegerType.get_signless(32)
    )

    def masked(product: ir.Value, i: ir.Value, j: ir.Value, _: ir.Value) -> ir.Value:
        return arith.select(arith.cmpi(arith.CmpIPredicate.eq, i, j), product, edit.zero(element))

    whole = maps.identity(numbers)
    inputs = [(blocks, whole), *((ordinals, maps.identity([number])) for number in members)]
    output = shapes.empty(blocks.type.shape, element), whole
    return maps.generic(numbers, inputs, output, masked).result, axes


def collapsed(value: ir.Value, axis: int) -> ir.Value:
    """`value` with `axis` and the next as one."""
    shape, groups = value.type.shape, [[n] for n in range(value.type.rank)]
    shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
    groups[axis : axis + 2] = [[axis, axis + 1]]
    return tensor.collapse_shape(shapes.tensor_type(shape, value.type.element_type), value, groups)
