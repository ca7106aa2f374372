// RUN: padc-opt --tile-for-l1 --promote-pads-to-l1 --bufferize --assign-ring-slots --skip-padding %s \
// RUN:   | FileCheck %s

// With a dilation of 8, the outer taps of a tile at either end meet nothing but padding.

// CHECK-LABEL: @dilated(
// CHECK:         scf.if
// CHECK:           "dma.start_transfer"
// CHECK:           linalg.generic {{.*}} padc.part = "product"
// CHECK:         linalg.generic {{.*}} padc.part = "epilogue"
#whole = affine_map<(x, k) -> (x, k)>
!y = tensor<16x8xf32>
func.func @dilated(%x: tensor<16x8xf32>, %w: tensor<3x8x8xf32>) -> !y attributes {
  padc.kernel = "conv", padc.finite,
  padc.tiling = {product = "fma", tile = {p0 = 4, k = 8, c = 8}, lanes = "k", width = 8,
                 block = {k = 8}, in_place = ["output"], skips_padding = true}
} {
  %zero = arith.constant 0.0 : f32
  %padded = tensor.pad %x low[8, 0] high[8, 0] {
  ^bb0(%i: index, %j: index):
    tensor.yield %zero : f32
  } : tensor<16x8xf32> to tensor<32x8xf32>
  %empty = tensor.empty() : !y
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : !y) -> !y
  %accumulator = linalg.generic {
    indexing_maps = [affine_map<(x, k, r, c) -> (x + 8 * r, c)>,
                     affine_map<(x, k, r, c) -> (r, c, k)>,
                     affine_map<(x, k, r, c) -> (x, k)>],
    iterator_types = ["parallel", "parallel", "reduction", "reduction"],
    padc.loops = ["p0", "k", "r0", "c"]
  } ins(%padded, %w : tensor<32x8xf32>, tensor<3x8x8xf32>) outs(%zeros : !y) {
  ^bb0(%a: f32, %b: f32, %total: f32):
    %product = arith.mulf %a, %b : f32
    %sum = arith.addf %total, %product : f32
    linalg.yield %sum : f32
  } -> !y
  %y = linalg.generic {
    indexing_maps = [#whole, #whole],
    iterator_types = ["parallel", "parallel"],
    padc.loops = ["p0", "k"]
  } ins(%accumulator : !y) outs(%empty : !y) {
  ^bb0(%total: f32, %_: f32):
    linalg.yield %total : f32
  } -> !y
  return %y : !y
}

// Every tile starts at a multiple of 4 and so, with the padding, one place before an element.

// CHECK-LABEL: @spread(
// CHECK:         linalg.generic {{.*}}padc.gaps = [array<i64: 2, 1>, array<i64: 1, 0>]
func.func @spread(%x: tensor<8x8xf32>, %w: tensor<3x8xf32>) -> !y attributes {
  padc.kernel = "conv",
  padc.tiling = {product = "fma", tile = {p0 = 4, g = 8, r0 = 3}, lanes = "g", width = 8,
                 block = {p0 = 4, g = 8, r0 = 3}, in_place = ["output"]}
} {
  %zero = arith.constant 0.0 : f32
  %padded = "dma.pad"(%x, %zero) {low = array<i64: 1, 0>, high = array<i64: 2, 0>,
      interior = array<i64: 1, 0>, mode = "constant"} : (tensor<8x8xf32>, f32) -> tensor<18x8xf32>
  %empty = tensor.empty() : !y
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : !y) -> !y
  %accumulator = linalg.generic {
    indexing_maps = [affine_map<(x, g, r) -> (x + r, g)>, affine_map<(x, g, r) -> (r, g)>,
                     affine_map<(x, g, r) -> (x, g)>],
    iterator_types = ["parallel", "parallel", "reduction"],
    padc.loops = ["p0", "g", "r0"]
  } ins(%padded, %w : tensor<18x8xf32>, tensor<3x8xf32>) outs(%zeros : !y) {
  ^bb0(%a: f32, %b: f32, %total: f32):
    %product = arith.mulf %a, %b : f32
    %sum = arith.addf %total, %product : f32
    linalg.yield %sum : f32
  } -> !y
  %y = linalg.generic {
    indexing_maps = [#whole, #whole],
    iterator_types = ["parallel", "parallel"],
    padc.loops = ["p0", "g"]
  } ins(%accumulator : !y) outs(%empty : !y) {
  ^bb0(%total: f32, %_: f32):
    linalg.yield %total : f32
  } -> !y
  return %y : !y
}
