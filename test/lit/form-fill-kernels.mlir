// RUN: padc-opt --form-fill-kernels --mlir-print-local-scope %s | FileCheck %s

// A fill becomes a dispatch where its result must be in memory.

// A fill reads its one element from everywhere. A bool is a byte in memory.
// CHECK-LABEL: func.func @padc_fill_0(
// CHECK-SAME:    %[[ELEMENT:.+]]: tensor<i8>) -> tensor<12xi8>
// CHECK:         linalg.generic {indexing_maps = [affine_map<(d0) -> ()>, {{.*}} ins(%[[ELEMENT]],
// CHECK-LABEL: func.func @fill(
// CHECK-SAME:    %[[VALUE:.+]]: i1)
// CHECK-NEXT:    %[[BYTE:.+]] = arith.extui %[[VALUE]]
// CHECK-NEXT:    %[[ELEMENT:.+]] = flow.tensor.splat %[[BYTE]]
// CHECK-NEXT:    %[[BYTES:.+]] = flow.dispatch @padc_fill_0::@padc_fill_0(%[[ELEMENT]])
// CHECK-NEXT:    %[[FLAT:.+]] = flow.tensor.bitcast %[[BYTES]]
// CHECK-NEXT:    %[[Y:.+]] = tensor.expand_shape %[[FLAT]]
// CHECK-NEXT:    return %[[Y]]
func.func @fill(%value: i1) -> tensor<3x4xi1> {
  %empty = tensor.empty() : tensor<3x4xi1>
  %y = linalg.fill ins(%value : i1) outs(%empty : tensor<3x4xi1>) -> tensor<3x4xi1>
  return %y : tensor<3x4xi1>
}

// CHECK-LABEL: func.func @fill_as_an_operand(
// CHECK-NOT:     flow.dispatch
func.func @fill_as_an_operand(%x: tensor<4xf32>) -> tensor<4xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<4xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<4xf32>) -> tensor<4xf32>
  %y = linalg.map { arith.subf } ins(%start, %x : tensor<4xf32>, tensor<4xf32>) outs(%empty : tensor<4xf32>)
  return %y : tensor<4xf32>
}
