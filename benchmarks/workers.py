"""Worker processes that start quickly. This module imports no torch."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import forkserver
from typing import TypeVar
from unittest import mock

from padc.errors import Error

T = TypeVar("T")

# What a compilation imports. None of it starts a thread, so it is safe to fork afterwards.
PRELOADED = [
    "torch",
    "torch._dynamo",
    "torch.export._trace",
    "padc.driver.build",
    "padc.frontends.torch",
    "padc.benchmarks.cuda_artifacts",
]


def start_server() -> None:
    """Begin the imports, once for all workers, in the process that they will be forked from."""
    forkserver.set_forkserver_preload(PRELOADED)
    # An import may ask whether there is a GPU. If CUDA answered, no worker could use it.
    with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        forkserver.ensure_running()


def pool(jobs: int, sees_gpu: bool = False) -> ProcessPoolExecutor:
    """A worker for each job, as far as there are cores beside the caller's."""
    start_server()
    count = max(1, min(jobs, len(os.sched_getaffinity(0)) - 1))
    context = multiprocessing.get_context("forkserver")
    return ProcessPoolExecutor(count, context, None if sees_gpu else hide_gpu)


def hide_gpu() -> None:
    """torch.export would otherwise open a CUDA context, even for a model on the host."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def run(function: Callable[..., T], *arguments: object) -> T:
    """What a worker is given to call, since an error that holds IR cannot be pickled."""
    try:
        return function(*arguments)
    except Exception as error:
        kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
        raise Error(f"{kind}{error}") from error
