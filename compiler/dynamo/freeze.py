"""Runs an inference graph with its weights as constants, and compiles again when they change.

Dynamo shares a graph among the instances of a class, and passes it their weights at each call. Its
guards look at neither the identity nor the contents of a weight, so both are checked here.
"""

import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor, fx, nn
from torch.utils._python_dispatch import _disable_current_modes

from padc.dynamo import placement, weights
from padc.dynamo.specialise import Specialisations
from padc.dynamo.stamps import Stamp

# How often the weights of an instance are frozen anew. After that, they are inputs.
MOST_CHANGES = 2


class Frozen:
    """The graph with the weights of one call as its constants."""

    def __init__(
        self,
        module: fx.GraphModule,
        kind: type[Specialisations],
        arguments: Sequence[Any],
        numbers: Sequence[int],
    ) -> None:
        self.inputs = sorted(set(range(len(arguments))).difference(numbers))
        self.stamp = Stamp(arguments, numbers)
        # Unlike the weights themselves, these keep the memory but let a parameter die.
        constants = {n: arguments[n].detach() for n in numbers}
        self.program = kind(weights.bind(module, constants), frozen=True)

    def __call__(self, arguments: Sequence[Any]) -> Any:
        return self.program([arguments[n] for n in self.inputs])


class Instance:
    """What is known of one set of parameters. `forget` is called when the first of them dies."""

    def __init__(self, parameters: Sequence[Tensor], forget: Callable[[Any], Any]) -> None:
        self.references = [weakref.ref(parameter, forget) for parameter in parameters]
        self.changes = 0
        self.frozen: Frozen | None = None


class Freezer:
    """Runs a graph of AOTAutograd's through a `Frozen` for each instance that calls it.

    `identities` are those of the weights in the first call. `kind` deals with symbolic sizes.
    """

    def __init__(
        self, module: fx.GraphModule, kind: type[Specialisations], identities: Collection[int]
    ) -> None:
        self.module, self.kind, self.identities = module, kind, identities
        self._boxed_call = True  # AOTAutograd then passes the arguments as one list
        self.numbers = weights.read_only(module)
        self.parameters: list[int] | None = None
        self.instances: dict[tuple[int, ...], Instance] = {}
        self.latest: Frozen | None = None  # if a call may start before its weights are checked

    def __call__(self, arguments: list[Any]) -> Any:
        if latest := self.latest:
            # The check takes no time of its own while a GPU works on the call.
            results = latest(arguments)
            if latest.stamp.matches(arguments):
                return results
        frozen = self.frozen_for(arguments)
        results = frozen(arguments)
        is_predictable = len(self.instances) == 1 and frozen.program.is_repeatable
        self.latest = frozen if is_predictable else None
        return results

    def frozen_for(self, arguments: Sequence[Any]) -> Frozen:
        instance = self.instance_of(arguments)
        if instance.frozen:
            if instance.frozen.stamp.matches(arguments):
                return instance.frozen
            instance.changes += 1
        if instance.changes > MOST_CHANGES:
            placement.warn_once("padc no longer freezes a graph whose weights keep changing")
            numbers = []
        else:
            numbers = [n for n in self.numbers if weights.can_freeze(arguments[n])]
        with _disable_current_modes():
            instance.frozen = Frozen(self.module, self.kind, arguments, numbers)
        return instance.frozen

    def instance_of(self, arguments: Sequence[Any]) -> Instance:
        if self.parameters is None:
            self.numbers = [n for n in self.numbers if id(arguments[n]) in self.identities]
            self.parameters = [n for n in self.numbers if isinstance(arguments[n], nn.Parameter)]
        parameters = [arguments[n] for n in self.parameters]
        key = tuple(map(id, parameters))
        if key not in self.instances:
            self.instances[key] = Instance(parameters, lambda _: self.forget(key))
        return self.instances[key]

    def forget(self, key: tuple[int, ...]) -> None:
        self.instances.pop(key, None)
        self.latest = None
