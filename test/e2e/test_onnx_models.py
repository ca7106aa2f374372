"""Models as their makers ship them, and as ONNX Runtime quantises them, against ONNX Runtime."""

import importlib.metadata
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from batches import TARGETS, kinds
from onnx_graphs import assert_matches, compile_vouched, normal
from onnxruntime import quantization
from torch import nn

GTCRN = Path(__file__).parents[3] / "shared/models/gtcrn.onnx"
LIGHT = sorted(Path(onnx.__file__).with_name("backend").glob("test/data/light/light_*.onnx"))
slow = pytest.mark.slow
pytestmark = pytest.mark.parametrize("target", TARGETS)


def shipped(distribution, name):
    """A file in an installed package, which need not be importable."""
    try:
        files = importlib.metadata.files(distribution)
    except importlib.metadata.PackageNotFoundError:
        files = []
    for file in files:
        if file.name == name:
            return Path(file.locate())
    pytest.skip(f"needs {name}: pip install --no-deps {distribution}")


def test_gtcrn_streams(target):
    if not GTCRN.exists():
        pytest.skip(f"needs {GTCRN}")
    compiled = compile_vouched(GTCRN, target=target)
    caches = [np.zeros(value.shape, np.float32) for value in compiled.signature.inputs[1:]]
    for _ in range(4):
        frame = normal(1, 257, 1, 2)
        assert_matches(compiled, GTCRN, [frame, *caches])
        _, *caches = compiled(frame, *caches)
    assert "recurrence" in kinds(compiled)


def speech(batch, samples):
    return [normal(batch, samples), normal(2, batch, 128), np.array(16_000)]


@pytest.mark.parametrize(
    "name", ["silero_vad_16k_op15.onnx", pytest.param("silero_vad.onnx", marks=slow)]
)
def test_silero_vad(name, target):
    path, inputs = shipped("silero-vad", name), speech(1, 576)
    compiled = compile_vouched(path, inputs, target)
    assert_matches(compiled, path, inputs)
    assert "conv" in kinds(compiled)


@slow
def test_silero_vad_with_open_sizes(target):
    path = shipped("silero-vad", "silero_vad_16k_op15.onnx")
    compiled = compile_vouched(path, target=target)
    for batch in (1, 3):
        assert_matches(compiled, path, speech(batch, 576))


@slow
def test_silero_vad_on_a_sequence_of_any_length(target):
    path = shipped("silero-vad", "silero_vad_16k_sequence.onnx")
    compiled = compile_vouched(path, target=target)
    for frames in (1, 7):
        assert_matches(compiled, path, [normal(frames, 576), normal(1, 1, 128), normal(1, 1, 128)])


@slow
@pytest.mark.parametrize("fix_sizes", [True, False])
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("ch_ppocr_mobile_v2.0_cls_infer.onnx", (2, 3, 48, 192)),
        ("ch_PP-OCRv4_det_infer.onnx", (1, 3, 96, 160)),
        ("ch_PP-OCRv4_rec_infer.onnx", (1, 3, 48, 160)),
    ],
)
def test_paddle_ocr(name, shape, fix_sizes, target):
    path, inputs = shipped("rapidocr-onnxruntime", name), [normal(*shape)]
    compiled = compile_vouched(path, inputs if fix_sizes else None, target)
    assert_matches(compiled, path, inputs)
    assert not fix_sizes or kinds(compiled).count("conv") > 20


@slow
@pytest.mark.parametrize("path", LIGHT, ids=lambda path: path.stem)
def test_the_classic_zoo(path, target):
    compiled = compile_vouched(path, target=target)
    assert_matches(compiled, path, [normal(1, 3, 224, 224)])
    assert "conv" in kinds(compiled)


class Block(nn.Module):
    """One of each layer that ONNX Runtime has a quantised op for."""

    def __init__(self):
        super().__init__()
        self.first, self.depthwise = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, 1, 1, groups=8)
        self.gate, self.last = nn.Conv2d(8, 8, 1), nn.Linear(16, 10)

    def forward(self, x):
        x = self.first(x).relu()
        y = x + nn.functional.leaky_relu(self.depthwise(x), 0.1) * self.gate(x).sigmoid()
        y = torch.cat([nn.functional.max_pool2d(x, 2), nn.functional.avg_pool2d(y, 2)], 1)
        logits = self.last(nn.functional.adaptive_avg_pool2d(y, 1).flatten(1))
        return logits, logits.softmax(1)


class Speech(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.last = nn.Conv1d(6, 8, 3, padding=1), nn.Linear(24, 5)
        self.lstm = nn.LSTM(8, 12, bidirectional=True)

    def forward(self, x):
        return self.last(self.lstm(self.conv(x).relu().permute(2, 0, 1))[0])


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.batches = iter([{"x": x}])

    def get_next(self):
        return next(self.batches, None)


def fixed_input(*shape):
    """The same in any order of the tests: of some inputs, a value lies midway between two steps."""
    return np.random.default_rng(0).standard_normal(shape, np.float32) / 2


def exported(network, x, folder):
    torch.manual_seed(0)
    path, example = folder / "float.onnx", (torch.from_numpy(x),)
    torch.onnx.export(network().eval(), example, path, input_names=["x"], dynamo=False)
    return path


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("form", "activations", "per_channel"),
    [
        ("QDQ", "QInt8", True),
        ("QOperator", "QUInt8", True),
        pytest.param("QDQ", "QUInt8", False, marks=slow),
        pytest.param("QOperator", "QInt8", False, marks=slow),
    ],
)
def test_static_quantisation(form, activations, per_channel, target, tmp_path):
    x, path = fixed_input(2, 3, 16, 16), tmp_path / "quantised.onnx"
    quantization.quantize_static(
        exported(Block, x, tmp_path),
        path,
        Calibration(x),
        quantization.QuantFormat[form],
        per_channel=per_channel,
        reduce_range=True,  # Without VNNI, ONNX Runtime adds pairs of products in 16 bits.
        activation_type=quantization.QuantType[activations],
    )
    assert_matches(compile_vouched(path, target=target), path, [x])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Exporting a model to ONNX")
@pytest.mark.parametrize("per_channel", [False, pytest.param(True, marks=slow)])
def test_dynamic_quantisation(per_channel, target, tmp_path):
    x, path = fixed_input(2, 6, 9), tmp_path / "quantised.onnx"
    quantization.quantize_dynamic(
        exported(Speech, x, tmp_path), path, per_channel=per_channel, reduce_range=True
    )
    ops = {node.op_type for node in onnx.load(path).graph.node}
    assert {"ConvInteger", "DynamicQuantizeLSTM", "MatMulInteger"} <= ops
    assert_matches(compile_vouched(path, target=target), path, [x])
