"""`padc.compile`, `padc.load` and the calls of what they return."""

import copy
import pickle
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import padc
from padc.api import compile_stock
from padc.runtime import signature

SHAPE = (2, 3, 6, 5)


def close(actual: Any, expected: Any, tolerance: float = 2e-4) -> None:
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def image() -> torch.Tensor:
    return torch.randn(SHAPE).contiguous(memory_format=torch.channels_last)


class Function(nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*inputs)


@pytest.fixture(scope="module")
def conv() -> nn.Module:
    torch.manual_seed(0)
    return nn.Conv2d(3, 4, 3, padding=1).requires_grad_(False)


@pytest.fixture(scope="module")
def compiled(conv: nn.Module) -> padc.Model:
    return padc.compile(conv, [image()])


@pytest.fixture(scope="module")
def saved(compiled: padc.Model, tmp_path_factory: pytest.TempPathFactory) -> Path:
    path = tmp_path_factory.mktemp("artifacts") / "conv.vmfb"
    compiled.save(path)
    return path


def test_torch_in_torch_out_with_the_layout_of_torch(conv: nn.Module, compiled: padc.Model) -> None:
    x = image()
    close(compiled(x), conv(x))
    assert compiled(x).stride() == conv(x).stride()


def test_an_input_goes_by_its_name_too(conv: nn.Module, compiled: padc.Model) -> None:
    close(compiled(input=(x := image())), conv(x))
    with pytest.raises(padc.Error, match=r"^input: expected float32\[2, 3, 6, 5\], but got a str"):
        compiled(input="image")
    with pytest.raises(padc.Error, match="unexpected argument 'x': the model takes input"):
        compiled(x=x)


def test_numpy_in_numpy_out(conv: nn.Module, compiled: padc.Model) -> None:
    x = image()
    y = compiled(x.numpy())
    assert isinstance(y, np.ndarray)
    close(torch.from_numpy(y), conv(x))


def test_results_are_not_overwritten_by_later_calls(conv: nn.Module, compiled: padc.Model) -> None:
    inputs = [image() for _ in range(3)]
    close([compiled(x) for x in inputs], [conv(x) for x in inputs])


def test_inputs_that_need_a_copy(conv: nn.Module, compiled: padc.Model) -> None:
    misaligned = torch.randn(181)[1:].view(2, 6, 5, 3).permute(0, 3, 1, 2)
    strided = torch.randn(2, 3, 6, 10)[..., ::2]
    broadcast = torch.randn(5).expand(SHAPE)
    for x in (torch.randn(SHAPE), misaligned, strided, broadcast, torch._neg_view(image())):
        close(compiled(x), conv(x))
        close(torch.from_numpy(compiled(x.numpy(force=True))), conv(x))


def test_read_only_and_differentiable_inputs(conv: nn.Module, compiled: padc.Model) -> None:
    x = image()
    array = x.numpy()
    array.flags.writeable = False
    close(torch.from_numpy(compiled(array)), conv(x))
    close(compiled(x.clone().requires_grad_()), conv(x))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([], "expected 1 input(s) (float32[2, 3, 6, 5]), but got 0"),
        ([torch.zeros(2, 3, 6, 4)], "expected float32[2, 3, 6, 5], but got float32[2, 3, 6, 4]"),
        ([torch.zeros(SHAPE).half()], "expected float32[2, 3, 6, 5], but got float16[2, 3, 6, 5]"),
        ([np.zeros(SHAPE)], "expected float32[2, 3, 6, 5], but got float64[2, 3, 6, 5]"),
        ([np.zeros(3, np.float32)], "expected float32[2, 3, 6, 5], but got float32[3]"),
        ([torch.zeros(SHAPE, device="meta")], "compiled for cpu, but got inputs on meta"),
        ([torch.zeros(SHAPE).to_sparse()], "but got a torch.sparse_coo tensor"),
        (["image"], "input 0: expected float32[2, 3, 6, 5], but got a str"),
    ],
)
def test_wrong_inputs(compiled: padc.Model, inputs: list[Any], message: str) -> None:
    with pytest.raises(padc.Error) as raised:
        compiled(*inputs)
    assert message in str(raised.value)


def test_calls_from_several_threads(conv: nn.Module, compiled: padc.Model) -> None:
    inputs = [image() for _ in range(64)]
    with ThreadPoolExecutor(4) as pool:
        close(list(pool.map(compiled, inputs)), [conv(x) for x in inputs])


@pytest.mark.parametrize("threads", [None, 1, 3])
def test_load(conv: nn.Module, compiled: padc.Model, saved: Path, threads: int | None) -> None:
    loaded, x = padc.load(saved, threads), image()
    close(loaded(x), conv(x))
    assert loaded.kernels == compiled.kernels != []


