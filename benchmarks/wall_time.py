"""Wall time of calls on the cpu, for runtimes that share its cores."""

import statistics
import time
from collections.abc import Callable, Mapping

ROUNDS = 7
WARM_UP_S = 0.01
BURST_S = 0.03
QUIET_S = 0.01  # a scheduler tick or more, since a running thread's time is counted at ticks
PATIENCE_S = 1.0

Call = Callable[[], object]


def medians_us(calls: Mapping[str, Call]) -> dict[str, float]:
    """The median over rounds, in each of which every runtime has the cores for one burst.

    Within a burst a runtime's workers may spin between calls, which is its best. They are asleep
    before the next runtime starts. Taking turns spreads the machine's drift over all of them.
    """
    bursts: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            wait_for_idle_workers()
            burst(call, WARM_UP_S)
            bursts[name].append(statistics.median(burst(call, BURST_S)))
    return {name: 1e6 * statistics.median(seconds) for name, seconds in bursts.items()}


def burst(call: Call, seconds: float) -> list[float]:
    """The times of back-to-back calls that fill `seconds`: one at least."""
    times, end = [], time.perf_counter() + seconds
    while True:
        start = time.perf_counter()
        call()
        now = time.perf_counter()
        times.append(now - start)
        if now >= end:
            return times


def wait_for_idle_workers() -> None:
    """Sleep until no thread of this process is spinning."""
    for _ in range(round(PATIENCE_S / QUIET_S)):
        before = time.process_time()
        time.sleep(QUIET_S)
        if time.process_time() - before < QUIET_S / 10:
            return
    raise TimeoutError("idle worker threads never stop spinning: is OMP_WAIT_POLICY set to ACTIVE?")
