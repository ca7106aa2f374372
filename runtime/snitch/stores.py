"""A core's stores that may not have landed, and the rules for what needs a `fence` after them.

The integer core and the FPU each have a port to memory. The hardware holds an integer access back
behind the FPU's, but not the other way round, and the barrier waits for neither.
"""

from padc.runtime.snitch.hardware import MAIN_MEMORY, STACKS, Fault

WORD = 4


class PendingStores:
    def __init__(self, core: int) -> None:
        self.core = core
        self.by_integer_core: set[int] = set()  # the words, each numbered by its address
        self.shared: int | None = None  # the latest address in L1 that another core may read

    def access(self, address: int, size: int, writes: bool, *, by_fpu: bool) -> None:
        if writes and address < STACKS:
            self.shared = address
        if address >= MAIN_MEMORY:
            return
        words = address // WORD, (address + size - 1) // WORD
        if writes and not by_fpu:
            self.by_integer_core.update(words)
        elif by_fpu and not writes:
            if not self.by_integer_core.isdisjoint(words):
                why = "which can overtake its integer store there, with no fence in between"
                raise Fault(self.core, f"makes an FP load of {address:#010x}, {why}")
        else:  # A spill has been reloaded, or its slot has a new use.
            self.by_integer_core.difference_update(words)

    def fence(self) -> None:
        self.by_integer_core.clear()
        self.shared = None

    def reach_barrier(self, address: int) -> None:
        if self.shared is not None:
            store = f"its store to {self.shared:#010x}"
            raise Fault(
                self.core, f"reaches the barrier at {address:#010x} with no fence after {store}"
            )
