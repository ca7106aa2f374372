// RUN: padc-opt --form-elementwise-kernels %s | FileCheck %s

// A run of elementwise ops becomes the epilogue of a kernel that copies one of their operands.

// CHECK-LABEL: func.func @padc_map_0(
// CHECK:         %[[SUM:.+]] = arith.addf
// CHECK-NEXT:    math.tanh %[[SUM]]
// CHECK-LABEL: func.func @two_ops(
// CHECK-SAME:    %[[A:.+]]: tensor<8xf32>, %[[B:.+]]: tensor<8xf32>)
// CHECK-NEXT:    %[[Y:.+]] = flow.dispatch @padc_map_0::@padc_map_0(%[[A]], %[[B]])
// CHECK-NEXT:    return %[[Y]]
func.func @two_ops(%a: tensor<8xf32>, %b: tensor<8xf32>) -> tensor<8xf32> {
  %empty = tensor.empty() : tensor<8xf32>
  %sum = linalg.map { arith.addf } ins(%a, %b : tensor<8xf32>, tensor<8xf32>) outs(%empty : tensor<8xf32>)
  %y = linalg.map { math.tanh } ins(%sum : tensor<8xf32>) outs(%empty : tensor<8xf32>)
  return %y : tensor<8xf32>
}

// CHECK-LABEL: func.func @dynamic(
// CHECK-NEXT:    %[[Y:.+]] = linalg.map
// CHECK-NEXT:    return %[[Y]]
func.func @dynamic(%x: tensor<?xf32>) -> tensor<?xf32> {
  %y = linalg.map { math.tanh } ins(%x : tensor<?xf32>) outs(%x : tensor<?xf32>)
  return %y : tensor<?xf32>
}
