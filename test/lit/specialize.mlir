// RUN: padc-opt --specialize --specialize --split-input-file --verify-diagnostics \
// RUN:   --mlir-print-local-scope %s | FileCheck %s

// The loops are cloned for a producer and a consumer, each with only what it needs.
// A second run changes nothing.

// CHECK-LABEL: @two_sides(
// CHECK-SAME:    %[[X:.+]]: memref<16xf32>, %[[Y:.+]]: memref<16xf32>)
// CHECK-NEXT:    %[[RING:.+]] = "dma.ring"
// CHECK-NEXT:    "dma.sides"
// CHECK:           scf.for %[[AT:[a-z0-9]+]] =
// CHECK-NEXT:        %[[FROM:.+]] = "dma.window"(%[[X]], %[[AT]])
// CHECK-NEXT:        %[[EMPTY:.+]] = "dma.acquire"(%[[RING]])
// CHECK-NEXT:        %[[TOKEN:.+]] = "dma.start_transfer"(%[[FROM]], %[[EMPTY]])
// CHECK-NEXT:        "dma.publish"(%[[RING]], %[[TOKEN]])
// CHECK-NEXT:      }
// CHECK-NEXT:      "dma.end"
// CHECK-NEXT:    }, {
// CHECK:           scf.for %[[AT:[a-z0-9]+]] =
// CHECK-NEXT:        %[[FULL:.+]] = "dma.wait_for_slot"(%[[RING]])
// CHECK-NEXT:        %[[TO:.+]] = "dma.window"(%[[Y]], %[[AT]])
// CHECK-NEXT:        %[[TOKEN:.+]] = "dma.start_transfer"(%[[FULL]], %[[TO]])
// CHECK-NEXT:        "dma.wait_for_transfer"(%[[TOKEN]])
// CHECK-NEXT:        "dma.release"(%[[RING]])
// CHECK-NEXT:      }
// CHECK-NEXT:      "dma.end"
// CHECK-NOT:     "dma.sides"
func.func @two_sides(%x: memref<16xf32>, %y: memref<16xf32>) attributes {padc.kernel = "pad"} {
  %ring = "dma.ring"() {slot = memref<4xf32, "l1">, depth = 2} : () -> !dma.ring
  %c0 = arith.constant 0 : index
  %c4 = arith.constant 4 : index
  %c16 = arith.constant 16 : index
  scf.for %at = %c0 to %c16 step %c4 {
    %from = "dma.window"(%x, %at) {
      low = array<i64: 0>, high = array<i64: 0>, mode = "poison",
      offsets = array<i64: -9223372036854775808>, sizes = array<i64: 4>, strides = array<i64: 1>
    } : (memref<16xf32>, index) -> memref<4xf32, "window">
    %empty = "dma.acquire"(%ring) : (!dma.ring) -> memref<4xf32, "l1">
    %in = "dma.start_transfer"(%from, %empty) : (memref<4xf32, "window">, memref<4xf32, "l1">) -> !dma.token
    "dma.publish"(%ring, %in) : (!dma.ring, !dma.token) -> ()
    %full = "dma.wait_for_slot"(%ring) : (!dma.ring) -> memref<4xf32, "l1">
    %to = "dma.window"(%y, %at) {
      low = array<i64: 0>, high = array<i64: 0>, mode = "poison",
      offsets = array<i64: -9223372036854775808>, sizes = array<i64: 4>, strides = array<i64: 1>
    } : (memref<16xf32>, index) -> memref<4xf32, "window">
    %out = "dma.start_transfer"(%full, %to) : (memref<4xf32, "l1">, memref<4xf32, "window">) -> !dma.token
    "dma.wait_for_transfer"(%out) : (!dma.token) -> ()
    "dma.release"(%ring) : (!dma.ring) -> ()
  }
  return
}

// CHECK-LABEL: @nothing_to_copy(
// CHECK-NOT:     "dma.sides"
func.func @nothing_to_copy(%y: memref<16xf32>) attributes {padc.kernel = "fill"} {
  %zero = arith.constant 0.0 : f32
  linalg.fill ins(%zero : f32) outs(%y : memref<16xf32>)
  return
}

// -----

func.func @unknown_effect(%x: memref<16xf32>, %y: memref<16xf32>) attributes {padc.kernel = "pad"} {
  %ring = "dma.ring"() {slot = memref<4xf32, "l1">, depth = 2} : () -> !dma.ring
  // expected-error @+1 {{belongs to neither the producer nor the consumer}}
  memref.copy %x, %y : memref<16xf32> to memref<16xf32>
  return
}
