// RUN: padc-opt --conv-to-implicit-gemm --split-input-file --verify-diagnostics \
// RUN:   --mlir-print-local-scope %s | FileCheck %s

// Each loop is named for its role, and the image is read where it lies: there is no im2col.

// CHECK-LABEL: @strided_and_dilated(
// CHECK-SAME:    %[[X:.+]]: tensor<2x3x11xf32>, %[[W:.+]]: tensor<8x3x2xf32>)
// CHECK:         %[[START:.+]] = linalg.fill
// CHECK-NEXT:    %[[Y:.+]] = linalg.generic
// CHECK-SAME:      -> (d0, d4, d1 * 2 + d3 * 4)>, {{.*}} -> (d2, d4, d3)>, {{.*}} -> (d0, d2, d1)>]
// CHECK-SAME:      ins(%[[X]], %[[W]] : {{.*}}) outs(%[[START]] :
// CHECK-SAME:      padc.loops = ["p0", "p1", "k", "r0", "c"]
// CHECK:         return %[[Y]]
func.func @strided_and_dilated(%x: tensor<2x3x11xf32>, %w: tensor<8x3x2xf32>) -> tensor<2x8x4xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<2x8x4xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<2x8x4xf32>) -> tensor<2x8x4xf32>
  %y = linalg.conv_1d_ncw_fcw {strides = dense<2> : tensor<1xi64>, dilations = dense<4> : tensor<1xi64>}
      ins(%x, %w : tensor<2x3x11xf32>, tensor<8x3x2xf32>) outs(%start : tensor<2x8x4xf32>) -> tensor<2x8x4xf32>
  return %y : tensor<2x8x4xf32>
}

// CHECK-LABEL: @grouped(
// CHECK:         -> (d0, d1 + d5, d2 + d6, d3, d7)>, {{.*}} -> (d3, d4, d5, d6, d7)>, {{.*}} -> (d0, d1, d2, d3, d4)>]
// CHECK-SAME:    padc.loops = ["p0", "p1", "p2", "g", "k", "r0", "r1", "c"]
func.func @grouped(%x: tensor<1x6x6x2x4xf32>, %w: tensor<2x8x3x3x4xf32>) -> tensor<1x4x4x2x8xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<1x4x4x2x8xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<1x4x4x2x8xf32>) -> tensor<1x4x4x2x8xf32>
  %y = linalg.conv_2d_nhwgc_gfhwc
      ins(%x, %w : tensor<1x6x6x2x4xf32>, tensor<2x8x3x3x4xf32>) outs(%start : tensor<1x4x4x2x8xf32>) -> tensor<1x4x4x2x8xf32>
  return %y : tensor<1x4x4x2x8xf32>
}

// CHECK-LABEL: @depthwise_with_a_multiplier(
// CHECK:         padc.loops = ["p0", "p1", "g", "k", "r0"]
func.func @depthwise_with_a_multiplier(%x: tensor<1x6x4xf32>, %w: tensor<3x4x2xf32>) -> tensor<1x4x4x2xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<1x4x4x2xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<1x4x4x2xf32>) -> tensor<1x4x4x2xf32>
  %y = linalg.depthwise_conv_1d_nwc_wcm
      ins(%x, %w : tensor<1x6x4xf32>, tensor<3x4x2xf32>) outs(%start : tensor<1x4x4x2xf32>) -> tensor<1x4x4x2xf32>
  return %y : tensor<1x4x4x2xf32>
}

// CHECK-LABEL: @no_batch_and_no_channels(
// CHECK:         padc.loops = ["p0", "p1", "r0", "r1"]
func.func @no_batch_and_no_channels(%x: tensor<6x6xf32>, %w: tensor<3x3xf32>) -> tensor<4x4xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<4x4xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<4x4xf32>) -> tensor<4x4xf32>
  %y = linalg.conv_2d
      ins(%x, %w : tensor<6x6xf32>, tensor<3x3xf32>) outs(%start : tensor<4x4xf32>) -> tensor<4x4xf32>
  return %y : tensor<4x4xf32>
}

// CHECK-LABEL: @product(
// CHECK:         padc.loops = ["p0", "g", "k", "c"]
func.func @product(%x: tensor<2x3x4xf32>, %w: tensor<2x4x5xf32>) -> tensor<2x3x5xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<2x3x5xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<2x3x5xf32>) -> tensor<2x3x5xf32>
  %y = linalg.batch_matmul
      ins(%x, %w : tensor<2x3x4xf32>, tensor<2x4x5xf32>) outs(%start : tensor<2x3x5xf32>) -> tensor<2x3x5xf32>
  return %y : tensor<2x3x5xf32>
}

