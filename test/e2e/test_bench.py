"""padc-bench: what it reports and refuses. No test depends on how long anything takes."""

import contextlib
import copy
import json
import os
import sys
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

import padc
from padc import cache
from padc.benchmarks import (
    backward,
    chart,
    costs,
    cpu,
    cuda,
    cuda_artifacts,
    int8,
    kernel_time,
    kinks,
    markdown,
    onnx_peers,
    open_sizes,
    reference,
    training,
    wall_time,
    workloads,
)
from padc.benchmarks.cost_report import Cost, CostReport
from padc.benchmarks.networks import NETWORKS
from padc.benchmarks.other_convs import in_fp8
from padc.benchmarks.report import Ceilings, Report, Row, Timing
from padc.benchmarks.suites import SUITES, Suite
from padc.benchmarks.table import Table
from padc.benchmarks.zoo import ZOO
from padc.runtime import Kernel
from padc.tools import bench, dev

SMALL = workloads.conv(1, 4, 6, (5, 7), 3, workloads.F16, padding=1, groups=2, residual=True)


class PadsByItsBuffer(torch.nn.Module):
    """Branches on a buffer that is in no state dict, as EnCodec does."""

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv1d(2, 3, 3)
        self.amount = torch.nn.Buffer(torch.tensor(2), persistent=False)

    def forward(self, x):
        return self.conv(torch.nn.functional.pad(x, (2, 0)) if self.amount == 2 else x)


def pads_by_its_buffer(device):
    return PadsByItsBuffer(), [torch.randn(1, 2, 8)]


def cannot_be_built(device):
    raise ValueError("no such layer")


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    """Run padc-bench on a small suite, and give its status, its text and its JSON."""
    monkeypatch.setitem(SUITES, "small", Suite({"broken": cannot_be_built, "conv": SMALL}))
    monkeypatch.setattr(cpu, "PRODUCT_SIZE", 64)
    monkeypatch.setattr(cpu, "COPY_BYTES", 1024)
    monkeypatch.setattr(wall_time, "ROUNDS", 1)
    path, threads = tmp_path / "results.json", torch.get_num_threads()

    def run(*arguments):
        status = bench.main(["--json", str(path), *arguments])
        output = capsys.readouterr()
        return status, output.out + output.err, path.exists() and json.loads(path.read_text())

    yield run
    torch.set_num_threads(threads)


def test_every_peer_is_checked_and_timed(run):
    status, text, report = run("small", "--only", "conv", "--threads", "1")
    (row,) = report["rows"]
    assert (status, row["errors"]) == (0, {})
    assert list(row["timings"]) == ["padc", "torch", "onnxruntime", "openvino", "iree"]
    assert row["flops"] == 2 * (6 * 5 * 7) * (2 * 3 * 3)
    assert row["bytes"] == 4 * ((4 + 6 + 6) * 5 * 7 + 6 * 2 * 3 * 3 + 6)
    assert row["kernels"] and all(kernel["by"] in ("padc", "iree") for kernel in row["kernels"])
    assert (report["format"], report["threads"]) == (1, 1)
    assert report["versions"]["torch"] == torch.__version__
    assert "over 1 of 1 cases" in text


def test_a_model_that_branches_on_a_buffer_has_every_peer_of_the_zoo(run, monkeypatch):
    monkeypatch.setitem(SUITES, "zoo", replace(SUITES["zoo"], cases={"a": pads_by_its_buffer}))
    status, _, report = run("zoo", "--threads", "1")
    (row,) = report["rows"]
    assert (status, row["errors"], row["flops"]) == (0, {}, 2 * (3 * 8) * (2 * 3))
    assert list(row["timings"]) == ["padc", "torch", "onnxruntime", "openvino"]


@pytest.mark.slow
def test_a_model_of_the_zoo(run):
    status, _, report = run("zoo", "--only", "mobilenet_v2_batch_1")
    assert (status, report["rows"][0]["errors"]) == (0, {})
    assert SUITES["zoo"].names("cpu") == list(ZOO)


def test_openvino_computes_in_f32_on_the_threads_that_it_is_given():
    openvino = onnx_peers.import_openvino()
    x = openvino.opset13.parameter([4], openvino.Type.f32)
    model = openvino.Model([openvino.opset13.relu(x)], [x])
    for threads in {1, min(2, len(os.sched_getaffinity(0)))}:
        settings = onnx_peers.openvino_settings(threads)
        compiled = openvino.Core().compile_model(model, "CPU", settings)
        assert compiled.get_property("INFERENCE_NUM_THREADS") == threads
        assert compiled.get_property("NUM_STREAMS") == 1
        assert compiled.get_property("INFERENCE_PRECISION_HINT") == openvino.Type.f32


