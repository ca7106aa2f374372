"""Kernels in HIVM: accepted by Huawei's compiler, and run through its lowering against torch."""

import random
from functools import partial, reduce

import pytest
import torch
from layers import BF16, F16, F32, Call, channels_last
from programs import Program
from test_mlir_gradients import unpads
from torch.nn import functional as F

import padc
from padc.benchmarks import workloads
from padc.driver.build import Build
from padc.options import Options
from padc.support.check import TOLERANCES
from padc.targets.ascend import chip, hivm, vendor
from padc.tools import compile as padc_compile
from padc.tools import run as padc_run

needs_tools = pytest.mark.skipif(vendor.folder() is None, reason="needs padc[ascend]")
aten = torch.ops.aten
BACKWARDS = {"reflect": "reflection", "replicate": "replication"}


def randn(*shape, dtype=F32):
    return torch.randn(shape).to(dtype)


def check(cases):
    """Compile the cases as one model. Each is a function and its inputs. Gives the model."""
    counts = [len(inputs) for _, *inputs in cases]

    def together(*given):
        rest = iter(given)
        return [case[0](*(next(rest) for _ in range(n))) for case, n in zip(cases, counts)]

    inputs = [x for _, *rest in cases for x in rest]
    model = padc.compile(Call(together), inputs, "ascend")
    exact = together(*(x.double() if x.is_floating_point() else x for x in inputs))
    for number, (actual, eager, expected) in enumerate(
        zip(model(*inputs), together(*inputs), exact)
    ):
        tolerance = TOLERANCES.get(str(eager.dtype).removeprefix("torch."), 0)
        assert actual.dtype == eager.dtype
        torch.testing.assert_close(
            actual.to(expected.dtype),
            expected,
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=lambda text, number=number: f"case {number}, {cases[number][0]}: {text}",
        )
    return model


def makers(model):
    return {kernel.by for kernel in model.kernels}


def pad(amounts, mode="constant", value=None):
    return partial(F.pad, pad=amounts, mode=mode, value=value)


def pad_backward(amounts, mode, gradient):
    shape = list(gradient.shape)
    for axis, (low, high) in enumerate(zip(amounts[::2], amounts[1::2])):
        shape[-1 - axis] -= low + high
    op = getattr(aten, f"{BACKWARDS[mode]}_pad{len(amounts) // 2}d_backward")
    return op(gradient, gradient.new_empty(shape), amounts)


def unpad(amounts, mode):
    return partial(pad_backward, amounts, mode)


def with_specials(x):
    x.view(-1)[:5] = torch.tensor([float("nan"), float("inf"), -float("inf"), 0.0, -0.0])
    return x


@needs_tools
def test_pads_fills_and_gradients():
    torch.manual_seed(0)
    cases = [
        (pad((3, -1, 0, 2), value=-1.5), randn(2, 3, 9, 37)),
        (pad((3, 1, 2, 2), "reflect"), randn(2, 8, 9, 7, dtype=BF16)),
        (pad((1, 2, 2, 0, 1, 1), "replicate"), randn(1, 3, 4, 5, 7, dtype=F16)),
        (pad((700, 9), "circular"), randn(1, 2, 30_001)),
        (unpad((1, 2, 3, 4), "replicate"), with_specials(randn(8, 40, 71, 131, dtype=BF16))),
        (unpad((19, -2), "reflect"), randn(2, 3, 5000)),
        (lambda x, value: torch.fill(x, value), randn(4099), torch.tensor(3.5)),
    ]
    assert makers(check(cases)) == {"padc"}


@needs_tools
def test_elementwise_ops():
    torch.manual_seed(0)
    cases = [
        (lambda x, b: F.gelu(torch.relu(x * b) - 1), with_specials(randn(5, 30, 70)), randn(30, 1)),
        (lambda x, y: torch.tanh(x.T / y), randn(50, 33, dtype=F16), randn(33, 50, dtype=F16)),
    ]
    assert makers(check(cases)) == {"padc"}


@needs_tools
def test_other_ops_run_on_the_host():
    torch.manual_seed(0)
    cases = [
        (lambda x, w: torch.relu(x @ w), randn(9, 20), randn(20, 12)),
        (pad((2, 1), "reflect"), randn(2, 3, 9, dtype=torch.float64)),
    ]
    model = check(cases)
    assert [kernel.name for kernel in model.kernels if kernel.by == "padc"] == ["padc_map_0"]


