"""Measuring on a GPU: padc beside torch eager and torch.compile."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial

import torch

import padc
from padc.benchmarks import cuda_artifacts, kernel_time, machine, reference, workloads
from padc.benchmarks.cuda_artifacts import Artifact
from padc.benchmarks.report import PADC, TORCH, Ceilings, Report, Row
from padc.benchmarks.suites import SUITES, Suite

DEVICE = "cuda"
PRODUCT_SIZE = 8192
COPY_BYTES = 1 << 30

Runner = Callable[..., object]

PEERS: dict[str, Callable[[torch.nn.Module], Runner]] = {
    TORCH: lambda module: module,
    "torch.compile": lambda module: torch.compile(module, dynamic=False),
}


def start(suite: str, peers: Sequence[str] | None, threads: int | None) -> Report:
    """Set torch's modes and measure the ceilings, for a report that has no rows yet."""
    if threads is not None:
        raise padc.Error("a thread count applies only to the cpu target")
    if not torch.cuda.is_available():
        raise padc.Error(f"the cuda target needs a GPU, and torch {torch.__version__} sees none")
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    hardware = machine.hardware() | {"gpu": torch.cuda.get_device_name()}
    libraries = {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    peers = list(PEERS if peers is None else peers)
    return Report(suite, "cuda", None, peers, hardware, machine.versions() | libraries, ceilings())


def ceilings() -> Ceilings:
    a, b, c = torch.randn(3, PRODUCT_SIZE, PRODUCT_SIZE, dtype=torch.bfloat16, device=DEVICE)
    source, target = torch.randn(2, COPY_BYTES // 4, device=DEVICE)
    timings = kernel_time.timings(
        {"product": partial(torch.mm, a, b, out=c), "copy": partial(target.copy_, source)}
    )
    return Ceilings(
        1e6 * 2 * PRODUCT_SIZE**3 / timings["product"].us, 1e6 * 2 * COPY_BYTES / timings["copy"].us
    )


def rows(report: Report, names: Sequence[str]) -> Iterator[Row]:
    with cuda_artifacts.compiling(report.suite, names) as artifacts:
        for name in names:
            row = Row(name)
            with row.attempt("case"), torch.no_grad():
                torch.compiler.reset()  # cases share a `forward`, whose recompilations are limited
                torch.cuda.empty_cache()  # IREE allocates outside torch's cache
                measure(row, SUITES[report.suite], report.peers, artifacts)
            yield row


def measure(
    row: Row, suite: Suite, peers: Sequence[str], artifacts: Mapping[str, Future[Artifact]]
) -> None:
    torch.backends.cudnn.benchmark = False  # only the peers are worth cuDNN's search
    with torch.device(DEVICE):  # far quicker than drawing the inputs on the host
        module, inputs = workloads.build(suite.cases[row.name], "cuda", place=DEVICE)
    inputs = [x.clone() for x in inputs]  # laid out like the rotation's copies, even if a view
    row.flops, row.bytes = suite.work(module, inputs)

    runners: dict[str, Runner] = {}
    with row.attempt(PADC):
        artifact = artifacts[row.name].result()
        module.load_state_dict(torch.load(artifact.weights))
        model = padc.load(artifact.model)
        row.kernels = model.kernels
        runners[PADC] = model
    expected = reference.Reference(module, inputs)

    torch.backends.cudnn.benchmark = True
    runners |= {peer: PEERS[peer](module) for peer in peers}
    for runtime, runner in runners.items():
        with row.attempt(runtime):
            outputs = runner(*inputs)
            if runtime != TORCH:
                expected.require_match(outputs)

    wait(artifacts.values())  # compilers on every core would disturb the wall times
    passed = {name: runner for name, runner in runners.items() if name not in row.errors}
    sets = rotation(inputs, kernel_time.calls_made(len(passed)))
    calls = {name: partial(call_with_next, runner, sets) for name, runner in passed.items()}
    row.timings = kernel_time.timings(calls)


def rotation(inputs: Sequence[torch.Tensor], calls: int) -> Iterator[list[torch.Tensor]]:
    """Copies of the inputs, enough that each of `calls` calls finds its own out of L2."""
    past_l2 = 2 * torch.cuda.get_device_properties(DEVICE).L2_cache_size
    count = min(1 + math.ceil(past_l2 / sum(x.nbytes for x in inputs)), calls)
    sets = [[x.clone() for x in inputs] for _ in range(count)]
    torch.zeros(past_l2, dtype=torch.uint8, device=DEVICE)  # evicts the copies just written
    return itertools.cycle(sets)


def call_with_next(runner: Runner, sets: Iterator[list[torch.Tensor]]) -> object:
    return runner(*next(sets))
