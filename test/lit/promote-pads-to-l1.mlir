// RUN: padc-opt --promote-pads-to-l1="l1-bytes=1024" --split-input-file --verify-diagnostics \
// RUN:   --mlir-print-local-scope %s | FileCheck %s

// A pad becomes a copy that is started and then waited for.

// CHECK-LABEL: @low_and_high(
// CHECK-SAME:    %[[X:.+]]: tensor<4x5xf32>, %[[FILL:.+]]: f32)
// CHECK-NEXT:    %[[COPY:.+]]:2 = "dma.start_tensor_copy"(%[[X]], %[[FILL]])
// CHECK-SAME:      {high = array<i64: 0, 3>, low = array<i64: 1, 2>, mode = "constant"}
// CHECK-SAME:      -> (tensor<5x10xf32>, !dma.token)
// CHECK-NEXT:    %[[Y:.+]] = "dma.wait_for_tensor_copy"(%[[COPY]]#0, %[[COPY]]#1, %[[X]])
// CHECK-NEXT:    return %[[Y]]
func.func @low_and_high(%x: tensor<4x5xf32>, %fill: f32) -> tensor<5x10xf32> {
  %y = tensor.pad %x nofold low[1, 2] high[0, 3] {
  ^bb0(%i: index, %j: index):
    tensor.yield %fill : f32
  } : tensor<4x5xf32> to tensor<5x10xf32>
  return %y : tensor<5x10xf32>
}

// CHECK-LABEL: @dynamic(
// CHECK-SAME:    %[[X:.+]]: tensor<?x5xindex>, %[[LOW:.+]]: index, %[[HIGH:.+]]: index, %[[FILL:.+]]: index)
// CHECK-NEXT:    "dma.start_tensor_copy"(%[[X]], %[[LOW]], %[[HIGH]], %[[FILL]])
// CHECK-SAME:      high = array<i64: -9223372036854775808, 3>, low = array<i64: 1, -9223372036854775808>
func.func @dynamic(%x: tensor<?x5xindex>, %low: index, %high: index, %fill: index) -> tensor<?x?xindex> {
  %y = tensor.pad %x low[1, %low] high[%high, 3] {
  ^bb0(%i: index, %j: index):
    tensor.yield %fill : index
  } : tensor<?x5xindex> to tensor<?x?xindex>
  return %y : tensor<?x?xindex>
}

// CHECK-LABEL: @poison_has_no_fill(
// CHECK-SAME:    %[[X:.+]]: tensor<4xi1>)
// CHECK:         "dma.start_tensor_copy"(%[[X]]) {{.*}} mode = "poison"
func.func @poison_has_no_fill(%x: tensor<4xi1>) -> tensor<8xi1> {
  %poison = ub.poison : i1
  %y = tensor.pad %x low[0] high[4] {
  ^bb0(%i: index):
    tensor.yield %poison : i1
  } : tensor<4xi1> to tensor<8xi1>
  return %y : tensor<8xi1>
}

// CHECK-LABEL: @fill_computed_in_the_region(
// CHECK-SAME:    %[[X:.+]]: tensor<4xi32>, %[[N:.+]]: i32)
// CHECK-NEXT:    %[[FILL:.+]] = arith.muli %[[N]], %[[N]]
// CHECK-NEXT:    "dma.start_tensor_copy"(%[[X]], %[[FILL]])
func.func @fill_computed_in_the_region(%x: tensor<4xi32>, %n: i32) -> tensor<8xi32> {
  %y = tensor.pad %x low[4] high[0] {
  ^bb0(%i: index):
    %fill = arith.muli %n, %n : i32
    tensor.yield %fill : i32
  } : tensor<4xi32> to tensor<8xi32>
  return %y : tensor<8xi32>
}

