// The convolution that docs/architecture.md follows through every step.
func.func @main(%x: tensor<8x60x56x128xf16>, %w: tensor<256x3x3x128xf16>) -> tensor<8x60x56x256xf16> {
  %zero = arith.constant 0.0 : f16
  %padded = tensor.pad %x low[0, 1, 1, 0] high[0, 1, 1, 0] {
  ^bb0(%n: index, %h: index, %v: index, %c: index):
    tensor.yield %zero : f16
  } : tensor<8x60x56x128xf16> to tensor<8x62x58x128xf16>
  %empty = tensor.empty() : tensor<8x60x56x256xf16>
  %start = linalg.fill ins(%zero : f16) outs(%empty : tensor<8x60x56x256xf16>) -> tensor<8x60x56x256xf16>
  %y = linalg.conv_2d_nhwc_fhwc
      ins(%padded, %w : tensor<8x62x58x128xf16>, tensor<256x3x3x128xf16>)
      outs(%start : tensor<8x60x56x256xf16>) -> tensor<8x60x56x256xf16>
  return %y : tensor<8x60x56x256xf16>
}
