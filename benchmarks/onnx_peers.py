"""The peers on cpu that run a case's export to ONNX: ONNX Runtime and OpenVINO.

ONNX has one layout, so the inputs are put in it beforehand, outside the timing.
"""

import functools
import importlib
import io
import logging
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stderr
from pathlib import Path
from types import ModuleType

import numpy as np
import torch

from padc.benchmarks.wall_time import Call


def onnx_runtime(module: torch.nn.Module, inputs: Sequence[torch.Tensor], threads: int) -> Call:
    import onnxruntime  # noqa: F401 (if it is missing, that comes out before the export)

    return in_onnx_runtime(exported(module, *inputs), as_arrays(inputs), threads)


def openvino(module: torch.nn.Module, inputs: Sequence[torch.Tensor], threads: int) -> Call:
    import_openvino()
    return in_openvino(exported(module, *inputs), as_arrays(inputs), threads)


def as_arrays(inputs: Sequence[torch.Tensor]) -> list[np.ndarray]:
    return [x.contiguous().numpy() for x in inputs]


def in_onnx_runtime(
    model: bytes | Path, inputs: Sequence[np.ndarray], threads: int, optimise: bool = True
) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    feed = {slot.name: x for slot, x in zip(session.get_inputs(), inputs)}
    return functools.partial(session.run, None, feed)


def in_openvino(model: bytes | Path, inputs: Sequence[np.ndarray], threads: int) -> Call:
    core = import_openvino().Core()
    compiled = core.compile_model(core.read_model(model), "CPU", openvino_settings(threads))
    request, feed = compiled.create_infer_request(), list(inputs)
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()


def openvino_settings(threads: int) -> dict[str, object]:
    return {
        "INFERENCE_PRECISION_HINT": "f32",  # The default is bf16 on a processor that has it.
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # Latency mode would stop at one thread for each core.
        "ENABLE_CPU_PINNING": False,  # No other runtime pins its threads.
    }


def import_openvino() -> ModuleType:
    """OpenVINO reports its own import over the network, unless it finds no telemetry package."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return importlib.import_module("openvino")


@functools.lru_cache(maxsize=1)
def exported(module: torch.nn.Module, *inputs: torch.Tensor) -> bytes:
    """The case as an ONNX file. The latest is kept, so that both peers share one export."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
        try:
            program = torch.onnx.export(module, inputs, dynamo=True, verbose=False)
        except torch.onnx.OnnxExporterError:
            return traced(module, inputs)
    assert program is not None
    return program.model_proto.SerializeToString()


def traced(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> bytes:
    """torch's older exporter, which also takes a model that branches on its buffers' values."""
    file = io.BytesIO()
    torch.onnx.export(module, inputs, file, dynamo=False)  # type: ignore[arg-type]
    return file.getvalue()
