// RUN: padc-opt --conv-to-implicit-gemm --fold-quantisation --cse --split-input-file --verify-diagnostics %s | FileCheck %s

// The filter is 0.25 times [1, -2]. The zero point 3 is the pad's fill, and takes 3 * (1 - 2) off.

// CHECK-LABEL: func.func @convolution(
// CHECK-SAME:    %[[X:.+]]: tensor<8xi8>
// CHECK:         %[[ZERO:.+]] = arith.constant 3 : i8
// CHECK:         %[[PADDED:.+]] = tensor.pad %[[X]] low[1] high[0]
// CHECK:           tensor.yield %[[ZERO]]
// CHECK:         %[[SUMS:.+]] = linalg.generic {{.*}} ins(%[[PADDED]], %{{.+}} : tensor<9xi8>, tensor<2xi16>) outs(%{{.+}} : tensor<8xi32>)
// CHECK:         %[[EXACT:.+]] = linalg.generic {{.*}} ins(%[[SUMS]] :
// CHECK:           arith.constant 3 : i32
// CHECK:         %[[Y:.+]] = linalg.generic {{.*}} ins(%[[EXACT]] : tensor<8xi32>) outs(%{{.+}} : tensor<8xi8>)
// CHECK:           arith.constant 6.250000e-02 : f32
// CHECK-NOT:       arith.divf
// CHECK:         return %[[Y]]

#same = affine_map<(i) -> (i)>
#map = {indexing_maps = [#same, #same], iterator_types = ["parallel"]}
func.func @convolution(%x: tensor<8xi8>) -> tensor<8xi8> {
  %zero = arith.constant 0.0 : f32
  %half = arith.constant 0.5 : f32
  %two = arith.constant 2.0 : f32
  %three = arith.constant 3.0 : f32
  %most = arith.constant 255.0 : f32
  %anchor = arith.constant 12582912.0 : f32
  %w = arith.constant dense<[0.25, -0.5]> : tensor<2xf32>
  %floats = tensor.empty() : tensor<8xf32>
  %real = linalg.generic #map ins(%x : tensor<8xi8>) outs(%floats : tensor<8xf32>) {
  ^bb0(%code: i8, %out: f32):
    %0 = arith.uitofp %code : i8 to f32
    %1 = arith.subf %0, %three : f32
    %2 = arith.mulf %1, %half : f32
    linalg.yield %2 : f32
  } -> tensor<8xf32>
  %padded = tensor.pad %real low[1] high[0] {
  ^bb0(%i: index):
    tensor.yield %zero : f32
  } : tensor<8xf32> to tensor<9xf32>
  %start = linalg.fill ins(%zero : f32) outs(%floats : tensor<8xf32>) -> tensor<8xf32>
  %sums = linalg.conv_1d ins(%padded, %w : tensor<9xf32>, tensor<2xf32>) outs(%start : tensor<8xf32>) -> tensor<8xf32>
  %steps = linalg.generic #map ins(%sums : tensor<8xf32>) outs(%floats : tensor<8xf32>) {
  ^bb0(%sum: f32, %out: f32):
    %0 = arith.divf %sum, %two : f32
    linalg.yield %0 : f32
  } -> tensor<8xf32>
  %bytes = tensor.empty() : tensor<8xi8>
  %y = linalg.generic #map ins(%steps : tensor<8xf32>) outs(%bytes : tensor<8xi8>) {
  ^bb0(%step: f32, %out: i8):
    %0 = arith.addf %step, %anchor : f32
    %1 = arith.subf %0, %anchor : f32
    %2 = arith.cmpf ogt, %1, %zero : f32
    %3 = arith.select %2, %1, %zero : f32
    %4 = arith.cmpf olt, %3, %most : f32
    %5 = arith.select %4, %3, %most : f32
    %6 = arith.fptosi %5 : f32 to i32
    %7 = arith.trunci %6 : i32 to i8
    linalg.yield %7 : i8
  } -> tensor<8xi8>
  return %y : tensor<8xi8>
}

// -----

// Signed codes become unsigned. Each of these products stays one of floats.

// CHECK-LABEL: func.func @declined(
// CHECK:         arith.xori
// CHECK:         arith.uitofp
// CHECK-COUNT-3: linalg.generic {{.*}} outs(%{{.+}} : tensor<1x1xf32>)

#same = affine_map<(i, j) -> (i, j)>
#map = {indexing_maps = [#same, #same], iterator_types = ["parallel", "parallel"]}
func.func @declined(%x: tensor<1x2xi8>, %given: tensor<2x1xf32>) -> (tensor<1x1xf32>, tensor<1x1xf32>, tensor<1x1xf32>) {
  %zero = arith.constant 0.0 : f32
  %half = arith.constant 0.5 : f32
  %floats = tensor.empty() : tensor<1x2xf32>
  %real = linalg.generic #map ins(%x : tensor<1x2xi8>) outs(%floats : tensor<1x2xf32>) {
  ^bb0(%code: i8, %out: f32):
    %0 = arith.sitofp %code : i8 to f32
    %1 = arith.mulf %0, %half : f32
    linalg.yield %1 : f32
  } -> tensor<1x2xf32>
  %empty = tensor.empty() : tensor<1x1xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<1x1xf32>) -> tensor<1x1xf32>
  // expected-remark @below {{its filter is not constant}}
  %a = linalg.matmul ins(%real, %given : tensor<1x2xf32>, tensor<2x1xf32>) outs(%start : tensor<1x1xf32>) -> tensor<1x1xf32>
  %irrational = arith.constant dense<[[1.0], [0.70710678]]> : tensor<2x1xf32>
  // expected-remark @below {{its filter is not integers of 8 bits}}
  %b = linalg.matmul ins(%real, %irrational : tensor<1x2xf32>, tensor<2x1xf32>) outs(%start : tensor<1x1xf32>) -> tensor<1x1xf32>
  %wide = arith.constant dense<[[200.0], [-199.0]]> : tensor<2x1xf32>
  // expected-remark @below {{its filter is not integers of 8 bits}}
  %c = linalg.matmul ins(%real, %wide : tensor<1x2xf32>, tensor<2x1xf32>) outs(%start : tensor<1x1xf32>) -> tensor<1x1xf32>
  return %a, %b, %c : tensor<1x1xf32>, tensor<1x1xf32>, tensor<1x1xf32>
}
