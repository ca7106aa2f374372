"""The fusion passes, in the order in which a target runs them."""

from padc.passes.fusion.form_contraction_kernels import form_contraction_kernels
from padc.passes.fusion.form_fill_kernels import form_fill_kernels
from padc.passes.fusion.form_map_kernels import form_fp8_kernels, form_map_kernels
from padc.passes.fusion.form_pad_kernels import form_pad_kernels
from padc.passes.fusion.policy import FusionPolicy
from padc.passes.graph.captures_to_inputs import captures_to_inputs
from padc.passes.graph.refine_pads import refine_pads
from padc.passes.graph.shorten_concatenations import shorten_concatenations
from padc.passes.graph.slices_to_lookups import slices_to_lookups
from padc.passes.support import dispatch

STAGES = {
    "form-contraction-kernels": form_contraction_kernels,
    "form-pad-kernels": form_pad_kernels,
    "form-fill-kernels": form_fill_kernels,
    "form-map-kernels": form_map_kernels,
    "form-fp8-kernels": form_fp8_kernels,
}


def form_kernels(outliner: dispatch.Outliner, policy: FusionPolicy) -> None:
    """Prepare pads, concatenations and slices, then form each kind of kernel.

    The stages share `outliner`, so equal kernels are outlined once.
    """
    refine_pads(outliner.module)
    if policy.min_elements:
        shorten_concatenations(outliner.module)
    if policy.min_elements and policy.lookups and policy.slices:
        slices_to_lookups(outliner.module, min_elements=policy.min_elements)
    if policy.open_lookups:
        captures_to_inputs(outliner.module)
    for stage in STAGES.values():
        stage(outliner, policy)
