"""Progress bars, on a terminal only."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

DELAY = 1.0  # seconds: quicker work shows nothing
TICK = 0.25
FORMAT = "{desc}: {bar:20} {n_fmt}/{total_fmt} [{elapsed}{postfix}]"


class Progress:
    def __init__(self, bar: Any) -> None:
        self.bar = bar

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        self.bar.set_postfix_str(name, refresh=False)
        yield
        self.bar.update()


@contextlib.contextmanager
def showing(title: str, steps: int) -> Iterator[Progress]:
    """A bar whose clock runs on during a long step, and which leaves nothing behind."""
    done, hidden = threading.Event(), not (sys.stderr and sys.stderr.isatty())
    options: dict[str, Any] = {"delay": DELAY, "miniters": 0, "leave": False, "bar_format": FORMAT}
    with Bar(desc=title, total=steps, disable=hidden, **options) as bar:

        def tick() -> None:
            while not hidden and not done.wait(TICK):
                bar.update(0)

        ticker = threading.Thread(target=tick, daemon=True)
        ticker.start()
        try:
            yield Progress(bar)
        finally:
            done.set()
            ticker.join()


class Bar(tqdm):
    monitor_interval = 0  # or else tqdm leaves a thread behind
