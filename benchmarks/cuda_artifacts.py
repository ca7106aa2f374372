"""Compile a suite's GPU-sized cases in worker processes, from modules and inputs on the GPU."""

import gc
import io
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import padc
from padc.benchmarks import workers, workloads
from padc.benchmarks.networks import Case, Factory
from padc.benchmarks.open_sizes import Resized, dynamic_shapes
from padc.benchmarks.suites import SUITES

LARGE_BYTES = 1 << 30  # Cases with more input take turns, or they would fill the GPU.


@dataclass(frozen=True)
class Artifact:
    """A compiled case, and the state dict that it was compiled with."""

    model: Path
    weights: Path
    static: Path | None = None  # if `model` has open sizes: the same for the case's sizes alone


@contextmanager
def compiling(
    suite: str, names: Sequence[str], device: str
) -> Iterator[dict[str, Future[Artifact]]]:
    """Start compiling each case from tensors on `device`. The files last as long as the context."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        many, one = (workers.pool(jobs, sees_gpu=True) for jobs in (len(names), 1))
        for pool in (many, one):
            stack.callback(pool.shutdown, cancel_futures=True)

        def submit(name: str) -> Future[Artifact]:
            inputs: list[torch.Tensor] = []
            with suppress(ModuleNotFoundError):  # The case's row will name the package.
                _, inputs = on_meta(SUITES[suite].cases[name])
            pool = one if sum(x.nbytes for x in inputs) > LARGE_BYTES else many
            return pool.submit(workers.run, compile_case, suite, name, Path(folder), device)

        yield {name: submit(name) for name in names}


def compile_case(suite: str, name: str, folder: Path, device: str) -> Artifact:
    torch.set_num_threads(1)
    artifact = Artifact(folder / f"{name}.vmfb", folder / f"{name}.pt")
    case = SUITES[suite].cases[name]
    module, inputs = without_data(case, device)
    with redirect_stderr(io.StringIO()):  # progress bars would cross the table
        if isinstance(case, Resized):
            artifact = replace(artifact, static=folder / f"{name}.static.vmfb")
        padc.compile(module, inputs, target="cuda").save(artifact.static or artifact.model)
        if isinstance(case, Resized):
            inputs = [torch.empty_like(x, device=device) for x in on_meta(case.example)[1]]
            sizes = dynamic_shapes(inputs, case.axes)
            padc.compile(module, inputs, "cuda", dynamic_shapes=sizes).save(artifact.model)
    torch.save(module.state_dict(), artifact.weights)
    del module, inputs
    gc.collect()
    torch.cuda.empty_cache()
    return artifact


def on_meta(factory: Factory) -> Case:
    with torch.device("meta"):
        return workloads.build(factory, "cuda", place="meta")


def without_data(factory: Factory, device: str = "cpu") -> Case:
    """The GPU-sized case on `device`, with the cpu case's weights and inputs that are not set."""
    module, inputs = on_meta(factory)
    if module.state_dict():
        small, _ = workloads.build(factory, "cpu")
        module.to_empty(device=device).load_state_dict(small.state_dict())
        for name, buffer in small.named_buffers():  # A state dict leaves some of them out.
            module.get_buffer(name).copy_(buffer)
    return module, [torch.empty_like(x, device=device) for x in inputs]
