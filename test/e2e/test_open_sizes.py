"""One artifact for any batch, length or image size."""

import importlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from batches import kinds
from layers import Call, channels_last
from onnx_graphs import parsed, saved
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import padc
from padc.driver.build import Build
from padc.tools import compile as padc_compile

LENGTH = {0: {2: Dim.DYNAMIC}}


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-4)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(8, 16, 3, stride=2, padding=1, padding_mode="reflect")
        self.norm, self.up = nn.GroupNorm(4, 16), nn.ConvTranspose2d(16, 8, 4, 2, 1)

    def forward(self, x):
        y = self.up(F.silu(self.norm(self.first(x))))
        return torch.cat([y, -y], 1).softmax(1), y.mean((2, 3))


def test_a_saved_model_takes_any_batch_and_image_from_several_threads(tmp_path):
    block, sizes = Block().eval(), {"x": {0: Dim("n"), 2: Dim("h", min=2), 3: Dim("w", min=2)}}
    example = channels_last(torch.randn(2, 8, 20, 24))
    padc.compile(block, [example], dynamic_shapes=sizes).save(tmp_path / "block.vmfb")
    model = padc.load(tmp_path / "block.vmfb")
    assert model.signature.inputs[0].shape == (None, 8, None, None)
    assert kinds(model).count("conv") >= 2
    shapes = [(1, 2, 2), (3, 19, 25), (1, 130, 67), (2, 20, 24), (5, 3, 40)] * 3
    inputs = [torch.randn(n, 8, h, w) for n, h, w in shapes]
    with ThreadPoolExecutor(3) as pool:
        for results, x in zip(list(pool.map(model, inputs)), inputs):
            close(results, block(x))
    close(tuple(map(torch.from_numpy, model(inputs[1].numpy()))), block(inputs[1]))


