"""Makes IREE's gathers read whole tensors. Its code generation fails on one that reads a slice.

%part = dispatch.tensor.load %x [2] [5] [3]     %whole = dispatch.tensor.load %x [0] [20] [1]
%y = tensor.extract %part[%i]              ->   %y = tensor.extract %whole[2 + 3 * %i]

It runs on the dispatches that IREE has formed, which show just the slices that it has fused.
"""

from collections.abc import Iterator, Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith, tensor

from padc.passes.support import edit
from padc.passes.support.index import Int

LOAD = "iree_tensor_ext.dispatch.tensor.load"


def read_whole_tensors(module: ir.Module) -> None:
    for op in edit.find(module.operation, tensor.ExtractOp):
        load = op.tensor.owner
        if getattr(load, "name", None) == LOAD and not Load(load).is_whole:
            part = Load(load)
            with ir.InsertionPoint(load), op.location:
                whole = part.build_whole()
            with ir.InsertionPoint(op), op.location:
                edit.replace(op, tensor.extract(whole, list(part.in_whole(op.indices))))


class Load:
    """The operands and attributes of a load, for which the bindings have no class."""

    def __init__(self, op: ir.OpView) -> None:
        self.op, operands = op, iter(op.operands)
        [self.source], self.dynamic_sizes, *holes = (
            [next(operands) for _ in range(count)] for count in op.attributes["operandSegmentSizes"]
        )
        self.offsets, self.sizes, self.strides = (
            edit.mixed(op.attributes[f"static_{name}"], dynamic)
            for name, dynamic in zip(("offsets", "sizes", "strides"), holes)
        )
        # The source's type is `!iree_tensor_ext.dispatch.tensor<ACCESS:TYPE>`.
        self.whole_type = ir.Type.parse(str(self.source.type).partition(":")[2][:-1])

    @property
    def is_whole(self) -> bool:
        whole = edit.mixed(self.whole_type.shape, self.dynamic_sizes)
        starts_at_zero = all(isinstance(n, int) and n == 0 for n in self.offsets)
        same_sizes = all(type(a) is type(b) and a == b for a, b in zip(whole, self.sizes))
        return starts_at_zero and same_sizes

    def build_whole(self) -> ir.Value:
        rank, dynamic = self.whole_type.rank, self.dynamic_sizes
        lists = {"offsets": [0] * rank, "sizes": self.whole_type.shape, "strides": [1] * rank}
        attributes = {f"static_{name}": ir.DenseI64ArrayAttr.get(x) for name, x in lists.items()}
        attributes["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get(
            [1, len(dynamic), 0, len(dynamic), 0]
        )
        return ir.Operation.create(
            LOAD, [self.whole_type], [self.source, *dynamic, *dynamic], attributes
        ).result

    def in_whole(self, indices: Sequence[ir.Value]) -> Iterator[ir.Value]:
        """The slice may have dropped axes of one element."""
        kept = list(zip(self.op.result.type.shape, indices))
        for offset, size, stride in zip(self.offsets, edit.split(self.sizes)[1], self.strides):
            is_kept = bool(kept) and kept[0][0] == size
            step = arith.muli(kept.pop(0)[1], Int.of(stride).value) if is_kept else 0
            yield (Int.of(offset) + Int.of(step)).value
