"""Import paths of earlier releases. Each still imports the module that has moved from there."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

# The old name of each module and its present one, without the leading `padc.`.
MOVED = {
    "alignment": "iree.workarounds.alignment",
    "backend": "iree.backend",
    "build": "driver.build",
    "check": "support.check",
    "command_list": "iree.command_list",
    "crosscheck": "driver.crosscheck",
    "entry_points": "iree.entry_points",
    "explain": "driver.explain",
    "fingerprint": "support.fingerprint",
    "iree_compile": "iree.iree_compile",
    "limits": "frontends.limits",
    "passes.assign_ring_slots": "passes.memory.assign_ring_slots",
    "passes.bufferize": "passes.memory.bufferize",
    "passes.conv_to_implicit_gemm": "passes.graph.conv_to_implicit_gemm",
    "passes.expand_f64_math": "passes.graph.expand_f64_math",
    "passes.expand_pads": "passes.graph.expand_pads",
    "passes.form_elementwise_kernels": "passes.fusion.form_elementwise_kernels",
    "passes.form_kernels": "targets.stream_options",
    "passes.form_recurrences": "passes.recurrences.form_recurrences",
    "passes.pack_constants": "passes.tiling.pack_constants",
    "passes.plan_l1": "passes.memory.plan_l1",
    "passes.promote_pads_to_l1": "passes.tiling.promote_pads_to_l1",
    "passes.specialize": "passes.memory.specialize",
    "passes.split_phases": "passes.graph.split_phases",
    "passes.tile_for_l1": "passes.tiling.tile_for_l1",
    "progress": "support.progress",
    "reproducer": "driver.reproducer",
    "runtime.cpu_queue": "runtime.cpu.queue",
    "runtime.cuda_queue": "runtime.cuda.queue",
    "runtime.features": "runtime.cpu.features",
    "targets.atomics": "codegen.atomics",
    "targets.blocks": "codegen.blocks",
    "targets.executable": "codegen.executable",
    "targets.fp8": "codegen.fp8",
    "targets.lowering": "codegen.lowering",
    "targets.memory": "codegen.memory",
    "targets.unrolled_sums": "codegen.unrolled_sums",
    "targets.windows": "codegen.windows",
}


class Redirect:
    """A finder and loader for `sys.meta_path`, which gives one module under both of its names."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        has_moved = name.startswith("padc.") and name.removeprefix("padc.") in MOVED
        return ModuleSpec(name, self) if has_moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        present = MOVED[module.__name__.removeprefix("padc.")]
        sys.modules[module.__name__] = import_module(f"padc.{present}")


sys.meta_path.append(Redirect())
