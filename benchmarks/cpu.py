"""Measuring on the cpu: padc beside torch eager, ONNX Runtime, OpenVINO and stock IREE."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

import padc
from padc.api import compile_stock
from padc.benchmarks import int8, machine, onnx_peers, wall_time, workloads
from padc.benchmarks.report import PADC, STATIC, TORCH, Ceilings, Report, Row, Timing
from padc.benchmarks.suites import SUITES, Suite
from padc.benchmarks.wall_time import Call
from padc.runtime.model import require_threads

PRODUCT_SIZE = 2048
COPY_BYTES = 256 << 20

Inputs = Sequence[torch.Tensor]


def torch_eager(module: torch.nn.Module, inputs: Inputs, threads: int) -> Call:
    return partial(module, *inputs)


def stock_iree(module: torch.nn.Module, inputs: Inputs, threads: int) -> Call:
    return partial(compile_stock(module, inputs, "cpu", threads=threads), *inputs)


def static_padc(module: torch.nn.Module, inputs: Inputs, threads: int) -> Call:
    return partial(padc.compile(module, inputs, threads=threads), *inputs)


PEERS = {
    TORCH: torch_eager,
    "onnxruntime": onnx_peers.onnx_runtime,
    "openvino": onnx_peers.openvino,
    "iree": stock_iree,
    STATIC: static_padc,
}


def start(suite: str, peers: Sequence[str] | None, threads: int | None) -> Report:
    """Set the thread count and measure the ceilings, for a report that has no rows yet."""
    threads = thread_count(threads)
    torch.set_num_threads(threads)
    peers = SUITES[suite].default_peers(PEERS) if peers is None else peers
    return Report(
        suite, "cpu", threads, list(peers), machine.hardware(), machine.versions(), ceilings()
    )


def thread_count(threads: int | None) -> int:
    require_threads(threads)
    return threads or min(torch.get_num_threads(), 64)


def ceilings() -> Ceilings:
    """The best call of each kind. Either of torch's two sgemms may be far the faster."""
    matrix = torch.randn(PRODUCT_SIZE, PRODUCT_SIZE)
    products: list[Call] = [partial(torch.mm, matrix, matrix)]
    if torch.backends.mkldnn.is_available():
        products.append(partial(torch.nn.functional.linear, *[matrix.to_mkldnn()] * 2))
    source = torch.rand(COPY_BYTES // 4)
    copy = partial(source.clone().copy_, source)
    product_s = min(min(wall_time.burst(product, 0.6)) for product in products)
    copy_s = min(wall_time.burst(copy, 0.3))
    return Ceilings(2 * PRODUCT_SIZE**3 / product_s, 2 * COPY_BYTES / copy_s)


def rows(report: Report, names: Sequence[str]) -> Iterator[Row]:
    assert report.threads
    for name in names:
        row = Row(name)
        with row.attempt("case"):
            measure(row, SUITES[report.suite], report.peers, report.threads)
        yield row


def measure(row: Row, suite: Suite, peers: Sequence[str], threads: int) -> None:
    module, inputs = workloads.build(suite.cases[row.name], "cpu")
    row.flops, row.bytes = suite.work(module, inputs)
    if suite.quantised:
        calls = int8.calls(row, module, inputs, peers, threads)
    else:
        calls = checked_calls(row, suite, module, inputs, peers, threads)
    with torch.inference_mode():
        row.timings = {name: Timing(us, us) for name, us in wall_time.medians_us(calls).items()}


def checked_calls(
    row: Row,
    suite: Suite,
    module: torch.nn.Module,
    inputs: Inputs,
    peers: Sequence[str],
    threads: int,
) -> dict[str, Call]:
    case: Any = suite.cases[row.name]
    expected = suite.reference(module, inputs)
    calls: dict[str, Call] = {}
    for runtime in (PADC,) if row.name in suite.twins else (PADC, *peers):
        with row.attempt(runtime):
            if runtime == PADC:
                if suite.open_sizes:
                    model = case.compile(threads)
                else:
                    model = padc.compile(module, inputs, target="cpu", threads=threads)
                row.kernels = model.kernels
                call: Call = partial(model, *inputs)
            else:
                call = PEERS[runtime](module, inputs, threads)
            if runtime != TORCH:
                expected.require_match(call())
            calls[runtime] = call
    return calls
