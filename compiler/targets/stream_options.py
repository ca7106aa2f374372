"""The earlier spelling of `FusionPolicy`, which `Target` and `form-kernels` still accept."""

from dataclasses import asdict, dataclass
from functools import wraps

from iree.compiler import ir

from padc.passes.fusion import form_kernels as stages
from padc.passes.fusion.policy import FusionPolicy, fusion_pass, options_from

# What `threads=1` stands for: each worker is one core, and IREE's vector code is as fast as a
# kernel for a transpose or for a short reduction.
ONE_CORE = {
    "transposing_maps": False,
    "single_stage_reductions": False,
    "reduce_innermost_first": True,
    "accumulator_lanes": 64,
}


@dataclass(frozen=True)
class StreamOptions:
    stream_cells: int = 0
    threads: int = 0
    features: int = 0

    def as_policy_fields(self) -> dict[str, int]:
        return {
            "min_elements": self.stream_cells,
            "reduction_threads": self.threads,
            "channels_per_copy": self.features,
            **(ONE_CORE if self.threads == 1 else {}),
        }


@wraps(stages.form_kernels)
def form_kernels(module: ir.Operation, **options: int) -> None:
    earlier = {name: options.pop(name, 0) for name in asdict(StreamOptions())}
    options = StreamOptions(**earlier).as_policy_fields() | options
    fusion_pass(stages.form_kernels)(module, **options)


form_kernels.__signature__ = options_from(FusionPolicy, StreamOptions)  # type: ignore[attr-defined]
