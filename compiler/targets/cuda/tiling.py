"""The shared cost model, applied to Hopper's tile products."""

from collections.abc import Iterator

from padc.passes.support.kernel import Kernel
from padc.passes.support.tiling import Tiling
from padc.targets.cuda import local_gpu
from padc.targets.cuda.candidates import candidates
from padc.targets.cuda.cells import tiling as cell_tiling
from padc.targets.gpu import cost_model, in_place
from padc.targets.target import ranked


def choose(kernel: Kernel) -> Tiling:
    if kernel.is_recurrent:
        return ranked(scored(kernel))[0]
    gpu = local_gpu.hopper()
    return in_place.choose(gpu, kernel) or cost_model.best(gpu, kernel, candidates(gpu, kernel))


def tunable(kernel: Kernel) -> list[Tiling]:
    """The tilings that the tuner may time, the best estimate first."""
    is_fixed = kernel.is_recurrent or in_place.choose(local_gpu.hopper(), kernel)
    return [] if is_fixed else ranked(scored(kernel))


def scored(kernel: Kernel) -> Iterator[tuple[float, Tiling]]:
    gpu = local_gpu.hopper()
    if kernel.is_recurrent:
        return cell_tiling.scored(gpu, kernel)
    return cost_model.scored(gpu, kernel, candidates(gpu, kernel))
