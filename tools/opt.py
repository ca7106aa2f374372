"""padc-opt: run passes on an MLIR file, as mlir-opt does."""

import argparse
import re
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from iree.compiler import ir

from padc import pipeline
from padc.dialects import dma
from padc.dialects.base import PREFIXES
from padc.dialects.diagnostics import IRError, listen_to_remarks
from padc.errors import Error
from padc.frontends.mlir import decode, name_locations
from padc.passes.support import edit
from padc.runtime import files
from padc.tools import expectations, opt_flags, pass_pipeline
from padc.tools.messages import Message, Source

SPLIT_MARKER = "// -----"


class Driver:
    """Takes the parts of one input through the passes that the flags name."""

    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags = flags
        self.seconds: dict[str, float] = defaultdict(float)
        with dma.new_context():
            self.steps = [
                step
                for text in flags.pipelines
                for step in pass_pipeline.parse(text, pipeline.PASSES)
            ]

    def process(self, source: Source, part: str | bytes) -> bytes | None:
        """The output for `part`, or None if it failed. Messages go to stderr."""

        def show(message: Message) -> None:
            print(source.render(message), file=sys.stderr)

        if not self.flags.verify_diagnostics:
            return self.transform(source, part, show)
        messages: list[Message] = []
        output = self.transform(source, part, messages.append)
        lines = part.split("\n") if isinstance(part, str) else []
        mismatches = expectations.mismatches(source.name, lines, messages)
        for mismatch in mismatches:
            show(mismatch)
        return None if mismatches else output or b""

    def transform(
        self, source: Source, part: str | bytes, report: Callable[[Message], None]
    ) -> bytes | None:
        with reporting_context(source, report), ir.Location.unknown():
            try:
                with self.timed("Parser"):
                    module = ir.Module.parse(part)
                    name_locations(module.operation, source.name)
                    self.verify(module.operation)
                for step in self.steps:
                    self.run(step, module.operation)
                with self.timed("Output"):
                    return self.serialize(module.operation)
            except IRError as error:
                report(Message("error", source.place_of(error.location), error.message))
            except Error as error:
                report(Message("error", None, str(error)))
            except ir.MLIRError as error:
                if not error.error_diagnostics:
                    report(Message("error", None, error.message))
                for diagnostic in error.error_diagnostics:
                    for message in source.messages_of(diagnostic):
                        report(message)
        return None

    def run(self, step: pass_pipeline.Step, module: ir.Operation) -> None:
        if self.flags.mlir_print_ir_before_all:
            self.dump(f"Before {step.name}", module)
        with self.timed(step.name):
            step.run(module)
        with self.timed("Verifier"):
            self.verify(module)
        if self.flags.mlir_print_ir_after_all:
            self.dump(f"After {step.name}", module)

    def verify(self, module: ir.Operation) -> None:
        module.verify()
        dma.verify(module)
        if self.flags.allow_unregistered_dialect:
            return
        for op in (found.operation for found in edit.find(module, ir.OpView)):
            if not (op.name.startswith(PREFIXES) or op.context.is_registered_operation(op.name)):
                raise IRError(op, "is not registered: --allow-unregistered-dialect accepts it")

    def text_of(self, module: ir.Operation) -> str:
        text: str = module.get_asm(
            large_elements_limit=self.flags.mlir_elide_elementsattrs_if_larger,
            enable_debug_info=self.flags.mlir_print_debuginfo,
            print_generic_op_form=self.flags.mlir_print_op_generic,
            use_local_scope=self.flags.mlir_print_local_scope,
        )
        return text.rstrip("\n") + "\n"

    def dump(self, when: str, module: ir.Operation) -> None:
        print(f"// -----// IR Dump {when} //----- //\n{self.text_of(module)}", file=sys.stderr)

    def serialize(self, module: ir.Operation) -> bytes:
        if self.flags.emit_bytecode:
            return edit.bytecode_of(module)
        return self.text_of(module).encode()

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] += time.perf_counter() - start

    def print_timing(self) -> None:
        total = sum(self.seconds.values())
        print("... Execution time report ...\n  ----Wall Time----  ----Name----", file=sys.stderr)
        for name, seconds in [*self.seconds.items(), ("Total", total)]:
            print(f"  {seconds:8.4f} ({seconds / total:6.1%})  {name}", file=sys.stderr)


def reporting_context(source: Source, report: Callable[[Message], None]) -> ir.Context:
    """A new context whose warnings and remarks go to `report`. Errors come as `MLIRError`."""

    def on_diagnostic(diagnostic: ir.Diagnostic) -> bool:
        for message in source.messages_of(diagnostic):
            report(message)
        return True

    def on_remark(location: ir.Location, text: str) -> None:
        report(Message("remark", source.place_of(location), text))

    context = dma.new_context()
    context.attach_diagnostic_handler(on_diagnostic)
    listen_to_remarks(context, on_remark)
    return context


def read(path: str, split: bool) -> tuple[Source, Sequence[str | bytes]]:
    """The input and its parts. Blank lines before a part keep its line numbers."""
    name = "<stdin>" if path == "-" else path
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise Error(f"cannot read {name}: {error.strerror}") from None
    text = decode(data, name)
    if isinstance(text, bytes):
        return Source(name, []), [text]
    parts, lines_before = [], 0
    for part in re.split(rf"(?m)^[ \t]*{SPLIT_MARKER}[ \t]*$", text) if split else [text]:
        parts.append("\n" * lines_before + part)
        lines_before += part.count("\n")
    return Source(name, text.split("\n")), parts


def write(path: str, data: bytes) -> None:
    if path != "-":
        return files.write(path, data)
    with files.writing("<stdout>"), open(sys.stdout.fileno(), "wb", closefd=False) as file:
        file.write(data)


def run(flags: argparse.Namespace) -> bool:
    """Whether every part of the input came through."""
    if flags.emit_bytecode and flags.split_input_file:
        raise Error("--emit-bytecode writes one module, so it cannot go with --split-input-file")
    driver = Driver(flags)
    source, parts = read(flags.input, flags.split_input_file)
    outputs = [driver.process(source, part) for part in parts]
    if flags.mlir_timing:
        driver.print_timing()
    succeeded = None not in outputs
    if succeeded or flags.output == "-":
        write(flags.output, f"{SPLIT_MARKER}\n".encode().join(part or b"" for part in outputs))
    return succeeded


def main(argv: Sequence[str] | None = None) -> int:
    # End as a native tool does: at once on Ctrl-C, even inside a pass, and quietly under `head`.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    flags = opt_flags.parse(sys.argv[1:] if argv is None else argv, pipeline.PASSES)
    try:
        return 0 if run(flags) else 1
    except Error as error:
        print(f"padc-opt: error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
