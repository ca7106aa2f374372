"""examples/denoise.py, with weights and recordings in the forms that people have."""

import importlib
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from batches import each
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore")  # Torch's exporter warns of its own workings.

soundfile = pytest.importorskip("soundfile", reason="needs padc[audio]")
sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
denoise, denoise_weights = map(importlib.import_module, ["denoise", "denoise_weights"])


class Theirs(nn.Module):
    """NsNet2 with other names in another order, and its two GRUs as one module."""

    def __init__(self, bins=161, hidden=400, wide=600, **options):
        super().__init__()
        torch.manual_seed(1)
        self.out, self.fc1 = nn.Linear(wide, bins), nn.Linear(bins, hidden)
        self.rnn = nn.GRU(hidden, hidden, num_layers=2, batch_first=True, **options)
        self.fc2 = nn.Linear(hidden * (1 + self.rnn.bidirectional), wide)
        self.fc3 = nn.Linear(wide, wide)
        self.out.weight.data *= 30  # so that the gains depend on the sound

    def forward(self, features, state=None):
        x, last = self.rnn(self.fc1(features), state)
        gains = self.out(self.fc3(self.fc2(x).relu()).relu()).sigmoid()
        return gains if state is None else (gains, last)


def export(network, path, frames=None, state=()):
    inputs = torch.zeros(1, frames or 5, network.fc1.in_features), *state
    free = {} if frames else {"x": {0: "batch", 1: "frames"}}
    torch.onnx.export(
        network, inputs, path, input_names=["x"], dynamic_axes=free, opset_version=11, dynamo=False
    )


def offline(network, samples, hop):
    """What the network makes of a whole recording, by torch's own STFT."""
    size, window = 2 * (network.fc1.in_features - 1), torch.hann_window(2 * hop).sqrt()
    x = nn.functional.pad(torch.from_numpy(samples), (hop, 2 * hop))
    spectra = torch.fft.rfft(x.unfold(0, 2 * hop, hop) * window, size)
    with torch.no_grad():
        gains = network(spectra.abs().square().clamp(1e-12).log10().float()[None])[0]
    frames = torch.fft.irfft(spectra * gains.clamp(1e-4), size)[:, : 2 * hop] * window
    return (frames[:-1, hop:] + frames[1:, :hop]).flatten()[: len(samples)].numpy()


