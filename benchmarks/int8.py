"""The zoo's classifiers as ONNX Runtime quantises them: QDQ, with weights scaled by channel.

padc compiles the file with unsigned activations. Each peer runs that or the one with signed
activations, whichever it is faster on.
"""

import logging
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import padc
from padc.benchmarks import onnx_peers, wall_time
from padc.benchmarks.report import PADC, Row
from padc.benchmarks.wall_time import Call
from padc.benchmarks.zoo import ZOO
from padc.errors import Error

PEERS = {"onnxruntime": onnx_peers.in_onnx_runtime, "openvino": onnx_peers.in_openvino}
# How many times the error of the file's own nodes, against the float model, a runtime may have.
REFERENCE_ERRORS = 1.5


def with_global_pools(case: Callable[[str], Any], device: str) -> Any:
    """EfficientNet pools globally by a window larger than its image, which neither peer takes."""
    module, inputs = case(device)
    for parent in list(module.modules()):
        for name, layer in parent.named_children():
            is_square = isinstance(layer, nn.AvgPool2d) and isinstance(layer.kernel_size, int)
            if is_square and layer.ceil_mode and layer.kernel_size >= max(inputs[0].shape):
                setattr(parent, name, nn.AdaptiveAvgPool2d(1))
    return module, inputs


INT8 = {
    name: partial(with_global_pools, ZOO[name])
    for name in ("resnet50", "mobilenet_v2", "efficientnet_b0", "regnet_y", "convnext_tiny")
}


def quantised(model: bytes, inputs: Sequence[np.ndarray], path: Path, activations: str) -> Path:
    """Write `model` to `path`, calibrated on `inputs`."""
    import onnx
    from onnxruntime import quantization

    graph = onnx.load_from_string(model)
    batches = iter([{value.name: x for value, x in zip(graph.graph.input, inputs)}])
    with without_warnings():
        quantization.quantize_static(
            graph,
            path,
            SimpleNamespace(get_next=lambda: next(batches, None)),
            quantization.QuantFormat.QDQ,
            per_channel=True,
            activation_type=quantization.QuantType[activations],
        )
    return path


@contextmanager
def without_warnings() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


@dataclass(frozen=True)
class Reference:
    """One step's difference spreads through a deep network, so results are compared by norm."""

    floats: np.ndarray
    error: float  # of the quantised file, run node by node

    @staticmethod
    def of(path: Path, inputs: Sequence[np.ndarray], floats: np.ndarray) -> "Reference":
        (result,) = tree_leaves(onnx_peers.in_onnx_runtime(path, inputs, 1, optimise=False)())
        return Reference(floats, float(np.linalg.norm(result - floats)))

    def require_match(self, outputs: object) -> None:
        (result,) = map(np.asarray, tree_leaves(outputs))
        error = np.linalg.norm(result - self.floats)
        if result.shape != self.floats.shape or not error <= REFERENCE_ERRORS * self.error:
            raise Error(f"its error's norm is {error:.3g}, and the reference's {self.error:.3g}")


def calls(
    row: Row, module: nn.Module, inputs: Sequence[torch.Tensor], peers: Sequence[str], threads: int
) -> dict[str, Call]:
    """A checked call for padc and for each of `peers`. `row` records those that fail."""
    arrays, found = onnx_peers.as_arrays(inputs), dict[str, Call]()
    with torch.no_grad():
        floats = module(*inputs).numpy()
    with tempfile.TemporaryDirectory(prefix="padc-") as folder:
        model = onnx_peers.exported(module, *inputs)
        paths = [
            quantised(model, arrays, Path(folder, f"{n}.onnx"), n) for n in ("QUInt8", "QInt8")
        ]
        references = [Reference.of(path, arrays, floats) for path in paths]
        with row.attempt(PADC):
            compiled = padc.compile(paths[0], arrays, threads=threads)
            row.kernels = compiled.kernels
            references[0].require_match(compiled(*arrays))
            found[PADC] = partial(compiled, *arrays)
        for peer in peers:
            with row.attempt(peer):
                if peer not in PEERS:
                    raise Error(f"only {' and '.join(PEERS)} run a quantised ONNX file")
                choices = [PEERS[peer](path, arrays, threads) for path in paths]
                best = min(range(len(paths)), key=lambda n: rough_seconds(choices[n]))
                references[best].require_match(choices[best]())
                found[peer] = choices[best]
    return found


def rough_seconds(call: Call) -> float:
    wall_time.wait_for_idle_workers()
    call()
    return statistics.median(wall_time.burst(call, 0.3))
