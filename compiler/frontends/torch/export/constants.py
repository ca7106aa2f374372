"""Lets a model that is being exported read the values of the weights that it has not written.

To export, a buffer is an unknown input, so code that branches on one, or takes a size from it,
cannot be traced. padc makes the weights constants in any case.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

Recipe = Callable[[], Any]  # computes the real value of a fake tensor


class ReadingConstants(TorchDispatchMode):
    """Notes how to compute each tensor that depends on constants alone, and does so on demand."""

    def __init__(self, weights: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """`weights` pairs each fake weight with the real one."""
        super().__init__()
        self.recipes = WeakIdKeyDictionary({fake: real.detach for fake, real in weights})
        self.written = WeakIdKeyDictionary()  # has storages as its keys

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        recipe = self.recipe_of_call(op, args, kwargs)
        if recipe and torch.Tag.data_dependent_output in op.tags:
            with _disable_current_modes():
                return recipe()
        results = op(*args, **kwargs)
        for tensor in written_by(op, args, kwargs):
            self.written[self.storage_of(tensor)] = True
        if recipe:
            for number, result in enumerate(pytree.tree_leaves(results)):
                if isinstance(result, FakeTensor) and result not in self.recipes:
                    self.recipes[result] = functools.partial(pick, recipe, number)
        return results

    def recipe_of_call(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Recipe | None:
        is_pure = not op._schema.is_mutable and torch.Tag.nondeterministic_seeded not in op.tags
        leaves, spec = pytree.tree_flatten((args, kwargs))
        recipes = [self.recipe_of(leaf) for leaf in leaves]
        if not is_pure or None in recipes:
            return None

        @functools.cache
        def compute() -> Any:
            args, kwargs = spec.unflatten([recipe() for recipe in recipes if recipe])
            return op(*args, **kwargs)

        return compute

    def recipe_of(self, operand: Any) -> Recipe | None:
        if isinstance(operand, torch.types.py_sym_types):
            return None
        if isinstance(operand, torch.Tensor) and self.storage_of(operand) in self.written:
            return None
        return self.recipes.get(operand) if isinstance(operand, FakeTensor) else lambda: operand

    @staticmethod
    def storage_of(tensor: torch.Tensor) -> Any:
        """A view of a real tensor is fake, so all are compared by their fake storage."""
        mode = torch._guards.detect_fake_mode() or torch._guards.active_fake_mode()
        if mode is not None and not isinstance(tensor, FakeTensor):
            tensor = mode.from_tensor(tensor, static_shapes=True)
        return tensor.untyped_storage()


def pick(recipe: Recipe, number: int) -> Any:
    return pytree.tree_leaves(recipe())[number]


def written_by(op: Any, args: tuple, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    parameters = op._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args)) | kwargs
    written = [given.get(parameter.name) for parameter in parameters if parameter.is_write]
    return [x for x in pytree.tree_leaves(written) if isinstance(x, torch.Tensor)]
