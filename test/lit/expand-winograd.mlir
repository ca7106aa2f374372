// RUN: padc-opt --tile-for-l1 --promote-pads-to-l1 --bufferize --assign-ring-slots --expand-winograd \
// RUN:   --plan-l1 %s | FileCheck %s

// The product becomes transforms into planes, a product of the planes, and a transform back. The
// planes are buffers like any other, so `plan-l1` gives them a place and counts them.

// CHECK-LABEL: @three_stages(
// CHECK-SAME:    padc.l1_bytes
// CHECK-COUNT-3: memref.alloc() {padc.offset = {{.*}}_planes"
// CHECK:         linalg.generic {{.*}} padc.part = "transform"
// CHECK:         linalg.generic {{.*}} padc.part = "transform"
// CHECK:         linalg.generic {{.*}} padc.part = "product"
// CHECK:         linalg.generic {{.*}} outs(%[[ACC:[^,]+]], {{.*}} padc.part = "transform"
// CHECK:         %[[SPOILT:.+]] = "kernel.any_not_finite"(%[[ACC]])
// CHECK:         scf.if %[[SPOILT]]
// CHECK:           linalg.generic {{.*}} outs(%[[ACC]] : {{.*}} padc.part = "product"
// CHECK:         linalg.generic {{.*}} ins(%[[ACC]] : {{.*}} padc.part = "epilogue"
#whole = affine_map<(y, x, k) -> (y, x, k)>
!y = tensor<4x4x8xf32>
func.func @three_stages(%x: tensor<6x6x8xf32>, %w: tensor<3x3x8x8xf32>) -> !y attributes {
  padc.kernel = "conv",
  padc.tiling = {product = "winograd", tile = {p0 = 4, p1 = 4, k = 8, r0 = 3, r1 = 3, c = 8},
                 lanes = "k", width = 8, block = {p1 = 4, k = 8}, in_place = ["output"]}
} {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : !y
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : !y) -> !y
  %accumulator = linalg.generic {
    indexing_maps = [affine_map<(y, x, k, r, s, c) -> (y + r, x + s, c)>,
                     affine_map<(y, x, k, r, s, c) -> (r, s, c, k)>,
                     affine_map<(y, x, k, r, s, c) -> (y, x, k)>],
    iterator_types = ["parallel", "parallel", "parallel", "reduction", "reduction", "reduction"],
    padc.loops = ["p0", "p1", "k", "r0", "r1", "c"]
  } ins(%x, %w : tensor<6x6x8xf32>, tensor<3x3x8x8xf32>) outs(%zeros : !y) {
  ^bb0(%a: f32, %b: f32, %total: f32):
    %product = arith.mulf %a, %b : f32
    %sum = arith.addf %total, %product : f32
    linalg.yield %sum : f32
  } -> !y
  %y = linalg.generic {
    indexing_maps = [#whole, #whole],
    iterator_types = ["parallel", "parallel", "parallel"],
    padc.loops = ["p0", "p1", "k"]
  } ins(%accumulator : !y) outs(%empty : !y) {
  ^bb0(%total: f32, %_: f32):
    linalg.yield %total : f32
  } -> !y
  return %y : !y
}