// CHECK-LABEL: @half_sums_in_f32(
// CHECK:         %[[SUMS:.+]] = linalg.generic {{.*}} outs(%{{.+}} : tensor<3x5xf32>)
// CHECK-NEXT:    ^bb0(%[[A:.+]]: f16, %[[B:.+]]: f16, %{{.+}}: f32)
// CHECK-NEXT:      %[[WIDE_A:.+]] = arith.extf %[[A]]
// CHECK-NEXT:      %[[WIDE_B:.+]] = arith.extf %[[B]]
// CHECK-NEXT:      arith.mulf %[[WIDE_A]], %[[WIDE_B]] : f32
// CHECK:         %[[Y:.+]] = linalg.generic {{.*}} ins(%[[SUMS]] :
// CHECK:           arith.truncf
// CHECK:         return %[[Y]]
func.func @half_sums_in_f32(%x: tensor<3x4xf16>, %w: tensor<4x5xf16>) -> tensor<3x5xf16> {
  %zero = arith.constant 0.0 : f16
  %empty = tensor.empty() : tensor<3x5xf16>
  %start = linalg.fill ins(%zero : f16) outs(%empty : tensor<3x5xf16>) -> tensor<3x5xf16>
  %y = linalg.matmul
      ins(%x, %w : tensor<3x4xf16>, tensor<4x5xf16>) outs(%start : tensor<3x5xf16>) -> tensor<3x5xf16>
  return %y : tensor<3x5xf16>
}

// CHECK-LABEL: @initial_value_comes_last(
// CHECK-SAME:    %[[START:[a-z0-9]+]]: tensor<?x5xf32>)
// CHECK:         %[[ROWS:.+]] = tensor.dim %[[START]]
// CHECK:         %[[EMPTY:.+]] = tensor.empty(%[[ROWS]])
// CHECK:         %[[ZEROS:.+]] = linalg.fill {{.*}} outs(%[[EMPTY]] :
// CHECK:         %[[SUMS:.+]] = linalg.generic {{.*}} outs(%[[ZEROS]] :
// CHECK:         %[[Y:.+]] = linalg.generic {{.*}} ins(%[[SUMS]], %[[START]] :
// CHECK:           arith.addf
// CHECK:         return %[[Y]]
func.func @initial_value_comes_last(%x: tensor<?x4xf32>, %w: tensor<4x5xf32>, %start: tensor<?x5xf32>)
    -> tensor<?x5xf32> {
  %y = linalg.matmul ins(%x, %w : tensor<?x4xf32>, tensor<4x5xf32>)
      outs(%start : tensor<?x5xf32>) -> tensor<?x5xf32>
  return %y : tensor<?x5xf32>
}

// CHECK-LABEL: @maximum_starts_from_minus_infinity(
// CHECK-SAME:    %[[START:[a-z0-9]+]]: tensor<2x4x8xf32>)
// CHECK:         %[[LEAST:.+]] = arith.constant 0xFF800000
// CHECK:         linalg.fill ins(%[[LEAST]] :
// CHECK:         %[[MAXIMA:.+]] = linalg.generic {{.*}}padc.loops = ["p0", "p1", "g", "r0"]
// CHECK:         linalg.generic {{.*}} ins(%[[MAXIMA]], %[[START]] :
// CHECK:           arith.maximumf
func.func @maximum_starts_from_minus_infinity(
    %x: tensor<2x6x8xf32>, %taps: tensor<3xf32>, %start: tensor<2x4x8xf32>) -> tensor<2x4x8xf32> {
  %y = linalg.pooling_nwc_max ins(%x, %taps : tensor<2x6x8xf32>, tensor<3xf32>)
      outs(%start : tensor<2x4x8xf32>) -> tensor<2x4x8xf32>
  return %y : tensor<2x4x8xf32>
}

// The image is the operand that a window slides over, wherever it stands.
// CHECK-LABEL: @filter_first(
// CHECK-SAME:    %[[W:.+]]: tensor<3xf32>, %[[X:.+]]: tensor<6xf32>)
// CHECK:         ins(%[[X]], %[[W]] : {{.*}}padc.loops = ["p0", "r0"]
func.func @filter_first(%w: tensor<3xf32>, %x: tensor<6xf32>) -> tensor<4xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<4xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<4xf32>) -> tensor<4xf32>
  %y = linalg.generic {
    indexing_maps = [affine_map<(r, p) -> (r)>,
                     affine_map<(r, p) -> (p + r)>,
                     affine_map<(r, p) -> (p)>],
    iterator_types = ["reduction", "parallel"]
  } ins(%w, %x : tensor<3xf32>, tensor<6xf32>) outs(%start : tensor<4xf32>) {
  ^bb0(%a: f32, %b: f32, %o: f32):
    %t = arith.mulf %a, %b : f32
    %u = arith.addf %o, %t : f32
    linalg.yield %u : f32
  } -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// CHECK-LABEL: @buffers_are_left_alone(
