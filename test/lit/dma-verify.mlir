// RUN: padc-opt --split-input-file --verify-diagnostics %s | padc-opt --split-input-file | FileCheck %s

// Well-formed ops come through printing and parsing unchanged.

// CHECK-LABEL: @pad_modes(
// CHECK-SAME:    %[[X:.+]]: tensor<4xf32>, %[[N:.+]]: index, %[[FILL:.+]]: f32)
// CHECK:         "dma.pad"(%[[X]], %[[N]], %[[FILL]]) {{.*}} mode = "constant"
// CHECK:         "dma.pad"(%[[X]]) {high = array<i64: 2>, low = array<i64: -1>, mode = "poison"}
// CHECK:         "dma.pad"(%[[X]]) {high = array<i64: 3>, low = array<i64: 3>, mode = "reflect"}
// CHECK:         "dma.pad"(%[[X]]) {high = array<i64: 0>, low = array<i64: 9>, mode = "replicate"}
// CHECK:         "dma.pad"(%[[X]]) {high = array<i64: 4>, low = array<i64: 4>, mode = "circular"}
func.func @pad_modes(%x: tensor<4xf32>, %n: index, %fill: f32) {
  %0 = "dma.pad"(%x, %n, %fill) {low = array<i64: -9223372036854775808>, high = array<i64: 1>, mode = "constant"}
      : (tensor<4xf32>, index, f32) -> tensor<?xf32>
  %1 = "dma.pad"(%x) {low = array<i64: -1>, high = array<i64: 2>, mode = "poison"}
      : (tensor<4xf32>) -> tensor<5xf32>
  %2 = "dma.pad"(%x) {low = array<i64: 3>, high = array<i64: 3>, mode = "reflect"}
      : (tensor<4xf32>) -> tensor<10xf32>
  %3 = "dma.pad"(%x) {low = array<i64: 9>, high = array<i64: 0>, mode = "replicate"}
      : (tensor<4xf32>) -> tensor<13xf32>
  %4 = "dma.pad"(%x) {low = array<i64: 4>, high = array<i64: 4>, mode = "circular"}
      : (tensor<4xf32>) -> tensor<12xf32>
  return
}

// The window's last cell is the last of the tail.
// CHECK-LABEL: @tensor_copy(
// CHECK-SAME:    %[[X:.+]]: tensor<4xf32>)
// CHECK:         %[[START:.+]]:2 = "dma.start_tensor_copy"(%[[X]])
// CHECK:         %[[TILE:.+]] = "dma.wait_for_tensor_copy"(%[[START]]#0, %[[START]]#1, %[[X]])
// CHECK:         return %[[TILE]]
func.func @tensor_copy(%x: tensor<4xf32>) -> tensor<4xf32> {
  %pending, %token = "dma.start_tensor_copy"(%x) {
    low = array<i64: 1>, high = array<i64: 1>, tail = array<i64: 2>, mode = "reflect",
    offsets = array<i64: 1>, sizes = array<i64: 4>, strides = array<i64: 2>
  } : (tensor<4xf32>) -> (tensor<4xf32>, !dma.token)
  %tile = "dma.wait_for_tensor_copy"(%pending, %token, %x)
      : (tensor<4xf32>, !dma.token, tensor<4xf32>) -> tensor<4xf32>
  return %tile : tensor<4xf32>
}

