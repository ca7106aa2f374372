"""Suppress the noise in a recording with NsNet2, one 10 ms frame at a time.

    python examples/denoise.py noisy.wav -o clean.wav --weights nsnet2-20ms-baseline.onnx

Without --weights the network is random, so this only checks padc's numbers against torch's.
It needs `pip install 'padc[audio]'`.
"""

import argparse
import sys
import time
from pathlib import Path

import denoise_weights
import numpy as np
import soundfile
import soxr
import torch

import padc

# By the bins of a spectrum, the sample rate of each NsNet2 that Microsoft has published.
RATES = {161: 16_000, 513: 48_000}
HOPS_PER_SECOND = 100
LEAST_POWER, LEAST_GAIN = 1e-12, 1e-4
TOLERANCE = 2e-4


class Suppressor:
    """One channel's stream: a hop of samples goes in, and the hop before it comes out clean."""

    def __init__(self, network: padc.Model) -> None:
        frame, *state = ([n or 1 for n in value.shape] for value in network.signature.inputs)
        self.network, self.state = network, [np.zeros(shape, np.float32) for shape in state]
        self.frame_shape, self.bins = frame, frame[-1]
        if self.bins not in RATES:
            raise padc.Error(f"the network takes {self.bins} bins, and NsNet2 takes 161 or 513")
        self.rate = RATES[self.bins]
        self.hop = self.rate // HOPS_PER_SECOND
        # The root of a Hann window. Applied twice, its overlapping halves add up to one.
        self.window = np.sin(np.pi * np.arange(2 * self.hop) / (2 * self.hop))
        self.heard = self.overlap = np.zeros(self.hop)

    def gains(self, features: np.ndarray) -> np.ndarray:
        gains, *self.state = self.network(features.reshape(self.frame_shape), *self.state)
        return gains.reshape(self.bins)

    def step(self, samples: np.ndarray) -> np.ndarray:
        size = 2 * (self.bins - 1)
        spectrum = np.fft.rfft(self.window * np.concatenate([self.heard, samples]), size)
        features = np.log10(np.maximum(np.abs(spectrum) ** 2, LEAST_POWER), dtype=np.float32)
        spectrum *= np.clip(self.gains(features), LEAST_GAIN, 1)
        frame = self.window * np.fft.irfft(spectrum, size)[: 2 * self.hop]
        clean = self.overlap + frame[: self.hop]
        self.heard, self.overlap = samples, frame[self.hop :]
        return clean

    def run(self, samples: np.ndarray, rate: int) -> np.ndarray:
        """Stream a whole channel. The result has its rate and its length, and is not delayed."""
        padded = np.pad(samples, (0, 3 * rate // HOPS_PER_SECOND))  # silence flushes the overlap
        noisy = soxr.resample(padded, rate, self.rate)
        hops = noisy[: len(noisy) // self.hop * self.hop].reshape(-1, self.hop)
        clean = np.concatenate([self.step(hop) for hop in hops])[self.hop :]
        return soxr.resample(clean, self.rate, rate)[: len(samples)]


class CheckedSuppressor(Suppressor):
    """Keeps what the network was given and what it gave."""

    def __init__(self, network: padc.Model) -> None:
        super().__init__(network)
        self.frames: list[tuple[np.ndarray, np.ndarray]] = []

    def gains(self, features: np.ndarray) -> np.ndarray:
        self.frames.append((features, super().gains(features)))
        return self.frames[-1][1]

    def error(self, reference: torch.nn.Module) -> float:
        """How far the gains are from those of `reference`, which sees all the frames at once."""
        features, gains = torch.from_numpy(np.array(self.frames)).unbind(1)
        with torch.no_grad():
            return float((reference(features[None], None, None)[0] - gains).abs().max())


def read(path: Path) -> tuple[np.ndarray, int, str]:
    """The samples of each channel, their rate, and how the file stores them."""
    try:
        with path.open("rb") as file, soundfile.SoundFile(file) as sound:
            channels, rate, subtype = sound.read(always_2d=True).T, sound.samplerate, sound.subtype
    except OSError as error:
        raise padc.Error(f"cannot read {path}: {error.strerror}") from error
    except soundfile.LibsndfileError as error:
        raise padc.Error(f"cannot read {path}: {error.error_string}") from error
    if not channels.size:
        raise padc.Error(f"{path} holds no samples")
    if not np.isfinite(channels).all():
        raise padc.Error(f"{path} holds samples that are not finite")
    return channels, rate, subtype


def write(path: Path, channels: list[np.ndarray], rate: int, subtype: str) -> None:
    kept = subtype if soundfile.check_format("WAV", subtype) else None
    try:
        with path.open("wb") as file:
            soundfile.write(file, np.stack(channels, axis=1), rate, kept, format="WAV")
    except OSError as error:
        raise padc.Error(f"cannot write {path}: {error.strerror}") from error


def stream(suppressors: list[Suppressor], channels: np.ndarray, rate: int) -> list[np.ndarray]:
    start = time.perf_counter()
    clean = [suppressor.run(samples, rate) for suppressor, samples in zip(suppressors, channels)]
    taken, length = time.perf_counter() - start, channels.shape[1] / rate
    print(f"{length:.2f} s of audio in {taken:.2f} s: real-time factor {taken / length:.3f}")
    return clean


def denoise(flags: argparse.Namespace) -> None:
    channels, rate, subtype = read(flags.recording)
    network = denoise_weights.compile_file(flags.weights, flags.target)
    suppressors = [Suppressor(network) for _ in channels]
    if rate > (own := suppressors[0].rate):
        print(f"The network works at {own} Hz, so the result holds nothing above {own // 2} Hz.")
    write(flags.output, stream(suppressors, channels, rate), rate, subtype)


def check_numbers(flags: argparse.Namespace) -> None:
    print("No --weights: using random ones, so this only checks the numbers and writes no audio.")
    channels, rate = np.random.default_rng(0).normal(0, 0.1, (1, 16_000)), 16_000
    if flags.recording:
        channels, rate, _ = read(flags.recording)
    reference = denoise_weights.random_network()
    network = denoise_weights.compile_module(reference, flags.target)
    suppressors = [CheckedSuppressor(network) for _ in channels]
    stream([*suppressors], channels, rate)
    error = np.max([suppressor.error(reference) for suppressor in suppressors])
    if not error <= TOLERANCE:
        raise padc.Error(f"the gains differ from torch's by {error:.1e}")
    print(f"The gains match torch's: the largest difference is {error:.1e}.")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("recording", nargs="?", type=Path, help="a WAV file of any rate and depth")
    parser.add_argument("-o", dest="output", type=Path, help="the WAV file to write")
    parser.add_argument("--weights", type=Path, help="an .onnx file, or a torch checkpoint")
    parser.add_argument("--target", default="cpu", help="as for padc-compile (default: cpu)")
    flags = parser.parse_args(argv)
    if flags.weights and not (flags.recording and flags.output):
        parser.error("with --weights, give the recording and the file to write with -o")
    try:
        (denoise if flags.weights else check_numbers)(flags)
    except padc.Error as error:
        print(f"denoise: error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
