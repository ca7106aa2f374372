// RUN: padc-opt --conv-to-implicit-gemm --fold-crops --split-input-file %s | FileCheck %s

// The crop takes one of two elements of padding at the start, and both at the end.

// CHECK-LABEL: func.func @within_the_padding(
// CHECK-SAME:    %[[X:.+]]: tensor<1x8x2xf32>,
// CHECK:         %[[PADDED:.+]] = tensor.pad %[[X]] low[0, 1, 0] high[0, 0, 0]
// CHECK:         %[[Y:.+]] = linalg.generic {{.*}} ins(%[[PADDED]], {{.*}} outs(%{{.+}} : tensor<1x7x4xf32>)
// CHECK-NOT:     tensor.extract_slice
// CHECK:         return %[[Y]]
func.func @within_the_padding(%x: tensor<1x8x2xf32>, %w: tensor<3x2x4xf32>) -> tensor<1x7x4xf32> {
  %zero = arith.constant 0.0 : f32
  %padded = tensor.pad %x low[0, 2, 0] high[0, 2, 0] {
  ^bb0(%n: index, %i: index, %c: index):
    tensor.yield %zero : f32
  } : tensor<1x8x2xf32> to tensor<1x12x2xf32>
  %empty = tensor.empty() : tensor<1x10x4xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<1x10x4xf32>) -> tensor<1x10x4xf32>
  %y = linalg.conv_1d_nwc_wcf ins(%padded, %w : tensor<1x12x2xf32>, tensor<3x2x4xf32>)
      outs(%zeros : tensor<1x10x4xf32>) -> tensor<1x10x4xf32>
  %crop = tensor.extract_slice %y[0, 1, 0] [1, 7, 4] [1, 1, 1] : tensor<1x10x4xf32> to tensor<1x7x4xf32>
  return %crop : tensor<1x7x4xf32>
}

// -----

// CHECK-LABEL: func.func @past_the_padding(
// CHECK:         tensor.pad %{{.+}} low[0, 2, 0] high[0, 2, 0]
// CHECK:         tensor.extract_slice %{{.+}}[0, 3, 0] [1, 7, 4]
func.func @past_the_padding(%x: tensor<1x8x2xf32>, %w: tensor<3x2x4xf32>) -> tensor<1x7x4xf32> {
  %zero = arith.constant 0.0 : f32
  %padded = tensor.pad %x low[0, 2, 0] high[0, 2, 0] {
  ^bb0(%n: index, %i: index, %c: index):
    tensor.yield %zero : f32
  } : tensor<1x8x2xf32> to tensor<1x12x2xf32>
  %empty = tensor.empty() : tensor<1x10x4xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<1x10x4xf32>) -> tensor<1x10x4xf32>
  %y = linalg.conv_1d_nwc_wcf ins(%padded, %w : tensor<1x12x2xf32>, tensor<3x2x4xf32>)
      outs(%zeros : tensor<1x10x4xf32>) -> tensor<1x10x4xf32>
  %crop = tensor.extract_slice %y[0, 3, 0] [1, 7, 4] [1, 1, 1] : tensor<1x10x4xf32> to tensor<1x7x4xf32>
  return %crop : tensor<1x7x4xf32>
}

// -----

// CHECK-LABEL: func.func @circular(
// CHECK:         %[[PADDED:.+]] = "dma.pad"(%{{.+}}) {{.*}}mode = "circular"
// CHECK:         %[[Y:.+]] = linalg.generic {{.*}} ins(%[[PADDED]], {{.*}} outs(%{{.+}} : tensor<1x8x4xf32>)
// CHECK:         return %[[Y]]
func.func @circular(%x: tensor<1x8x2xf32>, %w: tensor<3x2x4xf32>) -> tensor<1x8x4xf32> {
  %zero = arith.constant 0.0 : f32
  %padded = tensor.pad %x low[0, 2, 0] high[0, 2, 0] {
  ^bb0(%n: index, %i: index, %c: index):
    tensor.yield %zero : f32
  } : tensor<1x8x2xf32> to tensor<1x12x2xf32>
  %empty = tensor.empty() : tensor<1x10x4xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<1x10x4xf32>) -> tensor<1x10x4xf32>
  %y = linalg.conv_1d_nwc_wcf ins(%padded, %w : tensor<1x12x2xf32>, tensor<3x2x4xf32>)
      outs(%zeros : tensor<1x10x4xf32>) -> tensor<1x10x4xf32>
  %folded = "dma.unpad"(%y) {low = array<i64: 0, 1, 0>, high = array<i64: 0, 1, 0>, mode = "circular"}
      : (tensor<1x10x4xf32>) -> tensor<1x8x4xf32>
  return %folded : tensor<1x8x4xf32>
}

// -----

// What a reflection folds back is no convolution of a padded image.

// CHECK-LABEL: func.func @reflect(
// CHECK:         %[[Y:.+]] = "dma.unpad"
// CHECK:         return %[[Y]]
func.func @reflect(%x: tensor<1x8x2xf32>, %w: tensor<3x2x4xf32>) -> tensor<1x8x4xf32> {
  %zero = arith.constant 0.0 : f32
  %padded = tensor.pad %x low[0, 2, 0] high[0, 2, 0] {
  ^bb0(%n: index, %i: index, %c: index):
    tensor.yield %zero : f32
  } : tensor<1x8x2xf32> to tensor<1x12x2xf32>
  %empty = tensor.empty() : tensor<1x10x4xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<1x10x4xf32>) -> tensor<1x10x4xf32>
  %y = linalg.conv_1d_nwc_wcf ins(%padded, %w : tensor<1x12x2xf32>, tensor<3x2x4xf32>)
      outs(%zeros : tensor<1x10x4xf32>) -> tensor<1x10x4xf32>
  %folded = "dma.unpad"(%y) {low = array<i64: 0, 1, 0>, high = array<i64: 0, 1, 0>, mode = "reflect"}
      : (tensor<1x10x4xf32>) -> tensor<1x8x4xf32>
  return %folded : tensor<1x8x4xf32>
}
