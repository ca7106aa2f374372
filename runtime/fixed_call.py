"""A call with open sizes, once those are known, as a model of static sizes would list it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from padc.errors import Error
from padc.runtime.commands import Command, Copy, Launch, Place
from padc.runtime.plan import Plan
from padc.runtime.signature import Signature, Value

REMEMBERED_SHAPES = 256  # sets of shapes whose commands are kept
ALIGNMENT = 256  # of each allocation within the scratch memory
SLACK = 64  # IREE rounds the size of an allocation up by less than this.

Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class FixedCall:
    """Its buffers are the inputs, the results, the scratch memory, and then the constants."""

    commands: list[Command]
    signature: Signature
    scratch_bytes: int

    @staticmethod
    def of(plan: Plan, signature: Signature, shapes: Shapes) -> "FixedCall | None":
        """The call for inputs of these logical shapes, unless the model refuses those."""
        if not all(map(Value.admits, signature.inputs, shapes)):
            return None
        inputs = [replace(x, shape=tuple(n)) for x, n in zip(signature.inputs, shapes)]
        stored = [permuted(x.shape, x.order) for x in inputs]
        try:
            call = plan.call_for(stored)
        except Error:
            return None
        results = [
            replace(y, shape=permuted(stored[buffer] if shape is None else shape, y.inverse_order))
            for ((buffer, _), shape), y in zip(call.results, signature.results)
        ]
        if not all(value.nbytes for value in [*inputs, *results]):
            return None
        first, scratch, used = len(inputs), len(inputs) + len(results), 0
        moved: dict[int, Place] = {number: (number, 0) for number in range(first)}
        for number, (size, _) in enumerate(call.allocates, first):
            # An allocation that is one whole result is that result's tensor.
            owners = (n for n, (place, _) in enumerate(call.results) if tuple(place) == (number, 0))
            owner = next(owners, None)
            is_shared = sum(buffer == number for (buffer, _), _ in call.results) > 1
            if owner is not None and not is_shared and size - results[owner].nbytes < SLACK:
                moved[number] = first + owner, 0
            else:
                moved[number], used = (scratch, used), used + size + -size % ALIGNMENT

        def located(place: Place) -> Place:
            buffer, offset = place
            constant = scratch + 1 + buffer - len(moved), 0
            buffer, start = moved.get(buffer, constant)
            return buffer, start + offset

        commands = [
            replace(command, places=list(map(located, command.places)))
            for command in call.commands
            if not isinstance(command, Launch) or all(command.grid)
        ]
        for number, ((place, _), value) in enumerate(zip(call.results, results), first):
            if located(place) != (number, 0):
                commands.append(Copy([(number, 0), located(place)], value.nbytes))
        fixed = replace(signature, inputs=tuple(inputs), results=tuple(results))
        return FixedCall(commands, fixed, used)


def permuted(sizes: Sequence[Any], order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sizes[axis] for axis in order)
