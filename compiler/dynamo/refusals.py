"""Hands some ops to `padc.compile` and, if it refuses them, finds the one to blame."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree as pytree

from padc import api
from padc.driver.series import Series
from padc.dynamo import constants, partition
from padc.dynamo.partition import Extract, value
from padc.errors import Error
from padc.frontends.torch.export.traced import TRACED
from padc.runtime.model import Model

Attempt = Callable[[Extract, torch.device], Any]


@dataclass(frozen=True)
class Refusal:
    kind: str
    reason: str


def start(extract: Extract, device: torch.device, series: Series) -> Callable[[], Model]:
    extract.module.meta[TRACED] = True
    return series.start(extract.module, examples(extract), device.type)


def compile(extract: Extract, device: torch.device) -> Model:
    with Series() as series:
        return start(extract, device, series)()


def import_only(extract: Extract, device: torch.device) -> None:
    api.lower(extract.module, examples(extract), device.type, until="input")


def examples(extract: Extract) -> list[torch.Tensor]:
    """They are fake, so they take no memory on the device."""
    with FakeTensorMode():
        return [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
            for x in map(value, extract.inputs)
        ]


def blame(extract: Extract, device: torch.device, error: Error) -> Refusal:
    """The last of the fewest leading ops that fail. Importing is tried first: it is far quicker."""
    ops, reasons = partition.ops_of(extract.module), {}

    def fails(attempt: Attempt, last: int) -> bool:
        leading = partition.extract(ops[: last + 1], constants.held_by(extract.module))
        try:
            if leading.inputs:
                attempt(leading, device)
        except Error as error:
            reasons[last] = str(error)
        return last in reasons

    attempt: Attempt = import_only if fails(import_only, len(ops) - 1) else compile
    last = bisect.bisect(range(len(ops) - 1), False, key=lambda last: fails(attempt, last))
    return Refusal(kind_of(ops[last]), reasons.get(last, str(error)))


def kind_of(op: fx.Node) -> str:
    """What ops that fail alike have in common: all but the sizes of their operands."""

    def describe(operand: fx.Node) -> list[Any]:
        leaves = pytree.tree_leaves(value(operand))
        return [(x.dtype, x.ndim, x.device) for x in leaves if isinstance(x, torch.Tensor)]

    return repr((op.target, fx.map_arg((op.args, op.kwargs), describe)))
