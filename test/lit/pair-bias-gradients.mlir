// RUN: padc-opt --conv-to-implicit-gemm --split-reductions="workers=132 accumulators=49152" \
// RUN:   --pair-bias-gradients %s -o %t
// RUN: FileCheck %s < %t
// RUN: padc-opt --form-kernels --choose-tiles=target=cuda --tile-for-l1 %t \
// RUN:   | FileCheck %s --check-prefix=TILED

#image = affine_map<(tap, c, k, n, pixel) -> (n, tap + pixel, c)>
#gradient = affine_map<(tap, c, k, n, pixel) -> (n, pixel, k)>
#weight = affine_map<(tap, c, k, n, pixel) -> (k, tap, c)>
#whole = affine_map<(n, pixel, k) -> (n, pixel, k)>

// The sums are taken in the weight gradient's parts, and joined as those are.

// CHECK-LABEL: func.func @bias(
// CHECK:         linalg.generic {{.*}} ins(%{{.+}}, %[[DY:[a-z_0-9]+]] : {{.*}}padc.loops
// CHECK:         %[[SUMS:.+]] = linalg.generic {{.*}} ins(%[[DY]] : {{.*}}padc.factor_sums
// CHECK:         %[[DB:.+]] = linalg.generic {{.*}} ins(%[[SUMS]] : {{.*}}padc.parts
// CHECK:         return %{{.+}}, %[[DB]]

// In the kernel, a stage adds up the tiles that its product reads.

// TILED:      linalg.generic {{.*}} ins(%{{.+}}, %[[TILE:[a-z_0-9]+]] : {{.*}}padc.part = "product"
// TILED:      linalg.generic {{.*}} ins(%[[TILE]] : {{.*}}padc.part = "factor_sums"
// TILED:      padc.part = "epilogue"
// TILED:      tensor.insert_slice {{.*}}padc.operand = "factor_sums"
func.func @bias(%x: tensor<16x4098x64xf16>, %dy: tensor<16x4096x128xf16>)
    -> (tensor<128x3x64xf32>, tensor<128xf32>) {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<128x3x64xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<128x3x64xf32>) -> tensor<128x3x64xf32>
  %dw = linalg.generic {indexing_maps = [#image, #gradient, #weight],
      iterator_types = ["parallel", "parallel", "parallel", "reduction", "reduction"]}
      ins(%x, %dy : tensor<16x4098x64xf16>, tensor<16x4096x128xf16>) outs(%zeros : tensor<128x3x64xf32>) {
  ^bb0(%a: f16, %b: f16, %sum: f32):
    %wide_a = arith.extf %a : f16 to f32
    %wide_b = arith.extf %b : f16 to f32
    %product = arith.mulf %wide_a, %wide_b : f32
    %next = arith.addf %sum, %product : f32
    linalg.yield %next : f32
  } -> tensor<128x3x64xf32>
  %none = tensor.empty() : tensor<128xf32>
  %start = linalg.fill ins(%zero : f32) outs(%none : tensor<128xf32>) -> tensor<128xf32>
  %sums = linalg.generic {indexing_maps = [#whole, affine_map<(n, pixel, k) -> (k)>],
      iterator_types = ["reduction", "reduction", "parallel"]}
      ins(%dy : tensor<16x4096x128xf16>) outs(%start : tensor<128xf32>) {
  ^bb0(%a: f16, %sum: f32):
    %wide = arith.extf %a : f16 to f32
    %next = arith.addf %sum, %wide : f32
    linalg.yield %next : f32
  } -> tensor<128xf32>
  return %dw, %sums : tensor<128x3x64xf32>, tensor<128xf32>
}

// CHECK-LABEL: func.func @along_other_axes(
// CHECK-NOT:     padc.factor_sums
// CHECK:         return
func.func @along_other_axes(%x: tensor<16x4098x64xf16>, %dy: tensor<16x4096x128xf16>)
    -> (tensor<128x3x64xf32>, tensor<16xf32>) {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<128x3x64xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<128x3x64xf32>) -> tensor<128x3x64xf32>
  %dw = linalg.generic {indexing_maps = [#image, #gradient, #weight],
      iterator_types = ["parallel", "parallel", "parallel", "reduction", "reduction"]}
      ins(%x, %dy : tensor<16x4098x64xf16>, tensor<16x4096x128xf16>) outs(%zeros : tensor<128x3x64xf32>) {
  ^bb0(%a: f16, %b: f16, %sum: f32):
    %wide_a = arith.extf %a : f16 to f32
    %wide_b = arith.extf %b : f16 to f32
    %product = arith.mulf %wide_a, %wide_b : f32
    %next = arith.addf %sum, %product : f32
    linalg.yield %next : f32
  } -> tensor<128x3x64xf32>
  %none = tensor.empty() : tensor<16xf32>
  %start = linalg.fill ins(%zero : f32) outs(%none : tensor<16xf32>) -> tensor<16xf32>
  %sums = linalg.generic {indexing_maps = [#whole, affine_map<(n, pixel, k) -> (n)>],
      iterator_types = ["parallel", "reduction", "reduction"]}
      ins(%dy : tensor<16x4096x128xf16>) outs(%start : tensor<16xf32>) {
  ^bb0(%a: f16, %sum: f32):
    %wide = arith.extf %a : f16 to f32
    %next = arith.addf %sum, %wide : f32
    linalg.yield %next : f32
  } -> tensor<16xf32>
  return %dw, %sums : tensor<128x3x64xf32>, tensor<16xf32>
}
