"""The cuda target: what it compiles to, which needs no GPU, and each family of its tilings."""

import re
import shutil
import subprocess
from dataclasses import replace
from itertools import pairwise
from math import prod

import pytest
import torch
from batches import each, kinds
from layers import BF16, F16, F32, LAYERS, Call, assert_matches, build, call, channels_last, conv
from torch import nn
from torch.nn import functional as F

import padc
from padc.benchmarks.workloads import CONVS
from padc.passes.support.kernel import Name
from padc.passes.support.tiling import Tiling
from padc.targets import cuda
from padc.targets.cuda import tiling

TMA, GATHER = "cp.async.bulk.tensor", "cp.async.cg.shared.global"
WGMMA, MMA = "wgmma.mma_async", "mma.sync"


def ptx_of(module, inputs, folder):
    """The PTX of a model that is one kernel of padc's. ptxas, if it is there, must take it."""
    model = padc.compile(module, inputs, "cuda", dump_to=folder)
    assert [kernel.by for kernel in model.kernels] == ["padc"]
    (path,) = folder.glob("*.ptx")
    if shutil.which("ptxas"):
        command = ["ptxas", "-arch=sm_90a", path, "-o", folder / "kernel.cubin"]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert "Performance Loss" not in report  # it says so when it serialises wgmma
    return path.read_text()


def without_data(factory):
    """A workload at its size on the GPU, with inputs that are never touched."""
    with torch.device("meta"):
        module, inputs = factory("cuda")
    module = module.to_empty(device="cpu").eval()
    module.conv.reset_parameters()
    return module, [torch.empty_like(x, device="cpu") for x in inputs]


@pytest.mark.parametrize(
    ("name", "present", "absent"),
    [
        ("ck_grouped", [TMA, WGMMA, "griddepcontrol.wait", "setmaxnreg", "st.global.v4"], [GATHER]),
        pytest.param(
            "vae_512_256", [TMA, WGMMA, "cvt.rn.bf16x2.f32"], [GATHER], marks=pytest.mark.slow
        ),
        pytest.param("aspp_dilated", [TMA, WGMMA], [GATHER], marks=pytest.mark.slow),
        ("reflect", [TMA, GATHER, WGMMA], []),
        ("resnet_stem", [MMA], [WGMMA]),
        pytest.param("resnext_g32", [TMA, MMA], [WGMMA, GATHER], marks=pytest.mark.slow),
        ("depthwise_3x3", [TMA, "fma.rn.f32"], [WGMMA, MMA, GATHER]),
    ],
)
def test_instructions(name, present, absent, tmp_path):
    ptx = ptx_of(*without_data(CONVS[name]), tmp_path)
    assert [text for text in present + absent if text in ptx] == present
    assert ".version 8.3\n" in ptx
    assert ".extern .shared .align 1024" in ptx
    if TMA in present and WGMMA not in present:
        assert_fenced_before_release(ptx)


def assert_fenced_before_release(ptx):
    """A proxy fence follows the reads of a slot, before the arrival that lets TMA write to it."""
    steps = re.findall(r"ld\.shared|ldmatrix|fence\.proxy\.async|mbarrier\.arrive\.shared", ptx)
    before_arrivals = {first for first, then in pairwise(steps) if then.startswith("mbarrier")}
    assert "fence.proxy.async" in before_arrivals
    assert not before_arrivals & {"ld.shared", "ldmatrix"}


@pytest.mark.parametrize(("inner", "is_refilled"), [(256, False), (288, True)])
def test_a_slot_is_fenced_only_if_tma_fills_it_again(inner, is_refilled, monkeypatch, tmp_path):
    """Rings of eight slots, and one tile of eight or nine products."""
    choice = Tiling({"p0": 8, "k": 32, "c": 32}, "k", workers=1, depth={"image": 8, "filter": 8})
    choice = replace(choice, in_place=[Name.EPILOGUE_INPUT, Name.OUTPUT], accumulator="registers")
    monkeypatch.setattr(cuda, "TARGET", replace(cuda.TARGET, choose_tiling=lambda _: choice))
    ptx = ptx_of(*build(call(torch.mm, (8, inner), (inner, 32))), tmp_path)
    assert TMA in ptx
    assert (ptx.count("fence.proxy.async") > 1) == is_refilled  # One follows the set-up.