// CHECK-LABEL: @dma_pads(
// CHECK-SAME:    %[[X:.+]]: tensor<8xf32>, %[[FILL:.+]]: f32)
// CHECK:         "dma.start_tensor_copy"(%[[X]]) {high = array<i64: 2>, low = array<i64: 1>, mode = "reflect"}
// CHECK:         "dma.start_tensor_copy"(%[[X]], %[[FILL]]) {{.*}} interior = array<i64: 1>, low = array<i64: -1>
// CHECK:         "dma.start_tensor_copy"(%[[X]]) {high = array<i64: -2>, low = array<i64: -1>, mode = "uncircular"}
func.func @dma_pads(%x: tensor<8xf32>, %fill: f32) -> (tensor<11xf32>, tensor<14xf32>, tensor<5xf32>) {
  %0 = "dma.pad"(%x) {low = array<i64: 1>, high = array<i64: 2>, mode = "reflect"}
      : (tensor<8xf32>) -> tensor<11xf32>
  %1 = "dma.pad"(%x, %fill) {low = array<i64: -1>, high = array<i64: 0>, interior = array<i64: 1>, mode = "constant"}
      : (tensor<8xf32>, f32) -> tensor<14xf32>
  %2 = "dma.unpad"(%x) {low = array<i64: 1>, high = array<i64: 2>, mode = "circular"}
      : (tensor<8xf32>) -> tensor<5xf32>
  return %0, %1, %2 : tensor<11xf32>, tensor<14xf32>, tensor<5xf32>
}

// -----

// A slice becomes the copy's window. The padded tensor, which would not fit, is never made.
// CHECK-LABEL: @window(
// CHECK-SAME:    %[[X:.+]]: tensor<100x100xf32>, %[[FILL:.+]]: f32, %[[AT:.+]]: index)
// CHECK-NEXT:    %[[COPY:.+]]:2 = "dma.start_tensor_copy"(%[[X]], %[[AT]], %[[FILL]])
// CHECK-SAME:      offsets = array<i64: -9223372036854775808, 3>, sizes = array<i64: 4, 8>, strides = array<i64: 1, 2>
// CHECK-NEXT:    %[[Y:.+]] = "dma.wait_for_tensor_copy"(%[[COPY]]#0, %[[COPY]]#1, %[[X]])
// CHECK-NEXT:    return %[[Y]]
func.func @window(%x: tensor<100x100xf32>, %fill: f32, %at: index) -> tensor<4x8xf32> {
  %padded = tensor.pad %x low[1, 1] high[1, 1] {
  ^bb0(%i: index, %j: index):
    tensor.yield %fill : f32
  } : tensor<100x100xf32> to tensor<102x102xf32>
  %y = tensor.extract_slice %padded[%at, 3] [4, 8] [1, 2] : tensor<102x102xf32> to tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}

// A slice that drops an axis is no window: it is taken from the whole copy.
// CHECK-LABEL: @slice_of_lower_rank(
// CHECK:         %[[WHOLE:.+]] = "dma.wait_for_tensor_copy"{{.*}} -> tensor<6x6xf32>
// CHECK:         tensor.extract_slice %[[WHOLE]]
func.func @slice_of_lower_rank(%x: tensor<4x4xf32>, %fill: f32) -> tensor<6xf32> {
  %padded = tensor.pad %x low[1, 1] high[1, 1] {
  ^bb0(%i: index, %j: index):
    tensor.yield %fill : f32
  } : tensor<4x4xf32> to tensor<6x6xf32>
  %y = tensor.extract_slice %padded[2, 0] [1, 6] [1, 1] : tensor<6x6xf32> to tensor<6xf32>
  return %y : tensor<6xf32>
}

// Zeros after the end of another pad are its tail, so one copy does both.
// CHECK-LABEL: @tail(
// CHECK-SAME:    %[[X:.+]]: tensor<4xf32>)
// CHECK:         "dma.start_tensor_copy"(%[[X]]) {{.*}} mode = "replicate", tail = array<i64: 2>}
// CHECK-NOT:     "dma.start_tensor_copy"
func.func @tail(%x: tensor<4xf32>) -> tensor<8xf32> {
  %zero = arith.constant 0.0 : f32
  %padded = "dma.pad"(%x) {low = array<i64: 1>, high = array<i64: 1>, mode = "replicate"}
      : (tensor<4xf32>) -> tensor<6xf32>
  %y = tensor.pad %padded low[0] high[2] {
  ^bb0(%i: index):
    tensor.yield %zero : f32
  } : tensor<6xf32> to tensor<8xf32>
  return %y : tensor<8xf32>
}

// CHECK-LABEL: @other_values_are_no_tail(
// CHECK:         %[[FIRST:.+]] = "dma.wait_for_tensor_copy"
// CHECK:         "dma.start_tensor_copy"(%[[FIRST]],
func.func @other_values_are_no_tail(%x: tensor<4xf32>) -> tensor<8xf32> {
  %negative_zero = arith.constant -0.0 : f32
  %padded = "dma.pad"(%x) {low = array<i64: 1>, high = array<i64: 1>, mode = "replicate"}
      : (tensor<4xf32>) -> tensor<6xf32>
  %y = tensor.pad %padded low[0] high[2] {
  ^bb0(%i: index):
    tensor.yield %negative_zero : f32
  } : tensor<6xf32> to tensor<8xf32>
  return %y : tensor<8xf32>
}