def test_openvino_has_only_the_stub_of_its_telemetry():
    telemetry = onnx_peers.import_openvino().tools.ovc.telemetry
    assert type(telemetry).__module__ == "openvino.tools.ovc.telemetry_stub"


def test_a_peer_that_is_not_installed_is_named(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    monkeypatch.setattr(workloads.ConvBlock, "kernels", [], raising=False)
    monkeypatch.setattr(padc, "compile", lambda module, inputs, **options: module)
    status, text, report = run("small", "--only", "conv", "--peers", "torch", "openvino")
    assert (status, list(report["rows"][0]["timings"])) == (0, ["padc", "torch"])
    assert "openvino: openvino is missing: install padc with its 'bench' extra" in text


def test_a_failed_case_or_a_wrong_peer_does_not_stop_the_run(run, monkeypatch):
    monkeypatch.setitem(cpu.PEERS, "iree", lambda module, inputs, _: lambda: module(*inputs) + 1)
    status, text, report = run("small", "--peers", "torch", "iree")
    broken, conv = report["rows"]
    assert status == 1
    assert "no such layer" in broken["errors"]["case"]
    assert list(conv["timings"]) == ["padc", "torch"]
    assert "does not match torch" in conv["errors"]["iree"]
    assert "padc failed on: broken" in text


def test_a_wrong_result_of_padc_is_not_timed(run, monkeypatch):
    monkeypatch.setattr(padc.Model, "__call__", lambda self, x, residual: residual)
    status, text, report = run("small", "--only", "conv", "--peers", "torch")
    assert status == 1
    assert "padc: Error: result 0 does not match torch" in text
    assert list(report["rows"][0]["timings"]) == ["torch"]
    assert report["geomean_speedup"] == {}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["conv"], "unknown suite 'conv': choose from convs,"),
        (["convs", "--only", "x"], "unknown case 'x': choose from ck_grouped,"),
        (["convs", "--peers", "torch.compile"], "unknown peer 'torch.compile'"),
        (["convs", "--threads", "0"], "threads must be a number from 1"),
        (["convs", "--target", "cuda", "--threads", "2"], "applies only to the cpu target"),
        (["zoo", "--target", "cuda", "--peers", "cudnn"], "the cases of zoo are not"),
        (["costs", "--peers", "torch"], "the suite costs has no peers"),
        (["costs", "--only", "x"], "unknown case 'x': choose from compile_layer,"),
        (["convs", "--json", "."], "cannot write ."),
    ],
)
def test_bad_arguments(run, arguments, message):
    status, text, _ = run(*arguments)
    assert status == 1
    assert message in text


def test_the_cpu_leaves_out_only_the_largest_pads():
    suite = SUITES["pad-backward"]
    left_out = set(suite.names("cuda")) - set(suite.names("cpu"))
    assert {name.split("_")[0] for name in left_out} == {"8x128x1024x1024"}


def test_an_input_that_gives_only_a_shape_is_not_counted():
    suite = SUITES["fills"]
    assert suite.work(*workloads.build(suite.cases["scalar_4099"], "cpu")) == (0, 4 * 4099)


def test_a_burst_waits_for_spinning_workers(monkeypatch):
    """The process's clock shows a busy thread for two looks, then none."""
    clock = iter([0.0, 0.01, 0.01, 0.02, 0.02, 0.02])
    monkeypatch.setattr(wall_time.time, "process_time", lambda: next(clock))
    wall_time.wait_for_idle_workers()
    assert list(clock) == []


def test_derived_figures():
    def row(name, **times):
        timings = {runtime: Timing(us, us + 30) for runtime, us in times.items()}
        return Row(name, 8 * 10**9, 10**6, [Kernel("k", "padc")], timings)

    rows = [row("a", padc=20, torch=160, other=20), row("b", padc=40, torch=80, other=160)]
    rows.append(row("c", torch=1))
    report = Report("s", "cuda", None, ["torch", "other"], {}, {}, Ceilings(800e12, 4e12), rows)
    stored = json.loads(report.to_json())
    assert stored["geomean_speedup"] == pytest.approx({"torch": 4, "fastest": 2**0.5})
    assert stored["rows"][0]["floor_us"] == pytest.approx(10)
    table = Table(report, "abc")
    assert {title: column(rows[0]) for title, column in table.columns.items()} == {
        **{"padc": "20.0", "torch": "160.0", "other": "20.0", "floor": "10.0"},
        **{"x torch": "8.00", "x other": "1.00", "x fastest": "1.00"},
        **{"TFLOP/s": "400.0", "% cuBLAS": "50.0", "% copy": "1.2", "padc beyond": "30.0"},
        **{"padc wall": "50.0", "torch wall": "190.0", "other wall": "50.0"},
        "x torch wall": "3.80",
    }
    assert table.row(rows[0]).endswith("3.80  1 padc")
    assert (
        "the fastest peer: geometric mean 1.41x, lowest 1.00x (a), over 2 of 3" in table.summary()
    )
    assert Report.from_fields(stored) == report


