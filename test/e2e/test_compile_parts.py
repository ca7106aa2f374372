"""A compile in parts: kernels alone and side by side, and weights that join the module last."""

import os
import signal
import subprocess
import sys
import threading
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from layers import Call, assert_matches, channels_last
from torch import nn

import padc
from padc import cache, frontends
from padc.driver import kernels
from padc.driver.series import Series
from padc.frontends.torch import TorchSource
from padc.frontends.torch.export import by_call
from padc.iree import backend, executables, vmfb
from padc.runtime.session import code_files
from padc.support import jobs


def convolutions(*dilations):
    """Their kernels differ only inside, and not in their operands."""
    layers = [nn.Conv2d(8, 8, 3, padding=n, dilation=n) for n in dilations]
    return nn.Sequential(*layers).eval(), [channels_last(torch.randn(1, 8, 12, 12))]


@pytest.fixture
def translations(monkeypatch):
    """Grows by one for each kernel that this process takes through IREE."""
    calls, real = [], executables.translate
    monkeypatch.setattr(executables, "translate", lambda *given: calls.append(1) or real(*given))
    return calls


def test_the_cache_has_each_kernel_and_the_module_without_weights(
    own_cache, translations, monkeypatch
):
    for dilations, total in (((1, 2, 1), 2), ((3, 2, 1), 3)):  # The second renumbers the kernels.
        module, inputs = convolutions(*dilations)
        assert_matches(padc.compile(module, inputs)(*inputs), module, inputs)
        assert len(translations) == total
    monkeypatch.delattr(backend, "compile_weightless")
    module, inputs = convolutions(3, 2, 1)
    assert_matches(padc.compile(module, inputs)(*inputs), module, inputs)
    assert len(translations) == 3 and len(cache.entries(cache.MODELS)) == 3


@pytest.mark.slow
def test_processes_compile_what_threads_do(translations, monkeypatch):
    module, inputs = convolutions(1, 2)
    in_threads = padc.compile(module, inputs, "cuda")
    monkeypatch.setenv("PADC_JOBS", "2")
    monkeypatch.setattr(kernels, "WORTH_PROCESSES", 2)
    in_processes = padc.compile(module, inputs, "cuda")
    assert len(translations) == 2
    files = code_files(in_processes._module)
    assert files == code_files(in_threads._module)
    for kernel in in_processes.kernels:
        assert sum(f".entry {kernel.name}(".encode() in file for file in files) == 1


def test_a_series_shares_its_processes_and_does_not_wait_for_iree(translations, monkeypatch):
    monkeypatch.setenv("PADC_JOBS", "2")
    monkeypatch.setattr(kernels, "WORTH_PROCESSES", 2)
    may_finish, finish = threading.Event(), backend.compile
    monkeypatch.setattr(backend, "compile", lambda *given: may_finish.wait(60) and finish(*given))
    cases, waits, servers = [convolutions(1, 2), convolutions(3, 4)], [], set()
    with Series() as series:
        for module, inputs in cases:
            waits.append(series.start(module, inputs, "cpu"))
            servers.add(series.workers["cpu"].server.pid)
        may_finish.set()
        for wait, (module, inputs) in zip(waits, cases):
            assert_matches(wait()(*inputs), module, inputs)
    assert len(servers) == 1 and not translations and series.workers["cpu"].server is None


def test_a_job_that_fails_costs_only_time(monkeypatch):
    def broken(*_):
        raise OSError("out of luck")

    monkeypatch.setattr(kernels, "lower", broken)
    module, inputs = convolutions(1, 2)
    with pytest.warns(UserWarning, match="side by side: out of luck"):
        model = padc.compile(module, inputs)
    assert_matches(model(*inputs), module, inputs)


def test_workers_report_an_error_and_a_crash(monkeypatch):
    monkeypatch.setenv("PADC_JOBS", "2")
    with jobs.Workers("math", dict) as workers:
        workers.start_processes()
        with pytest.raises(padc.Error, match="ValueError"):
            workers.map(int, ["1", "many"])
        assert workers.map(int, ["1", "2"]) == [1, 2]
        with pytest.raises(padc.Error, match="BrokenProcessPool"):
            workers.map(os._exit, [1, 1])
    monkeypatch.setenv("PADC_JOBS", "all")
    with pytest.raises(padc.Error, match="PADC_JOBS must be a number"):
        jobs.limit()


