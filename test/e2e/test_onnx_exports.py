"""Small networks from `transformers`, as torch's two exporters write them, against ONNX Runtime."""

import pytest
import torch
from batches import TARGETS
from onnx_graphs import assert_matches, compile_vouched

from padc.benchmarks.zoo import First, hf, settle

LAYER = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}


def image(batch, step):
    return torch.randn(batch, 3, 32 + 16 * step, 32)


def wave(batch, step):
    return torch.randn(batch, 1, 200 + 37 * step)


def tokens(batch, step):
    return torch.randint(0, 100, (batch, 7 + 3 * step))


# Each network, what makes its input, and the axes of that which may be left open.
NETWORKS = {
    "regnet": (
        hf("RegNetModel", "RegNetConfig", embedding_size=8, groups_width=4, **STAGES),
        image,
        [0, 2],
    ),
    "convnext": (hf("ConvNextModel", "ConvNextConfig", num_stages=2, **STAGES), image, [0, 2]),
    "segformer": (
        hf(
            "SegformerForSemanticSegmentation",
            "SegformerConfig",
            num_encoder_blocks=2,
            num_attention_heads=[1, 2],
            decoder_hidden_size=16,
            sr_ratios=[2, 1],
            **STAGES,
        ),
        image,
        [0, 2],
    ),
    "swin": (
        hf(
            "SwinModel",
            "SwinConfig",
            image_size=32,
            embed_dim=8,
            depths=[2],
            num_heads=[2],
            window_size=4,
        ),
        image,
        [0],
    ),
    "encodec": (
        hf(
            "EncodecModel",
            "EncodecConfig",
            "encoder",
            num_filters=4,
            upsampling_ratios=[4, 2],
            hidden_size=8,
        ),
        wave,
        [0],
    ),
    "wav2vec2": (
        hf(
            "Wav2Vec2Model",
            "Wav2Vec2Config",
            conv_dim=[16, 16],
            conv_stride=[5, 2],
            conv_kernel=[10, 3],
            num_conv_pos_embeddings=8,
            **LAYER,
        ),
        lambda *sizes: wave(*sizes)[:, 0],
        [0, 1],
    ),
    "bert": (hf("BertModel", "BertConfig", vocab_size=100, **LAYER), tokens, [0, 1]),
    "llama": (
        hf("LlamaModel", "LlamaConfig", vocab_size=100, use_cache=False, **LAYER),
        tokens,
        [0, 1],
    ),
}
EXPORTS = [(name, dynamo) for name in NETWORKS for dynamo in (False, True)]
EXPORTS.remove(("encodec", True))  # `torch.export` refuses its padding.
EXPORTS.remove(("llama", False))  # The older exporter lacks one of its ops.


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("name", "dynamo"), EXPORTS)
def test_export(name, dynamo, target, tmp_path):
    """With its sizes fixed by an example, and then open."""
    network, make_input, open_axes = NETWORKS[name]
    torch.manual_seed(0)
    x, path = make_input(2, 0), tmp_path / "model.onnx"
    if dynamo:
        opset = 22 if name == "llama" else 23  # ONNX Runtime refuses its RotaryEmbedding.
        sizes = ((dict.fromkeys(open_axes, torch.export.Dim.AUTO),),)
        options = {"dynamic_shapes": sizes, "opset_version": opset, "verbose": False}
    else:
        options = {"dynamic_axes": {"x": open_axes}, "opset_version": 17}
    with torch.no_grad():
        module = settle(First(network()), x)
        torch.onnx.export(module, (x,), path, input_names=["x"], dynamo=dynamo, **options)
    assert_matches(compile_vouched(path, [x.numpy()], target), path, [x.numpy()])
    compiled = compile_vouched(path, target=target)
    for batch in (1, 3):
        other = make_input(batch, len(open_axes) - 1)
        assert_matches(compiled, path, [other.numpy()])