def test_whole_models_on_a_gpu_are_compared_by_wall_time():
    row = Row("a", 8 * 10**9, 0, [], {"padc": Timing(10, 40), "torch": Timing(30, 80)})
    report = Report("s", "cuda", None, ["torch"], {"gpu": "G"}, {}, Ceilings(8e14, 1), [row], True)
    table = Table(report, "a")
    cells = {title: column(row) for title, column in table.columns.items()}
    assert cells.items() >= {"padc": "40.0", "x torch": "2.00", "torch kernels": "30.0"}.items()
    assert "median wall time" in table.heading()
    assert chart.points(report) == [("a", 2, 8)]
    stored = json.loads(report.to_json())
    assert stored["geomean_speedup"] == pytest.approx({"torch": 2, "fastest": 2})
    assert Report.from_fields(stored) == report
    del stored["by_wall_time"]  # as in the first files of format 1
    assert Report.from_fields(stored).speedups("torch") == {"a": 3}


def test_the_convolution_alone_is_never_the_fastest_peer():
    times = {"padc": 10, "torch": 40, "torch.compile": 30, "cudnn": 15}
    row = Row("a", 1, 1, [], {runtime: Timing(us, us) for runtime, us in times.items()})
    report = Report("s", "cuda", None, list(times)[1:], {}, {}, Ceilings(1, 1), [row])
    speedups = json.loads(report.to_json())["geomean_speedup"]
    assert speedups == pytest.approx({"torch": 4, "fastest": 3, "cudnn": 1.5})
    table = Table(report, "a")
    assert (table.columns["x fastest"](row), table.columns["x cudnn"](row)) == ("3.00", "1.50")
    assert "against cuDNN's convolution alone: geometric mean 1.50x" in table.summary()


def test_a_model_in_16_bits_may_have_five_times_the_error_of_eager_torch():
    torch.manual_seed(0)
    module, x = torch.nn.Linear(64, 64).bfloat16(), torch.randn(64, 64).bfloat16()
    exact = copy.deepcopy(module).float()(x.float()).detach()
    error = module(x).detach() - exact
    expected = reference.ModelReference(module, [x])
    expected.require_match(exact + 4.9 * error)
    in_one_element = torch.zeros_like(error)
    in_one_element[3, 3] = 5.1 * error.abs().max()
    for wrong, message in [
        (in_one_element, "its largest error is"),
        (4.9 * error.abs().max(), "its error's norm is"),
        (torch.nan, "its largest error is nan"),
    ]:
        with pytest.raises(padc.Error, match=message):
            expected.require_match(exact + wrong)


@pytest.mark.parametrize("groups", [1, 2])
def test_a_reference_takes_a_large_image_in_pieces(groups, monkeypatch):
    module, x = torch.nn.Conv2d(6, 8, 3, 2, 1, groups=groups), torch.randn(2, 6, 9, 9)
    monkeypatch.setattr(reference, "LARGE_IMAGE", 81)
    monkeypatch.setattr(reference, "IM2COL_ELEMENTS", 4 * 81 * 9)
    with torch.profiler.profile() as run:
        (exact,) = reference.ModelReference(module, [x]).exact
    assert sum(event.name == "aten::conv2d" for event in run.events()) == {1: 3, 2: 2}[groups]
    torch.testing.assert_close(exact, module.double()(x.double()))


def test_an_f32_model_is_held_to_the_tolerance_wherever_eager_torch_keeps_it():
    x = torch.linspace(0, 1, 100)
    steady = reference.ModelReference(torch.nn.Identity(), [x])
    steady.require_match(x + 1e-4)
    with pytest.raises(padc.Error, match="100 of 100 elements differ"):
        steady.require_match(x + 1e-3)

    class Cancels(torch.nn.Module):
        def forward(self, x):
            return x + 1e5 - 1e5  # within 0.004 of `x`

    rounding = reference.ModelReference(Cancels(), [x])
    rounding.require_match(x + 1e-3)
    with pytest.raises(padc.Error, match="its largest error is 0.03"):
        rounding.require_match(x + 0.03)


