// RUN: padc-opt --conv-to-implicit-gemm --merge-groups %s | FileCheck %s

#image = affine_map<(tap, g, c, k, n, pixel) -> (n, tap + pixel, g, c)>
#gradient = affine_map<(tap, g, c, k, n, pixel) -> (n, pixel, g, k)>
#weight = affine_map<(tap, g, c, k, n, pixel) -> (g, k, tap, c)>

// 32 groups of 4 channels become 2 of 64. A select, which no NaN passes, keeps the diagonal.

// CHECK-LABEL: func.func @narrow(
// CHECK:         linalg.generic {{.*}} : tensor<4x130x2x64xf16>, tensor<4x128x2x64xf16>)
// CHECK:         %[[BLOCKS:.+]] = tensor.expand_shape {{.*}} into tensor<2x16x4x3x16x4xf32>
// CHECK:         %[[DIAGONAL:.+]] = linalg.generic {{.*}} ins(%[[BLOCKS]],
// CHECK:           arith.select
// CHECK:         %[[SUM:.+]] = linalg.generic {{.*}} ins(%[[DIAGONAL]] : {{.*}} tensor<2x16x4x3x4xf32>)
// CHECK:         %[[DW:.+]] = tensor.collapse_shape %[[SUM]] {{.*}} into tensor<32x4x3x4xf32>
// CHECK:         return %[[DW]]
func.func @narrow(%x: tensor<4x130x32x4xf16>, %dy: tensor<4x128x32x4xf16>) -> tensor<32x4x3x4xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<32x4x3x4xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<32x4x3x4xf32>) -> tensor<32x4x3x4xf32>
  %dw = linalg.generic {indexing_maps = [#image, #gradient, #weight],
      iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction"]}
      ins(%x, %dy : tensor<4x130x32x4xf16>, tensor<4x128x32x4xf16>) outs(%zeros : tensor<32x4x3x4xf32>) {
  ^bb0(%a: f16, %b: f16, %sum: f32):
    %wide_a = arith.extf %a : f16 to f32
    %wide_b = arith.extf %b : f16 to f32
    %product = arith.mulf %wide_a, %wide_b : f32
    %next = arith.addf %sum, %product : f32
    linalg.yield %next : f32
  } -> tensor<32x4x3x4xf32>
  return %dw : tensor<32x4x3x4xf32>
}

// CHECK-LABEL: func.func @wide(
// CHECK-NOT:     tensor.expand_shape
// CHECK:         %[[DW:.+]] = linalg.generic
// CHECK:         return %[[DW]]
func.func @wide(%x: tensor<4x130x2x64xf16>, %dy: tensor<4x128x2x64xf16>) -> tensor<2x64x3x64xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<2x64x3x64xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<2x64x3x64xf32>) -> tensor<2x64x3x64xf32>
  %dw = linalg.generic {indexing_maps = [#image, #gradient, #weight],
      iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction"]}
      ins(%x, %dy : tensor<4x130x2x64xf16>, tensor<4x128x2x64xf16>) outs(%zeros : tensor<2x64x3x64xf32>) {
  ^bb0(%a: f16, %b: f16, %sum: f32):
    %wide_a = arith.extf %a : f16 to f32
    %wide_b = arith.extf %b : f16 to f32
    %product = arith.mulf %wide_a, %wide_b : f32
    %next = arith.addf %sum, %product : f32
    linalg.yield %next : f32
  } -> tensor<2x64x3x64xf32>
  return %dw : tensor<2x64x3x64xf32>
}