def test_stock_iree_runs_the_artifact(conv: nn.Module, saved: Path, tmp_path: Path) -> None:
    x = image()
    np.save(tmp_path / "x.npy", x.permute(0, 2, 3, 1))
    tool = Path(sys.executable).with_name("iree-run-module")
    flags = [f"--module={saved}", "--function=main", "--input=@x.npy", "--output=@y.npy"]
    subprocess.run([tool, *flags], cwd=tmp_path, check=True)
    close(torch.from_numpy(np.load(tmp_path / "y.npy")), conv(x).permute(0, 2, 3, 1))


def test_running_needs_neither_torch_nor_the_compiler(saved: Path) -> None:
    script = (
        "import sys, numpy, padc\n"
        f"y = padc.load(sys.argv[1])(numpy.ones({SHAPE}, 'float32'))\n"
        "print(y.shape, 'torch' in sys.modules, 'iree.compiler' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script, saved], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("(2, 4, 6, 5) False False\n", "")


def test_damaged_artifacts(saved: Path, tmp_path: Path) -> None:
    good, path = saved.read_bytes(), tmp_path / "bad.vmfb"
    flipped = good[:100] + bytes([good[100] ^ 1]) + good[101:]
    for contents, message in [(flipped, "damaged"), (good[:-20], "truncated"), (b"", "empty")]:
        path.write_bytes(contents)
        with pytest.raises(padc.Error, match=message):
            padc.load(path)


def test_a_later_format_is_refused(saved: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(signature, "FORMAT_VERSION", 1)
    with pytest.raises(padc.Error, match="has format 2, but this padc reads formats up to 1"):
        padc.load(saved)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="they are compiled for x86-64-v2")
def test_artifacts_of_format_1() -> None:
    """padc 42ee415 wrote them. The first has a convolution whose weights are all 0.5."""
    folder = Path(__file__).with_name("format_1")
    nested, x, count = padc.load(folder / "nested.vmfb"), torch.randn(1, 2, 4), torch.zeros(3)
    y = nn.functional.conv1d(x, torch.full((2, 2, 3), 0.5), padding=1)
    close((nested(x, count), count), ({"y": y, "rest": [x * 2, None]}, torch.ones(3)))
    assert padc.load(folder / "dynamic.vmfb")(np.ones(5, np.float32)).tolist() == [2] * 5


def test_saving_keeps_permissions(compiled: padc.Model, tmp_path: Path) -> None:
    path = tmp_path / "model.vmfb"
    path.touch()
    for mode in (0o600, 0o664, 0o755):
        path.chmod(mode)
        compiled.save(path)
        assert path.stat().st_mode & 0o777 == mode


def test_pickle_and_copies(conv: nn.Module, compiled: padc.Model) -> None:
    x = image()
    compiled(x)
    for f in (pickle.loads(pickle.dumps(compiled)), copy.deepcopy(compiled), copy.copy(compiled)):
        f.reset()
        close((f(x), f.new_stream()(x)), (conv(x), conv(x)))
        assert (f.kernels, f.signature, f.state) == (compiled.kernels, compiled.signature, {})


def test_a_failed_save_leaves_nothing(compiled: padc.Model, tmp_path: Path) -> None:
    (tmp_path / "folder").mkdir()
    with pytest.raises(padc.Error, match="cannot write .*folder: Is a directory"):
        compiled.save(tmp_path / "folder")
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]


def test_weights_are_a_snapshot() -> None:
    layer, x = nn.Linear(4, 3).requires_grad_(False), torch.randn(2, 4)
    f, expected = padc.compile(layer, [x]), layer(x)
    layer.weight.zero_()
    close(f(x), expected)


def test_nested_and_repeated_results() -> None:
    def forward(x: torch.Tensor) -> Any:
        y = x + 1
        return y, [y, x, None], {"flat": (y * 2).view(-1), "zeros": torch.zeros(3), "t": y.t()}

    x = torch.randn(4, 5)
    f = padc.compile(Function(forward), [x])
    close(f(x), forward(x))
    assert f(x)[2]["t"].stride() == (1, 5)


def test_a_mutated_input_changes_for_the_caller() -> None:
    f = padc.compile(Function(lambda x, y: x + y.mul_(2)), [image(), image()])
    x, y = torch.ones(SHAPE), torch.ones(SHAPE)
    close(f(x, y), torch.full(SHAPE, 3.0))
    close(f(x.numpy(), y.numpy()), np.full(SHAPE, 5, np.float32))
    close((x, y), (torch.ones(SHAPE), torch.full(SHAPE, 4.0)))


