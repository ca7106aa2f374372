"""Measuring a training step's forward and backward, under `torch.compile` and in eager torch."""

import copy
import gc
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from statistics import geometric_mean, median
from unittest import mock

import torch
from torch import Tensor, nn
from torch.autograd.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

from padc.benchmarks import kinks, wall_time, workloads
from padc.benchmarks.compile_costs import caches_in
from padc.benchmarks.reference import EAGER_ERRORS
from padc.benchmarks.report import COMPILE, PADC, TORCH, Report, Row, Timing
from padc.benchmarks.suites import SUITES
from padc.errors import Error
from padc.runtime.cpu import scratch
from padc.support.check import TOLERANCES

ROUNDS, STEPS = 5, 6  # on a GPU: the bursts of each runtime, and the steps of one
SILENT = "6"  # a level of the profiler's log, above that of all its messages

PEERS: dict[str, Callable[[nn.Module], Callable[..., Tensor]]] = {
    TORCH: lambda module: module,
    COMPILE: partial(torch.compile, dynamic=False),
}
RUNTIMES = PEERS | {PADC: partial(torch.compile, dynamic=False, backend="padc")}


@dataclass
class Step:
    """Gives a module's result and its gradients, for a loss that has one weight for each result."""

    module: nn.Module
    forward: Callable[..., Tensor]
    x: Tensor
    weights: Tensor
    autocasts: bool = False
    first_s: float = 0.0

    def __call__(self) -> list[Tensor]:
        self.forget_gradients()
        with torch.autocast(self.x.device.type, torch.bfloat16, enabled=self.autocasts):
            y = self.forward(self.x)
        (y * self.weights).sum().backward()
        return [y.detach(), *(p.grad for p in self.parameters if p.grad is not None)]

    @cached_property
    def parameters(self) -> list[nn.Parameter]:
        return list(self.module.parameters())

    def forget_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None


def rows(report: Report, names: Sequence[str]) -> Iterator[Row]:
    for name in names:
        row = Row(name)
        with row.attempt("case"):
            measure(row, prepare(row, report))
        yield row


def prepare(row: Row, report: Report) -> dict[str, Step]:
    """The step of each runtime that is right. Its first has been timed, with empty caches."""
    torch.compiler.reset()
    gc.collect()  # The last case's models hold their scratch memory until then.
    module, (x,) = workloads.build(SUITES[report.suite].cases[row.name], report.target)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        weights = torch.randn_like(module.train()(x))
    row.flops, row.bytes = 3 * counter.get_total_flops(), 2 * x.nbytes
    wide = torch.float32 if x.is_cuda else torch.float64
    exact_module = copy.deepcopy(module).to(wide)
    exact_step = Step(exact_module, exact_module, x.to(wide), weights)
    exact = exact_step()
    torch.backends.cudnn.benchmark = True
    eager = Step(module, module, x, weights, x.is_cuda)()
    steps = {}
    for runtime in (PADC, *report.peers):
        with row.attempt(runtime), empty_caches():
            own = copy.deepcopy(module)
            step, start = Step(own, RUNTIMES[runtime](own), x, weights, x.is_cuda), time.time()
            results = [y.cpu() for y in step()]
            step.first_s = time.time() - start
            try:
                require_match(results, eager, exact)
            except Error:
                if x.is_cuda:
                    raise
                _, *sides = RUNTIMES[runtime](kinks.Sides(own))(x)
                with kinks.Taking(sides):
                    require_match(results, eager, exact, exact_step())
            steps[runtime] = step
    return steps


@contextmanager
def empty_caches() -> Iterator[None]:
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        mock.patch.dict(os.environ, caches_in(folder)),
    ):
        yield


def require_match(
    mine: list[Tensor], eager: list[Tensor], exact: list[Tensor], own: list[Tensor] | None = None
) -> None:
    """The norm of each error may be `EAGER_ERRORS` times eager's, and a little of a usual norm.

    The errors are against `exact`, unless `mine` has its `own` reference.
    """
    if [y.shape for y in mine] != [y.shape for y in exact]:
        raise Error("its gradients are not those of eager torch's parameters")
    slack = TOLERANCES["float32"] * geometric_mean(float(y.norm()) or 1.0 for y in exact)
    for number, (y, reference, peer, right) in enumerate(zip(mine, own or exact, eager, exact)):
        error, eagers = (float((a.to(b) - b).norm()) for a, b in ((y, reference), (peer, right)))
        if not error <= EAGER_ERRORS * eagers + slack + TOLERANCES["float32"] * right.norm():
            name = f"gradient {number - 1}" if number else "its result"
            raise Error(f"{name} has an error of {error:.3g}, and eager torch's {eagers:.3g}")


def measure(row: Row, steps: Mapping[str, Step]) -> None:
    on_gpu = all(step.x.is_cuda for step in steps.values())
    for name, us in (medians_on_gpu_us if on_gpu else wall_time.medians_us)(steps).items():
        peak = (peak_on_gpu if on_gpu else peak_on_cpu)(steps[name])
        peak += scratch.shared_bytes() if name == PADC and not on_gpu else 0
        row.timings[name] = Timing(us, us, first_s=steps[name].first_s, peak_bytes=peak)


def medians_on_gpu_us(steps: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """As in a training loop, the host does not wait for the GPU between the steps of a burst."""

    def burst_us(step: Callable[[], object]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(STEPS):
            step()
        torch.cuda.synchronize()
        return 1e6 * (time.perf_counter() - start) / STEPS

    rounds = [{name: burst_us(step) for name, step in steps.items()} for _ in range(ROUNDS + 1)]
    return {name: median(times[name] for times in rounds[1:]) for name in steps}


def peak_on_gpu(step: Step) -> int:
    """How far torch's allocator, which padc's scratch comes from too, grows during one step."""
    step.forget_gradients()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def peak_on_cpu(step: Step) -> int:
    """Likewise, from what that allocator tells torch's profiler. padc's scratch is not in it."""
    step.forget_gradients()
    with mock.patch.dict(os.environ, KINETO_LOG_LEVEL=SILENT), profile(profile_memory=True) as run:
        step()
    assert run.kineto_results
    changes = [event for event in run.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in changes))
