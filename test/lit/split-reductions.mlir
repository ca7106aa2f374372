// RUN: padc-opt --conv-to-implicit-gemm --split-reductions="workers=16 accumulators=32768" %s | FileCheck %s
// RUN: padc-opt --conv-to-implicit-gemm --split-reductions=cheap-parts=8 %s | FileCheck %s --check-prefix=CHEAP

#image = affine_map<(tap, c, k, n, pixel) -> (n, tap + pixel, c)>
#gradient = affine_map<(tap, c, k, n, pixel) -> (n, pixel, k)>
#weight = affine_map<(tap, c, k, n, pixel) -> (k, tap, c)>

// The result is one tile, so each worker gets a part of the pixels. A part's window starts further on.

// CHECK:       affine_map<(d0, d1, d2, d3, d4, d5) -> (d5, d0 + d4 + d2 * 256, d1)>
// CHECK-LABEL: func.func @long(
// CHECK-SAME:    %[[X:.+]]: tensor<16x4098x64xf16>, %[[DY:.+]]: tensor<16x4096x64xf16>
// CHECK:         %[[SPLIT:.+]] = tensor.expand_shape %[[DY]] {{.*}} into tensor<16x16x256x64xf16>
// CHECK:         %[[PARTS:.+]] = linalg.generic {{.*}} ins(%[[X]], %[[SPLIT]] :
// CHECK-SAME:      padc.loops = ["p0", "p1", "s0", "k", "r0", "c"]
// CHECK:         %[[DW:.+]] = linalg.generic {{.*}} ins(%[[PARTS]] : tensor<16x64x3x64xf32>)
// CHECK-SAME:      padc.parts
// CHECK:         return %[[DW]]

// Accuracy would need no parts, but their sums are small beside the factors.

// CHEAP-LABEL: func.func @long(
// CHEAP:         linalg.generic {{.*}} ins(%{{.+}} : tensor<8x64x3x64xf32>)
func.func @long(%x: tensor<16x4098x64xf16>, %dy: tensor<16x4096x64xf16>) -> tensor<64x3x64xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<64x3x64xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<64x3x64xf32>) -> tensor<64x3x64xf32>
  %dw = linalg.generic {indexing_maps = [#image, #gradient, #weight],
      iterator_types = ["parallel", "parallel", "parallel", "reduction", "reduction"]}
      ins(%x, %dy : tensor<16x4098x64xf16>, tensor<16x4096x64xf16>) outs(%zeros : tensor<64x3x64xf32>) {
  ^bb0(%a: f16, %b: f16, %sum: f32):
    %wide_a = arith.extf %a : f16 to f32
    %wide_b = arith.extf %b : f16 to f32
    %product = arith.mulf %wide_a, %wide_b : f32
    %next = arith.addf %sum, %product : f32
    linalg.yield %next : f32
  } -> tensor<64x3x64xf32>
  return %dw : tensor<64x3x64xf32>
}

// CHECK-LABEL: func.func @short(
// CHECK:         %[[DW:.+]] = linalg.generic {{.*}} ["p0", "p1", "k", "r0", "c"]
// CHECK:         return %[[DW]]
// CHEAP-LABEL: func.func @short(
// CHEAP-NOT:     padc.parts
func.func @short(%x: tensor<2x130x64xf16>, %dy: tensor<2x128x64xf16>) -> tensor<64x3x64xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<64x3x64xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<64x3x64xf32>) -> tensor<64x3x64xf32>
  %dw = linalg.generic {indexing_maps = [#image, #gradient, #weight],
      iterator_types = ["parallel", "parallel", "parallel", "reduction", "reduction"]}
      ins(%x, %dy : tensor<2x130x64xf16>, tensor<2x128x64xf16>) outs(%zeros : tensor<64x3x64xf32>) {
  ^bb0(%a: f16, %b: f16, %sum: f32):
    %wide_a = arith.extf %a : f16 to f32
    %wide_b = arith.extf %b : f16 to f32
    %product = arith.mulf %wide_a, %wide_b : f32
    %next = arith.addf %sum, %product : f32
    linalg.yield %next : f32
  } -> tensor<64x3x64xf32>
  return %dw : tensor<64x3x64xf32>
}
