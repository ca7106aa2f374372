"""Compile a suite's GPU-sized cases in worker processes, which do not touch the GPU."""

import io
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

import padc
from padc.benchmarks import workers, workloads
from padc.benchmarks.networks import Case, Factory
from padc.benchmarks.suites import SUITES


@dataclass(frozen=True)
class Artifact:
    """A compiled case, and the state dict that it was compiled with."""

    model: Path
    weights: Path


@contextmanager
def compiling(suite: str, names: Sequence[str]) -> Iterator[dict[str, Future[Artifact]]]:
    """Start compiling every case. The files last as long as the context."""
    with tempfile.TemporaryDirectory() as folder:
        pool = workers.pool(len(names))
        try:
            job = partial(workers.run, compile_case, suite)
            yield {name: pool.submit(job, name, Path(folder)) for name in names}
        finally:
            pool.shutdown(cancel_futures=True)


def compile_case(suite: str, name: str, folder: Path) -> Artifact:
    torch.set_num_threads(1)
    module, inputs = without_data(SUITES[suite].cases[name])
    artifact = Artifact(folder / f"{name}.vmfb", folder / f"{name}.pt")
    with redirect_stderr(io.StringIO()):  # progress bars would cross the table
        padc.compile(module, inputs, target="cuda").save(artifact.model)
    torch.save(module.state_dict(), artifact.weights)
    return artifact


def without_data(factory: Factory) -> Case:
    """The GPU-sized case with the cpu case's weights, and inputs that are never touched."""
    with torch.device("meta"):
        module, inputs = workloads.build(factory, "cuda", place="meta")
    if module.state_dict():
        weights = workloads.build(factory, "cpu")[0].state_dict()
        module.to_empty(device="cpu").load_state_dict(weights)
    return module, [torch.empty_like(x, device="cpu") for x in inputs]