// CHECK-NEXT:    linalg.matmul
func.func @buffers_are_left_alone(%x: memref<4x4xf32>, %y: memref<4x4xf32>) {
  linalg.matmul ins(%x, %x : memref<4x4xf32>, memref<4x4xf32>) outs(%y : memref<4x4xf32>)
  return
}

// -----

// CHECK-LABEL: @two_windows(
// CHECK-NOT:     padc.loops
func.func @two_windows(%x: tensor<6xf32>, %w: tensor<3x6xf32>, %start: tensor<4xf32>) -> tensor<4xf32> {
  // expected-remark @+1 {{not made an implicit GEMM: only one operand may be seen through a window}}
  %y = linalg.generic {
    indexing_maps = [affine_map<(p, r) -> (p + r)>,
                     affine_map<(p, r) -> (r, p + r)>,
                     affine_map<(p, r) -> (p)>],
    iterator_types = ["parallel", "reduction"]
  } ins(%x, %w : tensor<6xf32>, tensor<3x6xf32>) outs(%start : tensor<4xf32>) {
  ^bb0(%a: f32, %b: f32, %o: f32):
    %t = arith.mulf %a, %b : f32
    %u = arith.addf %o, %t : f32
    linalg.yield %u : f32
  } -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// CHECK-LABEL: @diagonal(
// CHECK-NOT:     padc.loops
func.func @diagonal(%x: tensor<4x4xf32>, %w: tensor<4x4xf32>, %start: tensor<4xf32>) -> tensor<4xf32> {
  // expected-remark @+1 {{not made an implicit GEMM: each reduced loop must run once over each operand}}
  %y = linalg.generic {
    indexing_maps = [affine_map<(p, c) -> (c, c)>,
                     affine_map<(p, c) -> (p, c)>,
                     affine_map<(p, c) -> (p)>],
    iterator_types = ["parallel", "reduction"]
  } ins(%x, %w : tensor<4x4xf32>, tensor<4x4xf32>) outs(%start : tensor<4xf32>) {
  ^bb0(%a: f32, %b: f32, %o: f32):
    %t = arith.mulf %a, %b : f32
    %u = arith.addf %o, %t : f32
    linalg.yield %u : f32
  } -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// CHECK-LABEL: @sum_over_one_operand(
// CHECK-NOT:     padc.loops
func.func @sum_over_one_operand(%x: tensor<4xf32>, %w: tensor<3xf32>, %start: tensor<4xf32>) -> tensor<4xf32> {
  // expected-remark @+1 {{not made an implicit GEMM: each reduced loop must run once over each operand}}
  %y = linalg.generic {
    indexing_maps = [affine_map<(p, c) -> (p)>,
                     affine_map<(p, c) -> (c)>,
                     affine_map<(p, c) -> (p)>],
    iterator_types = ["parallel", "reduction"]
  } ins(%x, %w : tensor<4xf32>, tensor<3xf32>) outs(%start : tensor<4xf32>) {
  ^bb0(%a: f32, %b: f32, %o: f32):
    %t = arith.mulf %a, %b : f32
    %u = arith.addf %o, %t : f32
    linalg.yield %u : f32
  } -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// CHECK-LABEL: @two_group_loops(
// CHECK-NOT:     padc.loops
func.func @two_group_loops(%x: tensor<2x3x4xf32>, %w: tensor<2x3x4xf32>, %start: tensor<2x3xf32>) -> tensor<2x3xf32> {
  // expected-remark @+1 {{not made an implicit GEMM: it has more than one group or output-channel loop}}
  %y = linalg.generic {
    indexing_maps = [affine_map<(g, h, c) -> (g, h, c)>,
                     affine_map<(g, h, c) -> (g, h, c)>,
                     affine_map<(g, h, c) -> (g, h)>],
    iterator_types = ["parallel", "parallel", "reduction"]
  } ins(%x, %w : tensor<2x3x4xf32>, tensor<2x3x4xf32>) outs(%start : tensor<2x3xf32>) {
  ^bb0(%a: f32, %b: f32, %o: f32):
    %t = arith.mulf %a, %b : f32
    %u = arith.addf %o, %t : f32
    linalg.yield %u : f32
  } -> tensor<2x3xf32>
  return %y : tensor<2x3xf32>
}

// CHECK-LABEL: @running_product(
// CHECK-NOT:     padc.loops
func.func @running_product(%x: tensor<6xf32>, %w: tensor<3xf32>, %start: tensor<4xf32>) -> tensor<4xf32> {
  // expected-remark @+1 {{not made an implicit GEMM: its body is no plain sum, maximum or minimum}}
  %y = linalg.generic {
    indexing_maps = [affine_map<(p, r) -> (p + r)>,
                     affine_map<(p, r) -> (r)>,
                     affine_map<(p, r) -> (p)>],
    iterator_types = ["parallel", "reduction"]
  } ins(%x, %w : tensor<6xf32>, tensor<3xf32>) outs(%start : tensor<4xf32>) {
  ^bb0(%a: f32, %b: f32, %o: f32):
    %t = arith.addf %a, %b : f32
    %u = arith.mulf %o, %t : f32
    linalg.yield %u : f32
  } -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// CHECK-LABEL: @recurrence(
// CHECK-NOT:     padc.loops
func.func @recurrence(%x: tensor<6xf32>, %w: tensor<3xf32>, %start: tensor<4xf32>) -> tensor<4xf32> {
  // expected-remark @+1 {{not made an implicit GEMM: its body must use the output once, to update it}}
  %y = linalg.generic {
    indexing_maps = [affine_map<(p, r) -> (p + r)>,
                     affine_map<(p, r) -> (r)>,
                     affine_map<(p, r) -> (p)>],
    iterator_types = ["parallel", "reduction"]
  } ins(%x, %w : tensor<6xf32>, tensor<3xf32>) outs(%start : tensor<4xf32>) {
  ^bb0(%a: f32, %b: f32, %o: f32):
    %t = arith.mulf %a, %o : f32
    %u = arith.addf %o, %t : f32
    linalg.yield %u : f32
  } -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// CHECK-LABEL: @no_infinity(
// CHECK-NOT:     padc.loops
func.func @no_infinity(%x: tensor<6xf8E4M3FN>, %w: tensor<3xf32>, %start: tensor<4xf8E4M3FN>) -> tensor<4xf8E4M3FN> {
  // expected-remark @+1 {{not made an implicit GEMM: f8E4M3FN has no infinity}}
  %y = linalg.generic {
    indexing_maps = [affine_map<(p, r) -> (p + r)>,
                     affine_map<(p, r) -> (r)>,
                     affine_map<(p, r) -> (p)>],
    iterator_types = ["parallel", "reduction"]
  } ins(%x, %w : tensor<6xf8E4M3FN>, tensor<3xf32>) outs(%start : tensor<4xf8E4M3FN>) {
  ^bb0(%a: f8E4M3FN, %b: f32, %o: f8E4M3FN):
    %u = arith.maximumf %o, %a : f8E4M3FN
    linalg.yield %u : f8E4M3FN
  } -> tensor<4xf8E4M3FN>
  return %y : tensor<4xf8E4M3FN>
}

// CHECK-LABEL: @wide_integers(
// CHECK-NOT:     padc.loops
func.func @wide_integers(%x: tensor<6xi128>, %w: tensor<3xf32>, %start: tensor<4xi128>) -> tensor<4xi128> {
  // expected-remark @+1 {{not made an implicit GEMM: i128 is wider than 64 bits}}
  %y = linalg.generic {
    indexing_maps = [affine_map<(p, r) -> (p + r)>,
                     affine_map<(p, r) -> (r)>,
                     affine_map<(p, r) -> (p)>],
    iterator_types = ["parallel", "reduction"]
  } ins(%x, %w : tensor<6xi128>, tensor<3xf32>) outs(%start : tensor<4xi128>) {
  ^bb0(%a: i128, %b: f32, %o: i128):
    %u = arith.maxsi %o, %a : i128
    linalg.yield %u : i128
  } -> tensor<4xi128>
  return %y : tensor<4xi128>
}

// CHECK-LABEL: @encoded(
// CHECK-NOT:     padc.loops
func.func @encoded(%x: tensor<6xf32, "sparse">, %w: tensor<3xf32>, %start: tensor<4xf32>) -> tensor<4xf32> {
  // expected-remark @+1 {{not made an implicit GEMM: an operand has an encoding}}
  %y = linalg.generic {
    indexing_maps = [affine_map<(p, r) -> (p + r)>,
                     affine_map<(p, r) -> (r)>,
                     affine_map<(p, r) -> (p)>],
    iterator_types = ["parallel", "reduction"]
  } ins(%x, %w : tensor<6xf32, "sparse">, tensor<3xf32>) outs(%start : tensor<4xf32>) {
  ^bb0(%a: f32, %b: f32, %o: f32):
    %t = arith.mulf %a, %b : f32
    %u = arith.addf %o, %t : f32
    linalg.yield %u : f32
  } -> tensor<4xf32>
  return %y : tensor<4xf32>
}
