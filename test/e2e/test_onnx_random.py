"""ONNX's random ops: their distributions, and what changes from call to call."""

import numpy as np
import pytest
from batches import TARGETS
from onnx_graphs import parsed, saved

import padc

GRAPH = """g (float[2,n] x) => (normal, again, uniform, wide, coins) {
    normal = RandomNormalLike<mean=3.0, scale=2.0>(x)
    again = RandomNormalLike<mean=3.0, scale=2.0>(x)
    uniform = RandomUniform<low=-1.0, high=4.0, shape=[2, 50000]>()
    wide = RandomNormal<dtype=11, shape=[2, 50000], seed=5.0>()
    coins = Bernoulli(x)
}"""
ODDS = np.full((2, 50_000), 0.3, np.float32)


@pytest.mark.parametrize("target", TARGETS)
def test_distributions_and_calls(target, tmp_path):
    model = padc.compile(saved(parsed(GRAPH)[0], tmp_path), [ODDS], target)
    first, second = model(ODDS), model(ODDS)
    normal, _, uniform, wide, coins = first
    assert [y.dtype.name for y in first] == ["float32"] * 3 + ["float64", "float32"]
    assert uniform.min() >= -1 and uniform.max() <= 4 and set(np.unique(coins)) == {0, 1}
    # Each bound is five standard errors or more.
    assert abs(coins.mean() - 0.3) < 0.008
    np.testing.assert_allclose(np.histogram(uniform, 5, (-1, 4))[0] / 1e5, 0.2, atol=0.007)
    for standard in ((normal - 3) / 2, wide):
        shares = [(standard < bound).mean() for bound in (-2, -1, 0, 1, 2)]
        np.testing.assert_allclose(shares, [0.0228, 0.1587, 0.5, 0.8413, 0.9772], atol=0.008)
    rows = [*np.concatenate([*first, *second]), np.roll(normal[0], 1)]
    assert np.abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 0.025
    model.reset()
    np.testing.assert_array_equal(model(ODDS)[0], normal)


def test_an_open_size_gives_the_same_numbers_and_an_artifact_starts_anew(tmp_path):
    path = saved(parsed(GRAPH)[0], tmp_path)
    model = padc.compile(path)
    long = model(ODDS[:, :100])[0]
    assert model.state == {"random_calls": 1}
    model.save(tmp_path / "model.vmfb")
    np.testing.assert_allclose(
        padc.load(tmp_path / "model.vmfb")(ODDS[:, :7])[0], long[:, :7], 1e-6
    )
