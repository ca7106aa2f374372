"""The cpu target on vector units other than the host's."""

import platform
from dataclasses import replace

import pytest
from layers import LAYERS, assert_matches, build

import padc
from padc.targets import cpu
from padc.targets.cpu import machine, tiling

NAMES = ["f32", "f64", "tails", "depthwise_first", "reflect_first"]


def compile_for(unit, flags, name, monkeypatch, folder):
    target = replace(cpu.TARGET, choose_tiling=lambda k: tiling.choose(k, unit), iree_flags=flags)
    monkeypatch.setattr(cpu, "TARGET", target)
    module, inputs = build(LAYERS[name])
    model = padc.compile(module, inputs, dump_to=folder)
    (assembly,) = folder.glob("*.s")
    return model, assembly.read_text(), module, inputs


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
@pytest.mark.parametrize("name", NAMES)
def test_avx2(name, monkeypatch, tmp_path):
    assert machine.machine("haswell") == machine.AVX2
    flags = machine.iree_flags("haswell")
    model, assembly, module, inputs = compile_for(machine.AVX2, flags, name, monkeypatch, tmp_path)
    assert "vfmadd" in assembly and "ymm" in assembly and "zmm" not in assembly
    assert_matches(model(*inputs), module, inputs)


@pytest.mark.parametrize("name", NAMES[:3])
def test_neon_compiles(name, monkeypatch, tmp_path):
    flags = [*machine.iree_flags("neoverse-n1"), "--iree-llvmcpu-target-triple=aarch64-linux-gnu"]
    _, assembly, *_ = compile_for(machine.NEON, flags, name, monkeypatch, tmp_path)
    assert "fmla\tv" in assembly
