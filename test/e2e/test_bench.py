"""padc-bench: what it reports and refuses. No test depends on how long anything takes."""

import json

import pytest
import torch

import padc
from padc.benchmarks import cpu, cuda_artifacts, kernel_time, wall_time, workloads
from padc.benchmarks.report import Ceilings, Report, Row, Timing
from padc.benchmarks.suites import SUITES, Suite
from padc.benchmarks.table import Table
from padc.runtime import Kernel
from padc.tools import bench

SMALL = workloads.conv(1, 4, 6, (5, 7), 3, workloads.F16, padding=1, groups=2, residual=True)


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
    assert list(row["timings"]) == ["padc", "torch", "onnxruntime", "iree"]
    assert row["flops"] == 2 * (6 * 5 * 7) * (2 * 3 * 3)
    assert row["bytes"] == 4 * ((4 + 6 + 6) * 5 * 7 + 6 * 2 * 3 * 3 + 6)
    assert row["kernels"] and all(kernel["by"] in ("padc", "iree") for kernel in row["kernels"])
    assert (report["format"], report["threads"]) == (1, 1)
    assert report["versions"]["torch"] == torch.__version__
    assert "over 1 of 1 cases" in text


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
    line = " ".join(Table(report, "abc").row(rows[0]).split())
    assert line == "a 20.0 160.0 20.0 10.0 8.00 1.00 400.0 50.0 50.0 190.0 1 padc"


def trace(*calls):
    """Profiler events for calls, each a list of (category, name, duration), newest first."""
    marker = ("kernel", "at::cuda::(anonymous namespace)::spin_kernel(long)", 1.0)
    stray = ("kernel", "outside any call", 99.0)
    flat = [stray, *(event for call in calls for event in (marker, *call)), marker, stray]
    events = [{"cat": c, "name": n, "ts": i, "dur": d} for i, (c, n, d) in enumerate(flat)]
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
    assert kernel_time.summarize(schedule, walls, kernel_time.split_at_markers(events)) == {
        "padc": Timing(12.0, 60, {"fused": 12.0}),
        "torch": Timing(7.0, 20, {"clear": 1.0, "add": 6.0}),
    }


def test_an_incomplete_profile_is_an_error():
    spans = kernel_time.split_at_markers(trace([("kernel", "k", 1.0)], []))
    with pytest.raises(padc.Error, match="recorded 2 of 3 calls"):
        kernel_time.summarize(["padc"] * 3, [1.0] * 3, spans)
    with pytest.raises(padc.Error, match="no GPU work in a call of padc"):
        kernel_time.summarize(["torch", "padc"], [1.0] * 2, spans)


def test_the_profilers_trace_is_read():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        torch.ones(2).neg()
    (event,) = [e for e in kernel_time.events_of(profiler) if e["name"] == "aten::neg"]
    assert {"cat", "ts", "dur"} <= event.keys()


def test_a_worker_compiles_for_cuda_without_a_gpu():
    name = "nsnet2_frame"
    with cuda_artifacts.compiling("models", [name]) as artifacts:
        artifact = artifacts[name].result()
        assert padc.load(artifact.model).target == "cuda"
        module, _ = workloads.build(workloads.MODELS[name], "cuda", place="cpu")
        torch.testing.assert_close(torch.load(artifact.weights), module.state_dict())


@pytest.mark.gpu
def test_cuda(run):
    status, _, report = run("convs", "--target", "cuda", "--only", "resnet_3x3")
    (row,) = report["rows"]
    assert (status, row["errors"]) == (0, {})
    assert list(row["timings"]) == ["padc", "torch", "torch.compile"]
    assert all(timing["kernels_us"] for timing in row["timings"].values())