def test_only_large_rows_are_held_to_the_copy_rate():
    sizes = {"small": 31_000_000, "half": 32_000_000, "all": 64_000_000}
    rows = [Row(name, 0, size, [], {"padc": Timing(16, 20)}) for name, size in sizes.items()]
    report = Report("s", "cuda", None, [], {}, {}, Ceilings(800e12, 4e12), rows)
    assert Table(report, sizes).findings() == [
        "of the copy rate, on the 2 case(s) that move 32 MB or more: "
        "geometric mean 71%, lowest 50% (half)",
        "padc's wall time beyond its kernels: median 4 us, most 4 us (small)",
    ]


def test_every_chunk_of_a_result_is_checked(monkeypatch):
    monkeypatch.setattr(reference, "CHUNK", 4)
    x = torch.arange(10.0)
    expected = reference.Reference(torch.nn.Identity(), [x])
    expected.require_match(x + 1e-4)
    with pytest.raises(padc.Error, match="1 of 10 elements differ, max error 0.5"):
        expected.require_match(x + 0.5 * (x == 9))
    with pytest.raises(padc.Error, match="1 of 10 elements differ, max error nan"):
        expected.require_match(x.where(x != 5, torch.nan))
    with pytest.raises(padc.Error, match=r"has strides \(2,\), not \(1,\)"):
        expected.require_layouts(x.repeat_interleave(2)[::2])
    with pytest.raises(padc.Error, match=r"shape is \[2, 5\], not \[10\]"):
        expected.require_match(x.view(2, 5))


@pytest.mark.parametrize(
    ("name", "weights"), [("resnet50", 25_557_032), ("vae_decoder", 10_571_907)]
)
def test_a_network_keeps_its_values_of_order_one(name, weights):
    layers, (x,) = workloads.build(NETWORKS[name], "cpu")
    assert sum(weight.numel() for weight in layers.parameters()) == weights
    with torch.no_grad():
        for layer in layers:
            x = layer(x)
            assert 0.25 < x.square().mean().sqrt() < 2


def trace(*calls):
    """Profiler events for calls, each a list of (category, name, duration), newest first."""
    marker = ("kernel", "at::cuda::(anonymous namespace)::spin_kernel(long)", 1.0)
    stray = ("kernel", "outside any call", 99.0)
    flat = [stray, *(event for call in calls for event in (marker, *call)), marker, stray]
    events = [{"cat": c, "name": n, "ts": 1000 * i, "dur": d} for i, (c, n, d) in enumerate(flat)]
    return [{"ph": "M", "name": "process_name"}, *reversed(events)]


def test_gpu_work_is_summed_for_each_call_and_its_median_taken():
    launch = ("cuda_runtime", "cudaLaunchKernel", 500.0)
    annotation = ("gpu_user_annotation", "graph", 500.0)
    events = trace(
        [launch, ("kernel", "fused", 10.0)],
        [annotation, ("gpu_memset", "clear", 1.0), ("kernel", "add", 2.0), ("kernel", "add", 4.0)],
        [("kernel", "fused", 90.0)],
        [("kernel", "fused", 12.0)],
    )
    schedule, walls = ["padc", "torch", "padc", "padc"], [50, 20, 70, 60]
    samples = list(zip(schedule, walls, kernel_time.split_at_markers(events)))
    assert kernel_time.summarize(samples) == {
        "padc": Timing(12.0, 60, {"fused": 12.0}),
        "torch": Timing(7.0, 20, {"clear": 1.0, "add": 6.0}),
    }


def test_kernels_that_overlap_count_once():
    intervals = [(100, 10), (102, 3), (108, 4), (120, 5)]
    assert kernel_time.busy_us([{"ts": ts, "dur": dur} for ts, dur in intervals]) == 17


def test_a_call_with_no_gpu_work_is_an_error():
    spans = kernel_time.split_at_markers(trace([("kernel", "k", 1.0)], []))
    with pytest.raises(padc.Error, match="no GPU work in a call of padc"):
        kernel_time.summarize(list(zip(["torch", "padc"], [1.0] * 2, spans)))


def test_a_slow_runtime_makes_fewer_calls(monkeypatch):
    monkeypatch.setattr(kernel_time, "wall_us", lambda call: call())
    schedule = kernel_time.schedule_of({"quick": lambda: 10, "slow": lambda: 10**6})
    assert schedule == (["quick"] * 7 + ["slow"] * 2) * 3


