"""A padded convolution as MLIR, which compiles sooner than any torch model."""

import numpy as np
import torch

MLIR = """
func.func @main(%x: tensor<1x12x12x8xf32>, %w: tensor<3x3x8x16xf32>) -> tensor<1x12x12x16xf32> {
  %zero = arith.constant 0.0 : f32
  %padded = tensor.pad %x low[0, 2, 1, 0] high[0, 0, 1, 0] {
  ^bb0(%n: index, %h: index, %v: index, %c: index):
    tensor.yield %zero : f32
  } : tensor<1x12x12x8xf32> to tensor<1x14x14x8xf32>
  %zeros = arith.constant dense<0.0> : tensor<1x12x12x16xf32>
  %y = linalg.conv_2d_nhwc_hwcf ins(%padded, %w : tensor<1x14x14x8xf32>, tensor<3x3x8x16xf32>)
      outs(%zeros : tensor<1x12x12x16xf32>) -> tensor<1x12x12x16xf32>
  return %y : tensor<1x12x12x16xf32>
}
"""


def write(folder):
    (folder / "conv.mlir").write_text(MLIR)
    return folder / "conv.mlir"


def assert_right(model):
    x, w = torch.randn(1, 12, 12, 8), torch.randn(3, 3, 8, 16)
    padded = torch.nn.functional.pad(x.permute(0, 3, 1, 2), (1, 1, 2, 0))
    expected = torch.nn.functional.conv2d(padded, w.permute(3, 2, 0, 1)).permute(0, 2, 3, 1)
    np.testing.assert_allclose(model(x.numpy(), w.numpy()), expected, rtol=2e-4, atol=2e-4)
