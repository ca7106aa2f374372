"""Measuring on a GPU: padc beside torch eager, torch.compile and cuDNN's convolution alone."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import nullcontext
from functools import partial

import torch
from torch._inductor import config as inductor_config
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import padc
from padc.benchmarks import cuda_artifacts, kernel_time, machine, workloads
from padc.benchmarks.cuda_artifacts import Artifact
from padc.benchmarks.kernel_time import Call
from padc.benchmarks.report import (
    COMPILE,
    CUDNN,
    FREEZE,
    PADC,
    STATIC,
    TORCH,
    Ceilings,
    Report,
    Row,
)
from padc.benchmarks.suites import SUITES, Suite

DEVICE = "cuda"
PRODUCT_SIZE = 8192
COPY_BYTES = 1 << 30
# Rows share a profiler session, which is slow to start, until they reach either of these.
SESSION_ROWS, SESSION_BYTES = 12, 4 << 30

Runner = Callable[..., object]
Ready = tuple[Row, dict[str, Call]]


def inductor(module: torch.nn.Module, suite: Suite) -> Runner:
    """A whole model gets CUDA graphs here, and frozen weights from `rows`."""
    mode = "reduce-overhead" if suite.whole_models else None
    return torch.compile(module, dynamic=False, mode=mode)


def frozen(module: torch.nn.Module, suite: Suite) -> Runner:
    return torch.compile(module, dynamic=False, backend="padc", options={"freeze": True})


def convolution_alone(block: torch.nn.Module, suite: Suite) -> Runner:
    """The block's convolution with zero padding, and with no bias, activation or residual."""
    layer = block.get_submodule("conv")
    if isinstance(layer, torch.nn.ConvTranspose1d | torch.nn.ConvTranspose2d):
        transpose: Runner = (F.conv_transpose1d, F.conv_transpose2d)[len(layer.stride) - 1]
        amounts = layer.stride, layer.padding, layer.output_padding
        return lambda x: transpose(x, layer.weight, None, *amounts)
    assert isinstance(layer, torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Conv3d)
    convolve: Runner = (F.conv1d, F.conv2d, F.conv3d)[len(layer.stride) - 1]
    options = layer.stride, layer.padding, layer.dilation, layer.groups
    return lambda x, *residual: convolve(x, layer.weight, None, *options)


RUNNERS: dict[str, Callable[[torch.nn.Module, Suite], Runner]] = {
    TORCH: lambda module, suite: module,
    COMPILE: inductor,
    CUDNN: convolution_alone,
    FREEZE: frozen,
}
PEERS = [*RUNNERS, STATIC]  # A worker compiles the last.
TRACED_BY_DYNAMO = {COMPILE, FREEZE}


