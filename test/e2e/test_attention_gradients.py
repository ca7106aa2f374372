"""An attention and its three gradients as a kernel each, against torch's autograd in f64."""

import math
import random

import pytest
import torch
from batches import TARGETS, Program, check
from layers import BF16, F16, F32
from test_attention import compiled_kinds, factors, sdpa, some_rows_masked
from test_torch_compile import calls, close  # noqa: F401 (a fixture)

from padc.frontends.torch.decompositions.attention import BACKWARD, FORWARD


def with_gradients(factors, *mask, scale=None, split=lambda x: x):
    """In f64, which is the reference, it is torch's own attention."""
    *_, queries, channels = split(factors[0]).shape
    scale = scale or channels**-0.5

    def function(*inputs):
        (gradient, *own), mask = map(split, inputs[:4]), inputs[4] if len(inputs) > 4 else None
        if gradient.dtype is not torch.float64:
            y, log_totals = FORWARD(*own, mask, scale)
            return y, *BACKWARD(gradient, *own, mask, y, log_totals, scale)
        y = sdpa(*[x.requires_grad_() for x in own], mask, scale=scale)
        return y.detach(), *torch.autograd.grad(y, own, gradient)

    gradient = torch.randn_like(factors[0]) * min(split(factors[1]).shape[-2] / queries, 1) ** 0.5
    return Program(function, [gradient, *factors, *mask])


def heads(x):
    return x.unflatten(-1, (3, -1)).transpose(1, 2)


def far_below_zero(q, k, v):
    """A key of zeros past the last would have a weight of infinity."""
    q[..., 0], k[..., 0] = 24, -24
    return q, k, v


def programs(dtype):
    torch.manual_seed(0)
    padding = torch.arange(150) < torch.tensor([150, 93]).view(2, 1, 1, 1)
    return {
        "plain": with_gradients(factors(200, 499, 64, dtype=dtype)),
        "one_tile": with_gradients(factors(49, 49, 32, dtype=dtype)),
        "heads": with_gradients(torch.randn(3, 2, 197, 192).to(dtype).unbind(), split=heads),
        "head_of_40": with_gradients(factors(130, 77, 40, dtype=dtype)),
        "head_of_72": with_gradients(factors(70, 140, 72, dtype=dtype)),
        "head_of_128": with_gradients(factors(256, 192, 128, dtype=dtype)),
        "many_tiles": with_gradients(factors(400, 300, 16, batch=(9, 8), dtype=dtype)),
        "padding": with_gradients(factors(90, 150, 64, dtype=dtype), padding),
        "masked_rows": with_gradients(factors(90, 201, 64, dtype=dtype), some_rows_masked(90, 201)),
        "bias": with_gradients(factors(90, 210, 32, dtype=dtype), torch.randn(90, 210).to(dtype)),
        "negative": with_gradients(far_below_zero(*factors(40, 35, 32, dtype=F32)), scale=0.2),
    }


QUICK = "heads", "masked_rows", "negative"


@pytest.mark.parametrize(
    ("target", "dtype", "names"),
    [
        ("cpu", F32, QUICK),
        pytest.param("cpu", F32, None, marks=pytest.mark.slow),
        pytest.param("cpu", BF16, None, marks=pytest.mark.slow),
        pytest.param("cuda", F16, None, marks=pytest.mark.gpu),
        pytest.param("cuda", BF16, QUICK[:2], marks=pytest.mark.gpu),
    ],
)
def test_the_gradients_are_torchs(target, dtype, names):
    cases = {name: x for name, x in programs(dtype).items() if name in (names or [name])}
    if target == "cuda":
        cases.pop("negative", None)  # It is in f32, which cuda has no such kernel for.
    assert check(cases, target).count("attention") == 4 * len(cases)


@pytest.mark.gpu
def test_scores_far_below_zero_give_finite_gradients():
    program = with_gradients(far_below_zero(*factors(40, 35, 32, dtype=BF16)), scale=0.2)
    finite = Program(lambda *x: [y.isfinite() for y in program.function(*x)], program.inputs)
    assert check({"finite": finite}, "cuda").count("attention") == 4


def test_no_scores_are_in_memory_on_cuda():
    found = compiled_kinds({"heads": programs(F16)["heads"]})
    assert (found.count("attention"), found.count("matmul")) == (4, 0)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("seed", range(12))
def test_drawn_attentions(seed, target):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    queries, keys = (draw.choice([12, 31, 64, 129, 300]) for _ in range(2))
    batch, dtype = draw.choice([(), (1,), (3,), (2, 5)]), F32 if target == "cpu" else F16
    own = factors(queries, keys, draw.choice([2, 8, 21, 48, 96, 120]), batch=batch, dtype=dtype)
    masks = [], [torch.rand(queries, keys) < 0.8], [torch.randn(1, keys).to(dtype)]
    check({seed: with_gradients(own, *draw.choice(masks))}, target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.filterwarnings("error:padc leaves")
def test_a_long_attention_is_one_graph_each_way_and_saves_no_scores(target, calls):  # noqa: F811
    dtype, saved = F32 if target == "cpu" else F16, []
    inputs = [x.to(target) for x in factors(150, 300, 16, dtype=dtype)]

    def gradients(function, dtype):
        own = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*own).sin().sum(), own)

    exact = gradients(sdpa, torch.float64)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        ours = gradients(torch.compile(lambda *x: sdpa(*x), backend="padc"), dtype)
    tolerance = 2e-4 if target == "cpu" else 4e-3
    torch.testing.assert_close(ours, exact, rtol=tolerance, atol=tolerance, check_dtype=False)
    assert len(calls) == 2
    assert max(x.numel() for x in saved) == math.prod(inputs[1].shape)
