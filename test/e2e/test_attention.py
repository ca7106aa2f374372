"""Attention as one kernel on cuda: what becomes one, and its values against torch in f64."""

import math
import random

import pytest
import torch
from batches import Batch, Program, check, kinds
from layers import BF16, F16, F32, Call
from test_cuda import TMA, WGMMA, ptx_of
from torch.nn import functional as F

import padc

sdpa = F.scaled_dot_product_attention


def factors(queries, keys, channels, features=None, batch=(2, 3), dtype=F16):
    shapes = (queries, channels), (keys, channels), (keys, features or channels)
    return [torch.randn(*batch, *shape).to(dtype) for shape in shapes]


def by_hand(q, k, v, *bias):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    return sum(bias, scores).softmax(-1) @ v


def of_one_projection(x):
    q, k, v = x.unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
    return sdpa(q, k, v).transpose(1, 2).flatten(2)


def of_chunks(x):
    q, k, v = (part.unflatten(-1, (2, -1)).transpose(1, 2) for part in x.chunk(3, -1))
    return sdpa(q, k, v).transpose(1, 2).flatten(2)


def some_rows_masked(queries, keys):
    mask = torch.rand(2, 1, queries, keys) < 0.7
    mask[0, :, 3], mask[1, :, :, : keys - 2] = False, False
    return mask


def with_nan(q, k, v):
    q[0, 1, 5, 3], k[1, 0, 7, 0], v[1, 2, 9, 1] = math.nan, math.nan, math.nan
    return [q, k, v]


def program(function, inputs):
    return Program(lambda *given: function(*given).contiguous(), inputs)


CASES = {
    "plain": lambda: program(sdpa, factors(200, 499, 64)),
    "bf16": lambda: program(sdpa, factors(128, 256, 128, dtype=BF16)),
    "many_tiles": lambda: program(sdpa, factors(700, 400, 32, batch=(9, 8))),
    "few_keys": lambda: program(sdpa, factors(49, 7, 16, batch=(300, 2))),
    "head_of_40": lambda: program(sdpa, factors(130, 77, 40)),
    "head_of_80": lambda: program(sdpa, factors(130, 333, 80, 96)),
    "head_of_256": lambda: program(sdpa, factors(150, 300, 256)),
    "head_of_384": lambda: program(sdpa, factors(300, 330, 384, batch=(2, 1), dtype=BF16)),
    "head_of_512": lambda: program(sdpa, factors(9000, 200, 512, batch=(1, 1))),
    "odd_head": lambda: program(sdpa, factors(70, 90, 21, 13)),
    "causal": lambda: program(lambda *x: sdpa(*x, is_causal=True), factors(300, 300, 64)),
    "masked_rows": lambda: program(sdpa, [*factors(90, 401, 64), some_rows_masked(90, 401)]),
    "bias": lambda: program(sdpa, [*factors(90, 210, 32), torch.randn(3, 90, 210).half()]),
    "shared_keys": lambda: program(
        lambda q, k, v: sdpa(q, k, v, enable_gqa=True),
        [factors(70, 1, 64, batch=(2, 6))[0], *factors(1, 150, 64, batch=(2, 2))[1:]],
    ),
    "large_scores": lambda: program(lambda *x: sdpa(*x, scale=1e7), factors(64, 200, 64)),
    "nan": lambda: program(sdpa, with_nan(*factors(64, 200, 64))),
    "by_hand": lambda: program(by_hand, factors(100, 197, 64)),
    "by_hand_with_bias": lambda: program(
        by_hand, [*factors(49, 49, 32), torch.randn(3, 49, 49).half() / 4]
    ),
    "one_projection": lambda: program(of_one_projection, [torch.randn(2, 197, 768).half()]),
    "chunks": lambda: program(of_chunks, [torch.randn(2, 100, 384).half()]),
}
# These need a copy of some operands.
COPIED = {
    "head_of_72": lambda: program(sdpa, factors(130, 260, 72)),
    "channels_first": lambda: program(
        lambda *x: sdpa(*(y.mT for y in x)), [torch.randn(2, 3, 64, 200).half() for _ in range(3)]
    ),
}


def made(cases, *names):
    torch.manual_seed(0)
    return {name: cases[name]() for name in names or cases}


def compiled_kinds(programs):
    inputs = [x for each in programs.values() for x in each.inputs]
    return kinds(padc.compile(Batch(programs.values()), inputs, "cuda"))


@pytest.mark.parametrize("name", ["one_projection", "head_of_512", "masked_rows"])
def test_it_is_one_kernel_on_the_tensor_cores(name, tmp_path):
    (case,) = made(CASES, name).values()
    ptx = ptx_of(Call(case.function), case.inputs, tmp_path)
    assert TMA in ptx
    assert WGMMA in ptx


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES.keys() - {"causal"})
def test_each_case_is_one_kernel(name, tmp_path):
    (case,) = made(CASES, name).values()
    assert WGMMA in ptx_of(Call(case.function), case.inputs, tmp_path)


@pytest.mark.slow
def test_very_many_keys_are_one_kernel():
    assert compiled_kinds({"long": program(sdpa, factors(128, 20_000, 64))}) == ["attention"]


def test_what_is_not_such_a_kernel():
    def with_weights(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    programs = {
        "weights_are_a_result": Program(with_weights, factors(8, 8, 16)),
        "over_queries": Program(lambda q, k, v: (q @ k.mT).softmax(-2) @ v, factors(8, 8, 16)),
        "f32": Program(sdpa, factors(8, 8, 16, dtype=F32)),
    }
    assert "attention" not in compiled_kinds(programs)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*CASES, *COPIED])
def test_values(name):
    assert check(made(CASES | COPIED, name), "cuda").count("attention") == 1


@pytest.mark.gpu
def test_a_softmax_of_nothing_but_minus_infinity_is_nan():
    bias = torch.where(some_rows_masked(90, 200), 0, -math.inf).half()
    case = program(by_hand, [*factors(90, 200, 64), bias])
    assert case.eager()[0].isnan().any()
    assert check({"case": case}, "cuda") == ["attention"]


def drawn(generator):
    def size(most):
        return generator.choice([2, 15, 16, 17, 127, 128, 129, generator.randint(2, most)])

    batch = [generator.randint(1, 4) for _ in range(2)]
    queries, keys, channels = size(400), size(700), generator.choice([size(512), 32, 64, 160])
    features = generator.choice([channels, size(300)])
    inputs = factors(queries, keys, channels, features, batch, generator.choice([F16, BF16]))
    if generator.random() < 0.5:  # The heads lie within each position.
        inputs = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs]
    shape = [generator.choice([1, n]) for n in (*batch, queries)] + [keys]
    masks = [[], [torch.rand(shape) < 0.6], [torch.randn(shape).to(inputs[0].dtype)]]
    return program(sdpa, inputs + generator.choice(masks))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(8))
def test_drawn_cases(seed):
    torch.manual_seed(seed)
    generator = random.Random(seed)
    programs = {number: drawn(generator) for number in range(6)}
    assert check(programs, "cuda").count("attention") == len(programs)
