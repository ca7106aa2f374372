// RUN: padc-opt --form-pad-kernels --split-input-file %s | FileCheck %s

// A pad that no contraction took becomes a dispatch, with the elementwise ops after it.

// Two pads with one fill are one pad, and a fill that is not constant is an argument.
// CHECK-LABEL: func.func @padc_pad_0(
// CHECK-SAME:    %[[X:.+]]: tensor<4xf32>, %[[ELEMENT:.+]]: tensor<f32>)
// CHECK:         %[[FILL:.+]] = tensor.extract %[[ELEMENT]][]
// CHECK:         tensor.pad %[[X]] low[3] high[1]
// CHECK:           tensor.yield %[[FILL]]
// CHECK-LABEL: func.func @pad_of_a_pad(
// CHECK-SAME:    %[[X:.+]]: tensor<4xf32>, %[[FILL:.+]]: f32)
// CHECK-NEXT:    %[[ELEMENT:.+]] = flow.tensor.splat %[[FILL]]
// CHECK-NEXT:    %[[Y:.+]] = flow.dispatch @padc_pad_0::@padc_pad_0(%[[X]], %[[ELEMENT]])
// CHECK-NEXT:    return %[[Y]]
func.func @pad_of_a_pad(%x: tensor<4xf32>, %fill: f32) -> tensor<8xf32> {
  %padded = tensor.pad %x low[1] high[1] {
  ^bb0(%i: index):
    tensor.yield %fill : f32
  } : tensor<4xf32> to tensor<6xf32>
  %y = tensor.pad %padded low[2] high[0] {
  ^bb0(%i: index):
    tensor.yield %fill : f32
  } : tensor<6xf32> to tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

// Past the end of the tensors, a kernel would divide by zero.
// CHECK-LABEL: func.func @integer_division_is_not_fused(
// CHECK:         %[[PADDED:.+]] = flow.dispatch
// CHECK:         linalg.map { arith.divsi } ins(%[[PADDED]],
func.func @integer_division_is_not_fused(%x: tensor<4xi32>, %by: tensor<5xi32>) -> tensor<5xi32> {
  %padded = "dma.pad"(%x) {low = array<i64: 1>, high = array<i64: 0>, mode = "circular"}
      : (tensor<4xi32>) -> tensor<5xi32>
  %y = linalg.map { arith.divsi } ins(%padded, %by : tensor<5xi32>, tensor<5xi32>) outs(%by : tensor<5xi32>)
  return %y : tensor<5xi32>
}