// Only a slice that tiling has marked is copied without a pad.
// CHECK-LABEL: @tile_with_no_pad(
// CHECK-SAME:    %[[X:.+]]: tensor<8xf32>)
// CHECK:         "dma.start_tensor_copy"(%[[X]]) {{.*}} offsets = array<i64: 4>, padc.operand = "side"
// CHECK:         tensor.extract_slice %[[X]][0]
func.func @tile_with_no_pad(%x: tensor<8xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %0 = tensor.extract_slice %x[4] [4] [1] {padc.operand = "side"} : tensor<8xf32> to tensor<4xf32>
  %1 = tensor.extract_slice %x[0] [4] [1] : tensor<8xf32> to tensor<4xf32>
  return %0, %1 : tensor<4xf32>, tensor<4xf32>
}

// -----

// CHECK-LABEL: @depends_on_indices(
// CHECK-NEXT:    %[[Y:.+]] = tensor.pad
// CHECK:         return %[[Y]]
func.func @depends_on_indices(%x: tensor<4xindex>) -> tensor<8xindex> {
  // expected-remark @+1 {{not promoted to L1: the padding value depends on the indices}}
  %y = tensor.pad %x low[2] high[2] {
  ^bb0(%i: index):
    tensor.yield %i : index
  } : tensor<4xindex> to tensor<8xindex>
  return %y : tensor<8xindex>
}

// CHECK-LABEL: @fits_exactly(
// CHECK-NEXT:    "dma.start_tensor_copy"
func.func @fits_exactly(%x: tensor<255xf32>, %fill: f32) -> tensor<256xf32> {
  %y = tensor.pad %x low[0] high[1] {
  ^bb0(%i: index):
    tensor.yield %fill : f32
  } : tensor<255xf32> to tensor<256xf32>
  return %y : tensor<256xf32>
}

// CHECK-LABEL: @too_large(
// CHECK-NEXT:    %[[Y:.+]] = tensor.pad
// CHECK:         return %[[Y]]
func.func @too_large(%x: tensor<255xf32>, %fill: f32) -> tensor<257xf32> {
  // expected-remark @+1 {{not promoted to L1: its window needs 1028 bytes, but L1 has 1024}}
  %y = tensor.pad %x low[1] high[1] {
  ^bb0(%i: index):
    tensor.yield %fill : f32
  } : tensor<255xf32> to tensor<257xf32>
  return %y : tensor<257xf32>
}

// CHECK-LABEL: @too_large_for_any_source(
// CHECK-NEXT:    tensor.pad
func.func @too_large_for_any_source(%x: tensor<?xf32>, %fill: f32) -> tensor<?xf32> {
  // expected-remark @+1 {{its window needs 1200 bytes, but L1 has 1024}}
  %y = tensor.pad %x low[100] high[200] {
  ^bb0(%i: index):
    tensor.yield %fill : f32
  } : tensor<?xf32> to tensor<?xf32>
  return %y : tensor<?xf32>
}

// CHECK-LABEL: @one_window_too_large(
// CHECK-NEXT:    %[[PADDED:.+]] = tensor.pad
// CHECK:         %[[LARGE:.+]] = tensor.extract_slice %[[PADDED]]
// CHECK:         %[[SMALL:.+]] = "dma.wait_for_tensor_copy"
// CHECK:         return %[[LARGE]], %[[SMALL]]
func.func @one_window_too_large(%x: tensor<400xf32>, %fill: f32) -> (tensor<300xf32>, tensor<4xf32>) {
  %padded = tensor.pad %x low[1] high[1] {
  ^bb0(%i: index):
    tensor.yield %fill : f32
  } : tensor<400xf32> to tensor<402xf32>
  // expected-remark @+1 {{its window needs 1200 bytes, but L1 has 1024}}
  %large = tensor.extract_slice %padded[0] [300] [1] : tensor<402xf32> to tensor<300xf32>
  %small = tensor.extract_slice %padded[0] [4] [1] : tensor<402xf32> to tensor<4xf32>
  return %large, %small : tensor<300xf32>, tensor<4xf32>
}
