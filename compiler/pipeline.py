"""The passes by name, and the order in which a target runs them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict

from iree.compiler import ir

from padc import targets
from padc.errors import Error
from padc.passes.fusion.form_elementwise_kernels import form_elementwise_kernels
from padc.passes.fusion.form_kernels import STAGES
from padc.passes.fusion.policy import fusion_pass
from padc.passes.graph.captures_to_inputs import captures_to_inputs
from padc.passes.graph.conv_to_implicit_gemm import conv_to_implicit_gemm
from padc.passes.graph.expand_f64_math import expand_f64_math
from padc.passes.graph.expand_pads import expand_pads
from padc.passes.graph.fold_crops import fold_crops
from padc.passes.graph.merge_groups import merge_groups
from padc.passes.graph.pack_channels import pack_channels
from padc.passes.graph.pair_bias_gradients import pair_bias_gradients
from padc.passes.graph.phases_to_loops import LARGE_IMAGE, phases_to_loops
from padc.passes.graph.quantisation.fold_quantisation import fold_quantisation
from padc.passes.graph.refine_pads import refine_pads
from padc.passes.graph.resolve_sizes import resolve_sizes
from padc.passes.graph.shorten_concatenations import shorten_concatenations
from padc.passes.graph.slices_to_lookups import slices_to_lookups
from padc.passes.graph.split_edges import split_edges
from padc.passes.graph.split_long_sums import split_long_sums
from padc.passes.graph.split_phases import split_phases
from padc.passes.graph.split_reductions import split_reductions
from padc.passes.graph.widen_lone_channels import widen_lone_channels
from padc.passes.memory.assign_ring_slots import assign_ring_slots
from padc.passes.memory.bufferize import bufferize
from padc.passes.memory.expand_attention import expand_attention
from padc.passes.memory.expand_winograd import expand_winograd
from padc.passes.memory.pipeline_copies import pipeline_copies
from padc.passes.memory.plan_l1 import plan_l1
from padc.passes.memory.skip_padding import skip_padding
from padc.passes.memory.specialize import specialize
from padc.passes.recurrences.form_recurrences import form_recurrences
from padc.passes.recurrences.isolate import only_recurrences
from padc.passes.tiling.pack_constants import pack_constants
from padc.passes.tiling.promote_pads_to_l1 import promote_pads_to_l1
from padc.passes.tiling.tile_for_l1 import tile_for_l1
from padc.targets.ascend.emulate import emulate_hivm
from padc.targets.ascend.lower import lower_to_ascend
from padc.targets.ascend.select import legalize_for_ascend, select_for_ascend
from padc.targets.choose_tiles import choose_tiles
from padc.targets.cpu.lower import lower_to_cpu
from padc.targets.cuda.lower import lower_to_cuda
from padc.targets.rocm.lower import lower_to_rocm
from padc.targets.snitch.lower import lower_to_snitch
from padc.targets.snitch.select import select_for_snitch
from padc.targets.stream_options import form_kernels
from padc.targets.target import DotProducts

# A pass is a function of the module. Its keyword-only parameters are its options, and the first
# line of its docstring is its help. It runs inside the module's context and a location.
Pass = Callable[..., None]


def lower_recurrences(module: ir.Operation, *, target: str = "cpu") -> None:
    """Take each recurrence through the steps that are left to it, and leave the other kernels."""
    record, options = targets.get(target), recipe(target)
    with only_recurrences(module) as found:
        if not found:
            return
        if record.recurrences is None:
            raise Error(f"the target {target} has no kernel for a recurrence")
        if record.recurrences.lower:
            return record.recurrences.lower(module)
        # Each step skips a kernel that has had it.
        for name in ("choose-tiles", "tile-for-l1", "pack-constants"):
            PASSES[name](module, **options[name])
        for kernel in found:  # On the module, it would take the host's pads too.
            promote_pads_to_l1(kernel.operation)
        for name in ("bufferize", "assign-ring-slots", "plan-l1", record.lowering):
            PASSES[name](module, **options[name])


PASSES: dict[str, Pass] = {
    "expand-f64-math": expand_f64_math,
    "form-recurrences": form_recurrences,
    "resolve-sizes": resolve_sizes,
    "conv-to-implicit-gemm": conv_to_implicit_gemm,
    "fold-quantisation": fold_quantisation,
    "fold-crops": fold_crops,
    "split-edges": split_edges,
    "merge-groups": merge_groups,
    "widen-lone-channels": widen_lone_channels,
    "split-reductions": split_reductions,
    "pair-bias-gradients": pair_bias_gradients,
    "phases-to-loops": phases_to_loops,
    "split-phases": split_phases,
    "select-for-snitch": select_for_snitch,
    "select-for-ascend": select_for_ascend,
    "form-kernels": form_kernels,
    "refine-pads": refine_pads,
    "shorten-concatenations": shorten_concatenations,
    "captures-to-inputs": captures_to_inputs,
    "slices-to-lookups": slices_to_lookups,
    **{name: fusion_pass(stage) for name, stage in STAGES.items()},
    "form-elementwise-kernels": form_elementwise_kernels,
    "pack-channels": pack_channels,
    "legalize-for-ascend": legalize_for_ascend,
    "split-long-sums": split_long_sums,
    "choose-tiles": choose_tiles,
    "tile-for-l1": tile_for_l1,
    "pack-constants": pack_constants,
    "promote-pads-to-l1": promote_pads_to_l1,
    "expand-pads": expand_pads,
    "bufferize": bufferize,
    "expand-attention": expand_attention,
    "assign-ring-slots": assign_ring_slots,
    "expand-winograd": expand_winograd,
    "skip-padding": skip_padding,
    "pipeline-copies": pipeline_copies,
    "plan-l1": plan_l1,
    "specialize": specialize,
    "lower-recurrences": lower_recurrences,
    "lower-to-cpu": lower_to_cpu,
    "lower-to-cuda": lower_to_cuda,
    "lower-to-rocm": lower_to_rocm,
    "lower-to-snitch": lower_to_snitch,
    "lower-to-ascend": lower_to_ascend,
    "emulate-hivm": emulate_hivm,
}

# For each pass that needs one, the field of `DotProducts` for the module's processor.
DOT_OPTIONS = {"fold-quantisation": "signed", "pack-channels": "bf16"}

# Gives the context in which a step runs, from its name and options.
Around = Callable[[str, dict[str, object]], AbstractContextManager[object]]


def unwatched(name: str, options: dict[str, object]) -> AbstractContextManager[object]:
    return nullcontext()


def recipe(name: str) -> dict[str, dict[str, object]]:
    """The passes for the target `name`, in order, each with its options."""
    target = targets.get(name)
    offload, loops = target.offload, target.recurrences
    parts: dict[str, object] = {"cheap_parts": target.cheap_parts} if target.cheap_parts else {}
    return {
        **({} if offload else {"expand-f64-math": {}}),
        # Host code: each recurrence, convolution, product, pooling and pad becomes a dispatch.
        **({"form-recurrences": {"f64": loops.f64, "step_rows": loops.step_rows}} if loops else {}),
        **({"resolve-sizes": {}} if target.fusion.open_sizes else {}),
        "conv-to-implicit-gemm": {},
        **({"fold-quantisation": {}} if target.dot_products else {}),
        "fold-crops": {},
        **({"split-edges": asdict(target.edges)} if target.edges else {}),
        **({"merge-groups": {}, "widen-lone-channels": {}} if target.sharing else {}),
        "split-reductions": asdict(target.sharing()) if target.sharing else parts,
        **({"pair-bias-gradients": {}} if target.sharing else {}),
        **({"phases-to-loops": {"least_cells": LARGE_IMAGE}} if target.has_phase_loops else {}),
        **({"split-phases": asdict(target.phases)} if target.phases else {}),
        **({offload.selection: {}} if offload else {}),
        "form-kernels": asdict(target.streams or target.fusion),
        **({"pack-channels": {}} if target.packs_channels else {}),
        **({"form-elementwise-kernels": {}} if offload else {}),
        **{step: {} for step in (offload.legalization if offload else ())},
        # Kernels on tensors: loops over tiles, each of which comes by a copy that pads it.
        "choose-tiles": {"target": name},
        "tile-for-l1": {},
        "pack-constants": {},
        "promote-pads-to-l1": {},
        # The host code holds only what stock IREE compiles.
        "split-long-sums": {},
        "expand-pads": {},
        # Kernels on buffers: every tile has its place in L1, and every copy its side.
        "bufferize": {},
        **({"expand-attention": {}} if target.attention_tiling else {}),
        "assign-ring-slots": {},
        **{expansion: {} for expansion in target.expansions},
        **({"pipeline-copies": {}} if target.pipelines_copies else {}),
        "plan-l1": {"l1_bytes": target.l1_bytes, "alignment": target.l1_alignment},
        **({"specialize": {}} if target.has_sides else {}),
        # No op of padc's is left.
        **({"lower-recurrences": {"target": name}} if loops else {}),
        target.lowering: {},
        **{step: {} for step in target.finishing},
        # An offloaded kernel has its target's own math, so this finds only the host's.
        **({"expand-f64-math": {}} if offload else {}),
    }


def steps(target: str) -> list[str]:
    """The names of the steps that `run` takes for `target`, in order."""
    return list(recipe(target))


def run(
    module: ir.Module,
    target: str,
    until: str | None = None,
    around: Around = unwatched,
    since: str | None = None,
) -> None:
    """Lower linalg on tensors to IR that stock IREE compiles, or run the steps `since`..`until`."""
    first = steps(target).index(since) if since else 0
    with module.context, ir.Location.unknown():
        for name, options in list(recipe(target).items())[first:]:
            if name == "plan-l1":  # The size of L1 may depend on the module's processor.
                options |= {"l1_bytes": targets.of(module.operation, target).l1_bytes}
            elif field := DOT_OPTIONS.get(name):
                offered = targets.of(module.operation, target).dot_products or DotProducts
                options |= {field: getattr(offered(), field)}
            with around(name, options):
                PASSES[name](module.operation, **options)
            if name == until:
                break
        module.operation.verify()
