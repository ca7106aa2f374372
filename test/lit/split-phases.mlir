// RUN: padc-opt --conv-to-implicit-gemm --split-phases --split-input-file %s | FileCheck %s
// RUN: padc-opt --conv-to-implicit-gemm --split-phases=least-saved=2 --split-input-file %s | FileCheck %s --check-prefix=WHOLE

// Even outputs meet the middle tap alone, and odd ones the outer two.

// CHECK-LABEL: func.func @three_taps(
// CHECK-SAME:    %[[X:.+]]: tensor<1x5x1xf32>
// CHECK-NOT:     dma.pad
// CHECK:         %[[EVEN:.+]] = linalg.generic {{.*}} ins(%[[X]], %{{.+}} : tensor<1x5x1xf32>, tensor<1x1x2xf32>)
// CHECK:         %[[FIRST:.+]] = tensor.expand_shape %[[EVEN]]
// CHECK:         %[[LONGER:.+]] = tensor.pad %[[X]] low[0, 0, 0] high[0, 1, 0]
// CHECK:         %[[ODD:.+]] = linalg.generic {{.*}} ins(%[[LONGER]], %{{.+}} : tensor<1x6x1xf32>, tensor<2x1x2xf32>)
// CHECK:         %[[SECOND:.+]] = tensor.expand_shape %[[ODD]]
// CHECK:         %[[BOTH:.+]] = tensor.concat dim(2) %[[FIRST]], %[[SECOND]]
// CHECK:         %[[Y:.+]] = tensor.collapse_shape %[[BOTH]] {{.*}} into tensor<1x10x2xf32>
// CHECK:         return %[[Y]]

// It would save each output 1.5 products.

// WHOLE-LABEL: func.func @three_taps(
// WHOLE:         dma.pad
// WHOLE-NOT:     tensor.concat
func.func @three_taps(%x: tensor<1x5x1xf32>) -> tensor<1x10x2xf32> {
  %zero = arith.constant 0.0 : f32
  %w = arith.constant dense<[[[1.0, 2.0]], [[3.0, 4.0]], [[5.0, 6.0]]]> : tensor<3x1x2xf32>
  %spread = "dma.pad"(%x, %zero) {low = array<i64: 0, 1, 0>, high = array<i64: 0, 2, 0>,
      interior = array<i64: 0, 1, 0>, mode = "constant"} : (tensor<1x5x1xf32>, f32) -> tensor<1x12x1xf32>
  %empty = tensor.empty() : tensor<1x10x2xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<1x10x2xf32>) -> tensor<1x10x2xf32>
  %y = linalg.conv_1d_nwc_wcf ins(%spread, %w : tensor<1x12x1xf32>, tensor<3x1x2xf32>)
      outs(%zeros : tensor<1x10x2xf32>) -> tensor<1x10x2xf32>
  return %y : tensor<1x10x2xf32>
}

// -----

// The cells between are not zeros.

// CHECK-LABEL: func.func @other_fill(
// CHECK:         dma.pad
// CHECK-NOT:     tensor.concat
func.func @other_fill(%x: tensor<1x5x1xf32>, %w: tensor<3x1x2xf32>, %zero: f32) -> tensor<1x10x2xf32> {
  %start = arith.constant 0.0 : f32
  %spread = "dma.pad"(%x, %zero) {low = array<i64: 0, 1, 0>, high = array<i64: 0, 2, 0>,
      interior = array<i64: 0, 1, 0>, mode = "constant"} : (tensor<1x5x1xf32>, f32) -> tensor<1x12x1xf32>
  %empty = tensor.empty() : tensor<1x10x2xf32>
  %zeros = linalg.fill ins(%start : f32) outs(%empty : tensor<1x10x2xf32>) -> tensor<1x10x2xf32>
  %y = linalg.conv_1d_nwc_wcf ins(%spread, %w : tensor<1x12x1xf32>, tensor<3x1x2xf32>)
      outs(%zeros : tensor<1x10x2xf32>) -> tensor<1x10x2xf32>
  return %y : tensor<1x10x2xf32>
}

// -----

// A filter of one tap leaves the odd outputs zero.

// CHECK-LABEL: func.func @one_tap(
// CHECK-SAME:    %[[X:.+]]: tensor<1x5x3xf32>, %[[W:.+]]: tensor<1x3x2xf32>
// CHECK:         %[[EVEN:.+]] = linalg.generic {{.*}} ins(%[[X]], %[[W]] :
// CHECK:         %[[Y:.+]] = "dma.pad"(%[[EVEN]], {{.*}}high = array<i64: 0, 1, 0>, interior = array<i64: 0, 1, 0>
// CHECK:         return %[[Y]]
func.func @one_tap(%x: tensor<1x5x3xf32>, %w: tensor<1x3x2xf32>) -> tensor<1x10x2xf32> {
  %zero = arith.constant 0.0 : f32
  %spread = "dma.pad"(%x, %zero) {low = array<i64: 0, 0, 0>, high = array<i64: 0, 1, 0>,
      interior = array<i64: 0, 1, 0>, mode = "constant"} : (tensor<1x5x3xf32>, f32) -> tensor<1x10x3xf32>
  %empty = tensor.empty() : tensor<1x10x2xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<1x10x2xf32>) -> tensor<1x10x2xf32>
  %y = linalg.conv_1d_nwc_wcf ins(%spread, %w : tensor<1x10x3xf32>, tensor<1x3x2xf32>)
      outs(%zeros : tensor<1x10x2xf32>) -> tensor<1x10x2xf32>
  return %y : tensor<1x10x2xf32>
}
