"""Arguments that are named, nested or constant, and results that have fields."""

import dataclasses
import pickle
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest
import torch
from layers import Call
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import padc
from padc import frontends
from padc.tools import run as padc_run


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-4)


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor | None


@dataclasses.dataclass(frozen=True)
class Prediction:
    scores: torch.Tensor
    loss: torch.Tensor | None = None


class Nested(nn.Module):
    def forward(self, x, mask=None, batch=None, *, mode="add", flip=False, gain=1.0):
        y = x + batch["pair"].low * batch["more"][0][1] - batch["record"].scores
        y = (y if mode == "add" else -y) if mask is None else y * mask
        y = (y.flip(0) if flip else y) * gain
        return {"pair": Pair(y, None), "max": y.max(0), "record": Prediction(y + 1), 7: [y * 2]}


def examples():
    x, low, other, scores = torch.randn(4, 3, 2)
    batch = {"pair": Pair(low, None), "more": [(None, other)], "record": Prediction(scores)}
    return {"x": x, "batch": batch, "mode": "negate", "flip": True, "gain": torch.rand(()).item()}


@pytest.fixture(scope="module")
def nested():
    return padc.compile(Nested(), kwargs=examples())


def test_arguments_go_by_name_or_by_position_in_any_order(nested):
    given = examples()
    expected = Nested()(**given)["pair"].low
    x, batch = given.pop("x"), dict(reversed(given.pop("batch").items()))
    close(nested(batch=batch, **given, x=x)["pair"].low, expected)
    close(nested(x, None, batch, **given)["pair"].low, expected)
    close(nested(x, mask=None, batch=batch, **given)["pair"].low, expected)


def test_results_have_the_fields_of_the_models(nested):
    given = examples()
    expected = Nested()(**given)
    for y in (nested(**given), pickle.loads(pickle.dumps(nested(**given)))):
        low, high = y["pair"]
        close((low, high, y["pair"].high), (expected["pair"].low, None, None))
        close((y["max"].values, y["max"][1]), expected["max"])
        close((y["record"].scores, y["record"].loss), (expected["record"].scores, None))
        close(y[7], expected[7])


def with_batch(**changes):
    return {"batch": examples()["batch"] | changes}


@pytest.mark.parametrize(
    ("args", "changes", "message"),
    [
        ((), {"y": 1}, "unexpected argument 'y': the model takes x, batch, mode, flip, gain"),
        ((1,), {}, "the argument 'x' is given twice"),
        ((1, 2, 3, 4), {}, "expected at most 3 argument(s) by position, but got 4"),
        ((), {"flip": ...}, "flip is missing"),
        ((), {"flip": False}, "flip: the model is compiled for True, but got False"),
        ((), {"mode": "add"}, "mode: the model is compiled for 'negate', but got 'add'"),
        ((), {"mask": torch.ones(3, 2)}, "mask: the model is compiled for None, but got a Tensor"),
        ((), {"x": None}, "x: expected float32[3, 2], but got a NoneType"),
        ((), with_batch(extra=1), "batch: expected the keys ['pair', 'more', 'record'], but got"),
        ((), with_batch(more=[]), "batch['more']: expected 1 item(s), but got a list of 0"),
        ((), with_batch(record=3), "batch['record']: expected a field 'scores', but got 3"),
        (
            (),
            with_batch(more=[(None, torch.ones(2))]),
            "batch['more'][0][1]: expected float32[3, 2], but got float32[2]",
        ),
    ],
)
def test_wrong_arguments(nested, args, changes, message):
    kwargs = {name: x for name, x in (examples() | changes).items() if x is not ...}
    with pytest.raises(padc.Error) as raised:
        nested(*args, **kwargs)
    assert message in str(raised.value)


def test_a_number_is_a_constant_only_if_the_model_needs_its_value():
    x = torch.randn(4)
    f = padc.compile(Call(lambda x, n, gain: sum(x * k for k in range(n)) * gain), [x, 3, 0.5])
    close(f(x, 3, 2.0), x * 6)
    with pytest.raises(padc.Error, match="argument 1: the model is compiled for 3, but got 4"):
        f(x, 4, 2.0)


def test_a_change_to_a_container_must_be_returned():
    def update(cache):
        cache["h"] = cache["h"] + 1
        return cache

    example = {"h": (x := torch.zeros(2))}
    assert frontends.import_model(Call(update), [example]).signature.tree == {"dict": {"h": 0}}
    with pytest.raises(padc.Error, match="changes a dict among its arguments"):
        padc.compile(Call(lambda cache: update(cache)["h"]), [example])
    assert example["h"] is x


class Scaled(nn.Module):
    def forward(self, x, *, parts, power=1):
        return (x - parts["a"] * parts["b"]) ** power


def build():
    x, a, b = torch.randn(3, 5)
    return Scaled(), [x], {"power": 2, "parts": {"a": a, "b": b}}


def test_an_archive_with_keywords(tmp_path):
    module, args, kwargs = build()
    torch.export.save(torch.export.export(module, tuple(args), kwargs), tmp_path / "m.pt2")
    _, args, kwargs = build()
    close(padc.compile(tmp_path / "m.pt2")(*args, **kwargs), module(*args, **kwargs))


def test_a_script_with_keywords_takes_flat_files(tmp_path, capsys):
    paths = [tmp_path / f"{name}.npy" for name in ("x", "a", "b", "power", "y")]
    for path, value in zip(paths, [*np.float32([[7] * 5, [2] * 5, [1] * 5]), 3]):
        np.save(path, value)
    files = ["--input", *map(str, paths[:-1]), "--output", str(paths[-1])]
    assert padc_run.main([f"{__file__}:build", *files, "--check"]) == 0
    assert np.load(paths[-1]) == pytest.approx([125] * 5)


@pytest.mark.slow
def test_a_hugging_face_model(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    module, x = transformers.ResNetForImageClassification(config).eval(), torch.randn(1, 3, 16, 16)
    f = padc.compile(module, kwargs={"pixel_values": x, "output_hidden_states": True})
    y, expected = f(x, output_hidden_states=True), module(x, output_hidden_states=True)
    close(y, expected)
    close((y.logits, y["logits"], y[0], y[-1][0]), (*[expected.logits] * 3, expected[-1][0]))
    close((y[:1], y.to_tuple(), y.loss), (expected[:1], expected.to_tuple(), None))
    close(tree_leaves(y), tree_leaves(expected))
    close(pickle.loads(pickle.dumps(tree_map(torch.neg, y))).logits, -expected.logits)
    assert not hasattr(y, "pooler_output")

    f.save(tmp_path / "m.vmfb")
    script = """
import sys, numpy, padc
y = padc.load(sys.argv[1])(pixel_values=numpy.ones((1, 3, 16, 16), "f"), output_hidden_states=True)
print(y.logits.shape, y[0] is y.logits, y.loss, "torch" in sys.modules)
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", script, tmp_path / "m.vmfb"], text=True
    )
    assert printed == "(1, 2) True None False\n"
