"""What each front end hands to the passes, and that it computes the right values."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn
from torch.nn import functional as F

import padc
from padc import frontends
from padc.driver.crosscheck import crosscheck
from padc.passes.support import edit

DYNAMIC_PAD = """
func.func private @unused() { return }
func.func @padded(%x: tensor<?x?xf32>, %low: index, %fill: f32) -> (tensor<?x?xf32>, index) {
  %y = tensor.pad %x low[%low, 0] high[0, 1] {
  ^bb0(%i: index, %j: index):
    tensor.yield %fill : f32
  } : tensor<?x?xf32> to tensor<?x?xf32>
  %zero = arith.constant 0 : index
  %rows = tensor.dim %y, %zero : tensor<?x?xf32>
  return %y, %rows : tensor<?x?xf32>, index
}
"""

DYNAMIC_PRODUCT = """
func.func @main(%a: tensor<?x?xf32>, %b: tensor<?x4xf32>) -> tensor<?x4xf32> {
  %first = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %rows = tensor.dim %a, %first : tensor<?x?xf32>
  %empty = tensor.empty(%rows) : tensor<?x4xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<?x4xf32>) -> tensor<?x4xf32>
  %c = linalg.matmul ins(%a, %b : tensor<?x?xf32>, tensor<?x4xf32>)
                     outs(%start : tensor<?x4xf32>) -> tensor<?x4xf32>
  return %c : tensor<?x4xf32>
}
"""

LOOP = """
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  %y = scf.for %i = %c0 to %c3 step %c1 iter_args(%t = %x) -> tensor<4xf32> {
    %twice = arith.addf %t, %t : tensor<4xf32>
    scf.yield %twice : tensor<4xf32>
  }
  return %y : tensor<4xf32>
}
"""

TORCH_DIALECT = """
func.func @forward(%x: !torch.vtensor<[1,4],f32>) -> !torch.vtensor<[1,7],f32> {
  %one = torch.constant.int 1
  %two = torch.constant.int 2
  %amounts = torch.prim.ListConstruct %one, %two : (!torch.int, !torch.int) -> !torch.list<int>
  %y = torch.aten.reflection_pad1d %x, %amounts
      : !torch.vtensor<[1,4],f32>, !torch.list<int> -> !torch.vtensor<[1,7],f32>
  return %y : !torch.vtensor<[1,7],f32>
}
"""

BAD_DMA = """func.func @main(%x: tensor<2xf32>) -> tensor<5xf32> {
  %y = "dma.pad"(%x) {low = array<i64: 3>, high = array<i64: 0>, mode = "reflect"}
      : (tensor<2xf32>) -> tensor<5xf32>
  return %y : tensor<5xf32>
}
"""


class Pad(nn.Module):
    def __init__(self, amounts: tuple[int, ...], mode: str) -> None:
        super().__init__()
        self.amounts, self.mode = amounts, mode

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.pad(x, self.amounts, self.mode)


def close(actual: Any, expected: Any, tolerance: float = 2e-4) -> None:
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def op_names(model: Any, inputs: list[Any] | None = None) -> list[str]:
    """The ops of `main` that do more than name a constant or a buffer."""
    module = frontends.import_model(model, inputs).module
    names = [
        op.operation.name for op in edit.find_named(module.operation, "linalg.", "tensor.", "dma.")
    ]
    return [name for name in names if not name.endswith((".empty", ".yield"))]


def write(path: Path, text: str) -> Path:
    path.write_text(text)
    return path


def test_channels_last_arguments_are_in_physical_order() -> None:
    x = torch.zeros(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    module = frontends.import_model(nn.Conv2d(3, 6, 1), [x]).module
    (main,) = edit.find_named(module.operation, "func.func")
    assert str(main.type) == "(tensor<2x4x5x3xf32>) -> tensor<2x4x5x6xf32>"


def test_a_3d_result_is_channels_last_if_its_input_is() -> None:
    x = torch.zeros(2, 4, 4, 4, 4).contiguous(memory_format=torch.channels_last_3d)
    layer = nn.Conv3d(4, 4, 3, padding=1, padding_mode="replicate")
    (result,) = frontends.import_model(layer, [x]).signature.results
    assert result.order == layer(x).dim_order() == (0, 2, 3, 4, 1)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_a_padding_mode_is_one_opaque_op(mode: str) -> None:
    layer = nn.Conv2d(3, 4, 3, padding=(1, 2), padding_mode=mode, bias=False)
    module = frontends.import_model(layer, [torch.zeros(1, 3, 5, 5)]).module
    (pad,) = edit.find_named(module.operation, "dma.", "tensor.pad", "tensor.extract")
    assert (pad.padding.low, pad.padding.high, pad.mode) == ([0, 0, 1, 2], [0, 0, 1, 2], mode)
    assert [use.owner.name for use in pad.result.uses] == ["linalg.conv_2d_nchw_fchw"]


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_negative_amounts_crop(mode: str) -> None:
    pad, x = Pad((-3, 3, 2, -1), mode), torch.randn(1, 2, 5, 6)
    close(padc.compile(pad, [x])(x), pad(x))


def test_batch_norm_folds_into_its_convolution_only() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.BatchNorm2d(4))
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(torch.rand_like(tensor) + 0.5)
    x = torch.randn(2, 3, 5, 5)
    expected = model.eval()(x)
    close(padc.compile(model, [x])(x), expected)
    close(model(x), expected, tolerance=0)
    assert op_names(model[:2], [x]) == ["linalg.broadcast", "linalg.conv_2d_nchw_fchw"]


def test_a_weight_is_transposed_once_at_compile_time() -> None:
    gru, inputs = nn.GRU(5, 7), [torch.zeros(1, 1, 5), torch.zeros(1, 1, 7)]
    module = frontends.import_model(gru, inputs).module
    products = edit.find_named(module.operation, "linalg.matmul")
    weights = {product.operands[1].owner for product in products}
    assert len(products) == 2
    assert [weight.name for weight in weights] == ["arith.constant"] * 2


@pytest.mark.parametrize(
    ("dtype", "bias", "tolerance"), [(torch.float32, False, 2e-4), (torch.float16, True, 4e-3)]
)
def test_depthwise_3d(dtype: torch.dtype, bias: bool, tolerance: float) -> None:
    options: dict[str, Any] = {"stride": (1, 2, 1), "padding": (1, 0, 2), "dilation": (2, 1, 1)}
    layer = nn.Conv3d(4, 4, (2, 3, 3), groups=4, bias=bias, dtype=dtype, **options)
    x = torch.randn(2, 4, 5, 6, 4, dtype=dtype)
    close(padc.compile(layer, [x])(x), layer(x), tolerance)


@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTM, nn.LSTMCell])
def test_other_recurrent_layers(kind: type[nn.Module]) -> None:
    layer, x = kind(4, 5), torch.randn(2, 4)
    close(padc.compile(layer, [x])(x), layer(x))


def test_the_last_states_of_a_batched_lstm_have_their_shape() -> None:
    layer, x = nn.LSTM(4, 5, 2, bidirectional=True).double(), torch.randn(2, 3, 4).double()
    close(padc.compile(layer, [x])(x), layer(x))


def test_global_average_is_a_pooling() -> None:
    lowered = padc.api.lower(
        nn.AdaptiveAvgPool2d(1), [torch.zeros(1, 2, 7, 7)], until="form-kernels"
    )
    assert "flow.dispatch @padc_pool" in str(lowered.module)
    uneven, x = nn.AdaptiveAvgPool2d(3), torch.randn(1, 2, 7, 7)
    close(padc.compile(uneven, [x])(x), uneven(x))


def test_pt2(tmp_path: Path) -> None:
    layer, x = nn.Conv1d(2, 3, 3, padding="same").eval(), torch.randn(2, 2, 9)
    sizes = ({0: torch.export.Dim("batch")},)
    torch.export.save(torch.export.export(layer, (x,), dynamic_shapes=sizes), tmp_path / "m.pt2")
    close(padc.compile(tmp_path / "m.pt2")(x), layer(x))
    more = torch.randn(5, 2, 9)
    close(padc.compile(tmp_path / "m.pt2", [more])(more), layer(more))


def onnx_file(folder: Path, mode: str, opset: int = 19) -> Path:
    """Pad, Conv and Relu, on a batch of any size."""
    weights = {
        "pads": np.array([0, 0, 1, 2, 0, 0, 2, 0]),
        "w": np.random.default_rng(0).standard_normal((4, 3, 3, 3), np.float32),
    }
    graph = helper.make_graph(
        [
            helper.make_node("Pad", ["x", "pads"], ["padded"], mode=mode),
            helper.make_node("Conv", ["padded", "w"], ["sum"], kernel_shape=[3, 3]),
            helper.make_node("Relu", ["sum"], ["y"]),
        ],
        "padded_convolution",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", 3, 5, 6])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["batch", 4, 6, 6])],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", opset)])
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


@pytest.mark.parametrize(
    ("mode", "opset"), [("constant", 11), ("reflect", 13), ("edge", 19), ("wrap", 19)]
)
def test_onnx(tmp_path: Path, mode: str, opset: int) -> None:
    path, x = onnx_file(tmp_path, mode, opset), torch.randn(2, 3, 5, 6).numpy()
    f = padc.compile(path, [x])
    verdict = crosscheck(f, path, [x])
    assert (verdict.reference, verdict.wrong) == ("ONNX Runtime", 0)
    assert f.signature.results[0].shape == (2, 4, 6, 6)
    assert op_names(path, [x])[0] == ("tensor.pad" if mode == "constant" else "dma.pad")


def test_onnx_refuses_a_size_that_is_not_symbolic(tmp_path: Path) -> None:
    with pytest.raises(padc.Error, match=r"expected float32\[\?, 3, 5, 6\], but got .*5, 7\]"):
        padc.compile(onnx_file(tmp_path, "edge"), [np.zeros((1, 3, 5, 7), np.float32)])


def test_mlir_with_dynamic_shapes_and_scalars(tmp_path: Path) -> None:
    f = padc.compile(write(tmp_path / "pad.mlir", DYNAMIC_PAD))
    for shape, low in [((2, 3), 1), ((4, 1), 3)]:
        x = torch.randn(shape)
        y, rows = f(x.numpy(), low, 0.5)
        close(torch.from_numpy(y), F.pad(x, (0, 1, low, 0), value=0.5))
        close(f(x, low, 0.5)[0], torch.from_numpy(y))
        assert rows == shape[0] + low
    with pytest.raises(padc.Error, match="input 1: expected a scalar int64, but got a float"):
        f(x, 1.5, 0.5)


def test_mlir_takes_the_shapes_of_its_inputs(tmp_path: Path) -> None:
    path, a, b = write(tmp_path / "mm.mlir", DYNAMIC_PRODUCT), torch.randn(3, 5), torch.randn(5, 4)
    assert "?" not in str(frontends.import_model(path, [a, b]).module)
    close(padc.compile(path, [a, b])(a, b), a @ b)


def test_mlir_with_control_flow_as_windows_text_and_as_bytecode(tmp_path: Path) -> None:
    text, bytecode = tmp_path / "déjà vu.mlir", io.BytesIO()
    text.write_text(LOOP, encoding="utf-8-sig", newline="\r\n")
    frontends.import_model(text).module.operation.write_bytecode(bytecode)
    (tmp_path / "loop.mlirbc").write_bytes(bytecode.getvalue())
    x = torch.randn(4)
    close(padc.compile(tmp_path / "loop.mlirbc")(x), x * 8)


def test_mlir_in_the_torch_dialect(tmp_path: Path) -> None:
    path = write(tmp_path / "reflect.mlir", TORCH_DIALECT)
    assert op_names(path) == ["dma.pad"]
    assert padc.compile(path)(torch.arange(4.0)[None]).tolist() == [[1, 0, 1, 2, 3, 2, 1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nfunc.func @main( {", r"bad\.mlir:2:\d+: expected"),
        ("", "is empty"),
        ("module {}", "one public function, but found none"),
        ("func.func @a() { return }\nfunc.func @b() { return }", "but found a, b"),
        ("func.func @main(%m: memref<4xf32>) { return }", "but has a memref<4xf32>"),
        (BAD_DMA, r"bad\.mlir:2:8: 'dma.pad' op cannot pad axis 0 of 2 elements by 3"),
        ('func.func @main() {\n"my.op"() : () -> ()\nreturn }', r"bad\.mlir:2:1: 'my.op' op is"),
    ],
)
def test_bad_mlir(tmp_path: Path, text: str, message: str) -> None:
    with pytest.raises(padc.Error, match=message):
        padc.compile(write(tmp_path / "bad.mlir", text))
