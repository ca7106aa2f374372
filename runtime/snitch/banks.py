"""An estimate of the cycles that FREP loops lose to conflicts in L1's banks.

A bank serves one request in a cycle, and the engine takes eight banks at a time with priority. The
loss depends on how the streams of all cores fall together, so the start of their loops is simulated
cycle by cycle, once with the engine and once without, and the rates stand for the rest.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import cycle
from typing import NamedTuple

import numpy as np

from padc.runtime.snitch.hardware import BANKS, DMA_BYTES, STREAM_WORD

CREDITS = 4  # the words that a stream may have requested and not yet used up
LINE_BANKS = DMA_BYTES // STREAM_WORD
IDLE = 0xFF  # among the engine's beats
# Cores leave a barrier together and collide, until they have drifted apart. So many cycles are
# simulated for that, and then so many for the steady rate.
WARM_UP, SAMPLE = 320, 256


class Reads(NamedTuple):
    """What one stream gives a loop: the banks of its first words, each used `repeats` times."""

    banks: bytes
    repeats: int


class Loop(NamedTuple):
    """An FREP loop, whose `length` instructions take `period` cycles if no word is late."""

    streams: tuple[Reads, ...]
    length: int
    period: int


class Port:
    """A stream, with the request that it is making."""

    def __init__(self, reads: Reads) -> None:
        self.banks, self.repeats = cycle(reads.banks), reads.repeats
        self.bank = next(self.banks)
        self.uses = 0  # that the words which have arrived are still good for
        self.served_at = -1


def engine_beats(starts: np.ndarray, counts: np.ndarray, cycles: int) -> bytes:
    """Which eight banks a transfer takes in each of its first cycles, or `IDLE`.

    Its rows begin at `starts` in L1 and have `counts` beats, which are spread over `cycles`.
    """
    rows = zip((starts[:SAMPLE] // DMA_BYTES).tolist(), counts.tolist())
    lines = (first + beat for first, count in rows for beat in range(count))
    pace, found = cycles / counts.sum(), bytearray([IDLE]) * min(cycles, SAMPLE)
    for number, line in enumerate(lines):
        if (now := int(number * pace)) >= len(found):
            break
        found[now] = line % (BANKS // LINE_BANKS)
    return bytes(found)


@lru_cache(maxsize=256)
def progress(loops: Sequence[Loop], beats: bytes) -> tuple[float, float]:
    """The cycles of work that a core gets done, on average, in the warm-up and in the sample."""
    cores = [[Port(reads) for reads in loop.streams] for loop in loops]
    ports = [port for core in cores for port in core]
    # A core's place in the period of its loop. It issues in the first cycles, and then waits.
    places, done = [0] * len(cores), [0, 0]
    for now in range(-WARM_UP, SAMPLE):
        winners: dict[int, Port] = {}
        busy = beats[now % len(beats)]
        for port in ports:
            has_credit = port.uses <= (CREDITS - 1) * port.repeats
            if has_credit and port.bank // LINE_BANKS != busy:
                rival = winners.get(port.bank)
                if rival is None or port.served_at < rival.served_at:
                    winners[port.bank] = port
        for number, (loop, core) in enumerate(zip(loops, cores)):
            issues = places[number] < loop.length
            if not issues or all(port.uses for port in core):
                for port in core if issues else ():
                    port.uses -= 1
                places[number] = (places[number] + 1) % loop.period
                done[now >= 0] += 1
        for port in winners.values():
            port.uses += port.repeats
            port.bank, port.served_at = next(port.banks), now + WARM_UP
    return done[0] / len(cores), done[1] / len(cores)


def loss(loops: Sequence[Loop], work: int, beats: bytes) -> float:
    early, steady = progress(loops, beats)
    first = min(work, early)
    return first * WARM_UP / early + (work - first) * SAMPLE / steady - work


def delay(loops: Sequence[Loop], looping: int, running: int, beats: bytes, copying: int) -> int:
    """The cycles that a core loses between two barriers.

    With no conflicts it would run for `running` cycles, `looping` of them in its loops. The engine
    is `copying` for so many cycles of the same time, of which `beats` are a sample.
    """
    alone = loss(loops, looping, bytes([IDLE]))
    if not beats:
        return round(alone)
    beside = loss(loops, looping, beats)
    overlap = min(copying / (running + beside), 1)
    return round(overlap * beside + (1 - overlap) * alone)