@needs_tools
@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int16, torch.int32, torch.int64])
def test_pads_and_fills_of_integers(dtype):
    torch.manual_seed(0)
    x = (randn(200, 30, 200) * 3).int().to(dtype)
    cases = [(pad((1, 2), value=1), x), (pad((1, 2), "circular"), x), (torch.ones_like, x)]
    assert makers(check(cases)) == {"padc"}


@needs_tools
@pytest.mark.slow
def test_masks_integers_and_a_long_chain():
    torch.manual_seed(0)
    mask, x = randn(40, 1, 200) > 0, randn(40, 30, 200)
    whole = [(randn(*shape) * 9).int() for shape in ((20, 30, 200), (30, 1))]
    cases = [
        (lambda mask, x: x.masked_fill(mask, -3.0), mask, x),
        (lambda mask, x: (x > 0) & mask, mask, x),
        (lambda a, b: (a * b - 3 + a) & b, *whole),
        (lambda a: a.float() / 2 + (a.int() + 1), (x * 40).to(torch.int8)),
        # Canonicalization makes this a comparison of integers.
        (lambda a, b: (a.float() > 0.5) ^ (a == b), *whole),
        (lambda x: reduce(lambda y, _: F.gelu(y) / 2 + x, range(4), x), x),
    ]
    assert makers(check(cases)) == {"padc"}


@needs_tools
@pytest.mark.slow
def test_the_backward_of_each_mode_with_crops(tmp_path):
    unpads(program := Program())
    assert program.check(program.write(tmp_path), "ascend") == ["unpad"] * len(program.results)


MODEL = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return {}

def build():
    return Model(), [torch.randn(4, 60, 130)]