@pytest.fixture
def sessions(monkeypatch, tmp_path):
    """Run the cuda suites on the host, and list the profiler's sessions by their numbers of calls.

    The module stands for padc's model, and a call's kernel lasts 1 us for each cell of its result.
    """
    sessions, modules = [], {}

    @contextlib.contextmanager
    def compiling(suite, names, device):
        futures = {name: Future() for name in names}
        for name, future in futures.items():
            modules[name], _ = cuda_artifacts.without_data(SUITES[suite].cases[name])
            modules[name].kernels = [Kernel("k", "padc")]
            torch.save(modules[name].state_dict(), tmp_path / name)
            future.set_result(cuda_artifacts.Artifact(name, tmp_path / name))
        yield futures

    def profile(turns):
        sessions.append(len(turns))
        return trace(*([("kernel", "k", call().numel())] for call in turns))

    device = SimpleNamespace(L2_cache_size=1000, total_memory=10**9)
    monkeypatch.setattr(cuda, "DEVICE", "cpu")
    monkeypatch.setattr(cuda, "PRODUCT_SIZE", 4)
    monkeypatch.setattr(cuda, "COPY_BYTES", 64)
    monkeypatch.setattr(cuda, "SESSION_ROWS", 2)
    monkeypatch.setattr(kernel_time, "CALLS_PER_ROUND", 2)
    monkeypatch.setattr(kernel_time, "profile", profile)
    monkeypatch.setattr(cuda_artifacts, "compiling", compiling)
    monkeypatch.setattr(padc, "load", modules.get)
    monkeypatch.setattr(bench.workers, "start_server", lambda: None)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    gpu = {
        "is_available": lambda: True,
        "synchronize": lambda: None,
        "memory_reserved": lambda: 0,
        "get_device_name": lambda: "a GPU",
        "get_device_properties": lambda _: device,
    }
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 9)
    for name, function in gpu.items():
        monkeypatch.setattr(torch.cuda, name, function)
    return sessions


def test_rows_on_a_gpu_share_a_profiler_session(run, sessions, monkeypatch):
    fills = {f"fill_{n}": workloads.fill(n, from_tensor=n == 5) for n in (3, 5, 7)}
    monkeypatch.setitem(SUITES, "fills", Suite(fills, peers=("torch",), unread_input=0))
    status, _, report = run("fills", "--target", "cuda")
    assert (status, sessions[1:]) == (0, [24, 12])
    times = [{name: t["us"] for name, t in row["timings"].items()} for row in report["rows"]]
    assert times == [{"padc": n, "torch": n} for n in (3, 5, 7)]


def test_an_incomplete_profile_is_taken_again_and_then_an_error(run, sessions, monkeypatch):
    whole = kernel_time.profile
    monkeypatch.setattr(kernel_time, "profile", lambda t: whole(t[1:] if sessions else t))
    status, text, _ = run("fills", "--target", "cuda", "--only", "scalar_4099")
    assert (status, sessions[1:]) == (1, [11, 11])
    assert "the profiler recorded 11 of 12 calls" in text


def test_the_peer_of_an_fp8_row_is_its_twin(run, sessions, monkeypatch):
    wide = workloads.conv(2, 4, 6, (5, 7), 3, workloads.BF16, padding=1)
    suite = Suite({"wide": wide, "narrow": in_fp8(wide)}, twins={"narrow": "wide"})
    monkeypatch.setitem(SUITES, "small", suite)
    status, text, report = run("small", "--target", "cuda", "--only", "narrow", "--peers", "torch")
    assert status == 0
    assert [list(row["timings"]) for row in report["rows"]] == [["padc", "torch"], ["padc", "twin"]]
    assert "narrow against its twin: 1.00x" in text
    assert "over 1 of 2 cases" in text
    assert suite.names("cpu") == ["wide"]


def test_the_convolution_alone_is_a_peer_of_convs(run, sessions, monkeypatch):
    assert SUITES["convs"].default_peers(cuda.PEERS) == ["torch", "torch.compile", "cudnn"]
    assert SUITES["models"].default_peers(cuda.PEERS) == ["torch", "torch.compile"]
    monkeypatch.setitem(SUITES, "small", Suite({"conv": SMALL}, conv_blocks=True))
    status, text, report = run("small", "--target", "cuda", "--peers", "torch", "cudnn")
    assert (status, list(report["rows"][0]["timings"])) == (0, ["padc", "torch", "cudnn"])
    assert "x cudnn" in text and "x fastest" not in text


