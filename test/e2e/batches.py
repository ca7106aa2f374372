"""Checks several small torch programs with one compile, which costs far more than running them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import padc
from padc.runtime.tensors import Layout, to_numpy
from padc.support.check import TOLERANCES

TARGETS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def each(cases, quick):
    """`cases` as parameters of a test, which is slow for those that are not in `quick`."""
    slow = pytest.mark.slow
    return [name if name in quick else pytest.param(name, marks=slow) for name in cases]


@dataclass
class Program:
    """`function(*inputs, *weights)`, in which the weights are constants."""

    function: Callable
    inputs: Sequence
    weights: Sequence = ()
    # Torch's cpu picks the layout of a 3-D convolution by its size, its type and the processor.
    fixed_layout: bool = True

    def eager(self, convert=torch.clone):
        operands = [x if x is None else convert(x) for x in (*self.inputs, *self.weights)]
        return [y for y in tree_leaves(self.function(*operands)) if y is not None]


class Batch(nn.Module):
    def __init__(self, programs):
        super().__init__()
        self.programs = [(program.function, len(program.inputs)) for program in programs]
        self.weights = nn.ModuleList(nn.Module() for _ in programs)
        for holder, program in zip(self.weights, programs):
            holder.count = len(program.weights)
            for number, weight in enumerate(program.weights):
                holder.register_buffer(f"w{number}", weight)

    def forward(self, *inputs):
        results = []
        for (function, count), holder in zip(self.programs, self.weights):
            weights = [getattr(holder, f"w{number}") for number in range(holder.count)]
            results.append(function(*inputs[:count], *weights))
            inputs = inputs[count:]
        return results


def poisoned(layout, allocate=Layout.empty):
    """New memory with every bit set, which is a NaN, so that a cell that is not written shows."""
    tensor = allocate(layout)
    tensor.untyped_storage().fill_(0xFF)
    return tensor


def run(programs, target):
    """The model of all `programs`, and the results of each. It must not change its weights."""
    inputs = [x for program in programs for x in program.inputs]
    batch = Batch(programs)
    weights = [weight.clone() for weight in batch.buffers()]
    model = padc.compile(batch, inputs, target)
    results, again = call(model, inputs), call(model, inputs)
    assert all(map(same_bits, batch.buffers(), weights)), "a weight of the module has changed"
    for first, second in zip(tree_leaves(results), tree_leaves(again)):
        if not same_bits(first, second):  # Atomic sums may round in another order.
            assert_near(second, first, msg=lambda text: f"a second call differs: {text}")
    return model, results


def call(model, inputs):
    """The results of each program. The call may change only the inputs that torch changes."""
    copies = [x.to(model.target, copy=True) for x in inputs]
    with mock.patch.object(Layout, "empty", poisoned):
        results = model(*copies)
    changed = [n for n, x in enumerate(inputs) if not same_bits(x, copies[n])]
    assert set(changed) <= set(model.signature.mutated), f"the call changed the inputs {changed}"
    return [[y.cpu() for y in tree_leaves(ys) if y is not None] for ys in results]


def same_bits(x, y):
    return to_numpy(x).tobytes() == to_numpy(y).tobytes()


def assert_near(ours, theirs, **options):
    tolerance = TOLERANCES.get(str(ours.dtype).removeprefix("torch."), 0)
    torch.testing.assert_close(
        widen(ours), widen(theirs), rtol=tolerance, atol=tolerance, equal_nan=True, **options
    )


def widen(x):
    return x.double() if x.is_floating_point() else x.clone()


def layout(x):
    return [stride for stride, size in zip(x.stride(), x.shape) if size > 1 and x.numel()]


def compare(actual, program):
    """The values are those of torch in f64, and the types and layouts those of torch as it is."""
    for ours, theirs in zip(actual, program.eager(widen)):
        assert_near(ours, theirs)
    ours, theirs = (
        [(y.dtype, program.fixed_layout and layout(y)) for y in ys]
        for ys in (actual, program.eager())
    )
    assert ours == theirs, f"the types and strides are {ours}, but torch's are {theirs}"


def check(programs, target):
    """Check each of a dictionary of programs, and give the names of the kernels."""
    model, results = run(list(programs.values()), target)
    faults = []
    for (name, program), actual in zip(programs.items(), results):
        try:
            compare(actual, program)
        except AssertionError as error:
            faults.append(f"{name}: {error}")
    assert not faults, "\n\n".join(faults)
    return kinds(model)


def kinds(model):
    """For each kernel, its kind if it is padc's, and else "iree"."""
    return [k.name.split("_")[1] if k.by == "padc" else "iree" for k in model.kernels]
