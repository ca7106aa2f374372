"""Memory for what a kernel writes before it waits for the kernel before it.

Such a kernel has its TMA descriptors in its last binding. IREE takes that binding from scratch
memory that the kernel before may still be using, so here it moves to the end of the scratch.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from padc.runtime.commands import EARLY_BYTES, Command, Launch, Place

ALIGNMENT = 256
# A kernel lets the next one start only once it has waited itself, so no more than two overlap.
REGIONS = 2


class EarlyMemory:
    def __init__(self, ptx: str, scratch: int, scratch_bytes: int) -> None:
        """`scratch` is the number of the buffer, of which IREE uses `scratch_bytes`."""
        self.sizes = {
            entry.partition("(")[0]: int(found[1])
            for entry in ptx.split(".entry ")[1:]
            if (found := re.search(rf"{re.escape(EARLY_BYTES)} (\d+)", entry))
        }
        self.scratch, self.start = scratch, aligned(scratch_bytes)
        self.region_bytes = aligned(max(self.sizes.values(), default=0))
        self.end = self.start + REGIONS * self.region_bytes

    def assign(self, commands: Sequence[Command]) -> list[Command]:
        """`commands`, in which kernels that follow each other write to different regions."""
        return [
            replace(command, places=[*command.places[:-1], self.region(number)])
            if isinstance(command, Launch) and ptx_name(command) in self.sizes
            else command
            for number, command in enumerate(commands)
        ]

    def region(self, number: int) -> Place:
        return self.scratch, self.start + number % REGIONS * self.region_bytes


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def ptx_name(launch: Launch) -> str:
    return re.sub(r"\W", "_", launch.kernel)
