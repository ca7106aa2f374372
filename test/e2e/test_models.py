"""Whole models, and programs that other compilers have got wrong, against eager torch."""

import runpy
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import padc
from padc.benchmarks.cases import CASES
from padc.benchmarks.workloads import MODELS, build

EXAMPLES = Path(__file__).parents[2] / "examples"


def close(actual: Any, expected: Any) -> None:
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-4, equal_nan=True)


def count(model: padc.Model, prefix: str) -> int:
    return sum(kernel.by == "padc" and kernel.name.startswith(prefix) for kernel in model.kernels)


@pytest.mark.slow
def test_pretrained_resnet50() -> None:
    model, inputs = runpy.run_path(str(EXAMPLES / "resnet50.py"))["build"]()
    f = padc.compile(model, inputs)
    with torch.no_grad():
        close(f(*inputs)["logits"], model(*inputs).logits)
    convolutions = sum(isinstance(layer, nn.Conv2d) for layer in model.modules())
    assert count(f, "padc_conv") == convolutions == 53


def check_network(model: nn.Module, x: torch.Tensor) -> None:
    """The first result is torch's and of order one, and every convolution is a kernel of padc's.

    The reference is in f64, since torch's own f32 misses the tolerance on Whisper.
    """
    f = padc.compile(model.eval(), [x])
    with torch.no_grad():
        expected = tree_leaves(model.double()(x.double()))[0].float()
    close(tree_leaves(f(x))[0], expected)
    assert expected.std() > 0.05
    layers = [layer for layer in model.modules() if isinstance(layer, nn.modules.conv._ConvNd)]
    assert count(f, "padc_conv") == len(layers)


def with_statistics(model: nn.Module, x: torch.Tensor) -> nn.Module:
    """Fit the batch norms to `x`. Random weights would otherwise shrink it to nothing."""
    torch.optim.swa_utils.update_bn([x], model)
    return model


@pytest.mark.slow
def test_the_pretrained_encoder_of_whisper() -> None:
    from transformers import WhisperFeatureExtractor, WhisperModel

    seconds = torch.arange(5 * 16000) / 16000
    sweep = torch.sin(2 * torch.pi * 300 * seconds**2).numpy()
    features = WhisperFeatureExtractor()(sweep, sampling_rate=16000, return_tensors="pt")
    encoder = WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    check_network(encoder, features.input_features)


@pytest.mark.slow
def test_the_pretrained_positional_convolution_of_wav2vec2() -> None:
    """It has 16 groups and 128 taps, and its weight is normalised as it runs."""
    from transformers import Wav2Vec2Model

    model = Wav2Vec2Model.from_pretrained("facebook/wav2vec2-base-960h")
    torch.manual_seed(0)
    check_network(model.encoder.pos_conv_embed, torch.randn(1, 149, 768))


@pytest.mark.slow
def test_mobilenet_v2() -> None:
    from transformers import MobileNetV2Config, MobileNetV2Model

    torch.manual_seed(0)
    model, x = MobileNetV2Model(MobileNetV2Config()), torch.randn(2, 3, 224, 224)
    check_network(with_statistics(model, x), x)


@pytest.mark.slow
def test_convnext_tiny() -> None:
    from transformers import ConvNextConfig, ConvNextModel

    torch.manual_seed(0)
    model = ConvNextModel(ConvNextConfig(layer_scale_init_value=0.5))
    check_network(model, torch.randn(1, 3, 224, 224).to(memory_format=torch.channels_last))


class UNet(nn.Module):
    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()

        def block(inputs: int) -> nn.Module:
            convolution = nn.Conv2d(inputs, width, 3, padding=1, padding_mode="reflect")
            return nn.Sequential(convolution, nn.BatchNorm2d(width), nn.ReLU())

        self.down, self.inner = block(inputs), None
        if depth:
            up = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
            self.inner = nn.Sequential(nn.MaxPool2d(2), UNet(width, 2 * width, depth - 1), up)
            self.join = block(2 * width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.down(x)
        return self.join(torch.cat([x, self.inner(x)], dim=1)) if self.inner else x


def test_a_u_net() -> None:
    torch.manual_seed(0)
    x = torch.randn(2, 3, 36, 28)
    check_network(with_statistics(UNet(3, 8, depth=2), x), x)


def test_nsnet2_carries_its_state_from_frame_to_frame() -> None:
    model, (frame, *state) = build(MODELS["nsnet2_frame"], "cpu")
    f = padc.compile(model, [frame, *state])
    frames = torch.randn(1, 12, 161)
    with torch.no_grad():
        expected = model(frames, *state)
    gains = []
    for frame in frames.split(1, dim=1):
        gain, *state = f(frame, *state)
        gains.append(gain)
    close((torch.cat(gains, dim=1), *state), expected)
    assert count(f, "padc_matmul") == 8  # four linear layers, and two products in each GRU


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CASES)
def test_case(name: str) -> None:
    model, inputs = CASES[name]()
    ours, theirs = [x.clone() for x in inputs], [x.clone() for x in inputs]
    with torch.no_grad():
        close(padc.compile(model, inputs)(*ours), model(*theirs))
    close(ours, theirs)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.slow
def test_a_block_of_a_vae(layout) -> None:
    torch.manual_seed(0)
    norm = nn.GroupNorm(8, 32)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    layers = nn.Conv2d(4, 32, 3, padding=1), norm, nn.SiLU(), nn.Conv2d(32, 3, 3, padding=1)
    model, x = nn.Sequential(*layers).eval(), torch.randn(2, 4, 96, 80).to(memory_format=layout)
    with torch.no_grad():
        close(padc.compile(model, [x])(x), model(x))
    assert count(padc.compile(model.half(), [x.half()], "cuda"), "padc_conv") == 2