// CHECK-LABEL: @transfers(
// CHECK:         %[[WINDOW:.+]] = "dma.window"(
// CHECK:         %[[RING:.+]] = "dma.ring"()
// CHECK:         "dma.sides"()
// CHECK:           %[[EMPTY:.+]] = "dma.acquire"(%[[RING]])
// CHECK:           %[[IN:.+]] = "dma.start_transfer"(%[[WINDOW]], %[[EMPTY]])
// CHECK:           "dma.publish"(%[[RING]], %[[IN]])
// CHECK:           "dma.end"()
// CHECK:           %[[FULL:.+]] = "dma.wait_for_slot"(%[[RING]])
// CHECK:           %[[OUT:.+]] = "dma.start_transfer"(%[[FULL]], %[[WINDOW]])
// CHECK:           "dma.wait_for_transfer"(%[[OUT]])
// CHECK:           "dma.release"(%[[RING]])
!slot = memref<4xf32, "l1">
!window = memref<4xf32, "window">
func.func @transfers(%x: memref<4xf32>) {
  %window = "dma.window"(%x) {
    low = array<i64: 1>, high = array<i64: 1>, mode = "poison",
    offsets = array<i64: 0>, sizes = array<i64: 4>, strides = array<i64: 1>
  } : (memref<4xf32>) -> !window
  %ring = "dma.ring"() {slot = !slot, depth = 2} : () -> !dma.ring
  "dma.sides"() ({
    %slot = "dma.acquire"(%ring) : (!dma.ring) -> !slot
    %token = "dma.start_transfer"(%window, %slot) : (!window, !slot) -> !dma.token
    "dma.publish"(%ring, %token) : (!dma.ring, !dma.token) -> ()
    "dma.end"() : () -> ()
  }, {
    %slot = "dma.wait_for_slot"(%ring) : (!dma.ring) -> !slot
    %token = "dma.start_transfer"(%slot, %window) : (!slot, !window) -> !dma.token
    "dma.wait_for_transfer"(%token) : (!dma.token) -> ()
    "dma.release"(%ring) : (!dma.ring) -> ()
    "dma.end"() : () -> ()
  }) : () -> ()
  return
}

// -----

func.func @unknown_op() {
  // expected-error @+1 {{'dma.teleport' op is not an op of the dma dialect}}
  "dma.teleport"() : () -> ()
  return
}

// -----

func.func @no_result(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs 1 result(s), but has 0}}
  "dma.pad"(%x) {low = array<i64: 1>, high = array<i64: 1>, mode = "poison"} : (tensor<4xf32>) -> ()
  return
}

// -----

func.func @no_source() {
  // expected-error @+1 {{needs 1 operand(s), but has 0}}
  %y = "dma.pad"() {low = array<i64: 1>, high = array<i64: 1>, mode = "poison"} : () -> tensor<6xf32>
  return
}

// -----

func.func @source_is_a_memref(%x: memref<4xf32>) {
  // expected-error @+1 {{operand 0 must be a tensor, but is memref<4xf32>}}
  %y = "dma.pad"(%x) {low = array<i64: 1>, high = array<i64: 1>, mode = "poison"}
      : (memref<4xf32>) -> tensor<6xf32>
  return
}

// -----

func.func @unranked_result(%x: tensor<4xf32>) {
  // expected-error @+1 {{result 0 must be a tensor, but is tensor<*xf32>}}
  %y = "dma.pad"(%x) {low = array<i64: 1>, high = array<i64: 1>, mode = "poison"}
      : (tensor<4xf32>) -> tensor<*xf32>
  return
}

// -----

func.func @no_mode(%x: tensor<4xf32>) {
  // expected-error @+1 {{'mode' must be one of constant, poison, reflect, replicate, circular}}
  %y = "dma.pad"(%x) {low = array<i64: 1>, high = array<i64: 1>}
      : (tensor<4xf32>) -> tensor<6xf32>
  return
}

// -----

func.func @unknown_mode(%x: tensor<4xf32>) {
  // expected-error @+1 {{'mode' must be one of}}
  %y = "dma.pad"(%x) {low = array<i64: 1>, high = array<i64: 1>, mode = "mirror"}
      : (tensor<4xf32>) -> tensor<6xf32>
  return
}

// -----

func.func @no_high(%x: tensor<4xf32>) {
  // expected-error @+1 {{'high' must be an array<i64> with an entry for each of 1 axes}}
  %y = "dma.pad"(%x) {low = array<i64: 1>, mode = "poison"}
      : (tensor<4xf32>) -> tensor<6xf32>
  return
}

