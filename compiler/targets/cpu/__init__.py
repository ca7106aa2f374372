"""A processor, the host's by default: L1 is a packed buffer that stays in a core's cache."""

from padc.targets.cpu import machine, recurrence, tiling
from padc.targets.target import PhaseOptions, Recurrences, StreamOptions, Target, ranked


def for_processor(cpu: str) -> Target:
    return Target(
        choose_tiling=lambda kernel: tiling.choose(kernel, machine.machine(cpu)),
        l1_bytes=machine.Machine.l1_bytes,
        l1_alignment=64,
        has_sides=False,
        lowering="lower-to-cpu",
        iree_flags=machine.iree_flags(cpu),
        candidates=lambda kernel: ranked(tiling.scored(kernel, machine.machine(cpu))),
        cpu=cpu,
        expansions=["expand-winograd"],
        recurrences=Recurrences(recurrence.lower, f64=True, step_rows=0),
        streams=StreamOptions(stream_cells=1 << 16, threads=1),  # A core reads as a lone thread.
        phases=PhaseOptions(least_cells=1 << 16, least_saved=64),
    )


TARGET = for_processor(machine.HOST)
