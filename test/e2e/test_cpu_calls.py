"""A call on the cpu: a list of commands that the caller's thread and torch's run together."""

import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from layers import Call

import padc
from padc.runtime.cpu import queue, scratch, teams


def forward(x, z):
    y = x @ x
    return torch.cat([y, y.cumsum(1), torch.full_like(y, 2.5)]), z.sort()[0], z


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Kernels of both compilers, and a fill and copies of several pieces and a part of one."""
    path = tmp_path_factory.mktemp("calls") / "model.vmfb"
    inputs = torch.randn(200, 200) / 14, torch.randn(3, 130, 50)
    padc.compile(Call(forward), inputs).save(path)
    return path, inputs


def latest_steps(model):
    return model._sessions[0].cpu_queue.spares.idle[-1]


@pytest.mark.parametrize("threads", [None, 1, 2, 7])
def test_every_kind_of_command(saved, threads):
    path, (x, z) = saved
    model = padc.load(path, threads)
    for scale in range(20):
        torch.testing.assert_close(
            model(x * scale, z), forward(x * scale, z), rtol=2e-4, atol=2e-4 * scale**2
        )
    assert latest_steps(model).job.threads == (threads or torch.get_num_threads())


def test_a_new_thread_follows_torchs_count(saved):
    path, inputs = saved
    model, before = padc.load(path), torch.get_num_threads()
    torch.set_num_threads(wanted := os.cpu_count() + 1)
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(model, *inputs).result()
    finally:
        torch.set_num_threads(before)
    assert latest_steps(model).job.threads == wanted


@pytest.mark.parametrize("threads", [None, 5])
def test_helpers_serve_a_process_without_openmp(saved, monkeypatch, threads):
    path, (x, z) = saved
    monkeypatch.setattr(teams, "openmp", lambda: None)
    model = padc.load(path, threads)
    for rows in range(50):
        inputs = x.roll(rows, 0), z
        torch.testing.assert_close(model(*inputs), forward(*inputs), rtol=2e-4, atol=2e-4)
    assert isinstance(latest_steps(model).team, teams.HelperTeam)


@pytest.mark.parametrize("sizes", [None, {0: {0: "rows"}}])
def test_calls_from_two_threads_overlap(monkeypatch, sizes):
    """Each waits for the other before its kernels run, and again before it reads its results."""
    meeting, run = threading.Barrier(2, timeout=30), queue.Steps.run

    def run_together(steps):
        meeting.wait(), run(steps), meeting.wait()

    inputs, module = torch.randn(4, 90, 90) / 9, Call(lambda x: (x.mT @ x).relu() @ x.mT)
    model = padc.compile(module, [inputs[0]], threads=1, dynamic_shapes=sizes)
    monkeypatch.setattr(queue.Steps, "run", run_together)
    with ThreadPoolExecutor(2) as pool:
        tensors = list(pool.map(model, inputs))
        arrays = list(pool.map(model, inputs.numpy()))
    for results in (tensors, list(map(torch.from_numpy, arrays))):
        torch.testing.assert_close(torch.stack(results), module(inputs), rtol=2e-4, atol=2e-4)


def test_a_python_without_memfd_create(saved, monkeypatch):
    path, inputs = saved
    monkeypatch.delattr(os, "memfd_create", raising=False)
    torch.testing.assert_close(padc.load(path)(*inputs), forward(*inputs), rtol=2e-4, atol=2e-4)


def test_a_call_starts_no_thread_beside_torchs(saved):
    script = """
import os, sys, torch, padc
torch.set_num_threads(2)
inputs = torch.randn(200, 200), torch.randn(3, 130, 50)
torch.ones(1 << 20).exp()
padc.load(sys.argv[1], threads=1)(*inputs)  # IREE's device has a helper thread
model, before = padc.load(sys.argv[1]), os.listdir("/proc/self/task")
model(*inputs)
assert os.listdir("/proc/self/task") == before
"""
    subprocess.run([sys.executable, "-c", script, saved[0]], check=True)


def test_a_dropped_model_leaves_no_code_or_file_open(saved):
    def held():
        gc.collect()
        with open("/proc/self/maps") as maps:
            return maps.read().count("memfd:padc"), len(os.listdir("/proc/self/fd"))

    path, inputs = saved
    padc.load(path)(*inputs)  # The device that the first call opens stays open.
    before, model = held(), padc.load(path)
    model(*inputs)
    assert held()[0] > before[0]
    del model
    assert held() == before


def test_models_share_one_scratch_buffer_but_never_at_once(monkeypatch):
    monkeypatch.setattr(scratch.SharedScratch, "largest", lambda: None)
    small, large = scratch.SharedScratch(100), scratch.SharedScratch(1000)
    with small.borrowed() as first, large.borrowed() as lent:
        assert first != lent
    with small.borrowed() as one, large.borrowed() as other, small.borrowed() as third:
        assert one == lent and len({one, other, third}) == 3
    del large
    assert scratch.shared_bytes() == 0
    with small.borrowed():
        assert scratch.shared_bytes() == 100


def test_calls_on_shared_scratch_from_several_threads(saved, monkeypatch):
    monkeypatch.setattr(queue, "LEAST_SHARED", 0)
    path, (x, z) = saved
    models = [padc.load(path, 1) for _ in range(2)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: models[n % 2](x * n / 40, z), range(40)))
    for n, y in enumerate(results):
        torch.testing.assert_close(y, forward(x * n / 40, z), rtol=2e-4, atol=2e-4)
    assert all(model._sessions[0].cpu_queue.shared.size for model in models)
