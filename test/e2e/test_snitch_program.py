"""Whole models as bare-metal ELF files, on padc's simulator and, where there is one, on RTL.

`PADC_SNITCH_SIMULATOR` names snitch_cluster's testbench, built with its default configuration.
"""

import os
import sys

import numpy as np
import pytest
import torch
from layers import F32, F64, Call, assert_matches, build, call, conv, linear
from test_snitch import LAYERS, extremes, functions, nsnet2
from torch import nn
from torch.nn import functional as F

import padc
from padc.driver.build import Build
from padc.options import Options
from padc.runtime.signature import leaves
from padc.runtime.snitch import elf
from padc.runtime.snitch.hardware import L1, L1_BYTES, PLAN_BYTES
from padc.runtime.snitch.launch import simulate
from padc.runtime.snitch.program import Program
from padc.support.check import TOLERANCES
from padc.tools import compile as padc_compile
from padc.tools import run as padc_run

SIMULATOR = os.environ.get("PADC_SNITCH_SIMULATOR")
on_rtl = pytest.mark.skipif(not SIMULATOR, reason="PADC_SNITCH_SIMULATOR names no RTL simulator")

SCRIPT = """
import torch
def build():
    torch.manual_seed(0)
    layers = torch.nn.Linear(20, 24), torch.nn.Sigmoid(), torch.nn.Linear(24, 5)
    return torch.nn.Sequential(*layers).double(), [torch.randn(2, 20).double()]
"""


def program_of(module, inputs, simulator=None):
    return Program.link(Build(module, inputs, Options("snitch")).compile(), simulator)


def run(program, inputs):
    return [torch.from_numpy(y) for y in leaves(program(*(x.numpy() for x in inputs)))]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A model's script, its ELF file, and the model."""
    folder = tmp_path_factory.mktemp("program")
    (folder / "model.py").write_text(SCRIPT)
    source, path = f"{folder}/model.py:build", folder / "model.elf"
    assert padc_compile.main([source, "--target", "snitch", "-o", str(path)]) == 0
    exec(SCRIPT, scope := {})
    return source, path, *scope["build"]()


def test_the_file_holds_the_examples_and_names_its_inputs_and_results(written):
    _, path, module, (x,) = written
    executable = elf.read(path.read_bytes())
    assert {"tohost", "fromhost", "padc_cycles"} < set(executable.symbols)
    assert executable.view("padc_input_0").tobytes() == x.numpy().tobytes()
    executable.view("padc_input_0")[:] = (x * 2).numpy().ravel().view(np.uint8)
    memory, launches = simulate(executable, ["first", "second"])
    result = memory.view(*executable.symbols["padc_result_0"][:2]).view(np.float64)
    assert_matches(torch.from_numpy(result).reshape(2, 5), module, [x * 2])
    assert memory.view(executable.symbols["tohost"].address, 4).view(np.uint32)[0] == 1
    clock = memory.view(*executable.symbols["padc_cycles"][:2]).view(np.uint32)
    assert np.diff(clock).tolist() == [launch.cycles for launch in launches]


@pytest.mark.parametrize("first_hart", [0, 1, 9, 13, 0x1234])
def test_any_first_hart(written, first_hart):
    _, path, module, inputs = written
    program = Program.load(path)
    program.first_hart = first_hart
    assert_matches(*run(program, inputs), module, inputs)


def test_kernels_leave_room_for_snruntime():
    """It takes a skewed KiB for each of nine stacks, and cluster-local storage above them."""
    assert L1_BYTES - PLAN_BYTES >= 12 * 1024
    module, inputs = build(lambda: (nn.Linear(400, 240).double(), [torch.randn(1, 400).double()]))
    program = program_of(module, inputs)
    memory, _ = simulate(program.executable, ["kernel"])
    assert (memory.view(L1 + PLAN_BYTES + 1024, 4096) == 0xFF).all()


def views_and_copies(x, y):
    y.add_(1)
    z = torch.cat([x @ x.T @ x, y])
    return z, z[1:3] * 2, x, torch.zeros(3), z[1, 1:] * 3, torch.cat([x, x])[2:]


