"""An estimate of when instructions arrive: each core holds a few lines, and all share a cache.

The shared cache refills through the engine's port, so a miss waits behind the bursts in flight.
"""

from collections.abc import Callable
from functools import cache

LINE_BYTES = 64
PRIVATE_LINES, SHARED_LINES = 8, 256
HIT, MISS = 4, 14  # cycles to get a line from the shared cache, and from an idle main memory
BRANCH, JAL = 0x63, 0x6F


class SharedCache:
    def __init__(self) -> None:
        self.arrivals: dict[int, int] = {}  # the cycle of each line, the oldest first

    def restart_clock(self) -> None:
        """A new run finds the lines of the last."""
        self.arrivals = dict.fromkeys(self.arrivals, 0)

    def request(self, line: int, now: int, port_free: Callable[[int], int]) -> int:
        """The cycle in which a core gets `line`."""
        arrival = self.arrivals.get(line)
        if arrival is None or arrival > now + MISS:  # Cores are simulated in turn, not in order.
            arrival = min(port_free(now) + MISS, arrival or 2**63)
            self.arrivals[line] = arrival
            if len(self.arrivals) > SHARED_LINES:
                del self.arrivals[next(iter(self.arrivals))]
        return max(arrival, now + HIT)


class PrivateCache:
    """A core's own lines. On entering one, it asks for the one that is likely to come next."""

    def __init__(
        self, shared: SharedCache, word_at: Callable[[int], int], port_free: Callable[[int], int]
    ) -> None:
        self.shared, self.word_at, self.port_free = shared, word_at, port_free
        self.arrivals: dict[int, int] = {}
        self.predicted = cache(self.predict)

    def enter(self, address: int, now: int) -> int:
        """The cycle in which the instruction at `address` can issue."""
        now = max(now, self.request(address // LINE_BYTES, now))
        self.request(self.predicted(address), now)
        return now

    def request(self, line: int, now: int) -> int:
        if line not in self.arrivals:
            if len(self.arrivals) == PRIVATE_LINES:
                del self.arrivals[next(iter(self.arrivals))]
            self.arrivals[line] = self.shared.request(line, now, self.port_free)
        return self.arrivals[line]

    def predict(self, address: int) -> int:
        """The line after that of `address`, unless a jump or a backward branch comes first."""
        following = address // LINE_BYTES + 1
        for at in range(address, following * LINE_BYTES, 4):
            if (distance := taken_distance(self.word_at(at))) is not None:
                return (at + distance) // LINE_BYTES
        return following


def taken_distance(word: int) -> int | None:
    """How far the instruction jumps, if the prefetcher expects it to."""
    backward = word >> 31
    if word & 0x7F == JAL:
        return (word & 0xFF000 | word >> 9 & 0x800 | word >> 20 & 0x7FE) - (backward << 20)
    if word & 0x7F == BRANCH and backward:
        return (word << 4 & 0x800 | word >> 20 & 0x7E0 | word >> 7 & 0x1E) - (1 << 12)
    return None
