// RUN: padc-opt --conv-to-implicit-gemm --phases-to-loops %s | FileCheck %s

// Of four taps, each phase meets two. The image has no zeros between its elements any more.

// CHECK-LABEL: func.func @four_taps(
// CHECK-NOT:     interior
// CHECK:         linalg.generic {{.*}}padc.loops = ["p0", "p1", "s2", "k", "r0", "c"]
// CHECK:         return
func.func @four_taps(%x: tensor<1x5x8xf32>) -> tensor<1x10x8xf32> {
  %zero = arith.constant 0.0 : f32
  %w = arith.constant dense<1.0> : tensor<4x8x8xf32>
  %spread = "dma.pad"(%x, %zero) {low = array<i64: 0, 2, 0>, high = array<i64: 0, 2, 0>,
      interior = array<i64: 0, 1, 0>, mode = "constant"} : (tensor<1x5x8xf32>, f32) -> tensor<1x13x8xf32>
  %empty = tensor.empty() : tensor<1x10x8xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<1x10x8xf32>) -> tensor<1x10x8xf32>
  %y = linalg.conv_1d_nwc_wcf ins(%spread, %w : tensor<1x13x8xf32>, tensor<4x8x8xf32>)
      outs(%zeros : tensor<1x10x8xf32>) -> tensor<1x10x8xf32>
  return %y : tensor<1x10x8xf32>
}
