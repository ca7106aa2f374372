"""A generic that extracts from a tensor at computed indices, as a resize or a roll does.

    %y = linalg.generic ins(%rows, %columns) {          in a kernel, %x is one more input, and
      tensor.extract %x[index 0, %row, %column, index 3]      kernel.lookup(%x, %row, %column)

The axes that a loop indexes directly keep their indexing maps, so vectors along them stay vectors.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor

from padc.dialects.kernel import LookupOp
from padc.passes.fusion.dims import Dim, flat, volume
from padc.passes.fusion.policy import FusionPolicy
from padc.passes.support import constants, edit, maps, shapes, views
from padc.passes.support.views import Axis, View


@dataclass(frozen=True)
class Lookup:
    op: maps.Structured
    extract: tensor.ExtractOp
    direct: Mapping[int, int]  # the loop along each axis of the source that has one
    computed: Mapping[int, ir.Value]  # the integer that indexes each other axis

    @property
    def source(self) -> View:
        return views.views_of(self.extract.tensor, widened=True)[0]

    @property
    def is_static(self) -> bool:
        return all(map(views.is_static, [*self.op.op.operands, self.extract.tensor]))

    @property
    def looked_up(self) -> list[int]:
        """The computed axes along which the source varies, in the order of its storage."""
        source = self.source
        return [
            n for n in source.storage_order() if n in self.computed and source.axes[n].is_stored
        ]

    def view(self, loops: Mapping[int, Sequence[Dim]], dims: Sequence[Dim]) -> View:
        """The source with an axis for each of the kernel's `dims`, and then those looked up."""
        source, along = self.source, {}
        for axis, loop in self.direct.items():
            parts = flat(loops[loop])
            for number, dim in enumerate(parts):
                along[dim] = Axis(
                    dim.extent, source.axes[axis].stride * volume(parts[number + 1 :])
                )
        axes = [along.get(dim, Axis(dim.extent, 0)) for dim in dims]
        return View(source.base, [*axes, *(source.axes[axis] for axis in self.looked_up)])

    def natural_axes(self, loops: Mapping[int, Sequence[Dim]]) -> dict[Dim, Axis]:
        """For the dims that stand in place of a computed axis, that axis of the source."""
        others = [loop for loop in self.op.loops if loop not in self.direct.values()]
        computed = sorted(self.computed)
        replaced = [*computed, *computed[-1:] * len(others)]
        return {
            dim: self.source.axes[axis]
            for loop, axis in zip(others, replaced)
            for dim in flat(loops[loop])
        }

    def body(self) -> Callable[..., ir.Value]:
        """Computes the result from the source's element, and then one of each of the inputs."""
        body, extract = self.op.body, self.extract.result
        indices = [self.computed[axis] for axis in self.looked_up]

        def compute(source: ir.Value, *elements: ir.Value) -> ir.Value:
            known = dict(zip(body.arguments, elements))
            found = (
                LookupOp(source, edit.inline_known(known, indices)).result if indices else source
            )
            known[extract] = edit.convert_float(found, extract.type)
            return edit.inline_known(known, [edit.yielded(body)])[0]

        return compute


def read(op: ir.OpView | ir.Block) -> Lookup | None:
    """`op`, if it has known sizes, one extraction, and otherwise only arithmetic."""
    if not isinstance(op, linalg.GenericOp) or len(op.results) != 1:
        return None
    ops = list(op.regions[0].blocks[0].operations)
    extracts = [each for each in ops if isinstance(each, tensor.ExtractOp)]
    structured = maps.Structured.match(op) if len(extracts) == 1 else None
    if structured is None or not structured.is_elementwise:
        return None
    (extract,), extents = extracts, structured.extents
    if not all(map(shapes.is_known, [*op.operands, extract.tensor])):
        return None
    direct, computed = {}, {}
    for axis, (at, size) in enumerate(zip(extract.indices, shapes.shape_of(extract.tensor))):
        if isinstance(at.owner, linalg.IndexOp) and extents[at.owner.dim.value] == size:
            direct[axis] = at.owner.dim.value
        elif isinstance(at.owner, arith.IndexCastOp):
            computed[axis] = at.owner.in_
        elif size > 1:
            return None
    known = {*structured.body.arguments, extract.result}
    wanted = [*computed.values(), edit.yielded(structured.body)]
    is_plain = all(is_arithmetic(value, known) for value in wanted)
    is_once = len(set(direct.values())) == len(direct)
    return Lookup(structured, extract, direct, computed) if is_plain and is_once else None


def taken(op: ir.OpView | ir.Block, policy: FusionPolicy) -> Lookup | None:
    """`op`, if it is a lookup that `policy` lets a map kernel compute."""
    lookup = read(op) if policy.lookups else None
    return lookup if lookup and (policy.open_lookups or lookup.is_static) else None


def reordered(value: ir.Value) -> tuple[ir.Value, dict[int, np.ndarray]] | None:
    """The tensor of which `value` only reorders some axes, and the constant indices along each."""
    lookup = read(value.owner)
    if not lookup or edit.yielded(lookup.op.body) != lookup.extract.result:
        return None
    op, source, orders = lookup.op, lookup.extract.tensor, {}
    keeps_axes = all(axis == loop for axis, loop in lookup.direct.items())
    if source.type != value.type or not keeps_axes or list(op.output[1]) != maps.identity(op.loops):
        return None
    inputs = dict(zip(op.body.arguments, op.inputs))
    for axis, index in lookup.computed.items():
        order, along = inputs.get(index, (index, []))
        if maps.loops_in(along) != [axis] or not constants.is_constant(order):
            return None
        orders[axis] = constants.read_bits(order).ravel()
    return source, orders


def is_arithmetic(value: ir.Value, known: set[ir.Value]) -> bool:
    """Whether `value` comes from `known` ones by ops that cannot trap. It is then known too."""
    if value in known or edit.is_constant(value):
        return True
    op = value.owner
    if isinstance(op, ir.Block) or not edit.in_scalar_code(op):
        return False
    may_trap = op.name in edit.INTEGER_DIVISIONS and not edit.is_constant(op.operands[1])
    is_plain = op.name.startswith(("arith.", "math.")) and not may_trap
    if is_plain and all(is_arithmetic(operand, known) for operand in op.operands):
        known.add(value)
    return value in known
