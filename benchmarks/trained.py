"""The models of the zoo whose training step is timed."""

from collections.abc import Sequence

import torch
from torch import nn

from padc.benchmarks.networks import Case, Factory
from padc.benchmarks.zoo import ZOO

CLASSIFIERS = "resnet50", "mobilenet_v2", "efficientnet_b0", "regnet_y", "convnext_tiny"


def for_training(factory: Factory, cpu_batch: int, cuda_shape: Sequence[int] = ()) -> Factory:
    """The case in f32. Dropout is off, so that all runtimes compute the same."""

    def make(device: str) -> Case:
        module, (x,) = factory(device)
        shape = [cpu_batch, *x.shape[1:]] if device == "cpu" else cuda_shape or x.shape
        for layer in module.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = 0.0
        return module.float(), [torch.empty_permuted(shape, x.dim_order()).normal_()]

    return make


TRAINED: dict[str, Factory] = {
    **{name: for_training(ZOO[name], cpu_batch=4) for name in CLASSIFIERS},
    "flux_vae_decoder": for_training(ZOO["flux_vae_decoder"], 1, (4, 16, 32, 32)),
    "hifigan": for_training(ZOO["hifigan"], 1, (16, 200, 80)),
}
