"""Open sizes on cuda: one compile, then calls at other sizes from tensors on the GPU."""

import copy

import pytest
import torch
from batches import assert_near, kinds, widen
from layers import BF16, F32, LAYERS, Call, build, channels_last, conv, linear
from test_open_sizes import Block
from torch import nn
from torch.export import Dim
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import padc
from padc.benchmarks import workloads
from padc.benchmarks.open_sizes import dynamic_shapes
from padc.benchmarks.reference import ModelReference
from padc.benchmarks.zoo import ZOO
from padc.driver.build import Build
from padc.options import Options
from padc.passes.support.kernel import kernels
from padc.passes.support.tiling import Tiling
from padc.runtime.plan import Plan

IMAGES = [(2, 40, 48), (1, 1, 1), (1, 15, 17), (3, 129, 63), (1, 7, 300), (2, 40, 48)]
ROWS = [(4, 300), (1, 1), (2, 63), (1, 129), (3, 1025), (4, 300)]


def function(body, *shape, dtype=torch.float16):
    return lambda: (Call(body), [torch.randn(shape).to(dtype)])


def on_images(make, channels):
    return lambda: (make().half(), [channels_last(torch.randn(2, channels, 40, 48).half())])


def self_attention(x):
    q, k, v = x.unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def upsampling():
    return nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(64, 64, 3, padding=1))


ON_IMAGES = {
    "resident": LAYERS["plain_3x3"],
    "residual": conv((2, 192, 40, 48), 256, 3, BF16, padding=1, residual=True),
    "stem": conv((2, 3, 40, 48), 64, 7, stride=2, padding=3),
    "replicate": conv((2, 64, 40, 48), 72, 3, padding=1, padding_mode="replicate"),
    "depthwise": conv((2, 96, 40, 48), 96, 7, padding=3, groups=96),
    "dilated": conv((2, 256, 40, 48), 128, 3, padding=18, dilation=18),
    "dilated_planes": conv((2, 64, 40, 48), 64, 3, padding=18, dilation=18, last=False),
    "odd_channels": conv((2, 64, 40, 48), 255, 1),
    "channels_first": conv((2, 32, 40, 48), 48, 3, padding=1, last=False),
    "f32": conv((2, 16, 40, 48), 24, 3, F32, padding=1),
    "transposed": on_images(lambda: nn.ConvTranspose2d(64, 64, 4, 2, 1), 64),
    "upsampling": on_images(upsampling, 64),
    "group_norm": on_images(lambda: nn.GroupNorm(4, 128), 128),
    "planar_norm": function(lambda x: F.group_norm(x, 2), 2, 64, 40, 48),
    "resize": on_images(lambda: nn.Upsample((57, 31), mode="bilinear"), 64),
    "pooling": on_images(lambda: nn.MaxPool2d(3, 2, 1), 64),
    "mean": on_images(lambda: nn.AdaptiveAvgPool2d(1), 96),
}
ON_ROWS = {
    "linear": linear((4, 300), 384, 1536, BF16),
    "layer_norm": function(lambda x: F.layer_norm(x, [384]), 4, 300, 384),
    "attention": function(self_attention, 4, 300, 384),
    "softmax_of_columns": function(lambda x: x.softmax(1), 4, 300, 96),
    "totals": function(lambda x: (x.square().sum(), x.amax((0, 1))), 4, 300, 96, dtype=F32),
    "small": function(lambda x: (x.mean(1), x[:, :1] + 1), 4, 300, 2, dtype=F32),
}
CASES = {name: (make, (0, 2, 3), IMAGES) for name, make in ON_IMAGES.items()}
# Its frames are static, so the taps that meet only their padding are skipped.
CASES["video"] = conv((1, 64, 2, 60, 104), 64, 3, padding=(2, 1, 1)), (3, 4), [(1, 1), (61, 97)]
CASES |= {name: (make, (0, 1), ROWS) for name, make in ON_ROWS.items()}


def compile_open(module, inputs, axes):
    sizes = {number: dict.fromkeys(axes, Dim.DYNAMIC) for number in range(len(inputs))}
    return padc.compile(module.eval(), inputs, "cuda", dynamic_shapes=sizes)