@pytest.mark.parametrize(
    "name",
    each(
        ["audio", "odd_channels", "f64", "linear_one_row", "pad_reflect"], ["audio", "odd_channels"]
    ),
)
def test_a_shape_off_the_fast_path_compiles(name, tmp_path):
    assert "st.global" in ptx_of(*build(LAYERS[name]), tmp_path)


@pytest.mark.parametrize("name", ["patches", "patches_first"])
def test_a_row_of_a_patch_is_copied_in_chunks(name, tmp_path):
    ptx = ptx_of(*build(LAYERS[name]), tmp_path)
    assert TMA in ptx or GATHER in ptx
    assert "tanh.approx" in ptx  # for its SiLU
    assert "st.shared.v4" not in ptx  # as a copy through registers would need


def with_weights_as_inputs(shape=(6, 64, 15, 17), features=136):
    """As `torch.compile` has them, with a residual."""

    def layer(x, w, b, z):
        return F.conv2d(x, w, b, padding=1).relu() + z

    torch.manual_seed(0)
    x, z = torch.randn(shape), torch.randn(shape[0], features, *shape[2:])
    w, b = torch.randn(features, shape[1], 3, 3) / 24, torch.randn(features)
    return Call(layer), [(channels_last(t) if t.ndim > 1 else t).half() for t in (x, w, b, z)]


def test_results_are_stored_in_vectors_even_if_the_filter_is_an_input(tmp_path):
    ptx = ptx_of(*with_weights_as_inputs(features=128), tmp_path)
    assert WGMMA in ptx
    assert "st.global.v4" in ptx


@pytest.mark.gpu
@pytest.mark.parametrize("features", [32, 50, 136, 512])
def test_a_filter_that_is_an_input(features):
    module, inputs = with_weights_as_inputs(features=features)
    model = padc.compile(module, inputs, "cuda")
    assert_matches(model(*(x.cuda() for x in inputs)), module, inputs)


STRIDED_AUDIO = conv((3, 80, 1001), 320, 4, stride=2, padding=1, last=False)


def test_an_image_is_transposed_once_if_each_copy_would_do_it():
    for target, expected in (("cuda", ["map", "conv"]), ("cpu", ["conv"])):
        assert kinds(padc.compile(*build(STRIDED_AUDIO), target)) == expected


@pytest.mark.gpu
def test_an_image_that_is_transposed_first():
    module, (x,) = build(STRIDED_AUDIO)
    assert_matches(padc.compile(module, [x], "cuda")(x.cuda()), module, [x])


def test_a_run_that_may_start_at_an_odd_element_is_loaded_in_words(tmp_path):
    assert "shf.r" in ptx_of(*build(LAYERS["pad_odd_16_bits"]), tmp_path)


def test_an_activation_of_a_product_with_no_bias_leaves_wgmma_asynchronous(tmp_path):
    layer = nn.Sequential(nn.Linear(1024, 512, bias=False), nn.GELU()).half()
    assert WGMMA in ptx_of(layer, [torch.empty(8000, 1024).half()], tmp_path)


def test_a_maximum_keeps_nan(tmp_path):
    assert "max.NaN" in ptx_of(*build(LAYERS["max_pool"]), tmp_path)


