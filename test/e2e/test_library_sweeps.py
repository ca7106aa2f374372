"""Each kind of kernel through a library, against torch in f64. Only these run much NEON code."""

import libraries
import pytest
import torch
from batches import Program
from layers import LAYERS, build, channels_last
from libraries import ARM, HOST, arm
from test_properties import BATCH, drawn
from torch import nn
from torch.nn import functional as F

import padc

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Using padding='same'")]

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
# The baseline without f16 arithmetic, a common server, and one that also has SVE and bf16.
PROCESSORS = [HOST, arm("cortex-a72"), ARM, arm("neoverse-v1", "max")]


def program(module, inputs):
    weights = dict(module.named_parameters())

    def call(*operands):
        given = dict(zip(weights, operands[len(inputs) :]))
        return torch.func.functional_call(module, given, operands[: len(inputs)])

    return Program(call, inputs, [weight.detach() for weight in weights.values()])


@pytest.mark.parametrize("part", range(4))
def test_layers(part, tmp_path):
    names = list(LAYERS)[part::4]
    libraries.check(ARM, {name: program(*build(LAYERS[name])) for name in names}, tmp_path)


@pytest.mark.parametrize("seed", range(3000, 3020))
def test_drawn_convolutions_and_pads(seed, tmp_path):
    machine = PROCESSORS[seed % len(PROCESSORS)]
    libraries.check(machine, {case: case.program() for case in drawn(seed, BATCH)}, tmp_path)


def test_winograd(tmp_path):
    layer = nn.Conv2d(128, 128, 3, padding=1)
    module, inputs = layer.eval(), [channels_last(torch.randn(1, 128, 30, 27))]
    libraries.check(ARM, {"3x3": program(module, inputs)}, tmp_path)
    padc.compile(module, inputs, cpu=ARM.cpu, dump_to=tmp_path)
    assert "winograd" in next(tmp_path.glob("*choose-tiles*")).read_text()


POOLINGS_AND_NORMS = {
    "max": lambda x: F.max_pool2d(x, 3, 2, 1),
    "max_dilated": lambda x: F.max_pool2d(x, 2, 1, 1, dilation=2, ceil_mode=True),
    "average": lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "global": lambda x: F.adaptive_avg_pool2d(x, 1),
    "group_norm": lambda x: F.silu(F.group_norm(x, 4)),
    "instance_norm": F.instance_norm,
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-2:], eps=1e-5),
    "softmax": lambda x: x.softmax(1),
    "attention": lambda x: F.scaled_dot_product_attention(x / 2, x / 2, x / 2),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_poolings_and_norms(layout, dtype, tmp_path):
    torch.manual_seed(0)
    x = layout(torch.randn(2, 20, 43, 41).to(dtype))
    programs = {name: Program(function, [x]) for name, function in POOLINGS_AND_NORMS.items()}
    libraries.check(ARM, programs, tmp_path)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
def test_recurrences(kind, dtype, tmp_path):
    torch.manual_seed(0)
    programs = {}
    for steps, rows, units, both in (
        (1, 1, 33, False),
        (4, 1, 17, True),
        (7, 2, 400, False),
        (3, 37, 100, False),
    ):
        layer = kind(5, units, dtype=dtype, bidirectional=both)
        programs[steps, rows, units] = program(layer, [torch.randn(steps, rows, 5, dtype=dtype)])
    libraries.check(ARM, programs, tmp_path)
