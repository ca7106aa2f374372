"""Products on AMX. On a processor that has only AVX-512, `c/amx.c` emulates its instructions."""

import ctypes
import random
import subprocess
from dataclasses import replace
from functools import partial

import batches
import pytest
import quantised_graphs
import test_attention
import test_int8
import torch
from layers import BF16, assert_matches, build, channels_last, conv, linear
from libraries import HOST, SOURCES, Driven
from quantised_graphs import S8
from test_attention import factors, sdpa
from test_cpu_rows import check_open

import padc
from padc.library.processor import Probe
from padc.options import Options
from padc.runtime.cpu import features
from padc.runtime.cpu.features import AMX
from padc.support.jobs import Workers
from padc.targets import cpu
from padc.targets.cpu import machine, tiling

slow = pytest.mark.slow

LAYERS = {
    "odd_words": conv((2, 38, 9, 7), 41, 3, BF16, padding=1, residual=True),
    "stem": conv((1, 3, 40, 37), 64, 7, BF16, padding=3, stride=2),
    "grouped": conv((1, 48, 11, 14), 96, 3, BF16, padding=2, groups=2, padding_mode="reflect"),
    "wide": conv((1, 256, 5, 29), 48, 3, BF16, padding=2, dilation=2),
    "strided": conv((1, 128, 14, 14), 16, 1, BF16, stride=2),
    "audio": conv((1, 64, 150), 64, 5, BF16, padding=2),
    "linear": linear([64], 512, 96, BF16),
    "long_sum": linear([3, 11], 20_000, 32, BF16),
}
# The others take long to emulate.
ATTENTIONS = [
    *("head_of_80", "causal", "masked_rows", "bias", "shared_keys", "large_scores", "nan"),
    *("by_hand_with_bias", "one_projection", "head_of_384", "channels_first"),
]


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    if machine.machine().has_amx:
        return None
    if "avx512bf16" not in machine.needs().features:
        pytest.skip("needs a processor with AMX, or with AVX-512's bf16 to emulate it on")
    HOST.require_tools()
    path = tmp_path_factory.mktemp("amx") / "amx.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", SOURCES / "amx.c", "-o", path], check=True)
    return ctypes.CDLL(str(path))


@pytest.fixture
def amx(emulator, monkeypatch):
    """Compile as for this processor with AMX added. The test must then run a product on it."""
    if emulator is None:
        yield
        return
    host = machine.processor()
    host, flags = replace(host, features=host.features | set(AMX)), machine.iree_flags()
    named = [flag.replace("=host", f"={host.name}") for flag in flags]
    named.append("--iree-llvmcpu-target-cpu-features=" + ",".join(f"+{n}" for n in host.features))
    has = features.host_flags() | {name.replace("-", "_") for name in AMX}
    monkeypatch.setattr(machine, "processor", lambda cpu="host": host)
    monkeypatch.setattr(features, "host_flags", lambda: has)
    monkeypatch.setattr(cpu, "TARGET", replace(cpu.TARGET, iree_flags=named))
    monkeypatch.setattr(Workers, "start_processes", lambda self: None)  # They would miss all this.
    products = ctypes.c_long.in_dll(emulator, "amx_products")
    products.value = 0
    emulator.amx_install()
    yield
    assert products.value


@pytest.mark.parametrize("name", batches.each(LAYERS, ["odd_words"]))
def test_bf16(name, amx):
    module, inputs = build(LAYERS[name])
    assert_matches(padc.compile(module, inputs)(*inputs), module, inputs)


@slow
@pytest.mark.parametrize("weight", [0.5, torch.nan])
def test_taps_in_the_padding_are_skipped_only_for_finite_weights(weight, amx):
    module, inputs = build(conv((1, 32, 15, 29), 32, 3, BF16, padding=7, dilation=7))
    module.layer.weight.data[5, 2, 0, 0] = weight
    y = padc.compile(module, inputs)(*inputs)
    batches.assert_near(y, module.double()(inputs[0].double()).detach())
    assert y[0, 5].isnan().all() == (weight != 0.5)


@slow
def test_a_sum_that_takes_several_tiles(amx, monkeypatch):
    def choose(kernel, machine, choose=tiling.choose):
        chosen = choose(kernel, machine)
        return replace(chosen, tile={**chosen.tile, "c": 16, "r0": 1})

    monkeypatch.setattr(tiling, "choose", choose)
    module, inputs = build(LAYERS["wide"])
    assert_matches(padc.compile(module, inputs)(*inputs), module, inputs)


