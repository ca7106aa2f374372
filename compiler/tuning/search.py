"""The search for one kernel: pick tilings, compile them, drop the wrong ones, time the rest."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from math import inf, prod

from padc.errors import Error
from padc.options import Options
from padc.passes.support.tiling import Tiling
from padc.runtime import Model
from padc.runtime.signature import leaves
from padc.support import jobs
from padc.tuning.benches import Bench
from padc.tuning.trial import Trial

ROUNDS = 7  # each times every tiling that is still in the race, so that all see the same noise
HOPELESS = 1.5  # times the best: out of the race
MARGIN = 0.98  # of the default's time: a smaller gain may be noise


@dataclass(frozen=True)
class Outcome:
    winner: Tiling
    seconds: float
    default_seconds: float
    timed: int
    rejected: int


def switches(tiling: Tiling) -> object:
    """All of a tiling but its sizes."""
    return replace(tiling, tile={}, block={}, depth={})


def gemm_shape(tiling: Tiling) -> object:
    """All but how its pixels are arranged."""
    pixels = prod(size for loop, size in tiling.tile.items() if loop[0] == "p")
    others = {loop: size for loop, size in tiling.tile.items() if loop[0] != "p"}
    return switches(tiling), pixels, others


# Ways to tell tilings apart, the coarsest first, and how long the list may grow by each.
DISTINCTIONS: list[tuple[Callable[[Tiling], object], int]] = [
    (switches, 6),
    (gemm_shape, 12),
    (lambda tiling: tiling, 16),
]


def shortlist(default: Tiling, ranked: Sequence[Tiling]) -> list[Tiling]:
    """`default`, then the best of each sort. A cost model errs most between unlike tilings."""
    chosen = [default]
    for sort_of, most in DISTINCTIONS:
        seen = [sort_of(tiling) for tiling in chosen]
        for tiling in ranked:
            if len(chosen) < most and sort_of(tiling) not in seen:
                chosen.append(tiling)
                seen.append(sort_of(tiling))
    return chosen


def search(trial: Trial, tilings: Sequence[Tiling], bench: Bench, options: Options) -> Outcome:
    """The first tiling is the default, which wins unless another is clearly quicker."""
    times = race(trial, tilings, bench, options)
    best = min(times, key=lambda number: times[number] * (1 if number else MARGIN))
    return Outcome(tilings[best], times[best], times[0], len(times), len(tilings) - len(times))


def race(
    trial: Trial, tilings: Sequence[Tiling], bench: Bench, options: Options
) -> dict[int, float]:
    """By number, the seconds of each tiling that compiles and gives the result of the first."""
    models = compile_all(trial, tilings, options)
    copies = bench.place(trial.inputs)
    expected = leaves(models[0](*copies[0]))

    def is_right(model: Model) -> bool:
        try:
            actual = leaves(model(*copies[0]))
        except Error:
            return False
        agrees = all(bench.agree(*pair, trial.tolerance) for pair in zip(actual, expected))
        for result in actual:
            result[...] = 99  # The next result may get this memory, and must not find the answer.
        return agrees

    times = {number: inf for number, model in models.items() if not number or is_right(model)}
    racing = list(times)
    for lap in range(ROUNDS):
        for number in racing:
            times[number] = min(times[number], bench.seconds(models[number], copies))
        cutoff = HOPELESS * min(times.values()) if lap else inf
        racing = [number for number in racing if not number or times[number] <= cutoff]
    return times


def compile_all(trial: Trial, tilings: Sequence[Tiling], options: Options) -> dict[int, Model]:
    """By number: the first, and the others that compile. IREE's share runs in other processes."""
    pool = ThreadPoolExecutor(jobs.limit())
    try:
        futures = [pool.submit(trial.compile, tiling, options.target) for tiling in tilings]
        modules = {n: f.result() for n, f in enumerate(futures) if not n or not f.exception()}
    finally:
        pool.shutdown(cancel_futures=True)
    return {number: Model(module, options.threads) for number, module in modules.items()}