"""


def source(folder, expression):
    (folder / "model.py").write_text(MODEL.format(expression))
    return f"{folder / 'model.py'}:build"


PADS = "torch.nn.functional.pad(x, (1, 2), 'reflect') * 2, torch.full_like(x, 3)"


@needs_tools
def test_the_commands(tmp_path, capsys):
    model, file = source(tmp_path, PADS), tmp_path / "model.hivm"
    assert padc_run.main([model, "--target", "ascend", "--check"]) == 0
    assert "2 by padc, 0 by iree" in capsys.readouterr().out
    assert padc_compile.main([model, "--target", "ascend", "-o", str(file)]) == 0
    assert vendor.compile("both", file.read_text()).count("hacc.entry") == 2


def kernel_that_casts(size, source, result):
    narrow, wide, stored = (
        f"memref<{size}x{element}, #hivm.address_space<{space}>>"
        for element, space in ((source, "ub"), (result, "ub"), (result, "gm"))
    )
    return f"""
    func.func @k(%y: {stored}, %value: {source})
        attributes {{hacc.entry, hacc.function_kind = #hacc.function_kind<DEVICE>}} {{
      %a = memref.alloc() : {narrow}
      %b = memref.alloc() : {wide}
      hivm.hir.vbrc ins(%value : {source}) outs(%a : {narrow})
      hivm.hir.vcast ins(%a : {narrow}) outs(%b : {wide})
      hivm.hir.store ins(%b : {wide}) outs(%y : {stored})
      return
    }}"""


@needs_tools
def test_a_kernel_that_the_device_could_not_run_is_refused():
    assert "call @vcast_half_to_float" in vendor.compile("k", kernel_that_casts(64, "f16", "f32"))
    with pytest.raises(padc.Error, match="bishengir-compile refuses the kernel k: ub overflow"):
        vendor.compile("k", kernel_that_casts(50_000, "f16", "f32"))
    with pytest.raises(padc.Error, match="vcast_int8_t_to_int32_t.*library lacks"):
        vendor.compile("k", kernel_that_casts(64, "i8", "i32"))


def test_without_the_tools_hivm_is_written_but_nothing_runs(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(vendor, "folder", lambda: None)
    model, file = source(tmp_path, PADS), tmp_path / "model.hivm"
    assert padc_compile.main([model, "--target", "ascend", "-o", str(file)]) == 0
    assert file.read_text().count("hivm.hir.store") == 2
    assert padc_run.main([model, "--target", "ascend"]) != 0
    assert "pip install 'padc[ascend]'" in capsys.readouterr().err
    assert padc_compile.main([model, "-o", str(file)]) != 0
    assert "needs the target ascend, not cpu" in capsys.readouterr().err


def test_an_op_that_stays_on_the_host_is_named(tmp_path, capsys):
    flags = [source(tmp_path, "x.floor()"), "--target", "ascend"]
    assert padc_compile.main([*flags, "--explain", "-o", str(tmp_path / "model.hivm")]) != 0
    printed = capsys.readouterr()
    assert "ascend has no kernel for 'math.floor' on f32" in printed.out
    assert "no kernel for ascend" in printed.err


def cores_of_accepted_kernels(module, inputs):
    lowered = Build(module, inputs, Options("ascend")).lower("lower-to-ascend").module
    assert "hivm.hir.set_flag" in vendor.compile("all", hivm.export(lowered).decode())
    return [kernel.attributes[hivm.BLOCK_DIM].value for kernel in hivm.entries(lowered.operation)]


ROWS = workloads.PAD_BACKWARD | workloads.FILLS
MOST_RUN = 2**24  # A row with more elements runs on a part of its batch and channels.


@needs_tools
@pytest.mark.slow
@pytest.mark.parametrize("row", ROWS)
def test_a_row_of_the_benchmarks(row):
    with torch.device("meta"):
        module, inputs = ROWS[row]("cuda")
    # Memory that is never touched costs nothing.
    (cores,) = cores_of_accepted_kernels(
        module, [torch.empty(x.shape, dtype=x.dtype) for x in inputs]
    )
    assert cores >= (chip.VECTOR_CORES * 2) // 3
    if inputs[0].dim() == 4 and inputs[1].numel() > MOST_RUN:
        inputs = [x[:1, :8] for x in inputs]
    if row in workloads.FILLS:
        given = [torch.empty(inputs[0].shape), torch.tensor(3.5)][: len(inputs)]
        assert bool((padc.compile(module, given, "ascend")(*given) == 3.5).all())
    else:
        check([(module, *(randn(*x.shape, dtype=x.dtype) for x in inputs))])


EPILOGUES = [
    lambda x, y: x,
    lambda x, y: x,
    lambda x, y: torch.relu(x + y),
    lambda x, y: F.silu(x) * y,
    lambda x, y: torch.where(x > y, -x, y.abs().sqrt()),
    lambda x, y: torch.maximum(x, y) - torch.minimum(x, y).clamp(-0.5, 0.5),
    lambda x, y: F.gelu(x, approximate="tanh") + torch.erf(y),
    lambda x, y: ((x != y) ^ (x.isnan() | (y <= 0))).to(x.dtype),
    lambda x, y: (x.float() * x.float() + 1).rsqrt().log() + y.float(),
    lambda x, y: F.leaky_relu(x) + F.hardswish(y),
    lambda x, y: x[..., ::2] * 2,
    lambda x, y: x.transpose(-1, -2).contiguous() + 1,
]


def drawn_case(draw):
    """A pad or its backward with elementwise ops after it, and whether any amount is not zero."""
    axes, dtype = draw.randint(1, 3), draw.choice([F32, F16, BF16])
    sizes = [[2, 5, 64, 1000, 30_011], [2, 3, 17, 64, 300], [2, 3, 9, 33]][axes - 1]
    shape = [draw.choice([1, 2, 5]), draw.choice([1, 3, 16]), *draw.choices(sizes, k=axes)]
    mode = draw.choice(["constant", "reflect", "replicate", "circular"])
    crops = mode != "circular" and draw.random() < 0.3
    amounts = tuple(
        draw.choice([0, 1, draw.randint(-((size - 1) // 2) * crops, min(size - 1, 40))])
        for size in shape[:1:-1]
        for _ in range(2)
    )
    first, x = pad(amounts, mode, -1.5 if mode == "constant" else None), randn(*shape, dtype=dtype)
    if mode in BACKWARDS and draw.random() < 0.6:
        first, x = unpad(amounts, mode), randn(*first(x).shape, dtype=dtype)
    x = channels_last(x) if draw.random() < 0.25 else x
    other = [size if draw.random() < 0.6 else 1 for size in first(x).shape]
    number = draw.randrange(len(EPILOGUES))
    # The reference rounds the pad's result as the kernel does, or a comparison might differ.
    return (partial(drawn, first, dtype, number), x, randn(*other, dtype=dtype)), any(amounts)


def drawn(first, dtype, epilogue, x, y):
    return EPILOGUES[epilogue](first(x).to(dtype).to(x.dtype), y)


@needs_tools
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(200))
def test_a_drawn_case(seed):
    torch.manual_seed(seed)
    case, pads = drawn_case(random.Random(seed))
    assert any("pad_" in kernel.name for kernel in check([case]).kernels) or not pads
