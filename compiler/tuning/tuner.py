"""Gives kernels their tuned tilings: those in the cache, and with `tune` new ones."""

import contextlib
import json

from iree.compiler import ir
from iree.compiler.dialects import func

from padc import cache, targets
from padc.dialects.diagnostics import IRError
from padc.errors import Error
from padc.frontends.program import blaming
from padc.options import Options
from padc.passes.support import dispatch, kernel_form
from padc.passes.support.kernel import TILING, Kernel
from padc.passes.support.tiling import Tiling
from padc.support import fingerprint, progress
from padc.targets.choose_tiles import untiled
from padc.tuning import search
from padc.tuning.benches import Bench, open_bench
from padc.tuning.results import Record, Results, shelf_of
from padc.tuning.trial import Trial

TUNED = "padc.tuned"  # on a kernel: its tiling is the tuner's

Problems = dict[str, tuple[func.FuncOp, Kernel]]  # by `problem_of`


class Tuner:
    def __init__(self, options: Options) -> None:
        self.options, self.target = options, targets.get(options.target, options.cpu)
        self.bench: Bench | None = None
        if options.tune:
            self.bench = open_bench(options)
        elif cache.has(shelf_of(options.target)):
            with contextlib.suppress(Error):  # Without the device, no result applies.
                self.bench = open_bench(options)
        self.results: Results | None = None
        if self.bench and (compiler := fingerprint.compiler()):
            self.results = Results(options.target, self.bench.name(), compiler)
        # For each problem that was met, its tuned tiling as MLIR text, if it has one.
        self.tilings: dict[str, str | None] = {}

    def stored(self, problem: str) -> str | None:
        """The problem's tiling in the cache, if this padc has found it right."""
        record = self.results and self.results.load(problem)
        return (
            record["tiling"] if self.results and record and self.results.verdict(record) else None
        )

    def identity(self) -> str:
        """The stored results that no problem's key leads to, for the key of a compiled model."""
        return json.dumps(self.results.of_format_1 if self.results else [])

    def would_repeat(self, tilings: dict[str, str | None]) -> bool:
        """Whether a compile would now use the same `tilings` as an earlier one did."""
        if self.options.tune and None in tilings.values():
            return False
        return all(self.stored(problem) == tiling for problem, tiling in tilings.items())

    def apply(self, module: ir.Operation, may_measure: bool) -> None:
        """Record its tiling on each kernel that has a result. The cost model does the rest."""
        found = [(problem_of(*pair), pair) for pair in untiled(module)]
        for problem, _ in found:
            self.tilings.setdefault(problem, self.stored(problem))
        if may_measure:
            self.carry_over(self.without_tiling(dict(found)), module)
        if may_measure and self.options.tune:
            self.tune(self.without_tiling(dict(found)), module)
        for problem, (function, _) in found:
            if tiling := self.tilings[problem]:
                function.attributes[TILING] = ir.Attribute.parse(tiling)
                function.attributes[TUNED] = ir.UnitAttr.get()

    def without_tiling(self, problems: Problems) -> Problems:
        return {problem: pair for problem, pair in problems.items() if not self.tilings[problem]}

    def carry_over(self, problems: Problems, module: ir.Operation) -> None:
        """Take over what another padc has tuned, where it still gives the default's result."""
        if not (results := self.results):
            return
        pending = {
            problem: records
            for problem, (function, kernel) in problems.items()
            if can_time(function, kernel)
            and (records := results.unchecked(problem, str(function.type)))
        }
        with progress.showing("checking tuned tilings", len(pending)) as bar:
            for problem, records in pending.items():
                function, kernel = problems[problem]
                # If the device or the default fails, a later compile tries again.
                with bar.step(function.name.value), contextlib.suppress(Error):
                    best = self.best_of(records, function, kernel, module)
                    self.tilings[problem] = best["tiling"] if best else None
                    results.store(problem, best or records[0], is_right=best is not None)

    def best_of(
        self, records: list[Record], function: func.FuncOp, kernel: Kernel, module: ir.Operation
    ) -> Record | None:
        """The record with the quickest of the tilings that are still right."""
        assert self.bench
        readable = [(r, tiling) for r in records if (tiling := parse_tiling(r["tiling"], function))]
        tilings = [self.target.choose_tiling(kernel), *(tiling for _, tiling in readable)]
        times = search.race(Trial.of(function, kernel, module), tilings, self.bench, self.options)
        right = [number for number in times if number]
        return readable[min(right, key=times.__getitem__) - 1][0] if right else None

    def tune(self, problems: Problems, module: ir.Operation) -> None:
        with progress.showing("tuning", len(problems)) as bar:
            for problem, (function, kernel) in problems.items():
                name = function.name.value
                with bar.step(name), blaming(f"cannot tune {name}"):
                    record = self.measure(function, kernel, module)
                self.tilings[problem] = record["tiling"]
                if self.results:
                    self.results.store(problem, record)

    def measure(self, function: func.FuncOp, kernel: Kernel, module: ir.Operation) -> Record:
        target = self.target
        assert self.bench and target.candidates
        tilings = search.shortlist(target.choose_tiling(kernel), target.candidates(kernel))
        if len(tilings) == 1 or not can_time(function, kernel):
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


def can_time(function: func.FuncOp, kernel: Kernel) -> bool:
    return dispatch.executable_of(function) is not None and not (
        kernel.is_recurrent or kernel.open_extents
    )


def parse_tiling(text: str, function: func.FuncOp) -> Tiling | None:
    """None if this padc cannot read it."""
    tiled = function.operation.clone(ip=False)
    try:
        tiled.attributes[TILING] = ir.Attribute.parse(text)
        return Tiling.read(tiled)
    except (IRError, ir.MLIRError):
        return None


def problem_of(function: func.FuncOp, kernel: Kernel) -> str:
    """A digest of all that the kernel computes, which is the same in any model."""
    stages = function.operation.clone(ip=False)
    if not kernel.is_recurrent:  # Stored results name the stages alone, which then say everything.
        kernel_form.inline_stages(stages)
    text = stages.get_asm(use_local_scope=True).replace(f"@{function.name.value}", "@", 1)
    return fingerprint.digest([text, str(kernel.tf32)])
