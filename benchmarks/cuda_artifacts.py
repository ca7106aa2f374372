"""Compile a suite's GPU-sized cases in worker processes, which do not touch the GPU."""

import multiprocessing
import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

import padc
from padc.benchmarks import workloads
from padc.benchmarks.suites import SUITES


@dataclass(frozen=True)
class Artifact:
    """A compiled case, and the state dict that it was compiled with."""

    model: Path
    weights: Path


@contextmanager
def compiling(suite: str, names: Sequence[str]) -> Iterator[dict[str, Future[Artifact]]]:
    """Start compiling every case. The files last as long as the context."""
    cores = os.cpu_count() or 1
    workers = min(cores, len(names))
    with tempfile.TemporaryDirectory() as folder:
        # The compiler hangs after a fork.
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
        try:
            yield {
                name: pool.submit(compile_case, suite, name, Path(folder), cores // workers)
                for name in names
            }
        finally:
            pool.shutdown(cancel_futures=True)


def compile_case(suite: str, name: str, folder: Path, threads: int) -> Artifact:
    torch.set_num_threads(threads)
    module, inputs = workloads.build(SUITES[suite].cases[name], "cuda", place="cpu")
    artifact = Artifact(folder / f"{name}.vmfb", folder / f"{name}.pt")
    try:
        padc.compile(module, inputs, target="cuda").save(artifact.model)
    except Exception as error:
        # An error that holds IR cannot be pickled.
        raise padc.Error(f"cannot compile: {error}") from error
    torch.save(module.state_dict(), artifact.weights)
    return artifact
