"""The tuner: what it times, what it rejects, and what later compiles make of its results."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import small_conv
import torch
from layers import LAYERS, assert_matches, build

import padc
from padc import api, cache, targets
from padc.driver.build import Build
from padc.frontends.program import reporting
from padc.iree import backend
from padc.options import Options
from padc.passes.support.tiling import Tiling
from padc.support import fingerprint
from padc.targets import cpu
from padc.targets.choose_tiles import untiled
from padc.tuning import benches, search
from padc.tuning.trial import Trial


def records():
    found = cache.entries(cache.TUNINGS)
    return [json.loads(path.read_text().partition("\n")[2]) for path in found]


def offer(monkeypatch, candidates):
    monkeypatch.setattr(cpu, "TARGET", replace(cpu.TARGET, candidates=candidates))


def with_rows(kernel, rows):
    """The default tiling, with no blocks of pixels and tiles of so many rows."""
    default = cpu.TARGET.choose_tiling(kernel)
    block = {loop: size for loop, size in default.block.items() if loop[0] != "p"}
    return replace(default, tile={**default.tile, "p0": rows}, block=block)


def slowest_first(monkeypatch):
    """Whatever the machine does, each model that is timed seems quicker than the one before."""
    timed = {}
    seconds = lambda self, model, copies: 1 / timed.setdefault(id(model), len(timed) + 1)  # noqa: E731
    monkeypatch.setattr(benches.CpuBench, "seconds", seconds)


def test_the_winner_is_kept_and_later_compiles_use_it(own_cache, tmp_path, monkeypatch):
    path = small_conv.write(tmp_path)
    offer(monkeypatch, lambda kernel: [with_rows(kernel, 7)])
    slowest_first(monkeypatch)
    padc.compile(path).save(tmp_path / "before.vmfb")  # This is in the cache, and must not hit.
    tuned = padc.compile(path, tune=True)
    small_conv.assert_right(tuned)
    tuned.save(tmp_path / "tuned.vmfb")
    assert (tmp_path / "tuned.vmfb").read_bytes() != (tmp_path / "before.vmfb").read_bytes()
    (record,) = records()
    assert "p0 = 7" in record["tiling"] and record["format"] == 2
    assert (record["timed"], record["rejected"]) == (2, 0)

    def tiles(**options):
        return str(Build(path, None, Options(**options)).lower("choose-tiles").module)

    monkeypatch.delattr(search, "search")
    monkeypatch.delattr(backend, "compile")
    assert "p0 = 7" in tiles() and "p0 = 7" in tiles(tune=True)
    assert "p0 = 7" not in tiles(threads=3) and "p0 = 7" not in tiles(target="cuda")
    for tune in (False, True):
        padc.compile(path, tune=tune).save(tmp_path / "again.vmfb")
        assert (tmp_path / "again.vmfb").read_bytes() == (tmp_path / "tuned.vmfb").read_bytes()
    (entry,) = cache.entries(cache.TUNINGS)
    entry.write_text(entry.read_text().replace("p0 = 7", "p0 = 5"))
    assert "padc.tuned" not in tiles()


def test_a_tiling_that_is_wrong_or_does_not_compile_loses(own_cache, tmp_path, monkeypatch):
    def broken(kernel):
        return replace(with_rows(kernel, 5), accumulator="nowhere")

    def compile_wrongly(trial, tiling, target, real=Trial.compile):
        if tiling.size("p0") == 7:  # It pads the image's rows on the other side.
            text = small_conv.MLIR.replace("[0, 2, 1, 0] high[0, 0,", "[0, 1, 1, 0] high[0, 1,")
            (tmp_path / "wrong.mlir").write_text(text)
            trial = trial_of(tmp_path / "wrong.mlir", None, "cpu")[0]
        return real(trial, tiling, target)

    offer(monkeypatch, lambda kernel: [broken(kernel), with_rows(kernel, 7)])
    slowest_first(monkeypatch)
    monkeypatch.setattr(Trial, "compile", compile_wrongly)
    Build(small_conv.write(tmp_path), None, Options(tune=True)).lower("choose-tiles")
    (record,) = records()
    assert (record["timed"], record["rejected"]) == (1, 2)


def tiled(path):
    return str(api.lower(path, until="choose-tiles").module)


def test_a_result_of_format_1_is_checked_once_and_used(own_cache, tmp_path, monkeypatch):
    """padc 42ee415 wrote it, for `small_conv`, with `slowest_first` as its clock."""
    path = small_conv.write(tmp_path)
    padc.compile(path).save(tmp_path / "before.vmfb")
    shutil.copytree(Path(__file__).with_name("format_1") / "tunings", own_cache / "tunings")
    monkeypatch.setattr(benches.CpuBench, "name", lambda self: "another device")
    assert "padc.tuned" not in tiled(path)
    (old,) = records()
    monkeypatch.setattr(benches.CpuBench, "name", lambda self: old["device"])
    tuned = padc.compile(path)
    small_conv.assert_right(tuned)
    tuned.save(tmp_path / "tuned.vmfb")
    assert (tmp_path / "tuned.vmfb").read_bytes() != (tmp_path / "before.vmfb").read_bytes()
    assert sorted((r["format"], r["tiling"]) for r in records()) == [
        (version, old["tiling"]) for version in (1, 2)
    ]
    monkeypatch.delattr(search, "race")
    assert "padc.tuned" in tiled(path) and "p0 = 7" in tiled(path)


def test_an_upgrade_keeps_a_tiling_while_it_is_right(own_cache, tmp_path, monkeypatch):
    path = small_conv.write(tmp_path)
    offer(monkeypatch, lambda kernel: [with_rows(kernel, 7)])
    slowest_first(monkeypatch)
    Build(path, None, Options(tune=True)).lower("choose-tiles")
    with monkeypatch.context() as patch:
        patch.setattr(fingerprint, "compiler", lambda: "computes it wrongly")
        patch.setattr(benches.CpuBench, "agree", lambda *_: False)
        assert "padc.tuned" not in tiled(path)
        patch.delattr(search, "race")
        assert "padc.tuned" not in tiled(path)
    monkeypatch.setattr(fingerprint, "compiler", lambda: "is mended")
    assert "p0 = 7" in tiled(path)
    (record,) = records()
    assert list(record["checked"].values()) == [True, False, True]


def test_a_constant_filter_is_timed_on_the_processor(own_cache, monkeypatch):
    every = cpu.TARGET.candidates
    offer(monkeypatch, lambda kernel: every(kernel)[-1:])
    module, inputs = build(LAYERS["f32"])
    assert_matches(padc.compile(module, inputs, threads=1, tune=True)(*inputs), module, inputs)
    (record,) = records()
    assert "packed = true" in record["tiling"] and "1 thread" in record["device"]
    assert (record["timed"], record["rejected"]) == (2, 0)
    assert 0 < record["microseconds"] <= record["default_microseconds"]


def test_the_shortlist_has_the_default_and_the_best_of_each_sort():
    alike = [Tiling({"p0": rows, "p1": 2**20 // rows}, "k") for rows in (2**n for n in range(20))]
    wider, other = Tiling({"p0": 4, "k": 8}, "k"), Tiling({"p0": 4}, "c")
    chosen = search.shortlist(alike[5], [*alike, wider, other, replace(other, tile={"p0": 4})])
    assert chosen[:4] == [alike[5], other, wider, alike[0]]
    assert len(chosen) == 16 and chosen.count(alike[5]) == 1


def trial_of(model, inputs, target):
    module = api.lower(model, inputs, target, until="form-kernels").module
    with reporting(module.context):
        ((function, kernel),) = untiled(module.operation)
        chosen = targets.get(target)
        tilings = search.shortlist(chosen.choose_tiling(kernel), chosen.candidates(kernel))
        return Trial.of(function, kernel, module.operation), tilings


def test_trials_for_cuda_compile_without_a_gpu():
    trial, tilings = trial_of(*build(LAYERS["wide_bf16"]), "cuda")
    assert len(tilings) > 8 and trial.tolerance == 3e-2
    models = search.compile_all(trial, tilings[:2], Options("cuda"))
    assert [model.target for model in models.values()] == ["cuda", "cuda"]
    assert [x.shape for x in trial.inputs] == [x.shape for x in models[1].signature.inputs]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "cuda"}, "cannot tune for cuda: this machine has no GPU"),
        ({"target": "snitch"}, "cannot tune for snitch"),
        ({"cpu": "a64fx"}, "cannot tune here: code for a64fx"),
    ],
)
def test_tuning_needs_the_device(options, message, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(padc.Error, match=message):
        padc.compile(small_conv.write(tmp_path), tune=True, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["wide_bf16", "depthwise"])
def test_tuning_on_the_gpu(name, own_cache):
    module, inputs = build(LAYERS[name])
    model = padc.compile(module, inputs, "cuda", tune=True)
    assert_matches(model(*(x.cuda() for x in inputs)), module, inputs)
    (record,) = records()
    assert torch.cuda.get_device_name() in record["device"]
    assert record["timed"] > 1 and record["rejected"] == 0
    assert 0 < record["microseconds"] <= record["default_microseconds"]
    assert "padc.tuned" in str(api.lower(module, inputs, "cuda", until="choose-tiles").module)
