"""The cpu target on processors other than the host's."""

import platform
import re
import subprocess

import pytest
import small_conv
import torch
from iree.compiler.tools.binaries import find_tool
from layers import F32, LAYERS, assert_matches, build, channels_last, conv

import padc
from padc.driver.build import Build
from padc.options import Options
from padc.passes.support.kernel import kernels
from padc.passes.support.tiling import Tiling
from padc.runtime.cpu import features
from padc.targets.cpu import machine
from padc.tools import compile as padc_compile
from padc.tools import run as padc_run

NAMES = ["f32", "f64", "tails", "depthwise_first", "reflect_first"]

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")


def compile_for(cpu, name, folder):
    module, inputs = build(LAYERS[name])
    model = padc.compile(module, inputs, cpu=cpu, dump_to=folder)
    (assembly,) = folder.glob("*.s")
    return model, assembly.read_text(), module, inputs


@on_x86
@pytest.mark.parametrize("name", NAMES)
def test_avx2(name, tmp_path):
    assert machine.machine("haswell") == machine.AVX2
    model, assembly, module, inputs = compile_for("haswell", name, tmp_path)
    assert "vfmadd" in assembly and "ymm" in assembly and "zmm" not in assembly
    assert_matches(model(*inputs), module, inputs)


@on_x86
@pytest.mark.parametrize("sizes", [None, {0: {2: "height", 3: "width"}}])
def test_avx2_unrolls_a_stems_channels_only_at_static_sizes(tmp_path, sizes):
    stem, x = torch.nn.Conv2d(3, 32, 3, 2).eval(), channels_last(torch.randn(1, 3, 33, 33))
    padc.compile(stem, [x], cpu="haswell", dynamic_shapes=sizes, dump_to=tmp_path)
    chosen = next(tmp_path.glob("*choose-tiles.mlir")).read_text()
    assert ("block = {c = 3 " in chosen) == (sizes is None)


@pytest.mark.parametrize("name", NAMES[:3])
def test_neon_compiles(name, tmp_path):
    _, assembly, *_ = compile_for("neoverse-n1", name, tmp_path)
    assert "fmla\tv" in assembly


@on_x86
@pytest.mark.parametrize(
    ("cpu", "register", "message"),
    [
        ("znver4", "zmm", "needs CPU features that this machine lacks: avx512f"),
        ("neoverse-n1", ".4s", "is compiled for aarch64, but this machine is x86_64"),
    ],
)
def test_code_that_cannot_run_here_is_saved_but_refused(
    cpu, register, message, tmp_path, monkeypatch
):
    flags = features.host_flags() - {"avx512f"}
    monkeypatch.setattr(features, "host_flags", lambda: flags)
    model = padc.compile(small_conv.write(tmp_path), cpu=cpu, dump_to=tmp_path)
    assert register in next(tmp_path.glob("*.s")).read_text()
    model.save(tmp_path / "model.vmfb")
    with pytest.raises(padc.Error, match=f"model.vmfb {message}"):
        padc.load(tmp_path / "model.vmfb")
    with pytest.raises(padc.Error, match=message):
        small_conv.assert_right(model)


@on_x86
def test_the_host_runs_its_own_code_whatever_linux_calls_its_features(monkeypatch):
    assert "sse4.2" in machine.needs().features
    flags = features.host_flags() - {"sse4_2"}
    monkeypatch.setattr(features, "host_flags", lambda: flags)
    assert not machine.needs().missing()
    assert machine.needs("x86-64-v2").missing() == ["sse4.2"]


def test_a_printed_step_keeps_its_processor(tmp_path, capsys):
    source, step = str(small_conv.write(tmp_path)), str(tmp_path / "step.mlir")
    assert padc_compile.main([source, "--cpu", "a64fx", "--compile-to", "input", "-o", step]) == 0
    assert padc_run.main([step]) == 1
    assert re.search("compiled for aarch64|lacks: sve", capsys.readouterr().err)


@pytest.mark.slow
def test_the_plugin_builds_for_another_processor(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert padc_compile.main(["--iree-flags", "--cpu", "znver4"]) == 0
    flags = [*capsys.readouterr().out.split(), f"--iree-hal-dump-executable-files-to={tmp_path}"]
    command = [find_tool("iree-compile"), *flags, small_conv.write(tmp_path)]
    subprocess.run([*command, "-o", tmp_path / "out.vmfb"], check=True, capture_output=True)
    assembly = next(tmp_path.glob("*.s")).read_text()
    assert "padc_conv_0" in assembly and "zmm" in assembly


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpu": "pentium9"}, "unknown processor 'pentium9': give LLVM's name"),
        ({"cpu": ""}, "unknown processor ''"),
        ({"cpu": 4}, "unknown processor 4"),
        ({"cpu": "znver4", "target": "cuda"}, "only for cpu and rocm, not cuda"),
    ],
)
def test_a_processor_that_cannot_be_chosen(options, message, tmp_path):
    with pytest.raises(padc.Error, match=message):
        padc.compile(small_conv.write(tmp_path), **options)


def test_many_threads_each_get_a_tile_and_a_part_of_a_large_filter():
    module, inputs = conv((1, 512, 7, 7), 512, 1, F32)()

    def tiling_for(threads):
        chosen = Build(module, inputs, Options(threads=threads)).lower("choose-tiles").module
        (tiling,) = map(Tiling.read, kernels(chosen.operation, bufferized=False))
        return tiling

    assert tiling_for(1) == tiling_for(2)
    assert tiling_for(16).size("k") <= 512 // 8
    assert_matches(padc.compile(module, inputs, threads=16)(*inputs), module, inputs)
