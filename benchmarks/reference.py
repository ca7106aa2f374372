"""The right answer to a case, kept on the case's device, where comparing large results is quick."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from padc.errors import Error
from padc.support.check import TOLERANCES

CHUNK = 1 << 26  # elements compared at once, which bounds the temporaries
EAGER_ERRORS = 5  # how many times eager torch's own error a whole model may have
LARGE_IMAGE = 1 << 16  # in pixels
IM2COL_ELEMENTS = 1 << 30


class Reference:
    """What torch computes, in f32 where the case is in a narrower type."""

    def __init__(self, module: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> None:
        self.module, self.inputs = module, inputs
        self.dtype = computing_type(module, inputs)
        self.outputs = results_in(torch.promote_types(self.dtype, torch.float32), module, inputs)

    @cached_property
    def exact(self) -> list[torch.Tensor]:
        return results_in(torch.float64, self.module, self.inputs)

    def require_match(self, outputs: object) -> None:
        """Raise unless `outputs`, a nest of tensors or arrays, are right."""
        actual = tree_leaves(outputs)
        if len(actual) != len(self.outputs):
            raise Error(f"gives {len(actual)} result(s), but torch gives {len(self.outputs)}")
        for number, (mine, right) in enumerate(zip(map(torch.as_tensor, actual), self.outputs)):
            if mine.shape != right.shape:
                fault: str | None = f"its shape is {list(mine.shape)}, not {list(right.shape)}"
            else:
                fault = self.fault(number, mine)
            if fault:
                raise Error(f"result {number} does not match torch: {fault}")

    def require_layouts(self, outputs: object) -> None:
        """Raise unless the tensors in `outputs` have torch's strides."""
        for number, (mine, right) in enumerate(zip(tree_leaves(outputs), self.outputs)):
            axes = zip(right.shape, mine.stride(), right.stride())
            if any(size > 1 and given != wanted for size, given, wanted in axes):
                raise Error(f"result {number} has strides {mine.stride()}, not {right.stride()}")

    def fault(self, number: int, mine: torch.Tensor) -> str | None:
        """What is wrong with the values of the result `number`, if anything.

        Where torch's own f32 is out of tolerance, as some of cuDNN's algorithms are, f64 decides.
        """
        fault = out_of_tolerance(mine, self.outputs[number], self.dtype)
        if fault and out_of_tolerance(self.outputs[number], self.exact[number], self.dtype):
            return out_of_tolerance(mine, self.exact[number], self.dtype)
        return fault


class ModelReference(Reference):
    """What torch computes for a whole model, in which the layers' rounding errors add up.

    An f32 result must be within tolerance of torch's, in f32 or in f64. In 16 bits, and where eager
    torch itself misses that tolerance, the error may be `EAGER_ERRORS` times eager's.
    """

    def __init__(self, module: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> None:
        self.module, self.inputs = module, inputs
        self.dtype = computing_type(module, inputs)
        with torch.no_grad():
            self.outputs = tree_leaves(module(*inputs))

    @cached_property
    def exact(self) -> list[torch.Tensor]:
        wider = torch.float32 if self.dtype.itemsize < 4 else torch.float64
        with ConvolvingInPieces():
            return results_in(wider, self.module, self.inputs)

    def fault(self, number: int, mine: torch.Tensor) -> str | None:
        eager, is_narrow = self.outputs[number], self.dtype.itemsize < 4
        if not is_narrow and not out_of_tolerance(mine, eager, self.dtype):
            return None
        exact = self.exact[number]
        if not is_narrow and not out_of_tolerance(eager, exact, self.dtype):
            return out_of_tolerance(mine, exact, self.dtype)
        for measure, order in (("largest error", math.inf), ("error's norm", 2)):
            error, eagers = (torch.linalg.vector_norm(y - exact, order) for y in (mine, eager))
            if not error <= EAGER_ERRORS * eagers < math.inf:
                return f"its {measure} is {error:.3g}, and eager torch's {eagers:.3g}"
        return None


class ConvolvingInPieces(TorchFunctionMode):
    """Computes a layer with a large image by im2col and products, a few input channels at a time.

    With TF32 off, cuDNN takes minutes over a VAE's images of four million pixels.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        if function not in (torch.conv1d, torch.conv2d, torch.conv3d) or len(args) < 7:
            return function(*args, **(kwargs or {}))
        x, weight, bias, *geometry, groups = args
        pixels = math.prod(x.shape[2:])
        if groups > 1 or pixels < LARGE_IMAGE:
            return function(*args)
        channels = max(1, IM2COL_ELEMENTS // (pixels * weight[0, 0].numel()))
        first, *others = zip(x.split(channels, 1), weight.split(channels, 1))
        with torch.backends.cudnn.flags(enabled=False, allow_tf32=False):
            y = function(*first, bias, *geometry)
            for operands in others:
                y += function(*operands, None, *geometry)
        return y


def computing_type(module: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> torch.dtype:
    """A case with fp8 operands computes in the type of its other weights."""
    return next(x.dtype for x in (*inputs, *module.state_dict().values()) if x.dtype.itemsize > 1)


@torch.no_grad()
def results_in(
    dtype: torch.dtype, module: torch.nn.Module, inputs: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    return tree_leaves(copy.deepcopy(module).to(dtype)(*(x.to(dtype) for x in inputs)))


def out_of_tolerance(mine: torch.Tensor, right: torch.Tensor, dtype: torch.dtype) -> str | None:
    """The test of `torch.testing.assert_close` at the tolerance of `dtype`, a chunk at a time."""
    tolerance = TOLERANCES[str(dtype).removeprefix("torch.")]
    wrong, errors = 0, []
    for a, b in zip(mine.flatten().split(CHUNK), right.flatten().split(CHUNK)):
        a = a.to(b.dtype)
        close = torch.isclose(a, b, tolerance, tolerance, equal_nan=True)
        if not close.all():
            wrong += int((~close).sum())
            errors.append((a - b).abs().masked_fill(close, 0).max())
    if not wrong:
        return None
    error = f"max error {torch.stack(errors).max():.3g}, tolerance {tolerance:g}"
    return f"{wrong} of {right.numel()} elements differ, {error}"
