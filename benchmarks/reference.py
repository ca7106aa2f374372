"""The right answer to a case, kept on the case's device, where comparing large results is quick."""

import copy
from collections.abc import Sequence

import torch
from torch.utils._pytree import tree_leaves

from padc.check import TOLERANCES
from padc.errors import Error


class Reference:
    """What torch computes, in f32 where the case is in a narrower type."""

    def __init__(self, module: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> None:
        dtype = inputs[0].dtype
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
            try:
                torch.testing.assert_close(
                    torch.as_tensor(mine).to(right.dtype),
                    right,
                    rtol=self.tolerance,
                    atol=self.tolerance,
                    equal_nan=True,
                )
            except AssertionError as error:
                details = " ".join(str(error).split())
                raise Error(f"result {number} does not match torch: {details}") from None
