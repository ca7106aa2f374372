"""The record that describes a GPU to the shared cost model and emitters."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Costs:
    """The constants of the cost model, in cycles unless their names say otherwise."""

    l2_bytes_per_cycle: float  # into one multiprocessor, when all of them read
    memory_bytes_per_cycle: float  # for the whole GPU
    copy_latency: int
    shortest_product: int  # A tile product that is over sooner waits for its barriers.
    per_product: int  # the overheads of one tile product, and of one output tile
    per_tile: int
    # In a gather: to compute a chunk's address from scratch, to step to the next row, to move an
    # element through a register, and to wait for a batch of loads.
    gather_address: int
    gather_row: int
    gather_element: int
    gather_batch: int
    # To translate the address of a page, which bounds a copy whose rows lie far apart.
    per_page: int = 0


@dataclass(frozen=True)
class Gpu:
    multiprocessors: int
    warp: int  # the threads that run in lockstep
    schedulers: int  # the warps that a multiprocessor issues in one cycle
    resident_threads: int  # of one multiprocessor
    computing_threads: int  # of a workgroup: those that hold accumulators
    gather_threads: int  # of a workgroup: those that copy tiles
    accumulator_registers: int  # the most that a thread spends on accumulators
    vector_bytes: int  # of the widest load
    line_bytes: int  # of a cache line
    l1_bytes: int  # the shared memory that tiles may take
    l1_alignment: int
    max_depth: int  # the most slots of a ring
    costs: Costs
    # The sizes in bytes that a thread can copy to shared memory without a register, widest first.
    async_copy_bytes: tuple[int, ...] = ()
    # The longest edge of a box that a copy engine takes. It is 0 if there is no such engine.
    engine_box: int = 0
    # Whether a kernel can leave out the tiles of its image that are nothing but padding.
    skips_padding: bool = False
    # Whether the threads of a workgroup can share a reduction.
    has_teams: bool = False
    l2_bytes: int = 0  # With 0, no operand is taken to stay there.
    page_bytes: int = 2 << 20

    @property
    def issue_width(self) -> int:
        """The threads that a multiprocessor issues an instruction for in one cycle."""
        return self.schedulers * self.warp

    @property
    def all_threads(self) -> int:
        """The threads that the whole GPU runs at once."""
        return self.multiprocessors * self.resident_threads