@pytest.mark.parametrize("allowed", [False, True])
def test_f32_takes_the_tensor_cores_only_if_torch_allows_tf32(allowed, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
    assert ("tf32" in ptx_of(*build(LAYERS["f32_deep"]), tmp_path)) == allowed


class Fp8(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.register_buffer("weight", torch.randn(96, channels, 3, 3).to(torch.float8_e4m3fn))

    def forward(self, x, dtype=torch.float16):
        return F.conv2d(x.to(dtype), self.weight.to(dtype), padding=1) / x.shape[1] ** 0.5 / 3


def fp8_case():
    torch.manual_seed(0)
    return Fp8(1024), [channels_last(torch.randn(2, 1024, 11, 16)).to(torch.float8_e4m3fn)]


def test_fp8_takes_the_tensor_cores(tmp_path):
    assert "f32.e4m3.e4m3" in ptx_of(*fp8_case(), tmp_path)


@pytest.mark.gpu
def test_a_long_fp8_sum_keeps_its_precision():
    module, (x,) = fp8_case()
    actual = padc.compile(module, [x], "cuda")(x.cuda()).cpu().double()
    torch.testing.assert_close(actual, module(x, torch.float64), rtol=4e-3, atol=4e-3)


@pytest.mark.gpu
def test_an_op_that_is_left_to_iree_keeps_nan():
    x = torch.tensor([1.0, float("nan"), -2.0, 7.0])
    model = padc.compile(Call(lambda x: F.hardtanh(x).amax(0, keepdim=True) + x), [x], "cuda")
    assert model(x.cuda()).isnan().all()


ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_by_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "elu": F.elu,
    **{name: getattr(torch, name) for name in ("sigmoid", "tanh", "erf", "sin", "cos", "expm1")},
}


def every_number(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


@pytest.mark.parametrize("name", ["gelu", "gelu_by_tanh", "silu"])
def test_a_16_bit_activation_takes_the_hardwares_tanh(name, tmp_path):
    ptx = ptx_of(Call(ACTIVATIONS[name]), [every_number(F16)], tmp_path)
    assert "tanh.approx" in ptx
    assert "ex2" not in ptx


def test_an_activation_that_stays_in_f32_is_exact(tmp_path):
    magnified = Call(lambda x: ((F.gelu(x.float()) - x) * 1000).half())
    assert "tanh.approx" not in ptx_of(magnified, [every_number(F16)], tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F16, BF16])
def test_activations_at_every_number(dtype):
    """Each is within one step of the type. A gated one may also be off by 5e-5."""
    x, limits = every_number(dtype), torch.finfo(dtype)
    x = torch.where(x.isinf(), 0, x)
    model = padc.compile(Call(lambda x: [f(x) for f in ACTIVATIONS.values()]), [x], "cuda")
    for (name, function), y in zip(ACTIVATIONS.items(), model(x.cuda())):
        atol = 5e-5 if name in ("gelu", "gelu_by_tanh", "silu") else limits.smallest_normal
        expected = function(x.double()).to(dtype)
        torch.testing.assert_close(y.cpu(), expected, rtol=limits.eps, atol=atol, equal_nan=True)


def family(choice):
    whole_taps = any(loop[0] == "r" for loop in choice.tile)
    pixels = prod(size for loop, size in choice.tile.items() if loop[0] == "p")
    overlaps = choice.product == "wgmma" and pixels % 128 > 0
    many_sums = pixels * choice.size("k") > 128 * 256
    return choice.product, bool(choice.halo), whole_taps, choice.resident, overlaps, many_sums


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layer",
    [
        conv((40, 72, 30, 32), 128, 3, padding=1, residual=True),
        conv((24, 128, 31, 33), 256, 3, BF16, padding=1, stride=2, groups=2, residual=True),
        conv((3, 64, 25, 27), 160, 3, padding=2, dilation=2),
        conv((20, 32, 32, 40), 64, 3, BF16, padding=1, padding_mode="reflect", residual=True),
        conv((30, 64, 29, 28), 64, 3, padding=1, groups=8, residual=True),
        conv((12, 40, 45, 47), 40, 5, F32, padding=2, groups=40),
    ],
    ids=["dense", "strided", "wide", "reflect", "small_groups", "depthwise"],
)
def test_every_family_of_tilings(layer, monkeypatch):
    """The best of each family, on few workers so that every ring goes round many times."""
    module, inputs = build(layer)
    families = {}

    def next_family(kernel):
        if not families:
            for _, choice in sorted(tiling.scored(kernel), key=lambda pair: -pair[0]):
                families[family(choice)] = replace(choice, workers=6)
        return families.popitem()[1]

    monkeypatch.setattr(cuda, "TARGET", replace(cuda.TARGET, choose_tiling=next_family))
    while True:
        model = padc.compile(module, inputs, "cuda")
        assert_matches(model(*(x.cuda() for x in inputs)), module, inputs)
        if not families:
            break