@pytest.mark.parametrize("size", [(9,), (5, 7), (5, 5, 5)])
def test_the_convolution_alone_has_no_bias_activation_residual_or_padding_mode(size):
    options = {"padding": "same", "dilation": 2, "groups": 2}
    case = workloads.conv(1, 4, 6, size, 3, None, padding_mode="reflect", residual=True, **options)
    block, inputs = workloads.build(case, "cpu")
    plain = type(block.conv)(4, 6, 3, bias=False, **options)
    plain.weight = block.conv.weight
    alone = cuda.convolution_alone(block, SUITES["convs"])
    torch.testing.assert_close(alone(*inputs), plain(inputs[0]), rtol=0, atol=0)


def test_inductor_freezes_the_weights_that_padc_compiled(run, sessions, monkeypatch):
    settings = []

    def freeze(module, dynamic, mode):
        settings.append((mode, cuda.inductor_config.freezing))
        return copy.deepcopy(module)

    def drawn_anew(device):
        """As on a GPU, where this process and the worker draw from different generators."""
        torch.manual_seed(len(device))
        return SMALL(device)

    monkeypatch.setattr(torch, "compile", freeze)
    monkeypatch.setitem(SUITES, "zoo", replace(SUITES["zoo"], cases={"a": drawn_anew}))
    status, _, report = run("zoo", "--target", "cuda")
    (row,) = report["rows"]
    assert (status, row["errors"], report["by_wall_time"]) == (0, {}, True)
    assert list(row["timings"]) == ["padc", "torch", "torch.compile"]
    assert settings == [("reduce-overhead", True)] and not cuda.inductor_config.freezing


def test_padc_with_frozen_weights_is_timed_but_is_no_peer(run, sessions, monkeypatch):
    settings = []

    def compile(module, dynamic, backend, options):
        settings.append((backend, options, cuda.inductor_config.freezing))
        return module

    monkeypatch.setattr(torch, "compile", compile)
    monkeypatch.setitem(SUITES, "zoo", replace(SUITES["zoo"], cases={"a": SMALL}))
    status, text, report = run("zoo", "--target", "cuda", "--peers", "freeze")
    (row,) = report["rows"]
    assert (status, row["errors"], list(row["timings"])) == (0, {}, ["padc", "freeze"])
    assert settings == [("padc", {"freeze": True}, False)]
    assert report["geomean_speedup"] == {}
    assert "freeze / padc" in text and "over padc.compile" in text and "against" not in text
    status, text, _ = run("convs", "--target", "cuda", "--peers", "freeze")
    assert status == 1 and "freeze times whole models" in text


def test_a_worker_gets_the_buffers_that_no_state_dict_holds():
    def case(device):
        module, inputs = pads_by_its_buffer(device)
        module.amount.fill_(123456789)
        return module, inputs

    assert cuda_artifacts.without_data(case)[0].amount == 123456789


def test_only_inputs_that_are_read_rotate(sessions):
    inputs = [torch.randn(200), torch.empty(10**4)]
    sets = cuda.rotation(inputs, unread=1, calls=100)
    read, unread = zip(*(map(torch.Tensor.data_ptr, next(sets)) for _ in range(10)))
    assert (len(set(read)), len(set(unread))) == (3, 1)


def test_the_profilers_trace_is_read():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        torch.ones(2).neg()
    (event,) = [e for e in kernel_time.events_of(profiler) if e["name"] == "aten::neg"]
    assert {"cat", "ts", "dur"} <= event.keys()


@pytest.mark.slow
def test_a_worker_compiles_for_cuda_without_a_gpu():
    name = "nsnet2_frame"
    with cuda_artifacts.compiling("models", [name], "cpu") as artifacts:
        artifact = artifacts[name].result()
        assert padc.load(artifact.model).target == "cuda"
        module, _ = workloads.build(workloads.MODELS[name], "cuda", place="cpu")
        torch.testing.assert_close(torch.load(artifact.weights), module.state_dict())


@pytest.mark.slow
def test_costs_are_measured_in_workers(run, monkeypatch):
    def broken(threads):
        yield Cost("first", 3, "s", limit=2)
        costs.alone(int, "many")

    monkeypatch.setitem(costs.CASES, "broken", broken)
    monkeypatch.setattr(costs, "BATCH_IMAGE_SIZE", 48)
    status, text, report = run("costs", "--only", "broken", "batch", "--threads", "1")
    assert (status, list(report["errors"])) == (1, ["broken"])
    assert "over its limit: first" in text
    assert "broken failed: ValueError: invalid literal" in text
    values = {cost["name"]: cost["value"] for cost in report["costs"]}
    assert values["time, batch 10 over 1"] == values["time, batch 10"] / values["time, batch 1"]
    input_and_result = 2 * 4 * 10 * costs.CHANNELS * 48**2
    assert values["peak memory, batch 10"] >= 0.9 * input_and_result / 1e6