// -----

func.func @low_of_another_rank(%x: tensor<4xf32>) {
  // expected-error @+1 {{'low' must be an array<i64>}}
  %y = "dma.pad"(%x) {low = array<i64: 1, 1>, high = array<i64: 1>, mode = "poison"}
      : (tensor<4xf32>) -> tensor<6xf32>
  return
}

// -----

func.func @low_of_another_type(%x: tensor<4xf32>) {
  // expected-error @+1 {{'low' must be an array<i64>}}
  %y = "dma.pad"(%x) {low = [1], high = array<i64: 1>, mode = "poison"}
      : (tensor<4xf32>) -> tensor<6xf32>
  return
}

// -----

func.func @tail_of_another_rank(%x: tensor<4xf32>) {
  // expected-error @+1 {{'tail' must be an array<i64>}}
  %y = "dma.pad"(%x) {low = array<i64: 1>, high = array<i64: 1>, tail = array<i64: 0, 0>, mode = "poison"}
      : (tensor<4xf32>) -> tensor<6xf32>
  return
}

// -----

func.func @negative_tail(%x: tensor<4xf32>) {
  // expected-error @+1 {{'tail' must not be negative}}
  %y = "dma.pad"(%x) {low = array<i64: 1>, high = array<i64: 1>, tail = array<i64: -1>, mode = "poison"}
      : (tensor<4xf32>) -> tensor<6xf32>
  return
}

// -----

func.func @no_fill(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs 2 operand(s), but has 1}}
  %y = "dma.pad"(%x) {low = array<i64: 1>, high = array<i64: 1>, mode = "constant"}
      : (tensor<4xf32>) -> tensor<6xf32>
  return
}

// -----

func.func @fill_of_another_type(%x: tensor<4xf32>, %fill: f16) {
  // expected-error @+1 {{operand 1 must be a f32, but is f16}}
  %y = "dma.pad"(%x, %fill) {low = array<i64: 1>, high = array<i64: 1>, mode = "constant"}
      : (tensor<4xf32>, f16) -> tensor<6xf32>
  return
}

// -----

func.func @fill_outside_constant_mode(%x: tensor<4xf32>, %fill: f32) {
  // expected-error @+1 {{needs 1 operand(s), but has 2}}
  %y = "dma.pad"(%x, %fill) {low = array<i64: 1>, high = array<i64: 1>, mode = "reflect"}
      : (tensor<4xf32>, f32) -> tensor<6xf32>
  return
}

// -----

func.func @amount_is_no_index(%x: tensor<4xf32>, %n: i32) {
  // expected-error @+1 {{operand 1 must be a index, but is i32}}
  %y = "dma.pad"(%x, %n) {low = array<i64: -9223372036854775808>, high = array<i64: 1>, mode = "poison"}
      : (tensor<4xf32>, i32) -> tensor<6xf32>
  return
}

// -----

func.func @result_of_another_element(%x: tensor<4xf32>) {
  // expected-error @+1 {{must have the rank and element type of the source}}
  %y = "dma.pad"(%x) {low = array<i64: 1>, high = array<i64: 1>, mode = "poison"}
      : (tensor<4xf32>) -> tensor<6xf16>
  return
}

// -----

func.func @result_of_another_rank(%x: tensor<4xf32>) {
  // expected-error @+1 {{must have the rank and element type of the source}}
  %y = "dma.pad"(%x) {low = array<i64: 1>, high = array<i64: 1>, mode = "poison"}
      : (tensor<4xf32>) -> tensor<6x1xf32>
  return
}

// -----

func.func @result_of_another_size(%x: tensor<4xf32>) {
  // expected-error @+1 {{result axis 0 has 7 elements, but should have 6}}
  %y = "dma.pad"(%x) {low = array<i64: 1>, high = array<i64: 1>, mode = "poison"}
      : (tensor<4xf32>) -> tensor<7xf32>
  return
}

