"""Fine-tunes the pretrained ResNet-50 under padc and in eager torch, on the same batches.

    python examples/finetune.py --steps 20

The task is to tell the direction of noisy stripes. It needs the `transformers` package. On a GPU it
trains under bf16 autocast.
"""

import argparse
import copy
import math
import sys
import time
from statistics import median

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import ResNetForImageClassification

DIRECTIONS = 8
# The first steps check the forward and the gradients. After those, rounding errors flip ReLUs and
# the losses drift apart, as much as eager torch's own do between f32 and f64.
CHECKED_STEPS, TOLERANCE = 2, 0.02


def stripes(count: int, size: int) -> tuple[Tensor, Tensor]:
    labels = torch.randint(DIRECTIONS, (count,))
    angle = (labels * math.pi / DIRECTIONS).view(-1, 1, 1, 1)
    place = torch.arange(size) / 3
    waves = torch.sin(place * angle.cos() + place[:, None] * angle.sin())
    images = waves + torch.randn(count, 3, size, size) / 2
    return images.contiguous(memory_format=torch.channels_last), labels


class Trainer:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.optimiser = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
        self.seconds: list[float] = []

    def step(self, images: Tensor, labels: Tensor) -> float:
        start = time.perf_counter()
        self.optimiser.zero_grad()
        with torch.autocast(images.device.type, torch.bfloat16, enabled=images.is_cuda):
            logits = self.model(images).logits
        loss = F.cross_entropy(logits.float(), labels)
        loss.backward()
        self.optimiser.step()
        value = loss.item()  # This waits for the GPU.
        self.seconds.append(time.perf_counter() - start)
        return value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=20, help="2 or more")
    parser.add_argument("--batch", type=int, help="64 on a GPU, and else 8")
    parser.add_argument("--size", type=int, default=224, help="an image's height and width")
    options = parser.parse_args()
    batch = options.batch or (8 if options.device == "cpu" else 64)
    if min(options.steps, batch, options.size) < 2:
        parser.error("--steps, --batch and --size must be 2 or more")

    torch.manual_seed(0)
    model = ResNetForImageClassification.from_pretrained(
        "microsoft/resnet-50", num_labels=DIRECTIONS, ignore_mismatched_sizes=True
    )
    model = model.train().to(options.device, memory_format=torch.channels_last)
    trainers = {
        "padc": Trainer(torch.compile(copy.deepcopy(model), backend="padc")),
        "eager": Trainer(model),
    }
    losses = []
    for step in range(options.steps):
        images, labels = (x.to(options.device) for x in stripes(batch, options.size))
        ours, eager = (trainer.step(images, labels) for trainer in trainers.values())
        print(f"step {step:3}: padc's loss {ours:.4f}, eager's {eager:.4f}")
        losses.append((ours, eager))
    for name, trainer in trainers.items():
        first, *later = trainer.seconds
        print(f"{name}: {1e3 * median(later):.1f} ms for a step, and {first:.1f} s for the first")
    if not all(math.isclose(*pair, rel_tol=TOLERANCE) for pair in losses[:CHECKED_STEPS]):
        sys.exit("padc's loss is not eager torch's")


if __name__ == "__main__":
    main()
