"""What became of a model, kernel by kernel: `padc-compile --explain`."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import prod
from pathlib import PurePath

from iree.compiler import ir
from iree.compiler.dialects import flow, func

from padc import targets
from padc.dialects import dma
from padc.dialects.diagnostics import IRError, listen_to_remarks
from padc.frontends.program import reporting
from padc.iree import backend
from padc.passes.support import edit, pads
from padc.passes.support.kernel import KERNEL, L1_BYTES, TILING, Kernel, Operand, Sizes, loop_order
from padc.passes.support.tiling import Tiling
from padc.runtime.signature import MAIN
from padc.runtime.signature import Kernel as Listed
from padc.tuning.tuner import TUNED

FRAMES = 3  # of a source location
# How the names of the ops worth listing start, and how they do not end.
COMPUTING = ("linalg.", "iree_linalg_ext.", "arith.", "math.", "tensor.extract", "tensor.pad")
IDLE = (".yield", ".constant", ".index", ".generic")
NO_KERNEL = "padc has no kernel for these ops"

Facts = dict[str, str]


@dataclass
class Explanation:
    """Give `around` to the steps, then ask for the `text`."""

    module: ir.Module
    target: str
    facts: dict[str, Facts] = field(default_factory=dict)  # by the name of a kernel of padc's
    declined: list[tuple[str, str]] = field(default_factory=list)  # places, and the reasons
    arities: dict[str, tuple[int, int]] = field(default_factory=dict)  # inputs and results

    def __post_init__(self) -> None:
        def on_remark(location: ir.Location, text: str) -> None:
            place = describe_place(frames(location))
            self.declined.append((place, text.removeprefix("left to IREE: ")))

        self.outermost = frames(ir.SymbolTable(self.module.operation)[MAIN].location)
        listen_to_remarks(self.module.context, on_remark)

    @contextlib.contextmanager
    def around(self, step: str, options: dict[str, object]) -> Iterator[None]:
        yield
        if step not in ("choose-tiles", "plan-l1"):
            return
        for function in edit.find(self.module.operation, func.FuncOp):
            facts = self.facts.setdefault(function.name.value, {})
            if step == "choose-tiles" and KERNEL in function.attributes:
                kind = function.type
                tensors = sum(not isinstance(x, ir.IndexType) for x in kind.inputs)
                self.arities[function.name.value] = tensors, len(kind.results)
                facts |= kernel_facts(function)
            elif L1_BYTES in function.attributes:
                used = function.attributes[L1_BYTES].value
                most = targets.of(self.module.operation, self.target).l1_bytes
                facts["L1"] = f"{used:,} of {most:,} bytes"

    def text(self) -> str:
        """IREE has to form its own dispatches first."""
        flags = [*backend.FLAGS, *targets.of(self.module.operation, self.target).iree_flags]
        with reporting(dma.new_context()):
            module = backend.form_dispatches(self.module, flags)
            in_main = edit.find(ir.SymbolTable(module.operation)[MAIN], flow.DispatchOp)
            others = [
                op for op in edit.find(module.operation, flow.DispatchOp) if op not in in_main
            ]
            parts = self.paragraphs(module, in_main, "")
            parts += self.paragraphs(module, others, ", outside main")
            total, ours = len(in_main), sum(backend.kernel_of(op).by == "padc" for op in in_main)
        if unmatched := [pair for pair in self.declined if not any(pair[1] in p for p in parts)]:
            parts.append("\n".join(f"declined at {place}: {why}" for place, why in unmatched))
        return "\n\n".join([*parts, f"{total} kernel(s): {ours} by padc, {total - ours} by iree"])

    def place_of(self, op: ir.OpView) -> str:
        """Less the frames that IREE adds as it inlines `main` into a wrapper."""
        stack, added = frames(op.location), len(self.outermost)
        is_inlined = 0 < added < len(stack) and stack[-added:] == self.outermost
        return describe_place(stack[:-added] if is_inlined else stack)

    def paragraphs(self, module: ir.Module, calls: list[flow.DispatchOp], note: str) -> list[str]:
        by_kernel: dict[Listed, list[flow.DispatchOp]] = {}
        for call in calls:
            by_kernel.setdefault(backend.kernel_of(call), []).append(call)
        return [self.paragraph(module, *item, note) for item in by_kernel.items()]

    def paragraph(
        self, module: ir.Module, kernel: Listed, calls: list[flow.DispatchOp], note: str
    ) -> str:
        facts = {"source": listed(map(self.place_of, calls))}
        facts["operands"] = describe_types(calls[0], self.arities.get(kernel.name))
        if kernel.by == "padc":
            facts |= self.facts.get(kernel.name, {})
        else:
            executable = ir.SymbolTable(module.operation)[calls[0].entry_points[0].value[0]]
            ops = [
                op
                for op in edit.find_named(executable, *COMPUTING)
                if not op.operation.name.endswith(IDLE)
            ]
            places = set(map(self.place_of, [*ops, *calls]))
            reasons = [reason for place, reason in self.declined if place in places]
            facts["ops"] = ", ".join(dict.fromkeys(op.operation.name for op in ops))
            facts["why"] = listed(reasons or [NO_KERNEL])
        times = f", {len(calls)} times" if len(calls) > 1 else ""
        heading = f"{kernel.name}, by {kernel.by}{note}{times}"
        return "\n".join([heading, *(f"  {key:10}{fact}" for key, fact in facts.items() if fact)])


def listed(texts: Iterable[str]) -> str:
    return ("\n" + " " * 12).join(dict.fromkeys(texts))


def kernel_facts(function: func.FuncOp) -> Facts:
    try:
        kernel = Kernel.read(function)
    except IRError:
        return {}  # It is of a kind that has its own form, or it came already tiled.
    facts = {"loops": describe_sizes(kernel.extents)}
    if kernel.open_extents:
        facts["open"] = f"{' '.join(kernel.open_extents)}, which are shown at their likely extents"
    if kernel.filter and kernel.is_product:
        m, k = (prod(map(kernel.extent, loops)) for loops in (kernel.pixels, kernel.reduced))
        counts = {"groups": kernel.extent("g"), "gates": kernel.extent("q"), "steps": kernel.steps}
        repeats = "".join(f", in each of {n} {what}" for what, n in counts.items() if n > 1)
        facts["GEMM"] = f"M={m} N={kernel.extent('k')} K={k}{repeats}"
    operands = [kernel.image, *kernel.epilogue_inputs]
    padded = [describe_padding(x) for x in operands if x.is_padded and not is_slice(x.padding)]
    facts["padding"] = listed(padded or ["none"])
    if TILING in function.attributes:
        tiling = Tiling.read(function)
        chooser = "tuned" if TUNED in function.attributes else "not tuned"
        facts["tile"] = f"{describe_sizes(tiling.tile) or 'one element'} ({chooser})"
        facts["product"] = describe_product(tiling)
    return facts


def describe_product(tiling: Tiling) -> str:
    parts = [
        f"{tiling.product} along {tiling.lanes}",
        tiling.width > 1 and f"{tiling.width} lanes",
        tiling.block and f"block {describe_sizes(tiling.block)}",
        tiling.halo and f"halo for {' '.join(tiling.halo)}",
        tiling.packed and "packed filter",
        tiling.unpermuted and f"unpermuted {' '.join(tiling.unpermuted)}",
        tiling.resident and "resident filter",
        tiling.depth and "rings " + " ".join(f"{k}={n}" for k, n in tiling.depth.items()),
    ]
    return ", ".join(part for part in parts if isinstance(part, str))


def is_slice(padding: dma.Padding) -> bool:
    """Whether the padding only crops, as it does to pick one gate of a recurrent cell."""
    amounts = [*pads.static(padding.low), *pads.static(padding.high)]
    return padding.mode == dma.Mode.POISON and max(amounts) <= 0 and not any(padding.interior)


def describe_padding(operand: Operand) -> str:
    padding = operand.padding
    text = f"{padding.mode}, low {pads.static(padding.low)}, high {pads.static(padding.high)}"
    return text + f", interior {list(padding.interior)}" * any(padding.interior)


def describe_sizes(sizes: Sizes) -> str:
    return " ".join(f"{loop}={sizes[loop]}" for loop in sorted(sizes, key=loop_order))


def describe_types(call: flow.DispatchOp, arity: tuple[int, int] | None) -> str:
    """A kernel's `arity` leaves out the flags and scratch that its lowering adds."""

    def describe(values: Iterable[ir.Value]) -> str:
        return ", ".join(str(x.type).removeprefix("tensor<").removesuffix(">") for x in values)

    inputs, results = arity or (None, None)
    tensors = [x for x in call.arguments if isinstance(x.type, ir.RankedTensorType)]
    return f"{describe(tensors[:inputs])} -> {describe(call.results[:results])}".strip()


def describe_place(stack: list[str]) -> str:
    """The innermost frames. A frame in a layer of torch's own says which kind of layer it is."""
    shown = [frame for frame in stack if not frame.startswith("container.py:")]
    return " in ".join(shown[:FRAMES]) or "unknown"


def frames(location: ir.Location) -> list[str]:
    if isinstance(location, ir.FileLineColLoc):
        return [
            PurePath(location.filename).name + f":{location.start_line}" * (location.start_line > 0)
        ]
    if isinstance(location, ir.NameLoc):
        return [location.name_str, *frames(location.child_loc)]
    if isinstance(location, ir.CallSiteLoc):
        return frames(location.callee) + frames(location.caller)
    if isinstance(location, ir.FusedLoc):
        return next(filter(None, map(frames, location.locations)), [])
    return []