def resized(x, axes, sizes):
    shape = [dict(zip(axes, sizes)).get(axis, size) for axis, size in enumerate(x.shape)]
    return torch.empty_permuted(shape, x.dim_order(), dtype=x.dtype, device="cuda").normal_()


@pytest.mark.parametrize("name, kind", [("attention", "attention"), ("planar_norm", "reduce")])
def test_a_call_is_planned_without_iree_s_runtime(name, kind):
    make, axes, _ = CASES[name]
    model = compile_open(*make(), axes)
    assert kind in kinds(model)
    assert Plan.of(model._module.lookup_function("main"))


def test_an_open_image_is_transposed_once_for_a_strided_convolution():
    module, inputs = conv((16, 384, 3000), 384, 3, stride=2, padding=1, last=False)()
    assert kinds(compile_open(module, inputs, (0,))) == ["map", "conv"]


def test_a_residual_with_sizes_of_its_own_is_read_as_it_lies():
    module, inputs = build(conv((2, 64, 41, 49), 64, 3, stride=2, padding=1, residual=True))
    model = padc.compile(module, inputs, "cuda", dynamic_shapes=dynamic_shapes(inputs, None))
    assert kinds(model) == ["conv"]


def test_a_tile_suits_smaller_images_than_the_example():
    """One of 8x8 pixels would be three quarters empty at half the height and width."""
    module, inputs = conv((64, 512, 7, 7), 512, 3, padding=1)()
    options = Options(target="cuda", dynamic_shapes=dynamic_shapes(inputs, (2, 3)))
    chosen = Build(module, inputs, options).lower("choose-tiles").module
    (tiling,) = map(Tiling.read, kernels(chosen.operation, bufferized=False))
    assert tiling.size("p1") * tiling.size("p2") <= 32


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_values_at_other_sizes(name):
    make, axes, calls = CASES[name]
    module, example = make()
    model, exact = compile_open(module, example, axes), copy.deepcopy(module).double().cuda()
    for sizes in calls:
        inputs = [resized(x, axes, sizes) for x in example]
        expected = tree_leaves(exact(*map(widen, inputs)))
        for _ in range(3):  # The later ones replay a graph.
            for ours, theirs in zip(tree_leaves(model(*inputs)), expected, strict=True):
                assert_near(ours, theirs, msg=f"at {sizes}: {{}}".format)
                ours.fill_(torch.nan)


@pytest.mark.gpu
@torch.no_grad()
def test_a_saved_model_stays_on_the_stream_and_checks_its_sizes(tmp_path):
    block = Block()
    compile_open(block, [torch.randn(2, 8, 20, 24)], (0, 2, 3)).save(tmp_path / "block.vmfb")
    model, x = padc.load(tmp_path / "block.vmfb"), torch.zeros(3, 8, 19, 50, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        model(x.normal_())  # Loading a kernel waits for the GPU.
        torch.cuda._sleep(10**9)
        results = model(x.normal_())
        assert not torch.cuda.current_stream().query()
        for ours, theirs in zip(results, block.double()(x.double().cpu())):
            assert_near(ours.cpu(), theirs)
    with pytest.raises(padc.Error, match="for a reflect pad of 1, but 1 < 2"):
        model(x[:, :, :1])


@pytest.mark.gpu
@torch.no_grad()
def test_torch_compile_compiles_once(monkeypatch):
    block, models = Block().cuda().eval(), []
    initialise = padc.Model.__init__
    monkeypatch.setattr(padc.Model, "__init__", lambda *x, **y: models.append(initialise(*x, **y)))
    compiled = torch.compile(block, backend="padc", dynamic=True)
    for shape in [(2, 8, 20, 24), (3, 8, 19, 50), (5, 8, 64, 9)]:
        x = torch.randn(shape, device="cuda")
        for ours, theirs in zip(compiled(x), copy.deepcopy(block).double()(x.double())):
            assert_near(ours, theirs)
    assert len(models) == 1


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_the_flux_decoder_at_any_image_size():
    pytest.importorskip("diffusers")
    decoder, [latents] = workloads.build(ZOO["flux_vae_decoder"], "cuda")
    model = compile_open(decoder, [latents], (2, 3))
    for sides in [(128, 128), (1, 1), (45, 80), (33, 7)]:
        x = resized(latents, (2, 3), sides)
        ModelReference(decoder, [x]).require_match(model(x))
