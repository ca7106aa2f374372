"""Loops over scalars inside a kernel, and over passes of kernels on the host."""

from collections.abc import Callable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import scf

from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Size, Tensor
from padc.passes.support import edit


def repeat(
    count: Size, carried: Sequence[Scalar], step: Callable[..., Sequence[Scalar]]
) -> list[Scalar]:
    """Apply `step(trip, *carried)` `count` times, in the function of `tabulate` or on the host."""
    start, stop, stride = (Scalar.of(bound).index for bound in (0, count, 1))
    op = scf.ForOp(start, stop, stride, [x.value for x in carried])
    with ir.InsertionPoint(op.body):
        given = [Scalar(value, x.dtype) for value, x in zip(op.inner_iter_args, carried)]
        scf.yield_([x.value for x in step(Scalar(op.induction_variable), *given)])
    return [Scalar(value, x.dtype) for value, x in zip(op.results, carried)]


def in_passes(
    x: Tensor, extent: Size, radix: int, step: Callable[[Tensor, Size], Tensor]
) -> Tensor:
    """Apply `step(x, length)` for each length of 1, `radix`, `radix`^2.. that is below `extent`."""
    if isinstance(extent, int):
        length = 1
        while length < extent:
            x, length = step(x, length), length * radix
        return x
    initial = [x.value, Scalar.of(1).index]
    types = [value.type for value in initial]
    op = scf.WhileOp(types, initial)
    test, body = op.before.blocks.append(*types), op.after.blocks.append(*types)
    with ir.InsertionPoint(test):
        scf.condition((Scalar(test.arguments[1]) < extent).value, list(test.arguments))
    with ir.InsertionPoint(body):
        current = Scalar(body.arguments[1])
        result = step(Tensor(body.arguments[0], x.dtype, x.shape), current)
        scf.yield_([edit.cast_to(result.value, types[0]), (current * radix).index])
    return Tensor(op.results[0], x.dtype, x.shape)
