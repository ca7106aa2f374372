"""Gives kernels their tuned tilings, which the cache keeps by problem, device and compiler."""

import contextlib
import json
from functools import cached_property

from iree.compiler import ir
from iree.compiler.dialects import func

from padc import cache, targets
from padc.errors import Error
from padc.frontends.program import blaming
from padc.options import Options
from padc.passes.support import dispatch, kernel_form
from padc.passes.support.kernel import TILING, Kernel
from padc.support import fingerprint, progress
from padc.targets.choose_tiles import untiled
from padc.tuning import search
from padc.tuning.benches import Bench, open_bench
from padc.tuning.trial import Trial

FORMAT_VERSION = 1
TUNED = "padc.tuned"  # on a kernel: its tiling is the tuner's


class Tuner:
    def __init__(self, options: Options) -> None:
        self.options, self.shelf = options, f"{cache.TUNINGS}/{options.target}"
        self.bench: Bench | None = None
        if options.tune:
            self.bench = open_bench(options)
        elif cache.has(self.shelf):
            with contextlib.suppress(Error):  # Without the device, no result applies.
                self.bench = open_bench(options)
        # For each problem that was met, its tuned tiling as MLIR text, if it has one.
        self.tilings: dict[str, str | None] = {}

    @cached_property
    def compiler(self) -> str | None:
        """Another padc may make other code of a tiling, and nothing has checked that code."""
        return fingerprint.compiler()

    def key(self, problem: str) -> str | None:
        if self.bench is None or self.compiler is None:
            return None
        return fingerprint.digest([str(FORMAT_VERSION), problem, self.bench.name(), self.compiler])

    def kept(self, problem: str) -> str | None:
        key = self.key(problem)
        record = cache.load(self.shelf, key) if key else None
        return json.loads(record)["tiling"] if record else None

    def result(self, problem: str) -> str | None:
        if problem not in self.tilings:
            self.tilings[problem] = self.kept(problem)
        return self.tilings[problem]

    def would_repeat(self, tilings: dict[str, str | None]) -> bool:
        """Whether a compile would now use the same `tilings` as an earlier one did."""
        if self.options.tune and None in tilings.values():
            return False
        return all(self.kept(problem) == tiling for problem, tiling in tilings.items())

    def tune(self, module: ir.Operation) -> None:
        """Search for each kernel that has no result yet."""
        problems = {problem_of(*found): found for found in untiled(module)}
        new = {problem: found for problem, found in problems.items() if not self.result(problem)}
        with progress.showing("tuning", len(new)) as bar:
            for problem, (function, kernel) in new.items():
                name = function.name.value
                with bar.step(name), blaming(f"cannot tune {name}"):
                    record = self.measure(function, kernel, module)
                self.tilings[problem] = str(record["tiling"])
                self.keep(problem, record)

    def measure(
        self, function: func.FuncOp, kernel: Kernel, module: ir.Operation
    ) -> dict[str, object]:
        target = targets.get(self.options.target, self.options.cpu)
        assert self.bench and target.candidates
        tilings = search.shortlist(target.choose_tiling(kernel), target.candidates(kernel))
        if len(tilings) == 1 or dispatch.executable_of(function) is None:
            return {"tiling": str(tilings[0].attribute())}
        trial = Trial.of(function, kernel, module)
        outcome = search.search(trial, tilings, self.bench, self.options)
        return {
            "tiling": str(outcome.winner.attribute()),
            "kernel": str(function.type),
            "microseconds": round(outcome.seconds * 1e6, 2),
            "default_microseconds": round(outcome.default_seconds * 1e6, 2),
            "timed": outcome.timed,
            "rejected": outcome.rejected,
        }

    def keep(self, problem: str, record: dict[str, object]) -> None:
        key = self.key(problem)
        if self.bench and key and self.compiler == fingerprint.compiler():
            record = {"format": FORMAT_VERSION, "device": self.bench.name(), **record}
            cache.store(self.shelf, key, json.dumps(record, indent=2).encode())

    def apply(self, module: ir.Operation) -> None:
        """Record its tiling on each kernel that has a result. The cost model does the rest."""
        for function, kernel in untiled(module):
            if tiling := self.result(problem_of(function, kernel)):
                function.attributes[TILING] = ir.Attribute.parse(tiling)
                function.attributes[TUNED] = ir.UnitAttr.get()


def problem_of(function: func.FuncOp, kernel: Kernel) -> str:
    """A digest of all that the kernel computes, which is the same in any model."""
    stages = function.operation.clone(ip=False)
    if not kernel.is_cell:  # Stored results name the stages alone, which then say everything.
        kernel_form.inline_stages(stages)
    text = stages.get_asm(use_local_scope=True).replace(f"@{function.name.value}", "@", 1)
    return fingerprint.digest([text, str(kernel.tf32)])