def test_a_compile_is_timed_with_the_cache_off(monkeypatch, tmp_path):
    folders = []
    monkeypatch.setenv("PADC_CACHE", str(tmp_path))
    monkeypatch.setattr(padc, "compile", lambda m, _, threads: folders.append(cache.folder()) or m)
    costs.compile_s(lambda: (torch.nn.Linear(2, 2), [torch.ones(2)]), 1)
    assert folders == [None]


def test_the_zoo_is_summed_up_by_its_geometric_mean():
    rows = [Cost(f"{name}{costs.OVER_INDUCTOR}", x, "x") for name, x in (("a", 0.2), ("b", 1.8))]
    (mean,) = costs.summary([Cost("a, by padc", 7, "s"), *rows])
    assert mean.value == pytest.approx(0.6) and mean.over


@pytest.mark.slow
def test_scratch_counts_what_passes_between_kernels(tmp_path):
    layers = torch.nn.Sequential(torch.nn.Conv1d(2, 16, 3), torch.nn.Conv1d(16, 2, 3))
    padc.compile(layers, [torch.empty(1, 2, 102)]).save(tmp_path / "two.vmfb")
    assert costs.scratch_bytes(tmp_path / "two.vmfb") >= 4 * 16 * 100


@pytest.fixture
def results(tmp_path):
    """A short report, a long one and one of costs, as files."""

    def report(count):
        rows = [
            Row(f"case_{n}", 0, 4 * 10**6, [], {"padc": Timing(2, 9), "torch": Timing(n + 1, 9)})
            for n in range(count)
        ]
        return Report("s", "cuda", None, ["torch"], {"gpu": "G"}, {}, Ceilings(8e14, 4e12), rows)

    spent = CostReport(1, {"cpu": "C"}, {}, [Cost("compile", 1.5, "s", limit=2)])
    paths = [tmp_path / f"{name}.json" for name in ("short", "long", "costs")]
    for path, contents in zip(paths, (report(3), report(40), spent)):
        path.write_text(contents.to_json())
    return list(map(str, paths))


def test_markdown(results, capsys):
    short, _, spent = results
    assert markdown.main([short, spent, "--columns", "padc", "x torch", "--only", "*_[02]"]) == 0
    text = capsys.readouterr().out
    table = ["| case | padc | x torch |", "|---|---:|---:|", "| `case_0` | 2.0 | 0.50 |"]
    assert "\n".join([*table, "| `case_2` | 2.0 | 1.50 |"]) in text
    assert "- against torch: geometric mean 0.91x, lowest 0.50x (case_0), over 3 of 3" in text
    assert "| compile | 1.50 s | 2 s |" in text
    assert markdown.main([short]) == 0
    assert "TFLOP/s |" not in capsys.readouterr().out


def test_the_chart_is_the_same_each_time(results, tmp_path):
    first, second = tmp_path / "first.svg", tmp_path / "second.svg"
    for path in (first, second):
        assert chart.main([*results[:2], "-o", str(path)]) == 0
    assert first.read_bytes() == second.read_bytes()
    labels = set(ElementTree.parse(first).getroot().itertext())
    assert {"s, G: 0.91×", "case_2", "1.50×", "40 cases, sorted"} <= labels
    assert chart.points(chart.chartable(tmp_path / "short.json"))[2] == ("case_2", 1.5, 3)