@pytest.mark.parametrize("simulator", [None, pytest.param(SIMULATOR, marks=on_rtl, id="rtl")])
def test_concats_slices_and_changed_inputs_need_no_host(simulator):
    x, y = torch.randn(4, 8), torch.randn(2, 8)
    program, changed = program_of(Call(views_and_copies), [x, y.clone()], simulator), y.clone()
    torch.testing.assert_close(run(program, [x, y]), list(views_and_copies(x, changed)))
    torch.testing.assert_close(y, changed)


def test_a_copy_that_is_larger_than_l1():
    x = torch.randn(PLAN_BYTES // 2 + 3)
    (y,) = run(program_of(Call(lambda x: torch.cat([x, x])), [x]), [x])
    assert torch.equal(y, torch.cat([x, x]))


def test_state_goes_from_run_to_run():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(6))

        def forward(self, x):
            self.total += x
            return self.total * 2

    x = torch.randn(6)
    program = program_of(Total(), [x])
    for calls in 1, 2:
        torch.testing.assert_close(*run(program, [x]), (1 + calls * x) * 2)
    torch.testing.assert_close(*run(program.new_stream(), [x]), (1 + x) * 2)


def test_host_ops_are_refused_by_name():
    module, inputs = build(call(lambda x, w: torch.softmax(x @ w, 1), (3, 9), (9, 9)))
    with pytest.raises(
        padc.Error, match=r"cannot run the model alone, since the host runs main_dispatch_0_\w+"
    ):
        program_of(module, inputs)


def test_padc_run_runs_the_file(written, tmp_path, capsys):
    _, path, module, inputs = written
    assert padc_run.main([str(path), "--output", str(tmp_path / "y.npy")]) == 0
    assert_matches(torch.from_numpy(np.load(tmp_path / "y.npy")), module, inputs)
    assert "estimate: " in capsys.readouterr().out


def stand_in(folder, body):
    path = folder / "simulator"
    path.write_text(f"#!{sys.executable}\nimport sys\n{body}\n")
    path.chmod(0o755)
    return str(path)


def test_check_judges_what_the_simulator_gives(written, tmp_path, capsys):
    readings, result = np.array([100, 400, 1100], np.uint32), np.zeros((2, 5))
    data = readings.tobytes() + result.tobytes()
    simulator = stand_in(tmp_path, f"open('results.bin', 'wb').write({data})")
    flags = ["--target", "snitch", "--simulator", simulator, "--check"]
    assert padc_run.main([written[0], *flags]) == 1
    assert "measured: 1,000 cycles on RTL" in capsys.readouterr().out


@pytest.mark.parametrize(
    "body, message",
    [
        ("print('no licence'); sys.exit(3)", "ended with status 3\n  no licence"),
        ("pass", "did not run the program to its end"),
    ],
)
def test_a_simulator_that_fails(written, tmp_path, capsys, body, message):
    assert padc_run.main([str(written[1]), "--simulator", stand_in(tmp_path, body)]) == 1
    assert message in capsys.readouterr().err


def test_bad_arguments(written, tmp_path, capsys):
    source, path = written[0], str(written[1])
    (cut := tmp_path / "cut.elf").write_bytes(written[1].read_bytes()[:3000])
    (text := tmp_path / "text.elf").write_text("no ELF")
    for arguments, message in [
        ([source, "--simulator", str(tmp_path / "absent")], "absent does not exist"),
        ([source, "--simulator", str(text)], "is not an executable file"),
        ([source, "--target", "cpu", "--simulator", sys.executable], "needs the target snitch"),
        ([path, "--check"], "an ELF file holds nothing to check against"),
        ([str(cut)], "truncated or damaged"),
        ([str(text)], "not an rv32 ELF"),
        ([str(tmp_path / "absent.elf")], "cannot read"),
    ]:
        assert padc_run.main(arguments) == 1
        assert message in capsys.readouterr().err


def check_on_rtl(module, inputs):
    """The program, once its first run is right and its estimate is within a tenth."""
    program = program_of(module, inputs, SIMULATOR)
    tolerance = TOLERANCES[str(inputs[0].dtype).removeprefix("torch.")]
    actual, expected = run(program, inputs), leaves(module(*inputs))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    estimate, measurement = program.estimate, program.measurement
    print(f"\n{measurement}\n{estimate}\nerror: {estimate.cycles / measurement.cycles - 1:+.1%}")
    assert estimate.cycles == pytest.approx(measurement.cycles, rel=0.1)
    return program