def start(suite: str, peers: Sequence[str] | None, threads: int | None) -> Report:
    """Set torch's modes and measure the ceilings, for a report that has no rows yet."""
    if threads is not None:
        raise padc.Error("a thread count applies only to the cpu target")
    peers = SUITES[suite].default_peers(PEERS) if peers is None else list(peers)
    if CUDNN in peers and not SUITES[suite].conv_blocks:
        raise padc.Error(f"the peer {CUDNN} is one convolution, and the cases of {suite} are not")
    if FREEZE in peers and not SUITES[suite].whole_models:
        raise padc.Error(f"{FREEZE} times whole models, and the cases of {suite} are not")
    if STATIC in peers and not SUITES[suite].open_sizes:
        raise padc.Error(f"{STATIC} is a peer for open sizes, and the cases of {suite} have none")
    if not torch.cuda.is_available():
        raise padc.Error(f"the cuda target needs a GPU, and torch {torch.__version__} sees none")
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    hardware = machine.hardware() | {"gpu": torch.cuda.get_device_name()}
    libraries = {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    versions, by_wall_time = machine.versions() | libraries, SUITES[suite].whole_models
    return Report(suite, "cuda", None, peers, hardware, versions, ceilings(), [], by_wall_time)


def ceilings() -> Ceilings:
    a, b, c = torch.randn(3, PRODUCT_SIZE, PRODUCT_SIZE, dtype=torch.bfloat16, device=DEVICE)
    source, target = torch.randn(2, COPY_BYTES // 4, device=DEVICE)
    calls = {"product": partial(torch.mm, a, b, out=c), "copy": partial(target.copy_, source)}
    for call in calls.values():
        call()
    (timings,) = kernel_time.timings([calls])
    return Ceilings(
        1e6 * 2 * PRODUCT_SIZE**3 / timings["product"].us, 1e6 * 2 * COPY_BYTES / timings["copy"].us
    )


def rows(report: Report, names: Sequence[str]) -> Iterator[Row]:
    suite = SUITES[report.suite]
    # `prepare` resets the compiler.
    most_rows = 1 if TRACED_BY_DYNAMO.intersection(report.peers) else SESSION_ROWS
    session: list[Ready] = []
    # Dynamo reads this setting too, and would not see it among the options of `torch.compile`.
    freezing = inductor_config.patch(freezing=True) if suite.whole_models else nullcontext()
    with freezing, cuda_artifacts.compiling(report.suite, names, DEVICE) as artifacts:
        for name in names:
            session.append(prepare(name, suite, report.peers, artifacts[name]))
            held = sum(row.bytes for row, _ in session)
            if len(session) == most_rows or held >= SESSION_BYTES or name == names[-1]:
                wait(artifacts.values())  # The workers use every core, and the GPU.
                measure(session)
                yield from (row for row, _ in session)
                session.clear()
                release_memory()


@torch.no_grad()
def prepare(name: str, suite: Suite, peers: Sequence[str], compiled: Future[Artifact]) -> Ready:
    """Build a case and check each runtime on it. Those that pass get a call."""
    row = Row(name)
    with row.attempt("case"):
        torch.backends.cudnn.benchmark = False  # only the peers are worth cuDNN's search
        with torch.device(DEVICE):  # far quicker than drawing the inputs on the host
            module, inputs = workloads.build(suite.cases[name], "cuda", place=DEVICE)
        # A view is laid out anew, like the rotation's copies.
        inputs = [x if x._base is None else x.clone() for x in inputs]
        row.flops, row.bytes = suite.work(module, inputs)

        peers = () if name in suite.twins else peers
        if suite.whole_models:  # The weights that Inductor freezes must be those of the artifact.
            runners = load_artifact(row, compiled, module, peers)
            runners |= warm_peers(row, suite, peers, module, inputs)
        else:  # The peers search and compile while a worker does the same for padc.
            warm = warm_peers(row, suite, peers, module, inputs)
            runners = load_artifact(row, compiled, module, peers) | warm
        passed = checked(row, suite, runners, module, inputs)
        sets = rotation(inputs, suite.unread_input, kernel_time.most_calls(len(passed)))
        return row, {runtime: partial(call_with_next, runners[runtime], sets) for runtime in passed}
    return row, {}


def load_artifact(
    row: Row, compiled: Future[Artifact], module: torch.nn.Module, peers: Sequence[str]
) -> dict[str, Runner]:
    """padc's models, unless it failed. `module` gets the weights that they were compiled with."""
    with row.attempt(PADC):
        artifact = compiled.result()
        module.load_state_dict(torch.load(artifact.weights))
        model = padc.load(artifact.model)
        row.kernels = model.kernels
        if artifact.static and STATIC in peers:
            return {PADC: model, STATIC: padc.load(artifact.static)}
        return {PADC: model}
    return {}


def warm_peers(
    row: Row,
    suite: Suite,
    peers: Sequence[str],
    module: torch.nn.Module,
    inputs: Sequence[torch.Tensor],
) -> dict[str, Runner]:
    """Let the peers search and compile."""
    if TRACED_BY_DYNAMO.intersection(peers):
        torch.compiler.reset()  # cases share a `forward`, whose recompilations are limited
    torch.backends.cudnn.benchmark = True
    runners = {}
    for peer in filter(RUNNERS.__contains__, peers):
        # Inductor's setting would have dynamo trace otherwise than it does for padc's users.
        as_for_users = inductor_config.patch(freezing=False) if peer == FREEZE else nullcontext()
        with row.attempt(peer), as_for_users:
            runner = RUNNERS[peer](module, suite)
            runner(*inputs)
            runners[peer] = runner
    return runners


def checked(
    row: Row,
    suite: Suite,
    runners: Mapping[str, Runner],
    module: torch.nn.Module,
    inputs: Sequence[torch.Tensor],
) -> list[str]:
    """The runtimes that are right."""
    torch.backends.cudnn.benchmark = False
    expected = suite.reference(module, inputs)
    torch.backends.cudnn.benchmark = True
    for runtime, runner in runners.items():
        if runtime not in (TORCH, CUDNN):
            with row.attempt(runtime):
                poison(runner(*inputs))
                results = runner(*inputs)
                expected.require_match(results)
                if runtime in (PADC, FREEZE):
                    expected.require_layouts(results)
    return [runtime for runtime in runners if runtime not in row.errors]


def poison(outputs: object) -> None:
    """The next call gets the same memory, in which a cell that it skips must not be right."""
    for y in tree_leaves(outputs):
        y.fill_(math.nan)


@torch.no_grad()
def measure(session: Sequence[Ready]) -> None:
    """Time the rows together. If that fails, each gets a second try alone."""
    session = [(row, calls) for row, calls in session if calls]
    torch.backends.cudnn.benchmark = True
    try:
        for (row, _), timings in zip(session, kernel_time.timings([c for _, c in session])):
            row.timings = timings
    except Exception:
        for row, calls in session:
            with row.attempt("case"):
                (row.timings,) = kernel_time.timings([calls])


def release_memory() -> None:
    """padc's weights are allocated outside torch's cache, which must leave them room."""
    if torch.cuda.memory_reserved() > torch.cuda.get_device_properties(DEVICE).total_memory / 2:
        torch.cuda.empty_cache()


def rotation(
    inputs: Sequence[torch.Tensor], unread: int | None, calls: int
) -> Iterator[list[torch.Tensor]]:
    """The inputs and copies of them, enough that each of `calls` calls finds its own out of L2."""
    past_l2 = 2 * torch.cuda.get_device_properties(DEVICE).L2_cache_size
    size = sum(x.nbytes for number, x in enumerate(inputs) if number != unread)
    count = min(math.ceil(past_l2 / size), calls) if size else 1
    copies = [
        [x if number == unread else x.clone() for number, x in enumerate(inputs)]
        for _ in range(count - 1)
    ]
    torch.zeros(past_l2, dtype=torch.uint8, device=DEVICE)  # evicts the copies just written
    return itertools.cycle([list(inputs), *copies])


def call_with_next(runner: Runner, sets: Iterator[list[torch.Tensor]]) -> object:
    return runner(*next(sets))
