// RUN: padc-opt --conv-to-implicit-gemm --widen-lone-channels %s | FileCheck %s

#image = affine_map<(tap, c, k, n, pixel) -> (n, tap + pixel, c)>
#gradient = affine_map<(tap, c, k, n, pixel) -> (n, pixel, k)>
#weight = affine_map<(tap, c, k, n, pixel) -> (k, tap, c)>

// CHECK-LABEL: func.func @waveform(
// CHECK-SAME:    %[[X:.+]]: tensor<16x4098x1xf16>, %[[DY:.+]]: tensor<16x4096x32xf16>
// CHECK:         %[[WIDE:.+]] = linalg.generic {{.*}} ins(%[[X]], {{.*}} tensor<16x4098x8xf16>)
// CHECK:           arith.select
// CHECK:         %[[ALL:.+]] = linalg.generic {{.*}} ins(%[[WIDE]], %[[DY]] :
// CHECK:         %[[DW:.+]] = tensor.extract_slice %[[ALL]][0, 0, 0] [32, 3, 1]
// CHECK:         return %[[DW]]
func.func @waveform(%x: tensor<16x4098x1xf16>, %dy: tensor<16x4096x32xf16>) -> tensor<32x3x1xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<32x3x1xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<32x3x1xf32>) -> tensor<32x3x1xf32>
  %dw = linalg.generic {indexing_maps = [#image, #gradient, #weight],
      iterator_types = ["parallel", "parallel", "parallel", "reduction", "reduction"]}
      ins(%x, %dy : tensor<16x4098x1xf16>, tensor<16x4096x32xf16>) outs(%zeros : tensor<32x3x1xf32>) {
  ^bb0(%a: f16, %b: f16, %sum: f32):
    %wide_a = arith.extf %a : f16 to f32
    %wide_b = arith.extf %b : f16 to f32
    %product = arith.mulf %wide_a, %wide_b : f32
    %next = arith.addf %sum, %product : f32
    linalg.yield %next : f32
  } -> tensor<32x3x1xf32>
  return %dw : tensor<32x3x1xf32>
}

// CHECK-LABEL: func.func @short(
// CHECK-NOT:     arith.select
// CHECK:         return
func.func @short(%x: tensor<16x66x1xf16>, %dy: tensor<16x64x32xf16>) -> tensor<32x3x1xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<32x3x1xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<32x3x1xf32>) -> tensor<32x3x1xf32>
  %dw = linalg.generic {indexing_maps = [#image, #gradient, #weight],
      iterator_types = ["parallel", "parallel", "parallel", "reduction", "reduction"]}
      ins(%x, %dy : tensor<16x66x1xf16>, tensor<16x64x32xf16>) outs(%zeros : tensor<32x3x1xf32>) {
  ^bb0(%a: f16, %b: f16, %sum: f32):
    %wide_a = arith.extf %a : f16 to f32
    %wide_b = arith.extf %b : f16 to f32
    %product = arith.mulf %wide_a, %wide_b : f32
    %next = arith.addf %sum, %product : f32
    linalg.yield %next : f32
  } -> tensor<32x3x1xf32>
  return %dw : tensor<32x3x1xf32>
}
