"""What the pipeline holds after any step is a program, and any pass may be given it."""

import contextlib
import subprocess
import sys

import numpy as np
import pytest
from iree.compiler import ir
from programs import Program

import padc
from padc import api, pipeline
from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.tools import compile as padc_compile
from padc.tools import run as padc_run


@pytest.fixture(scope="module")
def program():
    program = Program()
    x = program.fold(program.input((1, 9, 10, 5)), [0, 1, 1, 0], [0, 1, 1, 0], "reflect")
    y = program.combine(
        "add", program.conv2d(x, program.weights((3, 3, 5, 7))), program.input((7,))
    )
    program.expect("convolution", program.pad(y, [0, 0, 1, 0], [0, 0, 0, 0], 2))
    return program


@pytest.mark.parametrize("step", ["input", *pipeline.steps("cpu")])
def test_the_output_of_each_step_runs(step, program, tmp_path):
    printed, result = str(tmp_path / "step.mlir"), str(tmp_path / "y.npy")
    assert not padc_compile.main(
        [str(program.write(tmp_path)), "--compile-to", step, "-o", printed]
    )
    inputs = [str(tmp_path / f"x{number}.npy") for number in range(len(program.inputs))]
    for path, cells in zip(inputs, program.inputs):
        np.save(path, cells)
    assert not padc_run.main([printed, "--input", *inputs, "--output", result])
    program.compare([np.load(result)])


def test_cuda_resumes_after_each_step(program, tmp_path):
    source, printed = program.write(tmp_path), tmp_path / "step.mlir"
    lowered = set()
    for step in pipeline.steps("cuda"):
        printed.write_text(str(api.lower(source, target="cuda", until=step).module))
        lowered.add(
            api.lower(printed, target="cuda").module.operation.get_asm(large_resource_limit=0)
        )
    assert len(lowered) == 1
    assert [kernel.by for kernel in padc.compile(printed, target="cuda").kernels] == ["padc"] * 2


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_pass_out_of_turn_gives_valid_ir_or_an_error(target, program, tmp_path):
    with dma.new_context(), ir.Location.unknown():
        module = ir.Module.parse(program.write(tmp_path).read_text())
        for step, options in pipeline.recipe(target).items():
            pipeline.PASSES[step](module.operation, **options)
            for name, run in pipeline.PASSES.items():
                copy = ir.Module.parse(str(module))
                with contextlib.suppress(IRError):
                    run(copy.operation)
                    assert copy.operation.verify(), f"{name} after {step}"
                    dma.verify(copy.operation)


def test_invalid_ir_among_several_functions_does_not_hang_the_verifier():
    script = """
from iree.compiler import ir
from padc.dialects import dma
with dma.new_context():
    for _ in range(30):
        module = ir.Module.parse("".join(f"func.func @f{n}() {{ return }}" for n in range(8)))
        module.body.operations[7].entry_block.operations[0].erase()
        try:
            module.operation.verify()
        except ir.MLIRError:
            print("invalid")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert done.stdout.split() == [b"invalid"] * 30
