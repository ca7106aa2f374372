"""Compiles each kernel alone: side by side with the others, and only if the cache lacks it.

A kernel leaves the model as a module of its own, with one call:

    flow.executable @padc_conv_NN { ... }                hal.executable.source @padc_conv_NN
    func.func @call(%x, %w) {                     ->     func.func @call(%x, %w) {
      %y = flow.dispatch @padc_conv_NN(%x, %w)             %y, %scratch = flow.dispatch ...

What the steps make of the call takes the place of each dispatch in the model. The module has no
locations, and its name has no number, so that the same kernel in another model has the same text.
"""

import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from iree.compiler import ir
from iree.compiler.dialects import flow, func, hal

from padc import cache, pipeline, targets
from padc.dialects import dma
from padc.iree import backend, executables
from padc.passes.support import constants, dispatch, edit
from padc.passes.support.kernel import TILING, kernels
from padc.support import fingerprint
from padc.support.jobs import Workers

CALL = "call"
TILING_STEP = "choose-tiles"
FIRST_LOWERING_STEP = "bufferize"  # From here on, no step looks at a kernel's operands.
WORTH_PROCESSES = 16  # So many kernels take longer than starting the processes does.

_thread = threading.local()


@dataclass(frozen=True)
class Isolated:
    """A kernel of the model, and its text as a module of its own."""

    function: func.FuncOp
    calls: Sequence[flow.DispatchOp]
    text: str

    @property
    def name(self) -> str:
        return str(self.function.name.value)


class KernelCompiler:
    """Does the work of steps ahead of them. A step then finds only the kernels that are left."""

    def __init__(self, target: str, workers: Workers, salt: str | None) -> None:
        """`salt` is a digest of the compiler and the device. Without it, the cache is not used."""
        self.target, self.workers, self.salt = target, workers, salt
        self.translated: dict[str, bytes] = {}  # for `executables.define`
        self.failure: Exception | None = None

    def before(self, step: str, module: ir.Operation) -> None:
        if step == TILING_STEP:
            untiled = [k for k in isolate_all(module) if TILING not in k.function.attributes]
            for kernel, tiling in self.run(choose_tiling, untiled):
                kernel.function.attributes[TILING] = ir.Attribute.parse(tiling.decode())
        elif step == FIRST_LOWERING_STEP and targets.get(self.target).offload is None:
            for kernel, result in self.run(lower, list(isolate_all(module))):
                name = kernel.name
                named = result.replace(without_number(name).encode(), name.encode())
                declaration, _, self.translated[name] = named.partition(b"\0")
                declare(kernel, ir.Module.parse(declaration), module)

    def run(
        self, job: Callable[[str, str], bytes], isolated: Sequence[Isolated]
    ) -> list[tuple[Isolated, bytes]]:
        """Each kernel with its result. If a job fails, the steps meet the fault with locations."""
        keys = {
            kernel.text: self.salt and fingerprint.digest([self.salt, job.__name__, kernel.text])
            for kernel in isolated
        }
        results = {text: cache.load(cache.KERNELS, key) for text, key in keys.items()}
        missing = sorted((text for text in results if not results[text]), key=len, reverse=True)
        if len(missing) >= WORTH_PROCESSES:
            self.workers.start_processes()
        try:
            made = self.workers.map(partial(job, self.target), missing)
        except Exception as error:
            self.failure = error
            return []
        for text, result in zip(missing, made):
            cache.store(cache.KERNELS, keys[text], result)
            results[text] = result
        return [(kernel, found) for kernel in isolated if (found := results[kernel.text])]

    def warn_of_failure(self) -> None:
        """Call it once the model has compiled, which shows that the fault was not the model's."""
        if self.failure:
            cause = str(self.failure).partition("\n")[0]
            warnings.warn(f"padc compiled the kernels one by one, because: {cause}", stacklevel=1)


def without_number(name: str) -> str:
    """A name of the same length, so that the true one can replace it in bytecode and in objects."""
    return re.sub(r"[0-9]", "N", name)


