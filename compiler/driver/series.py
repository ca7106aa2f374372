"""Several compiles in a row, as for the parts of one graph.

They share worker processes. IREE finishes each in the background, while the passes of the next run.
"""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from padc.driver.build import IREE_STEP, Build
from padc.options import Options
from padc.runtime.model import Model
from padc.support import jobs, progress


class Series(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.workers: dict[str, jobs.Workers] = {}  # by target
        self.background = ThreadPoolExecutor(jobs.limit())
        self.callback(self.background.shutdown, cancel_futures=True)

    def start(self, model: Any, inputs: Sequence[Any], target: str) -> Callable[[], Model]:
        """Run padc's passes. The function that this gives waits for IREE, and loads the model."""
        build = Build(model, inputs, Options(target))
        if target not in self.workers:
            self.workers[target] = self.enter_context(build.new_workers(is_shared=True))
        with progress.showing("compiling", len(build.steps)) as bar:
            module = self.background.submit(build.start(self.workers[target], bar))

        def wait() -> Model:
            with progress.showing("compiling", 1) as bar, bar.step(IREE_STEP):
                return Model(module.result(), None)

        return wait