def drawn(generator):
    """A convolution that is worth AMX, with ragged sizes of every kind."""
    rank, groups = generator.choice([1, 2, 2, 3]), generator.choice([1, 1, 2])
    taps, stride, dilation, padding = (
        [generator.choice(each) for _ in range(rank)]
        for each in ([1, 2, 3, 5], [1, 1, 2, 3], [1, 1, 2], [0, 1, 2])
    )
    spans = [(n - 1) * step + 1 for n, step in zip(taps, dilation)]
    sides = [n + generator.choice([0, 1, 6, 13, 40 // rank]) for n in spans]
    channels, features = generator.choice([2, 3, 8, 14, 34, 64, 130]), generator.randint(8, 70)
    x = torch.randn(generator.randint(1, 2), *sides, groups * channels).movedim(-1, 1)
    weight = torch.randn(groups * features, channels, *taps)
    convolve = getattr(torch, f"conv{rank}d")
    return batches.Program(
        lambda x, w: convolve(x, w, None, stride, padding, dilation, groups),
        [(x if generator.random() < 0.8 else x.contiguous()).to(BF16)],
        [(weight * weight[0].numel() ** -0.5).to(BF16)],
    )


@slow
@pytest.mark.parametrize("seed", [*range(10), 36])
def test_drawn_convolutions(seed, amx, monkeypatch):
    monkeypatch.setattr(Options, "many_threads", 16 * (seed % 2))
    generator = random.Random(seed)
    cases = [drawn(generator) for _ in range(12)]
    # Torch's own bf16 convolution crashes on some of these.
    for case, (y,) in zip(cases, batches.run(cases, "cpu")[1]):
        batches.assert_near(y, *case.eager(batches.widen))


def test_an_int8_layer(amx, tmp_path):
    then = test_int8.residual((1, 40, 7, 9), S8)
    layer = quantised_graphs.conv((1, 68, 7, 9), 40, [3, 3], S8, then=then, pads=[1] * 4)
    test_int8.check({"residual": layer}, tmp_path)


@slow
def test_all_int8_layers(amx, tmp_path):
    test_int8.check(test_int8.ALL, tmp_path)


@slow
def test_a_library(amx, emulator, tmp_path, monkeypatch):
    module, inputs = build(LAYERS["wide"])
    expected = padc.compile(module, inputs)(*inputs)
    if emulator:
        with pytest.raises(AssertionError, match="this processor lacks amx-tile"):
            Driven(HOST, module, inputs, tmp_path)([inputs])
        monkeypatch.setattr(Probe, "has", lambda self, feature: True)
    library = Driven(HOST, module, inputs, tmp_path)
    if emulator:
        monkeypatch.setenv("LD_PRELOAD", emulator._name)
    # The library's own threads block the signal that the emulator needs.
    assert torch.equal(library([inputs], threads=1 if emulator else 2)[0][0], expected)


@slow
def test_a_layer_of_open_sizes(amx):
    weight = (torch.randn(48, 64, 3, 3) / 24).to(BF16)

    def make(*sides):
        x = channels_last(torch.randn(2, 64, *sides).to(BF16))
        return batches.Program(partial(torch.conv2d, padding=1), [x], [weight])

    calls = [(1, 1), (3, 13), (2, 14), (9, 29), (12, 57)]
    assert check_open(make, [{2: "h", 3: "w"}], (10, 28), calls) == ["conv"]


@pytest.mark.parametrize("names", [["odd_head"], pytest.param(ATTENTIONS, marks=slow)])
def test_attentions(names, amx):
    cases = test_attention.made(test_attention.CASES | test_attention.COPIED, *names)
    for case in cases.values():
        case.inputs = [x.to(BF16) if x.is_floating_point() else x for x in case.inputs]
    assert batches.check(cases, "cpu").count("attention") == len(cases)


@slow
def test_an_attention_of_open_sizes(amx):
    def make(queries, keys):
        return test_attention.program(sdpa, factors(queries, keys, 24, dtype=BF16))

    calls = [(1, 1), (17, 5), (50, 96), (64, 97), (65, 7), (200, 500)]
    axes = [{2: "m"}, {2: "n"}, {2: "n"}]
    assert check_open(make, axes, (60, 70), calls).count("attention") == 1
