"""A model's life among threads, forks and many calls, to the end of its process."""

import gc
import os
import signal
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import small_conv
import torch

import padc
from padc.driver import build
from padc.runtime.cpu import teams

pytestmark = pytest.mark.filterwarnings("ignore:.*is multi-threaded:DeprecationWarning")

# Its sizes stay dynamic, and a global holds a tensor for the length of a call.
DOUBLE = """
util.global private mutable @kept : tensor<?xf32>
func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
  util.global.store %x, @kept : tensor<?xf32>
  %kept = util.global.load @kept : tensor<?xf32>
  %y = arith.addf %x, %kept : tensor<?xf32>
  return %y : tensor<?xf32>
}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("concurrency")
    padc.compile(small_conv.write(folder)).save(folder / "conv.vmfb")
    (folder / "double.mlir").write_text(DOUBLE)
    padc.compile(folder / "double.mlir").save(folder / "double.vmfb")
    return folder


@pytest.fixture(params=["torchs workers", "helpers", "dynamic sizes"])
def check(request, folder, monkeypatch):
    """Calls one model on new numbers, by each of the ways in which a cpu call can run."""
    if request.param == "dynamic sizes":
        double = padc.load(folder / "double.vmfb", 2)

        def check_double():
            x = np.random.default_rng().random(5000, np.float32)
            assert (double(x) == 2 * x).all()

        return check_double
    if request.param == "helpers":
        monkeypatch.setattr(teams, "openmp", lambda: None)
    conv = padc.load(folder / "conv.vmfb", 2)
    return lambda: check_conv(conv, "cpu")


def check_conv(conv, device):
    """Half the calls are with arrays, and half with tensors on `device` if there is one."""
    number = int(np.random.default_rng().integers(1, 1000))
    inputs = np.full((1, 12, 12, 8), number, np.float32), np.ones((3, 3, 8, 16), np.float32)
    y = conv(*(torch.from_numpy(x).to(device) if device and number % 2 else x for x in inputs))
    assert (y[0, 2:, 1:-1] == 72 * number).all() and (y[0, 0, 0] == 16 * number).all()


def in_child(work):
    """The exit status of a forked child that does `work`. One that hangs is killed."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def test_four_threads_from_the_first_call_on(check):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: check(), range(200)))


def test_a_fork_while_another_thread_calls(check):
    done = threading.Event()

    def keep_calling():
        while not done.is_set():
            check()

    check()
    with ThreadPoolExecutor(1) as pool:
        caller = pool.submit(keep_calling)
        statuses = [in_child(check) for _ in range(5)]
        done.set()
        caller.result()
    assert statuses == [0] * 5
    check()


@pytest.mark.gpu
def test_cuda_serves_four_threads_and_refuses_a_forked_child(folder):
    def refused():
        with pytest.raises(padc.Error, match="cannot open the device cuda"):
            check_conv(conv, None)

    conv = padc.compile(folder / "conv.mlir", target="cuda")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: check_conv(conv, "cuda"), range(200)))
    with ThreadPoolExecutor(4) as pool:  # These threads have never used CUDA.
        list(pool.map(lambda _: check_conv(conv, None), range(20)))
    assert in_child(refused) == 0
    check_conv(conv, "cuda")


def test_a_forked_child_compiles(folder):
    assert in_child(lambda: small_conv.assert_right(padc.compile(folder / "conv.mlir"))) == 0


def test_a_child_forked_during_a_compile_refuses_to_compile(folder):
    def refused():
        with pytest.raises(padc.Error, match="forked during another thread's compile"):
            padc.compile(folder / "conv.mlir")

    with build.COMPILING.running(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(in_child, refused).result() == 0


@pytest.mark.slow
def test_compiles_in_several_threads_are_right_and_silent():
    """In a new process, so that the threads also race to import the compiler."""
    script = """
import logging, sys, threading, warnings, torch, padc
from concurrent.futures import ThreadPoolExecutor

class Slow(torch.nn.Conv1d):
    def forward(self, x):
        if torch.compiler.is_exporting() and x.shape[2] == 9:
            other = threading.Thread(target=logging.warning, args=["from another thread"])
            other.start(), other.join()
        return super().forward(x) if x.shape[2] > 6 or x.sum() > 0 else x

def work(length):
    try:
        return padc.compile(shared, [inputs[..., :length].clone()])
    except padc.Error as error:
        return error

def streams():
    return sys.stderr, logging.root.manager.disable, logging.root.handlers[0].filters[:]

logging.basicConfig(format="%(message)s")
shared, inputs, before = Slow(2, 3, 3), torch.randn(1, 2, 9), streams()
with ThreadPoolExecutor(4) as pool:
    refusal, *models = pool.map(work, range(6, 10))
assert "torch cannot export" in str(refusal), refusal
for length, model in enumerate(models, 7):
    torch.testing.assert_close(model(inputs[..., :length]), shared(inputs[..., :length]))
filters = warnings.filters[:]
with ThreadPoolExecutor(2) as pool:
    list(pool.map(work, [5, 6]))
assert (streams(), warnings.filters) == (before, filters)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "from another thread\n")


def test_a_system_that_cannot_fork_loads_and_calls(folder):
    script = """
import os, concurrent.futures.thread, logging, random
del os.register_at_fork
import numpy, padc
assert padc.load("double.vmfb")(numpy.ones(9, "f")).sum() == 18
"""
    subprocess.run([sys.executable, "-c", script], cwd=folder, check=True)


def test_results_outlive_their_model(folder):
    conv, double = padc.load(folder / "conv.vmfb"), padc.load(folder / "double.vmfb")
    x, w = torch.ones(1, 12, 12, 8), torch.ones(3, 3, 8, 16)
    results = [conv(x, w)[0, 5, 5], conv(x.numpy(), w.numpy())[0, 5, 5], double(torch.ones(3))]
    del conv, double
    gc.collect()
    padc.load(folder / "conv.vmfb")(-x, w)
    assert [y.tolist() for y in results] == [[72] * 16, [72] * 16, [2] * 3]


def test_exit_is_silent_in_parent_and_child(folder):
    script = """
import os, signal, numpy, padc
conv, double, x = padc.load("conv.vmfb", 2), padc.load("double.vmfb", 2), numpy.ones(9, "f")
kept = conv(numpy.ones((1, 12, 12, 8), "f"), numpy.ones((3, 3, 8, 16), "f")), double(x)
if os.fork():
    print(os.wait()[1])
signal.alarm(30)
assert double(x).sum() == 18
"""
    command = [sys.executable, "-Wignore::DeprecationWarning", "-c", script]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "0\n", "")


@pytest.mark.slow
def test_memory_is_flat_over_100_000_calls(check):
    def resident_after(calls):
        for _ in range(calls):
            check()
        with open("/proc/self/statm") as pages:
            return int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before = resident_after(5000)
    assert resident_after(100_000) - before < 1 << 20
