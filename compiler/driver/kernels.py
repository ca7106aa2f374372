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
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from iree.compiler import ir
from iree.compiler.dialects import flow, func, hal

from padc import cache, pipeline, targets
from padc.dialects import dma
from padc.iree import backend, executables
from padc.passes.support import constants, dispatch, edit
from padc.passes.support.kernel import TILING, kernels
from padc.support import fingerprint, jobs
from padc.support.jobs import Workers

CALL = "call"
TILING_STEP = "choose-tiles"
FIRST_LOWERING_STEP = "bufferize"  # From here on, no step looks at a kernel's operands.
WORTH_PROCESSES = 16  # So many kernels take longer than starting the processes does.

Job = Callable[[str, bytes], bytes]  # of the target's name and a module

_thread = threading.local()


@dataclass(frozen=True)
class Isolated:
    """A kernel of the model, and its text as a module of its own."""

    function: func.FuncOp
    calls: Sequence[flow.DispatchOp]
    text: bytes

    @property
    def name(self) -> str:
        return str(self.function.name.value)


class KernelCompiler:
    """Does the work of steps ahead of them. A step then finds only the kernels that are left."""

    def __init__(self, target: str, workers: Workers, salt: str | None) -> None:
        """`salt` is a digest of the compiler and the device. Without it, the cache is not used."""
        self.target, self.workers, self.salt = target, workers, salt
        self.sources: dict[str, bytes] = {}  # of the kernels that the model now only declares
        self.translation: Future[dict[str, bytes]] | None = None
        self.failure: Exception | None = None
        # A target remembers its first answer, and only this thread has the user's current device.
        targets.get(target).environment()

    def before(self, step: str, module: ir.Operation) -> None:
        if step == TILING_STEP:
            untiled = [k for k in isolate_all(module) if TILING not in k.function.attributes]
            for kernel, tiling in self.attempt(choose_tiling, untiled):
                kernel.function.attributes[TILING] = ir.Attribute.parse(tiling.decode())
        elif step == FIRST_LOWERING_STEP and targets.get(self.target).offload is None:
            for kernel, result in self.attempt(lower, list(isolate_all(module))):
                declaration, _, self.sources[kernel.name] = result.partition(b"\0")
                declare(kernel, ir.Module.parse(renamed(declaration, kernel.name)), module)
            background = ThreadPoolExecutor(1)  # IREE's host passes need not wait for this.
            self.translation = background.submit(self.translate_all)
            background.shutdown(wait=False)

    def attempt(self, job: Job, isolated: Sequence[Isolated]) -> list[tuple[Isolated, bytes]]:
        """If a job fails there are no results, and the steps meet the fault with its location."""
        try:
            return list(zip(isolated, self.run(job, [kernel.text for kernel in isolated])))
        except Exception as error:
            self.failure = error
            return []

    def translate_all(self) -> dict[str, bytes]:
        sources = list(self.sources.values())
        try:
            code = self.run(translate, sources)
        except jobs.WorkerError as error:
            if self.workers.server is None:  # The compile has ended.
                raise
            self.failure = error  # If the fault is IREE's, a thread gives its error and its input.
            code = jobs.in_threads(partial(translate, self.target), sources)
        finally:
            self.workers.release()
        return {name: renamed(own, name) for name, own in zip(self.sources, code)}

    def run(self, job: Job, inputs: Sequence[bytes]) -> list[bytes]:
        """Each distinct input that the cache has no result for is one job. Large ones go first."""
        keys = {x: self.salt and fingerprint.digest([self.salt, job.__name__, x]) for x in inputs}
        results = {x: found for x, key in keys.items() if (found := cache.load(cache.KERNELS, key))}
        missing = sorted((x for x in keys if x not in results), key=len, reverse=True)
        if len(missing) >= WORTH_PROCESSES:
            self.workers.start_processes()
        # Passes gain nothing from threads. And while one thread imports a dialect, nanobind may
        # give another the descriptor of `Location.current` in place of its value.
        done = self.workers.map(partial(job, self.target), missing, use_threads=job is translate)
        for x, result in zip(missing, done):
            cache.store(cache.KERNELS, keys[x], result)
            results[x] = result
        return [results[x] for x in inputs]

    def declared(self) -> backend.Declared:
        """What the backend needs to know of the kernels that have left the model."""
        key = self.salt and fingerprint.digest([self.salt, *self.sources.values()])
        return backend.Declared(self.translation.result if self.translation else dict, key)

    def warn_of_failure(self) -> None:
        """Call it once the model has compiled, which shows that the fault was not the model's."""
        if self.failure:
            cause = str(self.failure).partition("\n")[0]
            warnings.warn(f"padc could not compile kernels side by side: {cause}", stacklevel=1)


def renamed(result: bytes, name: str) -> bytes:
    return result.replace(without_number(name).encode(), name.encode())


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
            yield Isolated(
                function, calls, text.replace(f"@{name}", f"@{without_number(name)}").encode()
            )


def form_of(call: flow.DispatchOp) -> tuple[object, ...]:
    attributes = [(name, call.attributes[name]) for name in call.attributes]
    return *(value.type for value in [*call.operands, *call.results]), *attributes


def module_like(original: ir.Operation) -> ir.Module:
    """An empty module with the attributes of `original`."""
    module = ir.Module.create()
    for name in original.attributes:
        module.operation.attributes[name] = original.attributes[name]
    return module


def isolate(executable: ir.OpView, call: flow.DispatchOp, model: ir.Operation) -> str:
    module = module_like(model)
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


def parse(source: bytes) -> ir.Module:
    """In this thread's own context: a new one takes longer than some jobs do."""
    if not hasattr(_thread, "context"):
        _thread.context = dma.new_context()
    return ir.Module.parse(source, _thread.context)


def choose_tiling(target: str, text: bytes) -> bytes:
    """The job that gives a kernel's tiling, as text."""
    module = parse(text)
    pipeline.run(module, target, since=TILING_STEP, until=TILING_STEP)
    (function,) = kernels(module.operation, bufferized=False)
    return str(function.attributes[TILING]).encode()


def lower(target: str, text: bytes) -> bytes:
    """The job that gives a kernel's declaration and call as text, a zero byte, and its source."""
    module = parse(text)
    with constants.outside(None):
        pipeline.run(module, target, since=FIRST_LOWERING_STEP)
    with module.context, ir.Location.unknown():
        alone = module_like(module.operation)
        (source,) = (op for op in module.body if isinstance(op, hal.ExecutableSourceOp))
        source.operation.clone(ir.InsertionPoint(alone.body))
        executables.leave_declaration(source)
        return b"\0".join(
            [module.operation.get_asm(binary=True), edit.bytecode_of(alone.operation)]
        )


def translate(target: str, source: bytes) -> bytes:
    """The job that takes a lowered kernel through IREE."""
    module = parse(source)
    with module.context, ir.Location.unknown():
        chosen = targets.of(module.operation, target)
        return executables.translate(module, chosen, [*backend.FLAGS, *chosen.iree_flags])
