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
from types import ModuleType

import torch

from padc.benchmarks.wall_time import Call


def onnx_runtime(module: torch.nn.Module, inputs: Sequence[torch.Tensor], threads: int) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(
        exported(module, *inputs), options, ["CPUExecutionProvider"]
    )
    feed = {slot.name: x.contiguous().numpy() for slot, x in zip(session.get_inputs(), inputs)}
    return functools.partial(session.run, None, feed)


def openvino(module: torch.nn.Module, inputs: Sequence[torch.Tensor], threads: int) -> Call:
    core = import_openvino().Core()
    model = core.read_model(exported(module, *inputs))
    request = core.compile_model(model, "CPU", openvino_settings(threads)).create_infer_request()
    feed = [x.contiguous().numpy() for x in inputs]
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