MORE_LAYERS = {
    "conv_1d": conv((1, 12, 50), 24, 3, F64, padding=1, then=torch.tanh),
    "pointwise": conv((1, 24, 7, 7), 40, 1, F32, residual=True),
    "product_f32": call(lambda a, b: a @ b, (20, 48), (48, 36)),
    "transposed_product": call(lambda a, b: a.T @ b.T, (40, 18), (22, 40), dtype=F64),
    "average_pool": call(lambda x: F.avg_pool2d(x, 2), (1, 8, 14, 14), dtype=F64, last=True),
    "exp": call(lambda x, y: torch.exp(x) * y, (700,), (700,)),
    "log_ratio": call(lambda x, y: torch.log(x * x / (y * y + 1)), (300,), (300,), dtype=F64),
    "scale": call(lambda x, y: x * y + 3, (50, 100), (100,), dtype=F64),
    "integer_product": call(lambda a, b: a.int() @ b.int(), (12, 30), (30, 16)),
    "long_product": call(lambda a, b: (a * 1e6).long() @ b.long(), (8, 20), (20, 10)),
    "integer_cube": call(lambda x: (lambda n: n * n * n + n)((x * 9).int()), (1200,)),
    "integer_batches": call(lambda a, b: a.int() @ b.int(), (3, 6, 20), (3, 20, 14)),
    "integer_thirds": call(lambda x: torch.div((x * 1e4).int(), 3, rounding_mode="trunc"), (900,)),
}
# No constant of the estimate was chosen by looking at these.
UNFITTED_LAYERS = {
    "conv_5x5": conv((1, 6, 9, 9), 16, 5, F64, padding=1),
    "conv_strided_f32": conv((1, 20, 11, 11), 24, 3, F32, stride=2, then=F.silu),
    "linear_batch": linear((6,), 90, 100, F64),
    "linear_narrow_f32": linear((1,), 1500, 20, F32),
    "attention_scores": call(lambda q, k: q @ k.mT / 6, (2, 24, 36), (2, 24, 36)),
    "integer_squares": call(lambda a, b: (a * 5).int() * (b * 5).int() + 7, (20, 40), (40,)),
    "gelu": call(F.gelu, (400,), dtype=F64),
    "scalar_operand": call(lambda x, s: torch.tanh(x * s) + s, (500,), ()),
    "max_pool_f64": call(lambda x: F.max_pool2d(x, 2), (1, 6, 20, 20), dtype=F64),
    "replicate_pad": call(lambda x: F.pad(x, (2, 1, 1, 2), "replicate"), (1, 4, 12, 10)),
}
ALL_LAYERS = LAYERS | MORE_LAYERS | UNFITTED_LAYERS


@on_rtl
@pytest.mark.parametrize("name", ALL_LAYERS)
def test_layer_on_rtl(name):
    check_on_rtl(*build(ALL_LAYERS[name]))


@on_rtl
@pytest.mark.parametrize("dtype", [F64, F32])
def test_arithmetic_on_rtl(dtype):
    limits, inputs = torch.finfo(dtype), list(extremes(dtype)[:, ::7].contiguous())
    actual = run(program_of(Call(functions), inputs, SIMULATOR), inputs)
    expected = list(functions(*inputs))
    torch.testing.assert_close(
        actual, expected, rtol=8 * limits.eps, atol=limits.tiny, equal_nan=True
    )


@on_rtl
@pytest.mark.parametrize(
    "features, channels, most", [(1200, 400, 72_000), (600, 400, 38_000), (600, 600, 55_000)]
)
def test_product_on_rtl(features, channels, most):
    def layer():
        return nn.Linear(channels, features).double(), [torch.randn(1, channels).double()]

    assert check_on_rtl(*build(layer)).measurement.cycles <= most


@on_rtl
@pytest.mark.parametrize("dtype, most", [(F64, 440_000), (F32, 250_000)])
def test_nsnet2_on_rtl(dtype, most):
    assert check_on_rtl(*nsnet2(dtype)).measurement.cycles <= most


@on_rtl
def test_padc_run_checks_on_rtl(written, capsys):
    assert (
        padc_run.main([written[0], "--target", "snitch", "--simulator", SIMULATOR, "--check"]) == 0
    )
    assert " cycles on RTL" in capsys.readouterr().out
