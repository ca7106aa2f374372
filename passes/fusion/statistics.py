"""The last stage of a pair of sums takes in all the arithmetic on them, as several results.

    %mean, %variance = moments(%x)
    %scale = rsqrt(%variance + eps)           ->    %mean, %scale, %running = flow.dispatch ..
    %running = 0.9 * %old + 0.1 * %variance

A norm's statistics are small, so each further kernel for them would cost a launch and no work.
"""

from collections.abc import Sequence
from functools import partial

from iree.compiler import ir

from padc.passes.fusion.expression import Expression, operands_of
from padc.passes.fusion.fusible import MAX_OPS, erase_unused
from padc.passes.fusion.group import (
    PLAIN,
    Group,
    Root,
    build_dispatch,
    build_value,
    in_loop_order,
    with_consumer,
)
from padc.passes.fusion.kernel_body import build_map
from padc.passes.fusion.pairs import unpacked
from padc.passes.support import dispatch, edit, maps
from padc.passes.support.views import View

MOST_BUFFERS = 12  # that the epilogue reads and writes. A dispatch has 16, with the stage's own.

Members = dict[ir.Value, Group]


def halves(pairs: ir.Value) -> list[ir.Value]:
    """The two f32 tensors that a tensor of `pairs` holds."""

    def half(number: int, pair: ir.Value, _: ir.Value) -> ir.Value:
        return unpacked(pair)[number]

    read = pairs, maps.identity(range(pairs.type.rank))
    return [build_map([read], ir.F32Type.get(), partial(half, number)) for number in range(2)]


def fuse_statistics(root: Root, outliner: dispatch.Outliner) -> None:
    """Replace `root`, whose users are its `halves`, and the f32 arithmetic after those."""
    members = grow_all(root)
    results, layout = results_of(members), in_loop_order(root)
    epilogues = expressions_of(results)
    with ir.InsertionPoint(root.result.owner), root.result.owner.location:
        stored = build_dispatch(root, epilogues, layout, results[0].value.type, outliner)
        for each in results:
            in_memory = stored[epilogues.index(each.expression)]
            each.value.replace_all_uses_with(build_value(each, in_memory, layout))
    ops = [value.owner for value in members]
    producers = {x.owner for op in ops for x in op.operands if x not in members}
    for op in reversed(ops):
        edit.erase(op)
    erase_unused(producers)


def grow_all(root: Root) -> Members:
    """The values that the root's kernel can compute where it stands, in program order."""
    first = Group([root.result.owner], root.result, View.whole(root.result), root.finish)
    members, consumers = {root.result: first}, set(edit.users(root.result))
    while consumers and len(members) < MAX_OPS:
        op = edit.first_in_block(consumers)
        consumers.remove(op)
        group = with_consumer(first, op, members, PLAIN)
        if group is None or str(group.value.type.element_type) != "f32":
            continue
        reads = operands_of(group.expression)
        larger = members | {group.value: group}
        epilogues = expressions_of(results_of(larger))
        fits = len(epilogues) + len(operands_of(*epilogues)) <= MOST_BUFFERS
        if fits and all(edit.precedes(view.base, first.ops[0]) for view in reads):
            members = larger
            block = op.operation.block
            consumers.update(x for x in edit.users(group.value) if x.operation.block == block)
    return members


def results_of(members: Members) -> list[Group]:
    """Those of `members` that some other op uses."""
    inside = {value.owner for value in members}
    return [group for value, group in members.items() if not inside.issuperset(edit.users(value))]


def expressions_of(groups: Sequence[Group]) -> list[Expression]:
    return list(dict.fromkeys(group.expression for group in groups))