def test_workers_end_when_the_compiling_process_is_killed():
    script = """
import time
from padc.support import jobs
workers = jobs.Workers("math", dict)
workers.start_processes()
workers.map(abs, [1, 2])
print(workers.server.pid, flush=True)
workers.map(time.sleep, [60, 60])
"""
    command, environment = [sys.executable, "-c", script], os.environ | {"PADC_JOBS": "2"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as parent:
        server = int(parent.stdout.readline())
        parent.send_signal(signal.SIGKILL)
    deadline = time.time() + 30
    while running_in_group(server) and time.time() < deadline:
        time.sleep(0.05)
    assert not running_in_group(server)


def running_in_group(group):
    found = []
    for process in filter(str.isdecimal, os.listdir("/proc")):
        try:
            with open(f"/proc/{process}/stat") as file:
                state, _, own_group, *_ = file.read().rpartition(")")[2].split()
        except OSError:
            continue
        if int(own_group) == group and state != "Z":
            found.append(process)
    return found


def test_weights_never_reach_iree_and_the_file_stands_alone(tmp_path, monkeypatch):
    sizes, real = [], backend.compile_weightless

    def measuring(program, *rest):
        weightless = real(program, *rest)
        sizes.extend([len(str(program.module)), len(weightless)])
        return weightless

    monkeypatch.setattr(backend, "compile_weightless", measuring)
    monkeypatch.setattr(vmfb, "LEAST_BATCH_BYTES", 1 << 10)
    module, x = nn.Sequential(nn.Linear(1000, 1001), nn.Linear(1001, 3)), torch.randn(2, 1000)
    padc.compile(module, [x]).save(path := tmp_path / "model.vmfb")
    assert max(sizes) < 200_000 and zipfile.ZipFile(path).testzip() is None
    np.save(tmp_path / "x.npy", x.numpy())
    flags = "--device=local-sync", "--function=main", "--input=@x.npy", "--output=@y.npy"
    tool = Path(sys.executable).with_name("iree-run-module")
    subprocess.run([tool, f"--module={path}", *flags], cwd=tmp_path, check=True)
    assert_matches(torch.from_numpy(np.load(tmp_path / "y.npy")), module, [x])


class Mixed(nn.Module):
    """Has repeated calls, calls that differ only in a number, and writes that nothing else sees."""

    def __init__(self):
        super().__init__()
        layers = [(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)) for _ in range(2)]
        self.first, self.second = (nn.Sequential(*block) for block in layers)
        self.linear, self.norm = nn.Linear(6, 6), nn.LayerNorm(6)

    def forward(self, x):
        y = self.second(self.first(x))
        before = y * 0.0 + y * y + y * x
        y += x
        left, right = self.norm(self.linear(y)).chunk(2, -1)
        return left - right, right - left, before * -0.0


def test_decomposing_by_call_gives_what_torch_does(monkeypatch):
    module, inputs, texts = Mixed().eval(), [torch.randn(1, 4, 6, 6)], []
    whole = lambda program: program.run_decompositions(by_call.DECOMPOSITIONS)  # noqa: E731
    for decompose in (by_call.decompose_by_call, whole):
        monkeypatch.setattr(by_call, "decompose", decompose)
        texts.append(str(frontends.import_model(module, inputs).module))
    assert texts[0] == texts[1]


def seen_through(alias):
    def function(x):
        y = x + 1
        other = alias(y)
        return y.relu_() + 1, other * 2

    return function


def written_through(alias):
    def function(x):
        y = x + 1
        return alias(y).relu_() + 1, y * 2

    return function


ALIASES = (torch.t, lambda y: y.chunk(2)[0], lambda y: torch.einsum("ij->ji", y))


@pytest.mark.parametrize(
    "function",
    [
        *map(seen_through, ALIASES),
        *map(written_through, ALIASES),
        lambda x: x.relu_() + 1,
        lambda x: torch.batch_norm(x, None, None, x[0] + 1, x[1] + 1, True, 0.1, 1e-5, False),
    ],
)
def test_a_write_that_others_could_see_is_left_to_torch(function):
    exported = TorchSource(Call(function)).export([torch.randn(4, 4)])
    with pytest.raises(by_call.NotLocal):
        by_call.decompose_by_call(exported.program)


def adding(constant, element, digits, folder):
    resources = f'{{-# dialect_resources: {{builtin: {{data: "0x40000000{digits}"}}}} #-}}'
    (folder / "add.mlir").write_text(f"""
func.func @main(%x: tensor<4xi32>) -> tensor<4xi32> {{
  %narrow = arith.constant dense_resource<{constant}> : tensor<4x{element}>
  %wide = arith.extui %narrow : tensor<4x{element}> to tensor<4xi32>
  %y = arith.addi %x, %wide : tensor<4xi32>
  return %y : tensor<4xi32>
}}
{resources}""")
    return folder / "add.mlir"


def test_a_resource_of_packed_elements(tmp_path):
    model = padc.compile(adding("data", "i4", "2143", tmp_path))
    assert model(np.zeros(4, np.int32)).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("constant", "message"),
    [
        ("data", "has a resource of 2 bytes, but its type takes 4"),
        ("missing", "has a resource with no data"),
        ("padc_weight_0", "names a weight that padc kept outside this file"),
    ],
)
def test_a_resource_without_its_data(constant, message, tmp_path):
    with pytest.raises(padc.Error, match=message):
        padc.compile(adding(constant, "i8", "2143", tmp_path))
