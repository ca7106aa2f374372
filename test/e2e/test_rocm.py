"""The target rocm: what it compiles to. test_rocm_emulated.py runs the code."""

import re
import subprocess

import iree.runtime as rt
import pytest
import torch
from iree.compiler.tools import binaries
from layers import LAYERS, build

import padc
from padc.benchmarks import cdna_assembly, networks, workloads
from padc.benchmarks.cdna_assembly import Assembly, loaded_bytes, mfmas
from padc.benchmarks.cuda_artifacts import without_data
from padc.benchmarks.plugin import FORMS
from padc.benchmarks.workloads import CONVS, MODELS
from padc.plugin.flags import iree_flags
from padc.runtime.rocm.emulator import VARIABLE
from padc.targets.rocm.cdna import CHIPS

QUICK = {("ck_grouped", "gfx942"), ("vae_512_256", "gfx950"), ("reflect", "gfx950")}


def cases(names, quick):
    """Each of `names` on each chip. Those that are not `quick` are slow."""
    return [
        pytest.param(name, chip, marks=[] if (name, chip) in quick else pytest.mark.slow)
        for name in names
        for chip in CHIPS
    ]


@pytest.mark.parametrize(("name", "chip"), cases(CONVS, QUICK))
def test_assembly(name, chip):
    kernels = cdna_assembly.of_padc(without_data(CONVS[name]), chip)
    for kernel in kernels:
        assert kernel.spills == kernel.metadata["private_segment_fixed_size"] == 0
        assert kernel.lds_bytes <= {"gfx942": 64, "gfx950": 160}[chip] * 1024
        assert_waits_for_direct_loads(kernel)
    loop = kernels[-1].inner_loop()
    assert bool(mfmas(loop)) != name.startswith("depthwise")
    if name not in ("depthwise_3x3", "depthwise_7x7", "resnet_stem"):
        loads = [line for line in kernels[-1].lines if line.startswith("buffer_load_dwordx4")]
        assert loads and all(line.endswith(" lds") == (chip == "gfx950") for line in loads)


def assert_waits_for_direct_loads(kernel):
    """On no path is LDS read after a barrier that a direct load has outlasted.

    The emulator cannot tell, since it finishes each load at once.
    """
    blocks, edges = cdna_assembly.control_flow(kernel.lines)
    pending, seen = [(0, False, False)], set()
    while pending:
        number, in_flight, outlasted = pending.pop()
        for line in blocks[number]:
            assert not (outlasted and line.startswith("ds_read"))
            outlasted = in_flight if line == "s_barrier" else outlasted
            in_flight = line.endswith(" lds") or (in_flight and "vmcnt(0)" not in line)
        following = {(successor, in_flight, outlasted) for successor in edges[number]}
        pending += following - seen
        seen |= following


def test_a_missing_wait_is_found():
    load, wait, read = "buffer_load_dwordx4 v0 lds", "s_waitcnt vmcnt(0)", "ds_read_b128 v0"
    assert_waits_for_direct_loads(Assembly([load, wait, "s_barrier", load, read], {}))
    with pytest.raises(AssertionError):
        assert_waits_for_direct_loads(Assembly([load, "s_barrier", wait, read], {}))


def test_the_reader_finds_the_innermost_loop():
    inner = ["buffer_load_dwordx2 v0", "s_cbranch_scc1 .LBB0_3", "global_load_ushort v1"]
    inner += [".LBB0_3:", "v_mfma_f32_32x32x8_f16 a0", "s_cbranch_scc0 .LBB0_2"]
    lines = ["s_nop 0", ".LBB0_1:", "global_load_dword v2", ".LBB0_2:", *inner]
    loop = Assembly([*lines, "s_cbranch_vccnz .LBB0_1", "s_endpgm"], {}).inner_loop()
    assert (len(loop), mfmas(loop), loaded_bytes(loop)) == (5, 2, 64 * (8 + 2))


def nsnet2():
    return workloads.build(MODELS["nsnet2_frame"], "cpu")


def resnet50():
    image = torch.randn(1, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    return networks.resnet50().eval().half(), [image.half()]


NETWORKS = {"nsnet2": nsnet2, "resnet50": resnet50}


@pytest.mark.parametrize(("name", "chip"), cases(NETWORKS, set()))
def test_a_network_compiles(name, chip):
    model = padc.compile(*NETWORKS[name](), "rocm", cpu=chip)
    products = [k for k in model.kernels if k.name.startswith(("padc_conv", "padc_matmul"))]
    assert len(products) == {"nsnet2": 8, "resnet50": 54}[name]


@pytest.mark.parametrize(("name", "chip"), cases(NETWORKS, {("nsnet2", "gfx950")}))
def test_a_network_compiles_through_the_plugin(name, chip, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    FORMS["input"](*NETWORKS[name](), source := tmp_path / "model.mlir")
    command = [binaries.find_tool("iree-compile"), *iree_flags("rocm", chip), source]
    done = subprocess.run([*command, "-o", tmp_path / "model.vmfb"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    counts = re.findall(r"padc\.padc_(?:conv|matmul).*, (\d+)$", done.stderr, re.MULTILINE)
    assert sum(map(int, counts)) == {"nsnet2": 8, "resnet50": 54}[name]
    assert chip.encode() in (tmp_path / "model.vmfb").read_bytes()


def has_device():
    try:
        return bool(rt.get_driver("hip").query_available_devices())
    except RuntimeError:
        return False


def test_an_artifact_loads_anywhere_and_says_what_a_call_needs(tmp_path, monkeypatch):
    module, inputs = build(LAYERS["pad_value"])
    padc.compile(module, inputs, "rocm").save(tmp_path / "model.vmfb")
    model = padc.load(tmp_path / "model.vmfb")
    assert model.target == "rocm"
    monkeypatch.setenv(VARIABLE, str(tmp_path))
    with pytest.raises(padc.Error, match=f"{VARIABLE} must name a checkout of tinygrad"):
        model(*inputs)
    monkeypatch.delenv(VARIABLE)
    if has_device():
        pytest.skip("this machine has an AMD GPU")
    with pytest.raises(padc.Error, match=f"needs an AMD GPU, and none can be opened.*{VARIABLE}"):
        model(*inputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpu": "gfx1100"}, "unknown processor 'gfx1100' for rocm: choose from gfx942, gfx950"),
        ({"tune": True}, "cannot tune for rocm"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(padc.Error, match=message):
        padc.compile(*build(LAYERS["pad_value"]), "rocm", **options)
