"""One compile from end to end: the cache, the import, the steps with their watchers, and IREE."""

import contextlib
import itertools
import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from iree.compiler import ir

from padc import cache, frontends, pipeline, targets
from padc.driver import kernels, reproducer
from padc.driver.explain import Explanation
from padc.driver.kernels import KernelCompiler
from padc.errors import Error, InternalError
from padc.frontends.program import Program, pass_on_interrupt, record_tf32, reporting
from padc.iree import backend
from padc.iree.iree_compile import IreeError
from padc.options import Options
from padc.passes.support import constants, edit
from padc.runtime import arguments, files, forks
from padc.runtime.signature import named
from padc.support import fingerprint, progress
from padc.support.jobs import Workers
from padc.targets.target import Target, record_cpu, record_threads, recorded_cpu
from padc.tuning.tuner import Tuner

INPUT = "input"  # the name of the step that imports the model
IREE_STEP = "iree-compile"
DUMPED_ELEMENTS = 4096  # A dump leaves out constants that are larger.
MANY_LAYERS = 64
COMPILING = forks.LongWork("compile")


class Build:
    """The steps change the imported module, so nothing may follow `compile` or `lower`."""

    def __init__(
        self,
        model: Any,
        inputs: Sequence[Any] | None,
        options: Options,
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """What is wrong with `options` comes out here, before the long work."""
        targets.get(options.target, options.cpu)
        self.inputs = inputs if isinstance(inputs, list | tuple | None) else [inputs]
        self.options = options
        self.steps = [INPUT, *pipeline.steps(options.target)]
        self.tuner = Tuner(options)
        self.weights: list[constants.Weight] = []  # those that `compile` keeps out of the IR
        self.source = frontends.read(model)
        if options.dynamic_shapes is not None:
            self.source = frontends.with_dynamic_shapes(self.source, options.dynamic_shapes)
        elif not self.suits_open_sizes():
            self.source = frontends.with_dynamic_shapes(self.source, {})
        if kwargs is not None:
            self.add_keywords(kwargs)
        if options.dump_to is not None:
            files.require_writable(files.make_folder(options.dump_to) / self.dump_name(INPUT))

    @property
    def target(self) -> Target:
        return targets.get(self.options.target, self.options.cpu)

    def suits_open_sizes(self) -> bool:
        """If not, an exported program is compiled for its examples, unless the caller objects."""
        return self.target.fusion.open_sizes

    def add_keywords(self, kwargs: Mapping[str, Any]) -> None:
        if not isinstance(kwargs, Mapping) or not all(isinstance(name, str) for name in kwargs):
            raise Error(f"kwargs must map names to examples, but is {arguments.show(kwargs)}")
        if not kwargs:
            return
        given = self.inputs or []
        if hasattr(self.source, "called_with"):
            self.source, self.inputs = self.source.called_with(given, kwargs), None
        elif hasattr(self.source, "input_names"):
            bound = arguments.bind(named(self.source.input_names()), given, kwargs)
            self.inputs = [bound[position] for position in sorted(bound)]
        else:
            raise Error("this model's inputs have no names: give its examples in order")

    def compile(self) -> memoryview:
        """The module of an artifact, from the cache if it is there."""
        with (
            progress.showing("compiling", len(self.steps) + 1) as bar,
            self.new_workers() as workers,
        ):
            rest = self.start(workers, bar)
            with bar.step(IREE_STEP):
                return rest()

    def new_workers(self, is_shared: bool = False) -> Workers:
        return Workers(kernels.__name__, self.target.environment, is_shared)

    @COMPILING.running()
    def start(self, workers: Workers, bar: progress.Progress) -> Callable[[], memoryview]:
        """Run the steps. Any thread may call what this gives, which does the rest of `compile`."""
        limit = cache.size_limit()
        compiler = fingerprint.compiler() if cache.folder() else None
        # A dump shows each step on the whole module, and holds its small constants.
        dumps = self.options.dump_to is not None
        outside = None if dumps else self.weights
        with constants.outside(outside):
            if self.is_large() and not dumps:
                workers.start_processes()  # They import the passes while the model is exported.
            with bar.step(INPUT):
                key = compiler and fingerprint.digest([compiler, *self.identity()])
                if key and not dumps and (found := self.cached(key)):
                    return lambda: found
                program = self.program
            salt = compiler and fingerprint.digest([compiler, *self.device()])
            ahead = None if dumps else KernelCompiler(self.options.target, workers, salt)
            self.run_steps(None, lambda name, _: bar.step(name), ahead=ahead)

        @COMPILING.running()
        def rest() -> memoryview:
            with constants.outside(outside):
                module = self.finish(program, ahead.declared() if ahead else None)
            if ahead:
                ahead.warn_of_failure()
            if key and compiler == fingerprint.compiler():
                tilings = f"\n{json.dumps(self.tuner.tilings)}".encode()
                cache.store(cache.MODELS, key, module, tilings)
                cache.trim(limit)
            return module

        return rest

    def is_large(self) -> bool:
        """Whether the model will probably have enough kernels to be worth worker processes."""
        return hasattr(self.source, "layer_count") and self.source.layer_count() >= MANY_LAYERS

    @COMPILING.running()
    def lower(self, until: str | None = None, around: pipeline.Around | None = None) -> Program:
        """Run the target's steps: all, up to `until`, or none for "input"."""
        if until not in (None, *self.steps):
            raise Error(f"unknown step {until!r}: choose from {', '.join(self.steps)}")
        with progress.showing("compiling", len(self.steps)) as bar:
            with bar.step(INPUT):
                program = self.program
            self.run_steps(until, lambda name, _: bar.step(name), around or pipeline.unwatched)
        return program

    def finish(self, program: Program, declared: backend.Declared | None) -> memoryview:
        try:
            return self.emit(program, declared)
        except IreeError as error:
            command = ["iree-compile", *error.flags, "-o", os.devnull]
            replay = reproducer.write(error.source, command, self.options.dump_to)
            raise InternalError(f"{error}; {replay}") from error

    def emit(self, program: Program, declared: backend.Declared | None) -> memoryview:
        return backend.compile(program, self.options.target, self.options.dump_to, declared)

    def explain(self) -> str:
        explanation = Explanation(self.program.module, self.options.target)
        self.lower(around=explanation.around)
        text = explanation.text()
        del self.program  # It is lowered, and `compile` may yet need it as it came.
        return text

    def identity(self) -> list[str]:
        """All that decides the code, but for the compiler and each kernel's tuned tiling."""
        model = None
        if getattr(self.source, "FRAMEWORK", None) == "torch":
            from padc.frontends.torch import identity as torch_identity

            model = torch_identity.identity(self.source, self.inputs)  # type: ignore[arg-type]
        if model is None:
            code = edit.bytecode_of(self.program.module.operation), repr(self.program.signature)
            model = fingerprint.digest(itertools.chain(code, constants.bytes_of(self.weights)))
        return [model, *self.device(), self.tuner.identity(), str(self.options.many_threads)]

    def device(self) -> list[str]:
        """All of the target and this machine that decides the code."""
        return [self.options.target, *self.target.iree_flags, self.target.local_device()]

    def cached(self, key: str) -> memoryview | None:
        """An entry is the module, and a line with the tuner's results that went into it."""
        if not (entry := cache.load_aligned(cache.MODELS, key)):
            return None
        end = next(at for at in reversed(range(len(entry))) if entry[at] == ord("\n"))
        return entry[:end] if self.tuner.would_repeat(json.loads(bytes(entry[end:]))) else None

    @cached_property
    def program(self) -> Program:
        program = replace(self.imported(), weights=self.weights)
        # A module that a step printed names the processor which it is being compiled for.
        if (cpu := recorded_cpu(program.module.operation)) != self.options.cpu:
            self.options = replace(self.options, cpu=cpu)
            self.tuner = Tuner(self.options)
        return program

    def imported(self) -> Program:
        program = frontends.import_model(self.source, self.inputs)
        has_open_sizes = any(None in value.shape for value in program.signature.inputs)
        if has_open_sizes and not self.target.fusion.open_sizes:
            warnings.warn(
                f"padc's kernels for {self.options.target} need static sizes, so IREE's slower "
                "code takes the ops on open ones: give example inputs, and leave no axis open",
                stacklevel=1,
            )
        with reporting(program.module.context):
            if self.target.has_tf32:
                record_tf32(program)
            record_cpu(program.module.operation, self.options.cpu)
            record_threads(program.module.operation, self.options.many_threads)
        return program

    def run_steps(
        self, until: str | None, *watchers: pipeline.Around, ahead: KernelCompiler | None = None
    ) -> None:
        module, options = self.program.module, self.options

        @contextlib.contextmanager
        def around(name: str, settings: dict[str, object]) -> Iterator[None]:
            with contextlib.ExitStack() as stack:
                for watcher in watchers:
                    stack.enter_context(watcher(name, settings))
                stack.enter_context(self.tuned(module, name, may_measure=True))
                if ahead:
                    ahead.before(name, module.operation)
                yield
            self.dump(name)

        self.dump(INPUT)
        if until == INPUT:
            return
        try:
            pipeline.run(module, options.target, until, around)
        except (Error, MemoryError):
            raise
        except Exception as error:
            pass_on_interrupt(error)
            with constants.outside(None):  # A reproducer holds its weights.
                again = self.imported().module
                raise reproducer.explain_failure(
                    error, again, options.target, lambda n, _: self.tuned(again, n), options.dump_to
                ) from error

    @contextlib.contextmanager
    def tuned(self, module: ir.Module, step: str, may_measure: bool = False) -> Iterator[None]:
        """The tuner has its say before the cost model."""
        if step == kernels.TILING_STEP:
            self.tuner.apply(module.operation, may_measure)
        yield

    def dump_name(self, step: str) -> str:
        return f"{self.steps.index(step):02}-{step}.mlir"

    def dump(self, step: str) -> None:
        if self.options.dump_to is not None:
            text = self.program.module.operation.get_asm(
                large_elements_limit=DUMPED_ELEMENTS, large_resource_limit=4 * DUMPED_ELEMENTS
            )
            files.write(Path(self.options.dump_to, self.dump_name(step)), text.encode())