// -----

func.func @result_without_the_tail(%x: tensor<4xf32>) {
  // expected-error @+1 {{result axis 0 has 6 elements, but should have 8}}
  %y = "dma.pad"(%x) {low = array<i64: 1>, high = array<i64: 1>, tail = array<i64: 2>, mode = "poison"}
      : (tensor<4xf32>) -> tensor<6xf32>
  return
}

// -----

func.func @reflect_too_far(%x: tensor<4xf32>) {
  // expected-error @+1 {{cannot pad axis 0 of 4 elements by 4 in reflect mode}}
  %y = "dma.pad"(%x) {low = array<i64: 4>, high = array<i64: 1>, mode = "reflect"}
      : (tensor<4xf32>) -> tensor<9xf32>
  return
}

// -----

func.func @circular_too_far(%x: tensor<4xf32>) {
  // expected-error @+1 {{cannot pad axis 0 of 4 elements by 5 in circular mode}}
  %y = "dma.pad"(%x) {low = array<i64: 1>, high = array<i64: 5>, mode = "circular"}
      : (tensor<4xf32>) -> tensor<10xf32>
  return
}

// -----

func.func @replicate_nothing(%x: tensor<0xf32>) {
  // expected-error @+1 {{cannot pad axis 0 of 0 elements by 1 in replicate mode}}
  %y = "dma.pad"(%x) {low = array<i64: 1>, high = array<i64: 1>, mode = "replicate"}
      : (tensor<0xf32>) -> tensor<2xf32>
  return
}

// -----

