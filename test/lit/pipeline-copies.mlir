// RUN: padc-opt --assign-ring-slots --pipeline-copies --pipeline-copies --split-input-file \
// RUN:   --verify-diagnostics --mlir-print-local-scope %s | FileCheck %s

// Four tiles of three steps each. The copy in runs one step ahead, from one tile into the next, and
// the copy out one tile behind. A second run changes nothing.

// CHECK-LABEL: @two_loops(
// CHECK-SAME:    %[[X:.+]]: memref<4x3xf32>, %[[Y:.+]]: memref<4x1xf32>)
// CHECK:         %[[IN:.+]] = "dma.ring"() {depth = 2 : i64, padc.operand = "image"
// CHECK:         %[[OUT:.+]] = "dma.ring"() {depth = 2 : i64, padc.operand = "output"
// CHECK:         "dma.window"(%[[X]], %c0, %c0)
// CHECK:         "dma.publish"(%[[IN]],
// CHECK-NEXT:    scf.for %[[TILE:[a-z0-9]+]] =
// CHECK-NEXT:      scf.for %[[STEP:[a-z0-9]+]] =
// CHECK-NEXT:        %[[FULL:.+]] = "dma.wait_for_slot"(%[[IN]])
// CHECK-NEXT:        gpu.barrier
// CHECK-NEXT:        %[[PREVIOUS:.+]] = arith.addi %[[TILE]], %c-1
// CHECK:             scf.if
// CHECK-NEXT:          %[[TO:.+]] = "dma.window"(%[[Y]], %[[PREVIOUS]])
// CHECK-NEXT:          %[[DONE:.+]] = "dma.acquire"(%[[OUT]])
// CHECK-NEXT:          %[[TOKEN:.+]] = "dma.start_transfer"(%[[DONE]], %[[TO]])
// CHECK-NEXT:          "dma.wait_for_transfer"(%[[TOKEN]])
// CHECK-NEXT:          "dma.publish"(%[[OUT]], %[[TOKEN]])
// CHECK:             %[[SUM:.+]] = arith.addi %[[STEP]], %c1
// CHECK-NEXT:        %[[NEXT_STEP:.+]] = arith.remui %[[SUM]], %c3
// CHECK-NEXT:        %[[CARRY:.+]] = arith.divui %[[SUM]], %c3
// CHECK-NEXT:        %[[NEXT_TILE:.+]] = arith.addi %[[TILE]], %[[CARRY]]
// CHECK-NEXT:        %[[EXISTS:.+]] = arith.cmpi slt, %[[NEXT_TILE]], %c4
// CHECK-NEXT:        scf.if %[[EXISTS]]
// CHECK-NEXT:          "dma.window"(%[[X]], %[[NEXT_TILE]], %[[NEXT_STEP]])
// CHECK:               "dma.publish"(%[[IN]],
// CHECK:             call @product(%[[FULL]])
// CHECK-NEXT:        "dma.release"(%[[IN]])
// CHECK:           %[[EMPTY:.+]] = "dma.wait_for_slot"(%[[OUT]])
// CHECK-NEXT:      func.call @epilogue(%[[EMPTY]])
// CHECK-NEXT:      "dma.release"(%[[OUT]])
// CHECK-NEXT:    }
// CHECK-NEXT:    gpu.barrier
// CHECK-NEXT:    "dma.window"(%[[Y]], %c3)
// CHECK-NOT:     gpu.barrier
!tile = memref<1x1xf32, "l1">
func.func private @product(!tile)
func.func private @epilogue(!tile)
func.func @two_loops(%x: memref<4x3xf32>, %y: memref<4x1xf32>) attributes {
  padc.kernel = "matmul", padc.tiling = {tile = {}, lanes = "c", depth = {image = 2}}
} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  %c4 = arith.constant 4 : index
  scf.for %tile = %c0 to %c4 step %c1 {
    scf.for %step = %c0 to %c3 step %c1 {
      %from = "dma.window"(%x, %tile, %step) {
        low = array<i64: 0, 0>, high = array<i64: 0, 0>, mode = "poison", sizes = array<i64: 1, 1>,
        offsets = array<i64: -9223372036854775808, -9223372036854775808>, strides = array<i64: 1, 1>
      } : (memref<4x3xf32>, index, index) -> memref<1x1xf32, "window">
      %image = memref.alloc() {padc.operand = "image"} : !tile
      %in = "dma.start_transfer"(%from, %image) : (memref<1x1xf32, "window">, !tile) -> !dma.token
      "dma.wait_for_transfer"(%in) : (!dma.token) -> ()
      func.call @product(%image) : (!tile) -> ()
    }
    %result = memref.alloc() {padc.operand = "output"} : !tile
    func.call @epilogue(%result) : (!tile) -> ()
    %to = "dma.window"(%y, %tile) {
      low = array<i64: 0, 0>, high = array<i64: 0, 0>, mode = "poison", sizes = array<i64: 1, 1>,
      offsets = array<i64: -9223372036854775808, 0>, strides = array<i64: 1, 1>
    } : (memref<4x1xf32>, index) -> memref<1x1xf32, "window">
    %out = "dma.start_transfer"(%result, %to) : (!tile, memref<1x1xf32, "window">) -> !dma.token
    "dma.wait_for_transfer"(%out) : (!dma.token) -> ()
  }
  return
}