def test_a_residual_with_sizes_of_its_own_is_in_the_kernel():
    layer, axes = nn.Conv2d(8, 8, 1), {2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    module = Call(lambda x, residual: layer(x).relu() + residual)
    model = padc.compile(
        module,
        list(map(channels_last, torch.randn(2, 1, 8, 9, 7))),
        dynamic_shapes={0: axes, 1: axes},
    )
    assert kinds(model) == ["conv"]
    x, residual = torch.randn(2, 1, 8, 4, 30)
    close(model(x, residual), module(x, residual))
    with pytest.raises(padc.Error, match=r"30 != 29|29 != 30"):
        model(x, residual[..., 1:])


def test_two_inputs_of_one_length_are_in_one_kernel_and_still_checked(tmp_path):
    text = """g (float[n,8] x, float[8,8] w, float[m,8] residual) => (y) {
        product = MatMul(x, w)
        y = Add(product, residual)
    }"""
    model, x = padc.compile(saved(parsed(text)[0], tmp_path)), torch.randn(4000, 8)
    assert kinds(model) == ["matmul"]
    close(model(x, x[:8], -x), x @ x[:8] - x)
    with pytest.raises(padc.Error, match="4000"):
        model(x, x[:8], x[:3])


def test_results_share_no_memory_and_may_be_empty():
    def function(x):
        y = x.tanh() + 1
        return y, y, y[..., 2:], x

    model = padc.compile(Call(function), [torch.randn(2, 3, 9)], dynamic_shapes=LENGTH)
    for length in (5000, 2):
        x = torch.randn(2, 3, length)
        expected, results = function(x.clone()), model(x)
        for y, right in zip(results, expected):
            close(y, right)
            y.fill_(7)
        close(x, expected[-1])


def test_a_size_that_the_model_cannot_take_is_an_error_with_the_numbers():
    layer = nn.Conv1d(2, 2, 9)
    module = Call(lambda x: layer(F.pad(x, (3, 0), "reflect")))
    model = padc.compile(module, [torch.randn(1, 2, 20)], dynamic_shapes={0: {2: Dim("n", max=99)}})
    faults = {
        100: "axis 2 of input 0 needs a size of at most 99, but 100 > 99",
        3: "4 or more elements on axis 2 for a reflect pad of 3, but 3 < 4",
        5: "for its window of 9, but 8 < 9",
    }
    for length, fault in faults.items():
        with pytest.raises(padc.Error, match=rf"{fault} .*float32\[1, 2, {length}\]"):
            model(torch.randn(1, 2, length))
    with pytest.raises(padc.Error, match=r"expected float32\[1, 2, \?\], but got float32\[2, 20\]"):
        model(torch.randn(2, 20))
    close(model(x := torch.randn(1, 2, 6)), module(x))


def test_crops_of_a_transposed_convolution_and_of_a_circular_pad():
    layer = nn.ConvTranspose1d(2, 3, 1, stride=3, padding=2)
    module = Call(lambda x: (layer(x), F.pad(x, (-1, 2), "circular")))
    model = padc.compile(module, [torch.randn(1, 2, 20)], dynamic_shapes=LENGTH)
    for length in (3, 33):
        close(model(x := torch.randn(1, 2, length)), module(x))


def test_a_strided_pooling_takes_odd_and_even_sizes():
    layer = nn.MaxPool2d(3, 2, 1)
    model = padc.compile(layer, [torch.randn(1, 2, 8, 8)], dynamic_shapes=LENGTH)
    close(model(x := torch.randn(1, 2, 15, 8)), layer(x))


def test_a_window_far_larger_than_the_image_reads_only_the_image():
    """With the whole window, the padded image would take 640 GB."""
    layer, axes = nn.AvgPool2d((50, 2**29), ceil_mode=True), {0: dict.fromkeys((2, 3), Dim.DYNAMIC)}
    model = padc.compile(layer, [torch.randn(2, 3, 7, 7)], dynamic_shapes=axes)
    for sides in ((7, 7), (1, 30), (120, 9)):
        close(model(x := torch.randn(2, 3, *sides)), layer(x))


@pytest.mark.parametrize(
    ("sizes", "fault"),
    [
        ({"y": {0: Dim.AUTO}}, "no input 'y'"),
        ({0: {3: Dim.AUTO}}, "the input has 3 axes"),
        ({0: {1: Dim.DYNAMIC}}, "the model fixes it at 2"),
        ({0: {2: Dim("n", max=5)}}, "at most 5, but the examples"),
        ({0: {2: 1.5}}, "must be a torch.export.Dim"),
    ],
)
def test_wrong_dynamic_shapes(sizes, fault):
    with pytest.raises(padc.Error, match=fault):
        padc.compile(nn.Conv1d(2, 2, 3), [torch.randn(1, 2, 9)], dynamic_shapes=sizes)


def test_an_exported_program_keeps_its_open_sizes_where_kernels_take_them():
    layer, x = nn.Conv1d(2, 3, 3), torch.randn(1, 2, 9)
    program = torch.export.export(layer, (x,), dynamic_shapes=({2: Dim("n", min=4, max=500)},))
    model = padc.compile(program)
    assert kinds(model) == ["conv"]
    close(model(longer := torch.randn(1, 2, 300)), layer(longer))
    assert padc.compile(program, target="cuda").signature.inputs[0].shape == (1, 2, None)
    assert padc.compile(program, target="rocm").signature.inputs[0].shape == (1, 2, 9)
    with pytest.warns(UserWarning, match="kernels for rocm need static sizes"):
        padc.compile(layer, [x], "rocm", dynamic_shapes=LENGTH)


def test_the_flag_leaves_one_axis_of_a_file_open(tmp_path, capsys):
    text = "g (float[n,t] audio, float[4,n] w) => (y) { y = MatMul(w, audio) }"
    source, artifact = str(saved(parsed(text)[0], tmp_path)), str(tmp_path / "model.vmfb")
    audio, w = np.ones((3, 50), np.float32), np.arange(12, dtype=np.float32).reshape(4, 3)
    np.save(tmp_path / "audio.npy", audio), np.save(tmp_path / "w.npy", w)
    flags = [source, "-o", artifact, "--input", f"{tmp_path}/audio.npy", f"{tmp_path}/w.npy"]
    assert padc_compile.main([*flags, "--explain", "--dynamic", "audio:1"]) == 0
    explained = capsys.readouterr().out
    assert "3x?xf32" in explained and "which are shown at their likely extents" in explained
    np.testing.assert_array_equal(padc.load(artifact)(audio[:, :7], w), w @ audio[:, :7])
    assert padc_compile.main([*flags, "--dynamic", "audio"]) == 1
    assert "--dynamic takes INPUT:AXIS" in capsys.readouterr().err


@pytest.mark.slow
def test_a_length_past_2_to_the_31_elements():
    """Input and result take 4.3 GB each. Small integers make every sum exact."""
    layer = nn.Conv1d(1, 1, 3, padding=1, padding_mode="reflect", bias=False).half()
    layer.weight.copy_(torch.tensor([1, 2, -3]))
    model = padc.compile(layer, [torch.zeros(1, 1, 5000).half()], dynamic_shapes=LENGTH)
    x = torch.randint(-3, 4, [1, 1, 1_000_003]).half().repeat(1, 1, 2149)
    y = model(x)
    assert kinds(model) == ["conv"] and y.numel() > 2**31
    for part in (slice(2**31 - 50, 2**31 + 50), slice(-100, None)):
        assert torch.equal(y[..., part][..., 1:99], layer(x[..., part])[..., 1:99])
    assert y[0, 0, -1] == layer(x[..., -9:])[0, 0, -1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_pretrained_wav2vec2_on_clips_of_1_to_30_seconds():
    from transformers import Wav2Vec2ForCTC

    network = Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h").eval()
    sizes = ({1: Dim("samples", min=400)},)
    model = padc.compile(network, [torch.randn(1, 80_000)], dynamic_shapes=sizes)
    compiled = torch.compile(network, backend="padc", dynamic=True)
    with mock.patch.object(Build, "start", autospec=True, side_effect=Build.start) as compiles:
        for samples in (80_000, 18_000):  # Torch's own guards part the sizes at 20,480.
            compiled(torch.randn(1, samples))
        first = compiles.call_count
        for samples in (16_000, 16_160, 112_007, 480_000):
            expected = network(x := torch.randn(1, samples)).logits
            close(model(x).logits, expected)
            close(compiled(x).logits, expected)
    assert compiles.call_count == first > 0


@pytest.mark.slow
def test_kokoro_speaks_as_onnx_runtime_does_from_the_same_spectrum(tmp_path):
    """It takes the phases of bins that hold only rounding errors, so its STFT is checked apart."""
    import onnx
    import onnxruntime
    from huggingface_hub import hf_hub_download

    model = onnx.load(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    (stft,) = (node for node in model.graph.node if node.op_type == "STFT")
    given, stft.output[0] = stft.output[0], "spectrum"
    kind = onnx.TensorProto.FLOAT, [1, "frames", 11, 2]
    model.graph.input.append(onnx.helper.make_tensor_value_info(given, *kind))
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info("spectrum"))
    onnx.save(model, path := tmp_path / "kokoro.onnx")
    del model.graph.input[-1]
    stft.output[0] = model.graph.output[-1].name = given
    voice, peer = padc.compile(path), onnxruntime.InferenceSession(model.SerializeToString())
    generator = np.random.default_rng(0)
    for length in (3, 20, 61):
        inputs = {
            "input_ids": np.pad(generator.integers(43, 69, (1, length)), [(0, 0), (1, 1)]),
            "style": generator.standard_normal((1, 256), np.float32) / 10,
            "speed": np.ones(1, np.float32),
        }
        expected = peer.run(None, inputs)
        results = voice(*inputs.values(), expected[1])
        # The spectrum is that of a sine whose phase is a running sum over the whole sentence.
        for ours, theirs, share in zip(results, expected, (2e-4, 2e-2), strict=True):
            assert ours.shape == theirs.shape
            assert np.linalg.norm(ours - theirs) < share * np.linalg.norm(theirs)
    assert voice._sessions[0].call_open


@pytest.mark.slow
def test_piper_speaks_as_onnx_runtime_does(tmp_path, own_cache):
    import onnxruntime
    import soundfile
    from huggingface_hub import hf_hub_download

    sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
    piper = importlib.import_module("piper")
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path, settings = (hf_hub_download("rhasspy/piper-voices", n) for n in (name, f"{name}.json"))
    assert piper.main([path, "-o", str(tmp_path / "hello.wav")]) == 0
    audio, rate = soundfile.read(tmp_path / "hello.wav")
    assert 2 < len(audio) / rate < 5 and audio.std() > 0.01

    config = json.loads(Path(settings).read_bytes())
    sentence = piper.ids_of(piper.PHONEMES, config["phoneme_id_map"])
    voice, peer = padc.compile(path), onnxruntime.InferenceSession(path)
    for length in (1, 10, 93, 320):
        inputs = piper.inputs_for(np.resize(sentence, length).tolist(), config, noise=0)
        close(voice(**inputs), peer.run(None, inputs)[0])
