// RUN: padc-opt --expand-pads --canonicalize --cse --split-input-file --verify-diagnostics \
// RUN:   --mlir-print-local-scope %s | FileCheck %s

// The pads that no kernel took become gathers, unless stock IREE compiles them as they are.

// CHECK-LABEL: @plain_pad_stays(
// CHECK-NEXT:    tensor.pad
func.func @plain_pad_stays(%x: tensor<4xf32>, %fill: f32) -> tensor<6xf32> {
  %y = tensor.pad %x low[1] high[1] {
  ^bb0(%i: index):
    tensor.yield %fill : f32
  } : tensor<4xf32> to tensor<6xf32>
  return %y : tensor<6xf32>
}

// CHECK-LABEL: @constant(
// CHECK-SAME:    %[[X:.+]]: tensor<4xf32>, %[[FILL:.+]]: f32)
// CHECK:         %[[Y:.+]] = linalg.generic {{.*}} outs(%{{.+}} : tensor<8xf32>)
// CHECK:           arith.remui
// CHECK:           %[[CELL:.+]] = scf.if
// CHECK:             tensor.extract %[[X]]
// CHECK:           else
// CHECK-NEXT:        scf.yield %[[FILL]]
// CHECK:           linalg.yield %[[CELL]]
// CHECK:         return %[[Y]]
func.func @constant(%x: tensor<4xf32>, %fill: f32) -> tensor<8xf32> {
  %y = "dma.pad"(%x, %fill) {low = array<i64: -1>, high = array<i64: 2>, interior = array<i64: 1>, mode = "constant"}
      : (tensor<4xf32>, f32) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// CHECK-LABEL: @depends_on_indices(
// CHECK:         %[[AT:.+]] = linalg.index 0
// CHECK:         else
// CHECK-NEXT:      scf.yield %[[AT]]
func.func @depends_on_indices(%x: tensor<4xindex>) -> tensor<6xindex> {
  %y = tensor.pad %x low[1] high[1] {
  ^bb0(%i: index):
    tensor.yield %i : index
  } : tensor<4xindex> to tensor<6xindex>
  return %y : tensor<6xindex>
}

// Only the window is made, and every cell of it comes from the source.
// CHECK-LABEL: @window_of_a_copy(
// CHECK-SAME:    %[[X:.+]]: tensor<?xf32>)
// CHECK-NOT:     dma.
// CHECK:         linalg.generic {{.*}} outs(%{{.+}} : tensor<3xf32>)
// CHECK:           arith.select
// CHECK:           %[[FOLDED:.+]] = arith.select
// CHECK-NEXT:      %[[CELL:.+]] = tensor.extract %[[X]][%[[FOLDED]]]
// CHECK-NEXT:      linalg.yield %[[CELL]]
func.func @window_of_a_copy(%x: tensor<?xf32>) -> tensor<3xf32> {
  %pending, %token = "dma.start_tensor_copy"(%x) {
    low = array<i64: 2>, high = array<i64: 2>, mode = "reflect",
    offsets = array<i64: 1>, sizes = array<i64: 3>, strides = array<i64: 2>
  } : (tensor<?xf32>) -> (tensor<3xf32>, !dma.token)
  %y = "dma.wait_for_tensor_copy"(%pending, %token, %x)
      : (tensor<3xf32>, !dma.token, tensor<?xf32>) -> tensor<3xf32>
  return %y : tensor<3xf32>
}

// CHECK-LABEL: @backward_sums_in_f32(
// CHECK-SAME:    %[[X:.+]]: tensor<9xf16>)
// CHECK:         %[[SUM:.+]] = scf.for {{.*}} iter_args(%[[SO_FAR:.+]] = %{{.+}}) -> (f32)
// CHECK:           %[[CELL:.+]] = tensor.extract %[[X]]
// CHECK:           %[[WIDE:.+]] = arith.extf %[[CELL]]
// CHECK:           arith.addf %[[SO_FAR]], %[[WIDE]]
// CHECK:         arith.truncf %[[SUM]]
func.func @backward_sums_in_f32(%x: tensor<9xf16>) -> tensor<4xf16> {
  %y = "dma.unpad"(%x) {low = array<i64: 2>, high = array<i64: 3>, mode = "replicate"}
      : (tensor<9xf16>) -> tensor<4xf16>
  return %y : tensor<4xf16>
}

// CHECK-LABEL: @kernels_keep_their_pads(
// CHECK-NEXT:    "dma.pad"
func.func @kernels_keep_their_pads(%x: tensor<4xf32>) -> tensor<6xf32> attributes {padc.kernel = "pad"} {
  %y = "dma.pad"(%x) {low = array<i64: 1>, high = array<i64: 1>, mode = "reflect"}
      : (tensor<4xf32>) -> tensor<6xf32>
  return %y : tensor<6xf32>
}
