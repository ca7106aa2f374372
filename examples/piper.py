"""Text to speech with a Piper voice, compiled once for sentences of any length.

    python examples/piper.py en_US-ljspeech-medium.onnx -o hello.wav
    python examples/piper.py en_US-ljspeech-medium.onnx --ids 1 0 20 0 59 0 24 0 2 -o short.wav
    python examples/piper.py en_US-ljspeech-medium.onnx --compare

A voice is an `.onnx` file with its `.onnx.json` beside it, from `rhasspy/piper-voices`.
"""

import argparse
import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import soundfile

import padc
from padc.benchmarks.wall_time import medians_us

PHONEMES = "həlˈoʊ wˈɜːld. ðɪs vˈɔɪs wʌz kəmpˈaɪld wˈʌns."  # noqa: RUF001
LENGTHS = (10, 40, 160, 640)  # in ids, for --compare


def ids_of(phonemes: str, table: dict[str, list[int]]) -> list[int]:
    """Piper marks the start and the end, and puts a blank between any two."""
    return [number for symbol in "_".join(f"^{phonemes}$") for number in table[symbol]]


def inputs_for(ids: list[int], config: dict[str, Any], noise: float = 1.0) -> dict[str, np.ndarray]:
    given = config["inference"]
    scales = [noise * given["noise_scale"], given["length_scale"], noise * given["noise_w"]]
    inputs = {"input": np.array([ids]), "input_lengths": np.array([len(ids)])}
    speaker = {"sid": np.array([0])} if config["num_speakers"] > 1 else {}
    return inputs | {"scales": np.array(scales, np.float32)} | speaker


def compare(voice: padc.Model, ids: list[int], config: dict[str, Any], flags: Any) -> None:
    """With the noise at zero, time ONNX Runtime beside padc, and give the largest difference."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = flags.threads or 0
    peer = onnxruntime.InferenceSession(flags.voice, options)
    for length in LENGTHS:
        inputs = inputs_for(np.resize(ids, length).tolist(), config, noise=0)
        ours, (theirs,) = voice(**inputs), peer.run(None, inputs)
        if ours.shape != theirs.shape:
            raise padc.Error(f"the audio of {length} ids has another length than ONNX Runtime's")
        calls = {"padc": partial(voice, **inputs), "peer": partial(peer.run, None, inputs)}
        own, other = (us / 1000 for us in medians_us(calls).values())
        times = f"padc {own:7.1f} ms, ONNX Runtime {other:7.1f} ms, {other / own:.2f}x"
        print(f"{length:4} ids: {times}, difference {np.abs(ours - theirs).max():.1e}")


def speak(flags: argparse.Namespace) -> None:
    config = json.loads(Path(f"{flags.voice}.json").read_bytes())
    sentence = ids_of(PHONEMES, config["phoneme_id_map"])
    if unknown := [n for n in flags.ids or () if not 0 <= n < config["num_symbols"]]:
        raise padc.Error(f"the voice has no phoneme of id {unknown[0]}")
    voice = padc.compile(
        flags.voice,
        kwargs=inputs_for(sentence, config),
        dynamic_shapes={"input": {1: "phonemes"}},
        threads=flags.threads,
    )
    if flags.compare:
        compare(voice, flags.ids or sentence, config, flags)
    if flags.output:
        audio = voice(**inputs_for(flags.ids or sentence, config)).ravel()
        with flags.output.open("wb") as file:
            soundfile.write(file, audio, config["audio"]["sample_rate"], "PCM_16", format="WAV")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("voice", type=Path, help="the voice's .onnx file")
    parser.add_argument("--ids", type=int, nargs="+", help="phoneme ids (default: a greeting)")
    parser.add_argument("-o", dest="output", type=Path, help="the WAV file to write")
    parser.add_argument("--compare", action="store_true", help="check and time ONNX Runtime too")
    parser.add_argument("--threads", type=int, help="(default: all cores)")
    flags = parser.parse_args(argv)
    if not (flags.output or flags.compare):
        parser.error("give the file to write with -o, or --compare")
    try:
        speak(flags)
    except (json.JSONDecodeError, UnicodeError, KeyError) as error:
        print(f"piper: error: {flags.voice}.json is no Piper voice's: {error!r}", file=sys.stderr)
        return 1
    except (padc.Error, OSError) as error:
        print(f"piper: error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
