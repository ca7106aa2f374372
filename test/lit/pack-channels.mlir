// RUN: padc-opt --conv-to-implicit-gemm --form-kernels --pack-channels --split-input-file %s | FileCheck %s

// The bytes 1, 2, 3, 4 of a column become one word, and the host only casts the image.

// CHECK:       func.func @padc_matmul_0(%[[X:.+]]: tensor<5x2xi32>, %[[W:.+]]: tensor<2x2xi32>)
// CHECK:         linalg.generic {{.*}} ins(%[[X]], %[[W]] :
// CHECK-COUNT-4:   arith.muli
// CHECK:         #kernel.loop<c : channel, 2>
// CHECK-LABEL: func.func @whole_words(
// CHECK-SAME:    %[[BYTES:.+]]: tensor<5x8xi8>
// CHECK:         %[[WORDS:.+]] = flow.tensor.bitcast %[[BYTES]] : tensor<5x8xi8> -> tensor<5x2xi32>
// CHECK:         flow.dispatch @padc_matmul_0::@padc_matmul_0(%[[WORDS]],
// CHECK:       "0x04000000010203040000000000000000FFFEFDFC"

func.func @whole_words(%x: tensor<5x8xi8>) -> tensor<5x2xi32> {
  %w = arith.constant dense<[[1, 0], [2, 0], [3, 0], [4, 0], [0, -1], [0, -2], [0, -3], [0, -4]]> : tensor<8x2xi8>
  %zero = arith.constant 0 : i32
  %empty = tensor.empty() : tensor<5x2xi32>
  %start = linalg.fill ins(%zero : i32) outs(%empty : tensor<5x2xi32>) -> tensor<5x2xi32>
  %y = linalg.matmul ins(%x, %w : tensor<5x8xi8>, tensor<8x2xi8>) outs(%start : tensor<5x2xi32>) -> tensor<5x2xi32>
  return %y : tensor<5x2xi32>
}

// -----

// Six channels are padded to two words. A filter that is not constant stays as it is.

// CHECK-LABEL: func.func @odd(
// CHECK-SAME:    %[[BYTES:.+]]: tensor<5x6xi8>, %[[GIVEN:.+]]: tensor<6x2xi8>
// CHECK:         %[[PADDED:.+]] = tensor.pad %[[BYTES]] low[0, 0] high[0, 2]
// CHECK:         flow.tensor.bitcast %[[PADDED]] : tensor<5x8xi8> -> tensor<5x2xi32>
// CHECK:         flow.dispatch {{.*}}(%[[BYTES]], %[[GIVEN]])

func.func @odd(%x: tensor<5x6xi8>, %given: tensor<6x2xi8>) -> (tensor<5x2xi32>, tensor<5x2xi32>) {
  %w = arith.constant dense<7> : tensor<6x2xi8>
  %zero = arith.constant 0 : i32
  %empty = tensor.empty() : tensor<5x2xi32>
  %start = linalg.fill ins(%zero : i32) outs(%empty : tensor<5x2xi32>) -> tensor<5x2xi32>
  %y = linalg.matmul ins(%x, %w : tensor<5x6xi8>, tensor<6x2xi8>) outs(%start : tensor<5x2xi32>) -> tensor<5x2xi32>
  %z = linalg.matmul ins(%x, %given : tensor<5x6xi8>, tensor<6x2xi8>) outs(%start : tensor<5x2xi32>) -> tensor<5x2xi32>
  return %y, %z : tensor<5x2xi32>, tensor<5x2xi32>
}
