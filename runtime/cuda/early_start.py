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
    def __init__(self, ptx: str) -> None:
        self.sizes = {
            entry.partition("(")[0]: int(found[1])
            for entry in ptx.split(".entry ")[1:]
            if (found := re.search(rf"{re.escape(EARLY_BYTES)} (\d+)", entry))
        }
        self.region_bytes = aligned(max(self.sizes.values(), default=0))

    def added_to(self, scratch_bytes: int) -> int:
        """The size of the scratch memory, of which IREE uses `scratch_bytes`."""
        return aligned(scratch_bytes) + REGIONS * self.region_bytes

    def assign(self, commands: Sequence[Command], end: Place) -> list[Command]:
        """`commands`, with regions before the `end` of the scratch that no two in a row share."""
        scratch, size = end

        def region(number: int) -> Place:
            return scratch, size - (1 + number % REGIONS) * self.region_bytes

        return [
            replace(command, places=[*command.places[:-1], region(number)])
            if isinstance(command, Launch) and ptx_name(command) in self.sizes
            else command
            for number, command in enumerate(commands)
        ]


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def ptx_name(launch: Launch) -> str:
    return re.sub(r"\W", "_", launch.kernel)
