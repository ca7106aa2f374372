"""The step that asks a target's cost model."""

from collections.abc import Iterator
from dataclasses import replace

from iree.compiler import ir
from iree.compiler.dialects import func

from padc import targets
from padc.dialects.diagnostics import IRError
from padc.passes.memory.expand_attention import attention_of
from padc.passes.support.kernel import KERNEL, TF32, TILING, Kernel, is_attention, kernels
from padc.passes.support.tiling import from_attribute
from padc.targets.target import recorded_threads


def choose_tiles(module: ir.Operation, *, target: str = "cpu") -> None:
    """Record on each kernel, as `padc.tiling`, the tiling that the target's cost model picks.

    A kernel that has one already keeps it.
    """
    record = targets.of(module, target)
    for function, kernel in untiled(module):
        function.attributes[TILING] = record.choose_tiling(kernel).attribute()
    for function in filter(is_attention, kernels(module, bufferized=False)):
        if record.attention_tiling is None:
            raise IRError(function, f"is an attention, which the target {target} has no kernel for")
        if TILING not in function.attributes:
            function.attributes[TILING] = record.attention_tiling(
                attention_of(function)
            ).attribute()


def untiled(module: ir.Operation) -> Iterator[tuple[func.FuncOp, Kernel]]:
    """The kernels that have no tiling yet, other than attentions."""
    tf32 = from_attribute(module.attributes[TF32]) if TF32 in module.attributes else ()
    threads = recorded_threads(module)
    for function in kernels(module, bufferized=False):
        if TILING not in function.attributes and not is_attention(function):
            may_round = function.attributes[KERNEL].value in tf32
            yield function, replace(Kernel.read(function), tf32=may_round, threads=threads)
