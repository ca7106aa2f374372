// RUN: padc-opt --plan-l1="l1-bytes=1024 alignment=128" --split-input-file --verify-diagnostics \
// RUN:   --mlir-print-local-scope %s | FileCheck %s

// Rings and buffers lie one after another in L1, and each slot is aligned.

// CHECK-LABEL: @fits_exactly(
// CHECK-SAME:    padc.l1_bytes = 1024 : i64
// CHECK-NEXT:    "dma.ring"() {depth = 3 : i64, padc.offset = 0 : i64, padc.slot_bytes = 256 : i64,
// CHECK-NEXT:    memref.alloc() : memref<1000xf32, "registers">
// CHECK-NEXT:    memref.alloc() {padc.offset = 768 : i64, padc.slot_bytes = 256 : i64}
func.func @fits_exactly(%y: memref<4xf32>) attributes {padc.kernel = "conv"} {
  %ring = "dma.ring"() {slot = memref<5x13xf16, "l1">, depth = 3} : () -> !dma.ring
  %sums = memref.alloc() : memref<1000xf32, "registers">
  %tile = memref.alloc() : memref<32xf64, "l1">
  return
}

// CHECK-LABEL: @no_kernel(
// CHECK-NOT:     padc.
func.func @no_kernel() {
  %tile = memref.alloc() : memref<1000xf64, "l1">
  return
}

// -----

// expected-error @+1 {{needs 1152 bytes of L1, but there are 1024}}
func.func @does_not_fit(%y: memref<4xf32>) attributes {padc.kernel = "conv"} {
  %ring = "dma.ring"() {slot = memref<64xf32, "l1">, depth = 4} : () -> !dma.ring
  %tile = memref.alloc() : memref<1xi8, "l1">
  return
}

// -----

func.func @dynamic_buffer(%y: memref<4xf32>) attributes {padc.kernel = "conv"} {
  %size = arith.constant 4 : index
  // expected-error @+1 {{needs a static size to have a place in L1}}
  %tile = memref.alloc(%size) : memref<?xf32, "l1">
  return
}
