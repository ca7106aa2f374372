"""padc-run: run a model once, and check it against its own framework."""

import argparse
import io
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

import padc
from padc.errors import Error
from padc.options import Options
from padc.runtime import files
from padc.runtime.signature import Signature, describe, leaves
from padc.runtime.snitch import elf, host
from padc.tools import cli

if TYPE_CHECKING:
    from padc.runtime.snitch.program import Program

    Runnable = padc.Model | Program

DYNAMIC_SIZE = 8  # of a random input, along an axis whose size the model leaves open


def command(flags: argparse.Namespace) -> int:
    inputs, options = cli.load_arrays(flags.input), cli.options(flags)
    for path in filter(None, [*(flags.output or ()), flags.trace]):
        files.require_writable(path)
    if flags.simulator is not None:
        options = for_simulator(flags, options)
    if flags.model.lower().endswith((".vmfb", ".elf")):
        model = load(flags)
        stored = getattr(model, "inputs", None) if elf.has_suffix(flags.model) else None
        report(model, inputs or stored or random_inputs(model.signature), flags.output)
        report_cycles(model, flags.trace)
        return 0

    from padc import frontends  # running an artifact needs no compiler
    from padc.driver.build import Build
    from padc.driver.crosscheck import crosscheck

    source = frontends.read(flags.model)
    inputs = inputs or source.examples() or random_inputs(frontends.import_model(source).signature)
    module = Build(source, inputs, options).compile()
    if flags.simulator is None:
        model = padc.Model(module, options.threads)
    else:
        model = cli.programs().link(module, flags.simulator)
    report(model, inputs, flags.output)
    report_cycles(model, flags.trace)
    if not flags.check:
        return 0
    print_kernels(model.kernels)
    verdict = crosscheck(cast(padc.Model, model), source, inputs)
    print(verdict)
    return 1 if verdict.wrong else 0


def for_simulator(flags: argparse.Namespace, options: Options) -> Options:
    """Check `--simulator` before the long work."""
    if flags.target not in (None, "snitch"):
        raise Error(f"--simulator needs the target snitch, not {flags.target}")
    from padc.runtime.snitch import rtl  # It needs Unicorn.

    rtl.find(flags.simulator)
    return replace(options, target="snitch")


def load(flags: argparse.Namespace) -> "Runnable":
    kind = "an ELF file" if elf.has_suffix(flags.model) else "a .vmfb"
    if flags.check:
        raise Error(f"{kind} holds nothing to check against: give --check the model's source")
    if flags.dynamic:
        raise Error(f"{kind} is compiled already: give --dynamic the model's source")
    if flags.tune or flags.cpu:
        raise Error(f"{kind} is compiled already: give --tune and --cpu the model's source")
    model: Runnable
    if elf.has_suffix(flags.model) or flags.simulator is not None:
        model = cli.programs().load(flags.model, flags.simulator)
    else:
        model = padc.Model(host.read_module(flags.model), flags.threads)
        if model.needs:
            model.needs.require(flags.model)
    if flags.target not in (None, model.target):
        raise Error(f"{flags.model} is compiled for {model.target}, not {flags.target}")
    return model


def random_inputs(signature: Signature) -> list[np.ndarray]:
    """Seeded: floats are normally distributed, and integers are 0 to 3."""
    generator, inputs = np.random.default_rng(0), []
    for value in signature.inputs:
        shape = [DYNAMIC_SIZE if size is None else size for size in value.shape]
        whole = np.dtype(value.dtype).kind in "biu"
        numbers = generator.integers(0, 4, shape) if whole else generator.standard_normal(shape)
        inputs.append(np.asarray(numbers).astype(value.dtype))
    return inputs


def report(model: "Runnable", inputs: Sequence[Any], paths: Sequence[str] | None) -> None:
    """Run on copies of `inputs`, and save the results or print them."""
    results = leaves(model.call_flat([np.array(x) for x in inputs]))
    if paths is None:
        for number, result in enumerate(results):
            print(f"result {number}: {describe(result.dtype, result.shape)} = {preview(result)}")
        return
    if len(paths) != len(results):
        raise Error(f"the model has {len(results)} result(s), but --output names {len(paths)}")
    for path, result in zip(paths, results):
        contents = io.BytesIO()
        np.save(contents, result)
        files.write(path, contents.getvalue())


def report_cycles(model: "Runnable", trace: str | None) -> None:
    if model.estimate is not None:
        print(model.estimate)
        if measurement := getattr(model, "measurement", None):
            print(measurement)
        if trace is not None:
            model.estimate.write_trace(trace)
    elif trace is not None:
        raise Error(f"--trace needs the target snitch, but the model is for {model.target}")


def preview(result: np.ndarray) -> str:
    return np.array2string(result.ravel(), max_line_width=sys.maxsize, precision=4, threshold=16)


def print_kernels(kernels: Sequence[padc.Kernel]) -> None:
    ours = sum(kernel.by == "padc" for kernel in kernels)
    print(f"{len(kernels)} kernel(s): {ours} by padc, {len(kernels) - ours} by iree")
    for kernel, count in Counter(kernels).items():
        print(f"  {kernel.by}  {kernel.name}" + f"  ({count} times)" * (count > 1))


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.parser(
        "padc-run", "Run a model once.", f"a .vmfb, a .elf for snitch, {cli.MODEL_HELP}"
    )
    cli.add_files(parser, "--output", "where to save the results, in order")
    parser.add_argument(
        "--check", action="store_true", help="compare with torch, ONNX Runtime or stock IREE"
    )
    parser.add_argument("--trace", metavar="FILE.json", help="on snitch, write a Chrome trace")
    parser.add_argument(
        "--simulator", metavar="PATH", help="on snitch, run on this RTL simulator of the cluster"
    )
    return cli.run(parser, command, argv)


if __name__ == "__main__":
    sys.exit(main())