@pytest.mark.parametrize(
    "form",
    each(
        ["checkpoint", "onnx", "onnx with state", "onnx at 48 kHz"],
        ["checkpoint", "onnx with state"],
    ),
)
def test_streaming_matches_the_whole_recording_at_once(form, tmp_path, capsys):
    weights, rate = tmp_path / "weights.onnx", 16_000
    if form == "checkpoint":
        network, weights = Theirs(), tmp_path / "weights.ckpt"
        torch.save({"epoch": 3, "state_dict": nn.DataParallel(network).state_dict()}, weights)
    elif form == "onnx":
        export(network := Theirs(), weights)
    elif form == "onnx with state":
        export(network := Theirs(161, 24, 32), weights, 1, [torch.zeros(2, 1, 24)])
    else:
        export(network := Theirs(513, 24, 32), weights)
        rate = 48_000
    noisy = np.random.default_rng(0).normal(0, 0.2, (rate // 4 + 7, 2))
    soundfile.write(recording := tmp_path / "noisy.wav", noisy, rate, "DOUBLE")
    output = tmp_path / "clean.wav"
    assert denoise.main([str(recording), "-o", str(output), "--weights", str(weights)]) == 0
    assert re.search(r"0.25 s of audio in .* real-time factor \d", capsys.readouterr().out)
    expected = np.stack([offline(network, x.copy(), rate // 100) for x in noisy.T], axis=1)
    np.testing.assert_allclose(soundfile.read(output)[0], expected, rtol=2e-4, atol=2e-4)


@pytest.fixture(scope="module")
def low_pass():
    """NsNet2 with weights that keep what lies under 2 kHz."""
    network = denoise_weights.random_network()
    network.head[-2].weight.data.zero_()
    network.head[-2].bias.data = torch.where(torch.arange(161) < 40, 20.0, -20.0)
    return denoise_weights.compile_module(network, "cpu")


@pytest.mark.parametrize(
    ("container", "subtype", "rate", "channels"),
    [
        ("WAV", "PCM_16", 16_000, 1),
        ("WAV", "PCM_16", 44_100, 2),
        ("WAV", "PCM_24", 48_000, 2),
        ("WAV", "PCM_32", 96_000, 1),
        ("WAV", "FLOAT", 22_050, 1),
        ("WAV", "PCM_U8", 11_025, 1),
        ("WAV", "ULAW", 8_000, 1),
        ("WAVEX", "PCM_24", 48_000, 6),
        ("RF64", "FLOAT", 32_000, 2),
        ("FLAC", "PCM_16", 44_100, 1),
    ],
)
def test_forms_of_recording(container, subtype, rate, channels, low_pass, tmp_path, monkeypatch):
    monkeypatch.setattr(denoise_weights, "compile_file", lambda *_: low_pass)
    seconds = np.arange(rate // 5 + 3)[:, None] / rate
    fade = np.hanning(len(seconds))[:, None]
    tones = 0.4 * fade * np.sin(2 * np.pi * seconds * (300 + 110 * np.arange(channels)))
    noisy = tones + 0.4 * fade * np.sin(2 * np.pi * seconds * 3000)
    recording, output = tmp_path / "my take.WAV", tmp_path / "clean.wav"
    soundfile.write(recording, noisy, rate, subtype, format=container)
    assert denoise.main([str(recording), "-o", str(output), "--weights", "low_pass"]) == 0
    clean, written_rate = soundfile.read(output, always_2d=True)
    assert (written_rate, soundfile.info(output).subtype) == (rate, subtype)
    np.testing.assert_allclose(clean, tones, atol=0.03 if subtype in ("PCM_U8", "ULAW") else 1e-3)


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_without_weights_it_only_checks_the_numbers(target, tmp_path, capsys):
    assert denoise.main(["-o", str(tmp_path / "clean.wav"), "--target", target]) == 0
    printed = capsys.readouterr().out
    for words in ("using random ones", "real-time factor", "The gains match torch's"):
        assert words in printed
    assert not list(tmp_path.iterdir())


def test_wrong_numbers_are_an_error(low_pass, monkeypatch, capsys):
    monkeypatch.setattr(denoise_weights, "compile_module", lambda *_: low_pass)
    assert denoise.main([]) == 1
    assert "the gains differ from torch's" in capsys.readouterr().err


def small(**options):
    return Theirs(161, 8, 8, **options)


BAD_FILES = {
    "missing.wav": (lambda path: None, "No such file"),
    "text.wav": (lambda path: path.write_text("hello"), "Format not recognised"),
    "empty.wav": (lambda path: soundfile.write(path, [], 8000), "holds no samples"),
    "nan.wav": (lambda path: soundfile.write(path, [np.nan], 8000, "FLOAT"), "not finite"),
    "text.pt": (lambda path: path.write_text("hello"), "as a state dict"),
    "small.pt": (lambda path: torch.save(small().state_dict(), path), "lacks a weight of shape"),
    "more.pt": (
        lambda path: torch.save(Theirs().state_dict() | {"mean": torch.ones(161)}, path),
        "it also holds mean",
    ),
    "text.onnx": (lambda path: path.write_text("hello"), "cannot read"),
    "backward.onnx": (lambda path: export(small(bidirectional=True), path), "needs later frames"),
    "fixed.onnx": (lambda path: export(small(), path, frames=7), "not one frame"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files_get_one_line(name, tmp_path, capsys):
    (make, message), path = BAD_FILES[name], tmp_path / name
    make(path)
    soundfile.write(good := tmp_path / "good.wav", np.zeros(800), 8000)
    recording = path if path.suffix == ".wav" else good
    capsys.readouterr()
    assert denoise.main([str(recording), "-o", str(tmp_path / "x"), "--weights", str(path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert name in line and message in line
