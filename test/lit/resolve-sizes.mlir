// RUN: padc-opt --resolve-sizes --split-input-file %s | FileCheck %s

// A size of a computed tensor becomes arithmetic on those of the arguments, and here it cancels.

// CHECK-LABEL: func.func @size_of_a_pad(
// CHECK-SAME:    %[[X:.+]]: tensor<?xf32>
// CHECK-NOT:     tensor.pad
// CHECK:         %[[N:.+]] = tensor.dim %[[X]]
// CHECK-NEXT:    tensor.empty(%[[N]])
func.func @size_of_a_pad(%x: tensor<?xf32>, %fill: f32) -> tensor<?xf32> {
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %padded = tensor.pad %x low[1] high[1] {
  ^bb0(%i: index):
    tensor.yield %fill : f32
  } : tensor<?xf32> to tensor<?xf32>
  %wide = tensor.dim %padded, %c0 : tensor<?xf32>
  %n = arith.subi %wide, %c2 : index
  %y = tensor.empty(%n) : tensor<?xf32>
  return %y : tensor<?xf32>
}

// -----

// The operands of one loop get one size.

// CHECK-LABEL: func.func @one_size_for_a_loop(
// CHECK-SAME:    %[[X:[^:]+]]: tensor<?xf32>, %[[Y:.+]]: tensor<?xf32>)
// CHECK:         tensor.dim %[[Y]]
// CHECK:         %[[N:.+]] = tensor.dim %[[X]]
// CHECK:         %[[TIED:.+]] = flow.tensor.reshape %[[Y]] {{.*}} -> tensor<?xf32>{%[[N]]}
// CHECK:         linalg.elementwise {{.*}} ins(%[[X]], %[[TIED]]
func.func @one_size_for_a_loop(%x: tensor<?xf32>, %y: tensor<?xf32>) -> tensor<?xf32> {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %x, %c0 : tensor<?xf32>
  %empty = tensor.empty(%n) : tensor<?xf32>
  %sum = linalg.elementwise <add>
      ins(%x, %y : tensor<?xf32>, tensor<?xf32>) outs(%empty : tensor<?xf32>) -> tensor<?xf32>
  return %sum : tensor<?xf32>
}