func.func @crop_in_replicate_mode(%x: tensor<4xf32>) {
  // expected-error @+1 {{cannot pad axis 0 of 4 elements by -1 in replicate mode}}
  %y = "dma.pad"(%x) {low = array<i64: -1>, high = array<i64: 1>, mode = "replicate"}
      : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @pad_with_a_window(%x: tensor<4xf32>) {
  // expected-error @+1 {{'dma.pad' op takes no window}}
  %y = "dma.pad"(%x) {low = array<i64: 1>, high = array<i64: 1>, offsets = array<i64: 0>, sizes = array<i64: 4>, strides = array<i64: 1>, mode = "poison"}
      : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @window_without_sizes(%x: tensor<4xf32>) {
  // expected-error @+1 {{'sizes' must be an array<i64>}}
  %y:2 = "dma.start_tensor_copy"(%x) {low = array<i64: 1>, high = array<i64: 1>, offsets = array<i64: 0>, strides = array<i64: 1>, mode = "poison"}
      : (tensor<4xf32>) -> (tensor<4xf32>, !dma.token)
  return
}

// -----

func.func @zero_stride(%x: tensor<4xf32>) {
  // expected-error @+1 {{'strides' must be positive}}
  %y:2 = "dma.start_tensor_copy"(%x) {low = array<i64: 1>, high = array<i64: 1>, offsets = array<i64: 0>, sizes = array<i64: 4>, strides = array<i64: 0>, mode = "poison"}
      : (tensor<4xf32>) -> (tensor<4xf32>, !dma.token)
  return
}

// -----

func.func @result_unlike_the_window(%x: tensor<4xf32>) {
  // expected-error @+1 {{result axis 0 has 6 elements, but should have 4}}
  %y:2 = "dma.start_tensor_copy"(%x) {low = array<i64: 1>, high = array<i64: 1>, offsets = array<i64: 0>, sizes = array<i64: 4>, strides = array<i64: 1>, mode = "poison"}
      : (tensor<4xf32>) -> (tensor<6xf32>, !dma.token)
  return
}

// -----

func.func @window_past_the_end(%x: tensor<4xf32>) {
  // expected-error @+1 {{window reads elements 0 to 6 of axis 0, which has 6}}
  %y:2 = "dma.start_tensor_copy"(%x) {low = array<i64: 1>, high = array<i64: 1>, offsets = array<i64: 0>, sizes = array<i64: 4>, strides = array<i64: 2>, mode = "poison"}
      : (tensor<4xf32>) -> (tensor<4xf32>, !dma.token)
  return
}

// -----

func.func @window_before_the_start(%x: tensor<4xf32>) {
  // expected-error @+1 {{window reads elements -1 to 2 of axis 0, which has 6}}
  %y:2 = "dma.start_tensor_copy"(%x) {low = array<i64: 1>, high = array<i64: 1>, offsets = array<i64: -1>, sizes = array<i64: 4>, strides = array<i64: 1>, mode = "poison"}
      : (tensor<4xf32>) -> (tensor<4xf32>, !dma.token)
  return
}

// -----

func.func @use_before_the_wait(%x: tensor<4xf32>) {
  // expected-error @+1 {{result is used by 'arith.negf' before the copy has been waited for}}
  %pending, %token = "dma.start_tensor_copy"(%x) {low = array<i64: 1>, high = array<i64: 1>, mode = "poison"}
      : (tensor<4xf32>) -> (tensor<6xf32>, !dma.token)
  %y = arith.negf %pending : tensor<6xf32>
  return
}

// -----

func.func @wait_for_a_foreign_token(%pending: tensor<6xf32>, %token: !dma.token, %x: tensor<4xf32>) {
  // expected-error @+1 {{token must come from a tensor copy}}
  %y = "dma.wait_for_tensor_copy"(%pending, %token, %x)
      : (tensor<6xf32>, !dma.token, tensor<4xf32>) -> tensor<6xf32>
  return
}

// -----

func.func @wait_with_another_source(%x: tensor<4xf32>, %other: tensor<4xf32>) {
  %pending, %token = "dma.start_tensor_copy"(%x) {low = array<i64: 1>, high = array<i64: 1>, mode = "poison"}
      : (tensor<4xf32>) -> (tensor<6xf32>, !dma.token)
  // expected-error @+1 {{operands must be the result, the token and the source of one copy}}
  %y = "dma.wait_for_tensor_copy"(%pending, %token, %other)
      : (tensor<6xf32>, !dma.token, tensor<4xf32>) -> tensor<6xf32>
  return
}

// -----

func.func @wait_of_another_type(%x: tensor<4xf32>) {
  %pending, %token = "dma.start_tensor_copy"(%x) {low = array<i64: 1>, high = array<i64: 1>, mode = "poison"}
      : (tensor<4xf32>) -> (tensor<6xf32>, !dma.token)
  // expected-error @+1 {{result tensor<?xf32> must have the type of the copy, tensor<6xf32>}}
  %y = "dma.wait_for_tensor_copy"(%pending, %token, %x)
      : (tensor<6xf32>, !dma.token, tensor<4xf32>) -> tensor<?xf32>
  return
}

// -----

func.func @window_of_a_tensor(%x: tensor<4xf32>) {
  // expected-error @+1 {{operand 0 must be a memref, but is tensor<4xf32>}}
  %y = "dma.window"(%x) {low = array<i64: 1>, high = array<i64: 1>, offsets = array<i64: 0>, sizes = array<i64: 4>, strides = array<i64: 1>, mode = "poison"}
      : (tensor<4xf32>) -> memref<4xf32, "window">
  return
}

// -----

func.func @transfer_to_another_shape(%from: memref<8xf32, "window">, %to: memref<4xf32, "l1">) {
  // expected-error @+1 {{shape and element type must agree}}
  %token = "dma.start_transfer"(%from, %to)
      : (memref<8xf32, "window">, memref<4xf32, "l1">) -> !dma.token
  return
}

// -----

func.func @transfer_to_another_element(%from: memref<4xf16, "window">, %to: memref<4xf32, "l1">) {
  // expected-error @+1 {{shape and element type must agree}}
  %token = "dma.start_transfer"(%from, %to)
      : (memref<4xf16, "window">, memref<4xf32, "l1">) -> !dma.token
  return
}

// -----

func.func @wait_for_no_token(%n: index) {
  // expected-error @+1 {{operand 0 must be a !dma.token, but is index}}
  "dma.wait_for_transfer"(%n) : (index) -> ()
  return
}

// -----

func.func @ring_without_a_slot() {
  // expected-error @+1 {{'slot' must be a memref type of static shape}}
  %ring = "dma.ring"() {depth = 2} : () -> !dma.ring
  return
}

// -----

func.func @ring_of_tensors() {
  // expected-error @+1 {{'slot' must be a memref type of static shape}}
  %ring = "dma.ring"() {slot = tensor<4xf32>, depth = 2} : () -> !dma.ring
  return
}

// -----

func.func @ring_of_dynamic_slots() {
  // expected-error @+1 {{'slot' must be a memref type of static shape}}
  %ring = "dma.ring"() {slot = memref<?xf32, "l1">, depth = 2} : () -> !dma.ring
  return
}

// -----

func.func @ring_without_a_depth() {
  // expected-error @+1 {{'depth' must be a positive integer}}
  %ring = "dma.ring"() {slot = memref<4xf32, "l1">} : () -> !dma.ring
  return
}

// -----

func.func @empty_ring() {
  // expected-error @+1 {{'depth' must be a positive integer}}
  %ring = "dma.ring"() {slot = memref<4xf32, "l1">, depth = 0} : () -> !dma.ring
  return
}

// -----

func.func @foreign_ring(%ring: !dma.ring) {
  // expected-error @+1 {{operand 0 must come from a 'dma.ring'}}
  "dma.release"(%ring) : (!dma.ring) -> ()
  return
}

// -----

func.func @slot_of_another_type() {
  %ring = "dma.ring"() {slot = memref<4xf32, "l1">, depth = 2} : () -> !dma.ring
  // expected-error @+1 {{result memref<8xf32, "l1"> must be the slot, memref<4xf32, "l1">}}
  %slot = "dma.acquire"(%ring) : (!dma.ring) -> memref<8xf32, "l1">
  return
}

// -----

func.func @publish_without_a_token() {
  %ring = "dma.ring"() {slot = memref<4xf32, "l1">, depth = 2} : () -> !dma.ring
  // expected-error @+1 {{needs 2 operand(s), but has 1}}
  "dma.publish"(%ring) : (!dma.ring) -> ()
  return
}

// -----

func.func @one_side() {
  // expected-error @+1 {{needs two regions of one block each}}
  "dma.sides"() ({
    "dma.end"() : () -> ()
  }) : () -> ()
  return
}

// -----

func.func @negative_size(%x: tensor<?xf32>) {
  // expected-error @+1 {{'sizes' must not be negative}}
  %pending, %token = "dma.start_tensor_copy"(%x) {
    low = array<i64: 0>, high = array<i64: 0>, mode = "poison",
    offsets = array<i64: 0>, sizes = array<i64: -2>, strides = array<i64: 1>
  } : (tensor<?xf32>) -> (tensor<?xf32>, !dma.token)
  return
}

// -----

func.func @crop_past_the_extent(%x: tensor<4xf32>) {
  // expected-error @+1 {{cannot crop 5 elements from axis 0, which has 4}}
  %y = "dma.pad"(%x) {low = array<i64: -2>, high = array<i64: -3>, mode = "poison"}
      : (tensor<4xf32>) -> tensor<?xf32>
  return
}

// -----

func.func @reflect_crops_a_dynamic_axis(%x: tensor<?xf32>) {
  // expected-error @+1 {{cannot pad axis 0 by -1 in reflect mode}}
  %y = "dma.pad"(%x) {low = array<i64: -1>, high = array<i64: 0>, mode = "reflect"}
      : (tensor<?xf32>) -> tensor<?xf32>
  return
}

// -----

func.func @interior_without_a_fill(%x: tensor<4xf32>) {
  // expected-error @+1 {{cannot have interior padding in reflect mode}}
  %y = "dma.pad"(%x) {low = array<i64: 0>, high = array<i64: 0>, interior = array<i64: 1>, mode = "reflect"}
      : (tensor<4xf32>) -> tensor<7xf32>
  return
}

// -----

func.func @negative_interior(%x: tensor<4xf32>, %fill: f32) {
  // expected-error @+1 {{'interior' must not be negative}}
  %y = "dma.pad"(%x, %fill) {low = array<i64: 0>, high = array<i64: 0>, interior = array<i64: -1>, mode = "constant"}
      : (tensor<4xf32>, f32) -> tensor<1xf32>
  return
}

// -----

func.func @interior_has_no_ends(%x: tensor<4xf32>, %fill: f32) {
  // expected-error @+1 {{result axis 0 has 8 elements, but should have 7}}
  %y = "dma.pad"(%x, %fill) {low = array<i64: 0>, high = array<i64: 0>, interior = array<i64: 1>, mode = "constant"}
      : (tensor<4xf32>, f32) -> tensor<8xf32>
  return
}

// -----

func.func @pad_that_sums(%x: tensor<4xf32>) {
  // expected-error @+1 {{cannot be in unreflect mode: that is a 'dma.unpad'}}
  %y = "dma.pad"(%x) {low = array<i64: -1>, high = array<i64: 0>, mode = "unreflect"}
      : (tensor<4xf32>) -> tensor<3xf32>
  return
}

// -----

func.func @unpad_of_a_constant_pad(%x: tensor<4xf32>) {
  // expected-error @+1 {{'mode' must be reflect, replicate or circular}}
  %y = "dma.unpad"(%x) {low = array<i64: 1>, high = array<i64: 0>, mode = "poison"}
      : (tensor<4xf32>) -> tensor<3xf32>
  return
}

// -----

func.func @unpad_to_another_size(%x: tensor<4xf32>) {
  // expected-error @+1 {{result axis 0 has 5 elements, but should have 3}}
  %y = "dma.unpad"(%x) {low = array<i64: 1>, high = array<i64: 0>, mode = "reflect"}
      : (tensor<4xf32>) -> tensor<5xf32>
  return
}

// -----

func.func @unpad_of_no_possible_pad(%x: tensor<4xf32>) {
  // expected-error @+1 {{cannot pad axis 0 of 2 elements by 2 in reflect mode}}
  %y = "dma.unpad"(%x) {low = array<i64: 2>, high = array<i64: 0>, mode = "reflect"}
      : (tensor<4xf32>) -> tensor<2xf32>
  return
}

// -----

func.func @unpad_wraps_more_than_a_crop_leaves(%x: tensor<5xf32>) {
  // expected-error @+1 {{cannot pad axis 0 of 4 elements by 3 in circular mode}}
  %y = "dma.unpad"(%x) {low = array<i64: -2>, high = array<i64: 3>, mode = "circular"}
      : (tensor<5xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @unpad_by_a_value(%x: tensor<4xf32>) {
  // expected-error @+1 {{needs static amounts}}
  %y = "dma.unpad"(%x) {low = array<i64: -9223372036854775808>, high = array<i64: 0>, mode = "reflect"}
      : (tensor<4xf32>) -> tensor<?xf32>
  return
}

// -----

func.func @unpad_with_a_window(%x: tensor<4xf32>) {
  // expected-error @+1 {{takes no window}}
  %y = "dma.unpad"(%x) {low = array<i64: 0>, high = array<i64: 0>,
    offsets = array<i64: 0>, sizes = array<i64: 4>, strides = array<i64: 1>, mode = "reflect"}
      : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @unpad_with_a_tail(%x: tensor<4xf32>) {
  // expected-error @+1 {{takes no tail}}
  %y = "dma.unpad"(%x) {low = array<i64: 0>, high = array<i64: 0>, tail = array<i64: 1>, mode = "reflect"}
      : (tensor<4xf32>) -> tensor<5xf32>
  return
}

// -----

func.func @unpad_of_indices(%x: tensor<4xindex>) {
  // expected-error @+1 {{cannot add up elements of index}}
  %y = "dma.unpad"(%x) {low = array<i64: 1>, high = array<i64: 0>, mode = "reflect"}
      : (tensor<4xindex>) -> tensor<3xindex>
  return
}

// -----

func.func @window_without_a_box(%x: memref<4xf32>) {
  // expected-error @+1 {{needs 'offsets', 'sizes' and 'strides'}}
  %y = "dma.window"(%x) {low = array<i64: 0>, high = array<i64: 0>, mode = "poison"}
      : (memref<4xf32>) -> memref<4xf32, "window">
  return
}

// -----

func.func @window_in_l1(%x: memref<4xf32>) {
  // expected-error @+1 {{must be in the "window" space}}
  %y = "dma.window"(%x) {low = array<i64: 0>, high = array<i64: 0>,
    offsets = array<i64: 0>, sizes = array<i64: 4>, strides = array<i64: 1>, mode = "poison"}
      : (memref<4xf32>) -> memref<4xf32, "l1">
  return
}

// -----

func.func @transfer_within_main_memory(%x: memref<4xf32>, %y: memref<4xf32>) {
  // expected-error @+1 {{one must be in L1 and the other in main memory}}
  %token = "dma.start_transfer"(%x, %y) : (memref<4xf32>, memref<4xf32>) -> !dma.token
  return
}

// -----

func.func @slot_in_an_unknown_space() {
  // expected-error @+1 {{'slot' memref<4xf32, "l7"> must be in L1}}
  %ring = "dma.ring"() {slot = memref<4xf32, "l7">, depth = 2} : () -> !dma.ring
  return
}

// -----

func.func @stray_end() {
  // expected-error @+1 {{must be the last op in a region of 'dma.sides'}}
  "dma.end"() : () -> ()
  return
}

// -----

func.func @pad_with_a_region(%x: tensor<4xf32>) {
  // expected-error @+1 {{takes no region}}
  %y = "dma.pad"(%x) ({}) {low = array<i64: 0>, high = array<i64: 0>, mode = "poison"}
      : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @side_with_an_argument() {
  // expected-error @+1 {{regions take no arguments}}
  "dma.sides"() ({
  ^bb0(%i: index):
    "dma.end"() : () -> ()
  }, {
    "dma.end"() : () -> ()
  }) : () -> ()
  return
}

// -----

func.func @side_with_no_end() {
  // expected-error @+1 {{regions must end with 'dma.end'}}
  "dma.sides"() ({
    %ring = "dma.ring"() {slot = memref<4xf32, "l1">, depth = 2} : () -> !dma.ring
  }, {
    "dma.end"() : () -> ()
  }) : () -> ()
  return
}

// -----

// In a module, a use may come before its definition.
%slot = "dma.acquire"(%ring) : (!dma.ring) -> memref<4xf32, "l1">
// expected-error @+1 {{'slot' must be a memref type of static shape}}
%ring = "dma.ring"() : () -> !dma.ring

// -----

%x = arith.constant dense<0.0> : tensor<4xf32>
%tile = "dma.wait_for_tensor_copy"(%x, %token, %x) : (tensor<4xf32>, !dma.token, tensor<4xf32>) -> tensor<4xf32>
// expected-error @+1 {{needs 2 result(s), but has 1}}
%token = "dma.start_tensor_copy"() : () -> !dma.token
