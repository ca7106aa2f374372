"""Cases that padc compiles with open sizes for one example, and then runs at another size."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import padc
from padc.benchmarks import workloads
from padc.benchmarks.zoo import ZOO
from padc.options import OpenAxis

# By the name that a case ends in, its elements over the example's.
SCALES = {"quarter": 0.25, "same": 1.0, "4x": 4.0}

BATCH = (0,)
# Where the open axes are not all those after the channels. Torch's export fixes the length or the
# image of a model whose code calls `int` on it, so there only the batch is open.
ZOO_AXES = {
    "mobilenet_v2": BATCH,
    "encodec_encoder": BATCH,
    "whisper_tiny_encoder": BATCH,
    "wan_video_decoder": (3, 4),
    "hifigan": (1,),
    "wav2vec2_base": (1,),
}


@dataclass(frozen=True)
class Resized:
    """A case whose inputs have `scale` times the elements of those that `example` gives."""

    example: Callable[[str], Any]
    axes: tuple[int, ...] | None
    scale: float

    def __call__(self, device: str) -> tuple[torch.nn.Module, list[torch.Tensor]]:
        module, inputs = self.example(device)
        image, *residuals = inputs
        image = self.resized(image)
        return module, [image, *(drawn_like(x, module(image).shape) for x in residuals)]

    def resized(self, x: torch.Tensor) -> torch.Tensor:
        axes, shape = open_axes(x, self.axes), list(x.shape)
        for axis in axes:
            shape[axis] = round(shape[axis] * self.scale ** (1 / len(axes)))
        return drawn_like(x, shape)

    def compile(self, threads: int) -> padc.Model:
        return compile_open(self.example, self.axes, threads)


def drawn_like(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return torch.empty_permuted(shape, x.dim_order(), dtype=x.dtype).normal_()


def open_axes(x: torch.Tensor, axes: Sequence[int] | None) -> Sequence[int]:
    return axes or range(2, x.ndim)


@functools.lru_cache(1)  # The sizes of one example follow one another.
def compile_open(
    example: Callable[[str], Any], axes: tuple[int, ...] | None, threads: int
) -> padc.Model:
    module, inputs = workloads.build(example, "cpu")
    sizes = dynamic_shapes(inputs, axes)
    return padc.compile(module, inputs, threads=threads, dynamic_shapes=sizes)


def dynamic_shapes(
    inputs: Sequence[torch.Tensor], axes: Sequence[int] | None
) -> dict[int, dict[int, OpenAxis]]:
    return {n: dict.fromkeys(open_axes(x, axes), OpenAxis()) for n, x in enumerate(inputs)}


def at_each_size(examples: dict[str, Any]) -> dict[str, Resized]:
    """On cpu the batch is 1, which has no quarter."""
    return {
        f"{name}_{suffix}": Resized(example, ZOO_AXES.get(name), scale)
        for name, example in examples.items()
        for suffix, scale in SCALES.items()
        if scale >= 1 or ZOO_AXES.get(name) != BATCH
    }


OPEN_CONVS = at_each_size(workloads.CONVS)
OPEN_ZOO = at_each_size({name: case for name, case in ZOO.items() if "batch_1" not in name})
