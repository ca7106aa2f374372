"""The right answer to a case, kept on the case's device, where comparing large results is quick."""

import copy
from collections.abc import Sequence

import torch
from torch.utils._pytree import tree_leaves

from padc.errors import Error
from padc.support.check import TOLERANCES

CHUNK = 1 << 26  # elements compared at once, which bounds the temporaries


class Reference:
    """What torch computes, in f32 where the case is in a narrower type."""

    def __init__(self, module: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> None:
        # A case with fp8 operands computes in the type of its other weights.
        operands = (*inputs, *module.state_dict().values())
        dtype = next(x.dtype for x in operands if x.dtype.itemsize > 1)
        self.tolerance = TOLERANCES[str(dtype).removeprefix("torch.")]
        wide = torch.promote_types(dtype, torch.float32)
        with torch.no_grad():
            outputs = copy.deepcopy(module).to(wide)(*(x.to(wide) for x in inputs))
        self.outputs: list[torch.Tensor] = tree_leaves(outputs)

    def require_match(self, outputs: object) -> None:
        """Raise unless `outputs`, a nest of tensors or arrays, are right."""
        actual = tree_leaves(outputs)
        if len(actual) != len(self.outputs):
            raise Error(f"gives {len(actual)} result(s), but torch gives {len(self.outputs)}")
        for number, (mine, right) in enumerate(zip(actual, self.outputs)):
            if fault := self.fault(torch.as_tensor(mine), right):
                raise Error(f"result {number} does not match torch: {fault}")

    def require_layouts(self, outputs: object) -> None:
        """Raise unless the tensors in `outputs` have torch's strides."""
        for number, (mine, right) in enumerate(zip(tree_leaves(outputs), self.outputs)):
            axes = zip(right.shape, mine.stride(), right.stride())
            if any(size > 1 and given != wanted for size, given, wanted in axes):
                raise Error(f"result {number} has strides {mine.stride()}, not {right.stride()}")

    def fault(self, mine: torch.Tensor, right: torch.Tensor) -> str | None:
        """The test of `torch.testing.assert_close`, a chunk at a time."""
        if mine.shape != right.shape:
            return f"its shape is {list(mine.shape)}, not {list(right.shape)}"
        wrong, errors = 0, []
        for a, b in zip(mine.flatten().split(CHUNK), right.flatten().split(CHUNK)):
            a = a.to(b.dtype)
            close = torch.isclose(a, b, self.tolerance, self.tolerance, equal_nan=True)
            if not close.all():
                wrong += int((~close).sum())
                errors.append((a - b).abs().masked_fill(close, 0).max())
        if not wrong:
            return None
        error = f"max error {torch.stack(errors).max():.3g}, tolerance {self.tolerance:g}"
        return f"{wrong} of {right.numel()} elements differ, {error}"
