"""What a target supplies to the shared pipeline."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from iree.compiler import ir

from padc.dialects.kernel import AttentionOp
from padc.errors import Error
from padc.passes.fusion.policy import FusionPolicy
from padc.passes.support.kernel import THREADS, Kernel
from padc.passes.support.tiling import Tiling, to_attribute
from padc.targets.stream_options import StreamOptions

HOST = "host"
CPU = "padc.cpu"  # on a module: LLVM's name for the processor. Without it, the host's.


@dataclass(frozen=True)
class Offload:
    """For a device that IREE cannot use. What is no kernel of padc's runs on the host."""

    # The name of the pass that marks the ops which must stay on the host.
    selection: str
    # Replaces the dispatches of padc's kernels by calls, and may write their code to a folder.
    link: Callable[[ir.Module, str | os.PathLike[str] | None], None] | None = None
    # The names of the passes that fit the kernels to the device, before they are tiled.
    legalization: Sequence[str] = ()


@dataclass(frozen=True)
class Recurrences:
    """For a target whose kernels can hold a loop over time."""

    # Replaces each recurrence of a module by an executable, if the target's lowering cannot.
    lower: Callable[[ir.Operation], None] | None = None
    # The options of `form-recurrences`.
    f64: bool = True
    step_rows: int = 0


@dataclass(frozen=True)
class EdgeOptions:
    """The options of `split-edges`."""

    least_elements: int
    least_terms: int = 0


@dataclass(frozen=True)
class PhaseOptions:
    """The options of `split-phases`: when a transposed convolution is worth several kernels."""

    least_cells: int
    least_saved: int
    open_sizes: bool = False
    ample_saved: int = 0


@dataclass(frozen=True)
class Sharing:
    """The options of `split-reductions`, for a device whose tensor cores take weight gradients."""

    workers: int
    accumulators: int  # of one worker


@dataclass(frozen=True)
class DotProducts:
    """The options of `fold-quantisation` and `pack-channels`: what a device's dot products take."""

    signed: bool = False  # whether an image's bytes are signed, as a filter's are
    bf16: bool = False


@dataclass(frozen=True)
class Target:
    # The cost model.
    choose_tiling: Callable[[Kernel], Tiling]
    # The most that a kernel may take of L1, and what each buffer there is aligned to.
    l1_bytes: int
    l1_alignment: int
    # Whether copying and computing run on different hardware.
    has_sides: bool
    # The name of its last pass.
    lowering: str
    # The flags that select it in IREE.
    iree_flags: Sequence[str]
    offload: Offload | None = None
    # The tilings that the tuner may time, the best estimate first. Without any, it cannot tune.
    candidates: Callable[[Kernel], Sequence[Tiling]] | None = None
    # LLVM's name for the processor that IREE's own kernels run on, unless that is a GPU.
    cpu: str | None = None
    # Without it, a recurrence stays a loop on the host.
    recurrences: Recurrences | None = None
    # The earlier spelling of `fusion`, which it overrides.
    streams: StreamOptions | None = None
    # Without it, a transposed convolution is always one kernel.
    phases: PhaseOptions | None = None
    # The names of the passes that rewrite tile products once their rings are assigned.
    expansions: Sequence[str] = ()
    # Edits a module whose kernels IREE has translated to LLVM.
    after_translation: Callable[[ir.Operation], None] | None = None
    # Describes what the code depends on of the machine that compiles it, for the cache's key.
    local_device: Callable[[], str] = str
    # Environment variables that tell a worker process the same, so that it need not ask the device.
    environment: Callable[[], Mapping[str, str]] = dict
    # Whether its products may round f32 operands to TF32, where the model's framework allows that.
    has_tf32: bool = False
    # The suffix of IREE's object file, if each kernel stays one. Otherwise the kernels are linked.
    object_suffix: str | None = None
    # Which of the ops between contractions become kernels.
    fusion: FusionPolicy = FusionPolicy()
    # Whether copies overlap products within one program, which all threads of a worker run.
    pipelines_copies: bool = False
    # The names of the passes after its lowering, if IREE cannot compile what that gives.
    finishing: Sequence[str] = ()
    # Without it, a quantised model's kernels compute as the importers wrote them.
    dot_products: Callable[[], DotProducts] | None = None
    # The cost model for attentions, if `fusion` forms them.
    attention_tiling: Callable[[AttentionOp], Tiling] | None = None
    # Whether its kernels may have phase loops, which take the place of `phases` where they can.
    has_phase_loops: bool = False
    # Without it, a long sum of products is split only as far as its accuracy needs.
    sharing: Callable[[], Sharing] | None = None
    # Whether its `dot_products` take words of 32 bits, and not single elements.
    packs_channels: bool = False
    # With no `sharing`, a sum with few results still takes up to so many parts, for its threads.
    cheap_parts: int = 0
    # Without it, the gradient of a reflect or replicate pad is always a kernel of its own.
    edges: EdgeOptions | None = None


def record_cpu(module: ir.Operation, cpu: str) -> None:
    if cpu != HOST:
        module.attributes[CPU] = ir.StringAttr.get(cpu)


def recorded_cpu(module: ir.Operation) -> str:
    if CPU not in module.attributes:
        return HOST
    if not isinstance(module.attributes[CPU], ir.StringAttr):
        raise Error(f"'{CPU}' must be a processor's name, but is {module.attributes[CPU]}")
    return module.attributes[CPU].value


def record_threads(module: ir.Operation, threads: int) -> None:
    if threads:
        module.attributes[THREADS] = to_attribute(threads)


def recorded_threads(module: ir.Operation) -> int:
    if THREADS not in module.attributes:
        return 0
    count = module.attributes[THREADS]
    if not isinstance(count, ir.IntegerAttr) or count.value < 1:
        raise Error(f"'{THREADS}' must be a positive integer, but is {count}")
    return count.value


def ranked(scored: Iterable[tuple[float, Tiling]]) -> list[Tiling]:
    """The tilings of a cost model, in the order of their estimates."""
    return [tiling for _, tiling in sorted(scored, key=lambda pair: pair[0])]