@pytest.mark.parametrize(
    ("tool", "arguments", "message"),
    [
        (markdown, ["missing.json"], "cannot read missing.json"),
        (markdown, [__file__], "is not a file that padc-bench --json wrote"),
        (markdown, ["short.json", "--columns", "x"], "unknown column 'x': choose from padc,"),
        (markdown, ["short.json", "--only", "x"], "no row of s matches x"),
        (chart, ["costs.json", "-o", "x.svg"], "has no case with times for both"),
        (chart, ["short.json", "-o", "x.txt"], "must be an .svg or a .png file"),
        (chart, ["short.json", "-o", "missing/x.svg"], "cannot write missing/x.svg"),
    ],
)
def test_bad_results(results, tmp_path, monkeypatch, capsys, tool, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert tool.main(arguments) == 1
    assert message in capsys.readouterr().err


def test_the_commands_of_dev_write_bytecode(monkeypatch, tmp_path):
    (tmp_path / "imported.py").write_text("")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.delenv("PYTHONPYCACHEPREFIX", raising=False)
    monkeypatch.setattr(dev, "ROOT", tmp_path)
    python = Path(sys.executable)
    dev.run(python.parents[1], f"{python.name} -c 'import imported'")
    assert list(tmp_path.glob("__pycache__/imported.*.pyc"))


@pytest.mark.gpu
def test_the_zoo_on_cuda(run):
    status, _, report = run("zoo", "--target", "cuda", "--only", "mobilenet_v2_batch_1")
    (row,) = report["rows"]
    assert (status, row["errors"]) == (0, {})
    assert list(row["timings"]) == ["padc", "torch", "torch.compile"]


@pytest.mark.gpu
def test_cuda(run):
    status, _, report = run("convs", "--target", "cuda", "--only", "resnet_3x3")
    (row,) = report["rows"]
    assert (status, row["errors"]) == (0, {})
    assert list(row["timings"]) == ["padc", "torch", "torch.compile", "cudnn"]
    assert all(timing["kernels_us"] for timing in row["timings"].values())


@pytest.mark.slow
def test_open_sizes_are_timed_beside_static_ones_at_another_size(run, monkeypatch):
    cases = open_sizes.at_each_size({"conv": SMALL})
    monkeypatch.setitem(SUITES, "open-convs", replace(SUITES["open-convs"], cases=cases))
    status, _, report = run("open-convs", "--only", "conv_4x", "--threads", "1")
    (row,) = report["rows"]
    assert (status, row["errors"], list(row["timings"])) == (0, {}, ["padc", "torch", "static"])
    assert row["flops"] == 2 * (6 * 10 * 14) * (2 * 3 * 3)
    status, text, _ = run("convs", "--target", "cuda", "--peers", "static")
    assert status == 1 and "static is a peer for open sizes" in text


def test_a_layers_gradients_are_checked_and_timed(run, monkeypatch):
    cases = {"conv": backward.gradients_of(SMALL)}
    monkeypatch.setitem(SUITES, "backward", replace(SUITES["backward"], cases=cases))
    status, _, report = run("backward", "--threads", "1")
    (row,) = report["rows"]
    assert (status, row["errors"], list(row["timings"])) == (0, {}, ["padc", "torch"])
    assert row["flops"] == 4 * (6 * 5 * 7) * (2 * 3 * 3)


def test_a_training_step_is_checked_and_timed(run, monkeypatch):
    cases = {"a": lambda device: (torch.nn.Conv1d(2, 3, 3), [torch.randn(2, 2, 8)])}
    monkeypatch.setitem(SUITES, "training", replace(SUITES["training"], cases=cases))
    status, text, report = run("training", "--peers", "torch")
    (row,) = report["rows"]
    assert (status, row["errors"], list(row["timings"])) == (0, {}, ["padc", "torch"])
    assert row["timings"]["padc"]["first_s"] > 0 and "padc first s" in text
    assert row["timings"]["torch"]["peak_bytes"] >= 4 * (2 * 3 * 6) and "padc MB" in text


def test_a_reference_takes_a_runtimes_side_of_a_relu_only_near_zero():
    x = torch.tensor([1e-9, -1e-9, 1e-9, 1.0, -1.0], dtype=torch.float64, requires_grad=True)
    _, *sides = kinks.Sides(torch.nn.ReLU())(torch.tensor([-1.0, 1.0, 1.0, -1.0, 1.0]))
    with kinks.Taking(sides):
        torch.nn.functional.leaky_relu(x, 0.5).sum().backward()
    assert x.grad.tolist() == [0.5, 1, 1, 1, 0.5]


def test_a_wrong_gradient_is_named():
    exact = [torch.ones(4), torch.ones(3)]
    with pytest.raises(padc.Error, match="gradient 0 has an error"):
        training.require_match([exact[0], 1.1 * exact[1]], exact, exact)


@pytest.mark.slow
def test_a_quantised_model_is_checked_and_timed(run, monkeypatch):
    def small(device):
        layers = torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU(), torch.nn.Conv2d(16, 8, 3)
        return torch.nn.Sequential(*layers), [torch.randn(1, 3, 12, 12)]

    monkeypatch.setitem(SUITES, "int8", replace(SUITES["int8"], cases={"a": small}))
    status, _, report = run("int8", "--threads", "1", "--peers", "onnxruntime", "torch")
    (row,) = report["rows"]
    assert status == 0 and "padc" in row["timings"] and "torch" in row["errors"]
    monkeypatch.setattr(int8, "REFERENCE_ERRORS", 0.5)
    status, text, _ = run("int8", "--threads", "1", "--peers")
    assert status == 1 and "its error's norm is" in text