def isolate_all(module: ir.Operation) -> Iterator[Isolated]:
    """The kernels that have an executable of their name, and whose dispatches are all alike."""
    dispatches = dispatch.dispatches(module)
    for function in kernels(module, bufferized=False):
        name, executable = function.name.value, dispatch.executable_of(function)
        calls = dispatches.get(name, [])
        is_outlined = executable and executable.sym_name.value == name and name.startswith("padc_")
        if is_outlined and len(set(map(form_of, calls))) == 1:
            text = isolate(executable, calls[0], module)
            yield Isolated(function, calls, text.replace(f"@{name}", f"@{without_number(name)}"))


def form_of(call: flow.DispatchOp) -> tuple[object, ...]:
    attributes = [(name, call.attributes[name]) for name in call.attributes]
    return *(value.type for value in [*call.operands, *call.results]), *attributes


def isolate(executable: ir.OpView, call: flow.DispatchOp, model: ir.Operation) -> str:
    module = ir.Module.create()
    for name in model.attributes:
        module.operation.attributes[name] = model.attributes[name]
    with ir.InsertionPoint(module.body):
        executable.operation.clone()
        function = func.FuncOp(CALL, ([x.type for x in call.operands], call.results.types))
    with ir.InsertionPoint(function.add_entry_block()):
        func.return_(clone_onto(call, function.arguments).results)
    return str(module.operation.get_asm())


def clone_onto(op: ir.OpView, operands: Sequence[ir.Value]) -> ir.OpView:
    clone = op.operation.clone()
    for number, value in enumerate(operands):
        clone.operands[number] = value
    return clone


def declare(kernel: Isolated, lowered: ir.Module, model: ir.Operation) -> None:
    """Replace the kernel and its dispatches in `model` by the declaration and call of `lowered`."""
    for name in lowered.operation.attributes:
        model.attributes[name] = lowered.operation.attributes[name]
    symbols, executable = ir.SymbolTable(lowered.operation), dispatch.executable_of(kernel.function)
    assert executable
    *ops, end = symbols[CALL].entry_block
    for call in kernel.calls:
        values = dict(zip(symbols[CALL].arguments, call.operands))
        with ir.InsertionPoint(call):
            for op in ops:
                clone = clone_onto(op, [values[operand] for operand in op.operands])
                clone.operation.location = call.location
                values.update(zip(op.results, clone.results))
        for result, returned in zip(call.results, end.operands):
            result.replace_all_uses_with(values[returned])
        edit.erase(call)
    symbols[kernel.name].operation.clone(ir.InsertionPoint(executable))
    edit.erase(executable)


def parse(text: str) -> ir.Module:
    """In this thread's own context: a new one takes longer than some jobs do."""
    if not hasattr(_thread, "context"):
        _thread.context = dma.new_context()
    return ir.Module.parse(text, _thread.context)


def choose_tiling(target: str, text: str) -> bytes:
    """The job that gives a kernel's tiling, as text."""
    module = parse(text)
    pipeline.run(module, target, since=TILING_STEP, until=TILING_STEP)
    (function,) = kernels(module.operation, bufferized=False)
    return str(function.attributes[TILING]).encode()


def lower(target: str, text: str) -> bytes:
    """The job that gives a kernel's declaration and call as text, a zero byte, and its code."""
    module = parse(text)
    with constants.outside(None):
        pipeline.run(module, target, since=FIRST_LOWERING_STEP)
    with module.context, ir.Location.unknown():
        chosen, alone = targets.of(module.operation, target), ir.Module.create()
        for name in module.operation.attributes:
            alone.operation.attributes[name] = module.operation.attributes[name]
        (source,) = (op for op in module.body if isinstance(op, hal.ExecutableSourceOp))
        source.operation.clone(ir.InsertionPoint(alone.body))
        executables.leave_declaration(source)
        code = executables.translate(alone, chosen, [*backend.FLAGS, *chosen.iree_flags])
        return b"\0".join([module.operation.get_asm(binary=True), code])
