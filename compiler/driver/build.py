"""One compile from end to end: the cache, the import, the steps with their watchers, and IREE."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from iree.compiler import ir

from padc import cache, frontends, pipeline, targets
from padc.driver import reproducer
from padc.driver.explain import Explanation
from padc.errors import Error, InternalError
from padc.frontends.program import Program, pass_on_interrupt, record_tf32, reporting
from padc.iree import backend
from padc.iree.iree_compile import IreeError
from padc.options import Options
from padc.passes.support import edit
from padc.runtime import arguments, files, forks
from padc.runtime.signature import named
from padc.support import fingerprint, progress
from padc.targets.cpu import machine
from padc.tuning.tuner import Tuner

INPUT = "input"  # the name of the step that imports the model
DUMPED_CELLS = 4096  # A dump leaves out constants that are larger.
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
        self.source = frontends.read(model)
        if kwargs is not None:
            self.add_keywords(kwargs)
        if options.dump_to is not None:
            files.require_writable(files.make_folder(options.dump_to) / self.dump_name(INPUT))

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

    @COMPILING.running()
    def compile(self) -> bytes:
        """The module of an artifact, from the cache if it is there."""
        options, limit = self.options, cache.size_limit()
        with progress.showing("compiling", len(self.steps) + 1) as bar:
            with bar.step(INPUT):
                compiler = fingerprint.compiler() if cache.folder() else None
                key = compiler and fingerprint.digest([compiler, *self.identity()])
                if key and options.dump_to is None and (module := self.cached(key)):
                    return module
                program = self.program
            self.run_steps(None, lambda name, _: bar.step(name))
            with bar.step("iree-compile"):
                module = self.finish(program)
        if key and compiler == fingerprint.compiler():
            cache.store(cache.MODELS, key, f"{json.dumps(self.tuner.tilings)}\n".encode() + module)
            cache.trim(cache.MODELS, limit)
        return module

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

    def finish(self, program: Program) -> bytes:
        try:
            return backend.compile(program, self.options.target, self.options.dump_to)
        except IreeError as error:
            command = ["iree-compile", *error.flags, "-o", os.devnull]
            replay = reproducer.write(error.source, command, self.options.dump_to)
            raise InternalError(f"{error}; {replay}") from error

    def explain(self) -> str:
        explanation = Explanation(self.program.module, self.options.target)
        self.lower(around=explanation.around)
        text = explanation.text()
        del self.program  # It is lowered, and `compile` may yet need it as it came.
        return text

    def identity(self) -> list[str]:
        """All that decides the code, but for the compiler and the tuner's results."""
        target, model = targets.get(self.options.target, self.options.cpu), None
        if getattr(self.source, "FRAMEWORK", None) == "torch":
            from padc.frontends.torch import identity as torch_identity

            model = torch_identity.identity(self.source, self.inputs)  # type: ignore[arg-type]
        if model is None:
            bytecode = edit.bytecode_of(self.program.module.operation)
            model = fingerprint.digest([bytecode, repr(self.program.signature)])
        parts = [model, self.options.target, *target.iree_flags, target.local_device()]
        if target.cpu is not None:
            processor = machine.processor(target.cpu)
            parts += [processor.name, *sorted(processor.features), repr(machine.needs(target.cpu))]
        return parts

    def cached(self, key: str) -> bytes | None:
        """An entry is a line with the tuner's results that went into the module, and the module."""
        tilings, _, module = (cache.load(cache.MODELS, key) or b"").partition(b"\n")
        return module if module and self.tuner.would_repeat(json.loads(tilings)) else None

    @cached_property
    def program(self) -> Program:
        program = self.imported()
        # A module that a step printed names the processor which it is being compiled for.
        if (cpu := machine.recorded_cpu(program.module.operation)) != self.options.cpu:
            self.options = replace(self.options, cpu=cpu)
            self.tuner = Tuner(self.options)
        return program

    def imported(self) -> Program:
        program = frontends.import_model(self.source, self.inputs)
        with reporting(program.module.context):
            if self.options.target == "cuda":
                record_tf32(program)
            machine.record_cpu(program.module.operation, self.options.cpu)
        return program

    def run_steps(self, until: str | None, *watchers: pipeline.Around) -> None:
        module, options = self.program.module, self.options

        @contextlib.contextmanager
        def around(name: str, settings: dict[str, object]) -> Iterator[None]:
            with contextlib.ExitStack() as stack:
                for watcher in watchers:
                    stack.enter_context(watcher(name, settings))
                stack.enter_context(self.tuned(module, name, search=options.tune))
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
            again = self.imported().module
            raise reproducer.explain_failure(
                error, again, options.target, lambda n, _: self.tuned(again, n), options.dump_to
            ) from error

    @contextlib.contextmanager
    def tuned(self, module: ir.Module, step: str, search: bool = False) -> Iterator[None]:
        """The tuner has its say before the cost model."""
        if step == "choose-tiles":
            if search:
                self.tuner.tune(module.operation)
            self.tuner.apply(module.operation)
        yield

    def dump_name(self, step: str) -> str:
        return f"{self.steps.index(step):02}-{step}.mlir"

    def dump(self, step: str) -> None:
        if self.options.dump_to is not None:
            text = self.program.module.operation.get_asm(
                large_elements_limit=DUMPED_CELLS, large_resource_limit=4 * DUMPED_CELLS
            )
            files.write(Path(self.options.dump_to, self.dump_name(step)), text.encode())