def test_a_result_that_is_only_a_copy() -> None:
    x = torch.randn(3)
    y = padc.compile(nn.Identity(), [x])(x)
    close(y, x)
    assert y.data_ptr() != x.data_ptr()


def test_one_example_given_twice_is_two_inputs() -> None:
    x, y = torch.randn(2, 3).unbind()
    close(padc.compile(Function(torch.sub), [x, x])(x, y), x - y)


def test_wide_narrow_and_unsigned_types() -> None:
    def forward(*inputs: torch.Tensor) -> Any:
        double, long, brain, byte, mask = inputs
        return double + 1e-12, long + 1, brain * 2, byte + 1, ~mask

    inputs = [
        torch.ones(3, dtype=torch.float64),
        torch.tensor(2**40),
        torch.randn(3).bfloat16(),
        torch.tensor([1, 200], dtype=torch.uint8),
        torch.tensor([True, False]),
    ]
    f = padc.compile(Function(forward), inputs)
    close(f(*inputs), forward(*inputs), tolerance=0)
    arrays = [x.numpy() if x.dtype != torch.bfloat16 else None for x in inputs]
    arrays[2] = np.array([1.5, -2, 3], ml_dtypes.bfloat16)
    doubled = f(*arrays)[2]
    assert (doubled.dtype, doubled.tolist()) == (ml_dtypes.bfloat16, [3, -4, 6])


def test_empty_tensors() -> None:
    x = torch.zeros(0, 3)
    close(padc.compile(nn.ReLU(), [x])(x), x)


def test_stock_has_no_padc_kernel() -> None:
    layer, x = nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), image()
    f = compile_stock(layer, [x], "cpu")
    close(f(x), layer(x))
    assert {kernel.by for kernel in f.kernels} == {"iree"}


def test_compiling_for_cuda_needs_no_gpu(tmp_path: Path) -> None:
    f = padc.compile(nn.ReLU(), [image().half()], "cuda", dump_to=tmp_path)
    f.save(tmp_path / "relu.vmfb")
    loaded = padc.load(tmp_path / "relu.vmfb")
    assert (loaded.target, len(loaded.kernels)) == ("cuda", 1)
    assert any(".entry" in path.read_text() for path in tmp_path.glob("*.ptx"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((nn.ReLU(),), "needs example inputs"),
        ((nn.ReLU(), ["x"]), "input 0: expected a tensor, an array or a number"),
        ((nn.ReLU(), [image()], "tpu"), "unknown target 'tpu': choose from cpu, cuda"),
        ((nn.ReLU(), [image()], "cpu", 0), "threads must be a number from 1 to 64"),
        ((nn.Linear(7, 2), [image()]), "torch cannot export the model"),
        ((nn.BatchNorm2d(3), [image()]), r"call \.eval\(\) first"),
        ((42, [image()]), "expected a torch module or a path"),
    ],
)
def test_what_cannot_be_compiled(arguments: tuple[Any, ...], message: str) -> None:
    with pytest.raises(padc.Error, match=message):
        padc.compile(*arguments)


def test_host_inputs_go_to_torchs_current_gpu(monkeypatch):
    """The device is never opened, so this needs no GPU."""

    def refuse(self, index):
        raise padc.Error(f"GPU {index}")

    f = padc.compile(nn.ReLU(), [image()], "cuda")
    monkeypatch.setattr(padc.Model, "_open", refuse)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    for index, x in enumerate([image(), image().numpy(), image()], 1):
        monkeypatch.setattr(torch.cuda, "current_device", lambda index=index: index)
        with pytest.raises(padc.Error, match=f"GPU {index}"):
            f(x)


@pytest.mark.gpu
def test_cuda_calls() -> None:
    layer = nn.Conv2d(64, 64, 3, padding=1).half().requires_grad_(False)
    x = torch.randn(2, 64, 16, 16).half().contiguous(memory_format=torch.channels_last)
    f, expected = padc.compile(layer, [x], "cuda"), layer(x)
    close(f(x.cuda()), expected.cuda(), 4e-3)
    close(f(x), expected, 4e-3)
    close(torch.from_numpy(f(x.numpy())), expected, 4e-3)


@pytest.mark.gpu
def test_cuda_waits_for_the_current_stream() -> None:
    f = padc.compile(nn.ReLU(), [torch.zeros(256)], "cuda")
    f(torch.zeros(256, device="cuda"))
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(256, device="cuda")
        torch.cuda._sleep(50_000_000)
        close(f(x.add_(3)).cpu(), torch.full([256], 3.0))