// -----

// A ring of one slot has no room to run ahead. A barrier frees the slot, and another shows it.

// CHECK-LABEL: @one_slot(
// CHECK:         scf.for
// CHECK-NEXT:      gpu.barrier
// CHECK-NEXT:      "dma.acquire"
// CHECK:           "dma.wait_for_slot"
// CHECK-NEXT:      gpu.barrier
// CHECK-NEXT:      call @product
!tile = memref<4xf32, "l1">
func.func private @product(!tile)
func.func @one_slot(%x: memref<4xf32>) attributes {
  padc.kernel = "matmul", padc.tiling = {tile = {}, lanes = "c"}
} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c4 = arith.constant 4 : index
  scf.for %step = %c0 to %c4 step %c1 {
    %image = memref.alloc() : !tile
    %in = "dma.start_transfer"(%x, %image) : (memref<4xf32>, !tile) -> !dma.token
    "dma.wait_for_transfer"(%in) : (!dma.token) -> ()
    func.call @product(%image) : (!tile) -> ()
  }
  return
}

// -----

!tile = memref<4xf32, "l1">
func.func private @update(!tile, !tile)
func.func @reads_its_own_result(%x: memref<4xf32>) attributes {
  padc.kernel = "matmul", padc.tiling = {tile = {}, lanes = "c", depth = {image = 2}}
} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c4 = arith.constant 4 : index
  scf.for %step = %c0 to %c4 step %c1 {
    %old = memref.alloc() {padc.operand = "image"} : !tile
    // expected-error @+1 {{reads what the kernel writes}}
    %in = "dma.start_transfer"(%x, %old) : (memref<4xf32>, !tile) -> !dma.token
    "dma.wait_for_transfer"(%in) : (!dma.token) -> ()
    %new = memref.alloc() : !tile
    func.call @update(%old, %new) : (!tile, !tile) -> ()
    %out = "dma.start_transfer"(%new, %x) : (!tile, memref<4xf32>) -> !dma.token
    "dma.wait_for_transfer"(%out) : (!dma.token) -> ()
  }
  return
}

// -----

!tile = memref<4xf32, "l1">
func.func @starts_at_one(%x: memref<4xf32>) attributes {
  padc.kernel = "matmul", padc.tiling = {tile = {}, lanes = "c"}
} {
  %c1 = arith.constant 1 : index
  %c4 = arith.constant 4 : index
  // expected-error @+1 {{must count from 0 to a constant}}
  scf.for %step = %c1 to %c4 step %c1 {
    %image = memref.alloc() : !tile
    %in = "dma.start_transfer"(%x, %image) : (memref<4xf32>, !tile) -> !dma.token
    "dma.wait_for_transfer"(%in) : (!dma.token) -> ()
  }
  return
}

// -----

!tile = memref<4xf32, "l1">
func.func @no_ring(%x: memref<4xf32>) attributes {
  padc.kernel = "matmul", padc.tiling = {tile = {}, lanes = "c"}
} {
  %zero = arith.constant 0.0 : f32
  %image = memref.alloc() : !tile
  linalg.fill ins(%zero : f32) outs(%image : !tile)
  // expected-error @+1 {{fills no ring}}
  %in = "dma.start_transfer"(%x, %image) : (memref<4xf32>, !tile) -> !dma.token
  "dma.wait_for_transfer"(%in) : (!dma.token) -> ()
  return
}
