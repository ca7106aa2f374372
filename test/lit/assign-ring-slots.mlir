// RUN: padc-opt --assign-ring-slots --split-input-file --verify-diagnostics \
// RUN:   --mlir-print-local-scope %s | FileCheck %s

// The buffer of each incoming transfer becomes a ring, as deep as the tiling says.

// CHECK-LABEL: @in_and_out(
// CHECK-NEXT:    %[[RING:.+]] = "dma.ring"() {depth = 3 : i64, padc.operand = "image", slot = memref<4xf32, "l1">}
// CHECK-NOT:     "dma.ring"
// CHECK:         scf.for
// CHECK-NEXT:      %[[FROM:.+]] = "dma.window"
// CHECK-NEXT:      %[[EMPTY:.+]] = "dma.acquire"(%[[RING]])
// CHECK-NEXT:      %[[TOKEN:.+]] = "dma.start_transfer"(%[[FROM]], %[[EMPTY]])
// CHECK-NEXT:      "dma.publish"(%[[RING]], %[[TOKEN]])
// CHECK-NEXT:      %[[FULL:.+]] = "dma.wait_for_slot"(%[[RING]])
// CHECK-NEXT:      %[[PART:.+]] = memref.subview %[[FULL]]
// CHECK-NEXT:      %[[TILE:.+]] = memref.alloc() {padc.operand = "output"}
// The slot is released after the loop that reads a part of it.
// CHECK-NEXT:      scf.for
// CHECK-NEXT:        memref.load %[[PART]]
// CHECK:           }
// CHECK-NEXT:      "dma.release"(%[[RING]])
// An outgoing transfer keeps its buffer.
// CHECK:           %[[TOKEN:.+]] = "dma.start_transfer"(%[[TILE]],
// CHECK-NEXT:      "dma.wait_for_transfer"(%[[TOKEN]])
func.func @in_and_out(%x: memref<16xf32>, %y: memref<16xf32>) attributes {
  padc.kernel = "pad", padc.tiling = {tile = {g = 4}, lanes = "g", depth = {image = 3}}
} {
  %c0 = arith.constant 0 : index
  %c4 = arith.constant 4 : index
  %c16 = arith.constant 16 : index
  scf.for %at = %c0 to %c16 step %c4 {
    %from = "dma.window"(%x, %at) {
      low = array<i64: 0>, high = array<i64: 0>, mode = "poison",
      offsets = array<i64: -9223372036854775808>, sizes = array<i64: 4>, strides = array<i64: 1>
    } : (memref<16xf32>, index) -> memref<4xf32, "window">
    %image = memref.alloc() {padc.operand = "image"} : memref<4xf32, "l1">
    %in = "dma.start_transfer"(%from, %image) : (memref<4xf32, "window">, memref<4xf32, "l1">) -> !dma.token
    "dma.wait_for_transfer"(%in) : (!dma.token) -> ()
    %part = memref.subview %image[0] [4] [1] : memref<4xf32, "l1"> to memref<4xf32, strided<[1]>, "l1">
    %tile = memref.alloc() {padc.operand = "output"} : memref<4xf32, "l1">
    scf.for %i = %c0 to %c4 step %c4 {
      %element = memref.load %part[%i] : memref<4xf32, strided<[1]>, "l1">
      memref.store %element, %tile[%i] : memref<4xf32, "l1">
    }
    %to = "dma.window"(%y, %at) {
      low = array<i64: 0>, high = array<i64: 0>, mode = "poison",
      offsets = array<i64: -9223372036854775808>, sizes = array<i64: 4>, strides = array<i64: 1>
    } : (memref<16xf32>, index) -> memref<4xf32, "window">
    %out = "dma.start_transfer"(%tile, %to) : (memref<4xf32, "l1">, memref<4xf32, "window">) -> !dma.token
    "dma.wait_for_transfer"(%out) : (!dma.token) -> ()
  }
  return
}

// A slot would not hold what was written before the transfer.
// CHECK-LABEL: @used_before_the_transfer(
// CHECK-NOT:     "dma.ring"
// CHECK:         "dma.wait_for_transfer"
func.func @used_before_the_transfer(%x: memref<4xf32>) attributes {
  padc.kernel = "pad", padc.tiling = {tile = {}, lanes = "g"}
} {
  %zero = arith.constant 0.0 : f32
  %image = memref.alloc() : memref<4xf32, "l1">
  linalg.fill ins(%zero : f32) outs(%image : memref<4xf32, "l1">)
  %in = "dma.start_transfer"(%x, %image) : (memref<4xf32>, memref<4xf32, "l1">) -> !dma.token
  "dma.wait_for_transfer"(%in) : (!dma.token) -> ()
  return
}

// -----

// expected-error @+1 {{has no 'padc.tiling'}}
func.func @no_tiling(%x: memref<4xf32>) attributes {padc.kernel = "pad"} {
  return
}
