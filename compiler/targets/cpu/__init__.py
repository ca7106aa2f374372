"""A processor, the host's by default: L1 is a packed buffer that stays in a core's cache."""

from padc.passes.fusion.policy import FusionPolicy
from padc.targets.cpu import attention, dots, machine, tiling
from padc.targets.target import EdgeOptions, PhaseOptions, Recurrences, Target, ranked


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
        local_device=lambda: machine.describe(cpu),
        expansions=["skip-padding", "expand-winograd"],
        recurrences=Recurrences(),
        # IREE's vector code is as fast as a kernel for a short reduction.
        fusion=FusionPolicy(
            min_elements=1 << 16,
            min_open_elements=1 << 12,
            reduction_threads=1,
            single_stage_reductions=False,
            reduce_innermost_first=True,
            accumulator_lanes=64,
            prologue_inputs=4,
            transposed_factors=True,
            second_results=True,
            thin_pads=True,
            lookups=True,
            open_lookups=True,
            attention_channels=512,
            attention_bits=32,
            attention_queries=12,
            row_elements=1 << 14,
            open_sizes=True,
            open_rows=True,
            shortest_row=8,
        ),
        phases=PhaseOptions(
            least_cells=1 << 16, least_saved=64, open_sizes=True, ample_saved=1 << 25
        ),
        attention_tiling=lambda op: attention.choose(op, machine.machine(cpu)),
        dot_products=lambda: dots.offered(cpu),
        packs_channels=True,
        cheap_parts=16,
        edges=EdgeOptions(least_elements=1 << 16),
    )


TARGET = for_processor(machine.HOST)
