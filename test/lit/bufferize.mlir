// RUN: padc-opt --tile-for-l1 --promote-pads-to-l1 --bufferize --split-input-file --verify-diagnostics \
// RUN:   --mlir-print-local-scope %s | FileCheck %s
// RUN: not padc-opt --bufferize --split-input-file %s 2>&1 | FileCheck %s --check-prefix=EARLY

// EARLY: error: 'func.func' op cannot be bufferized before --tile-for-l1, --pack-constants and

// Each copy becomes a transfer between a window of main memory and a buffer in L1.

// CHECK-LABEL: @through_l1(
// CHECK-SAME:    %[[X:.+]]: memref<20x6xf32>, %[[W:.+]]: memref<8x3x6xf32>, %[[Y:.+]]: memref<10x8xf32>) attributes
// CHECK:         %[[TURNED:.+]] = memref.transpose %[[W]]
// CHECK:         scf.for
// CHECK:           %[[SUMS:.+]] = memref.alloc() {padc.operand = "accumulator"} : memref<4x8xf32, "l1">
// CHECK:           linalg.fill {{.*}} outs(%[[SUMS]] :
// CHECK:           scf.for
// CHECK:             %[[WINDOW:.+]] = "dma.window"(%[[X]], {{.*}} mode = "reflect", {{.*}} tail = array<i64: 4, 2>}
// CHECK-NEXT:        %[[IMAGE:.+]] = memref.alloc() {padc.operand = "image"} : memref<9x4xf32, "l1">
// CHECK-NEXT:        %[[TOKEN:.+]] = "dma.start_transfer"(%[[WINDOW]], %[[IMAGE]])
// CHECK-NEXT:        "dma.wait_for_transfer"(%[[TOKEN]])
// CHECK:             %[[WINDOW:.+]] = "dma.window"(%[[TURNED]],
// CHECK-NEXT:        %[[FILTER:.+]] = memref.alloc() {padc.operand = "filter"}
// CHECK-NEXT:        %[[TOKEN:.+]] = "dma.start_transfer"(%[[WINDOW]], %[[FILTER]])
// CHECK-NEXT:        "dma.wait_for_transfer"(%[[TOKEN]])
// CHECK-NEXT:        linalg.generic {{.*}} ins(%[[IMAGE]], %[[FILTER]] : {{.*}} outs(%[[SUMS]] :
// The two rows past the end of the result are dropped.
// CHECK:           %[[WINDOW:.+]] = "dma.window"(%[[Y]], {{.*}} {high = array<i64: 2, 0>, low = array<i64: 0, 0>, mode = "poison"
// CHECK-NEXT:      %[[TILE:.+]] = memref.alloc() {padc.operand = "output"}
// CHECK-NEXT:      linalg.generic {{.*}} ins(%[[SUMS]] : {{.*}} outs(%[[TILE]] :
// CHECK:           %[[TOKEN:.+]] = "dma.start_transfer"(%[[TILE]], %[[WINDOW]])
// CHECK-NEXT:      "dma.wait_for_transfer"(%[[TOKEN]])
// CHECK-NOT:     memref.copy
func.func @through_l1(%x: tensor<20x6xf32>, %w: tensor<8x3x6xf32>)
    -> tensor<10x8xf32> attributes {
  padc.kernel = "conv",
  padc.tiling = {tile = {p0 = 4, k = 8, r0 = 3, c = 4}, lanes = "k"}
} {
  %padded = "dma.pad"(%x) {low = array<i64: 1, 0>, high = array<i64: 0, 0>, mode = "reflect"}
      : (tensor<20x6xf32>) -> tensor<21x6xf32>
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<10x8xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<10x8xf32>) -> tensor<10x8xf32>
  %sums = linalg.generic {
    indexing_maps = [affine_map<(p, k, r, c) -> (p * 2 + r, c)>,
                     affine_map<(p, k, r, c) -> (k, r, c)>,
                     affine_map<(p, k, r, c) -> (p, k)>],
    iterator_types = ["parallel", "parallel", "reduction", "reduction"],
    padc.loops = ["p0", "k", "r0", "c"]
  } ins(%padded, %w : tensor<21x6xf32>, tensor<8x3x6xf32>) outs(%start : tensor<10x8xf32>) {
  ^bb0(%a: f32, %b: f32, %o: f32):
    %t = arith.mulf %a, %b : f32
    %u = arith.addf %o, %t : f32
    linalg.yield %u : f32
  } -> tensor<10x8xf32>
  %y = linalg.generic {
    indexing_maps = [affine_map<(p, k) -> (p, k)>,
                     affine_map<(p, k) -> (p, k)>],
    iterator_types = ["parallel", "parallel"],
    padc.loops = ["p0", "k"]
  } ins(%sums : tensor<10x8xf32>) outs(%empty : tensor<10x8xf32>) {
  ^bb0(%a: f32, %o: f32):
    linalg.yield %a : f32
  } -> tensor<10x8xf32>
  return %y : tensor<10x8xf32>
}

// CHECK-LABEL: @in_place(
// CHECK-SAME:    %[[X:.+]]: memref<11xf32>, %[[Y:.+]]: memref<8xf32>) attributes
// CHECK-NOT:     dma.start_transfer
// CHECK:         %[[SUMS:.+]] = memref.alloc() {padc.operand = "accumulator"} : memref<4xf32, "registers">
// CHECK:         %[[FROM:.+]] = "dma.window"(%[[X]], {{.*}} {high = array<i64: -2>, low = array<i64: -1>, mode = "unreflect"
// CHECK-NOT:     dma.start_transfer
// CHECK:         linalg.generic {{.*}} ins(%[[FROM]], {{.*}} outs(%[[SUMS]] :
// CHECK:         %[[TO:.+]] = "dma.window"(%[[Y]],
// CHECK-NEXT:    linalg.generic {{.*}} ins(%[[SUMS]] : {{.*}} outs(%[[TO]] :
// CHECK-NOT:     dma.start_transfer
func.func @in_place(%x: tensor<11xf32>)
    -> tensor<8xf32> attributes {
  padc.kernel = "unpad",
  padc.tiling = {tile = {g = 4}, lanes = "g", in_place = ["image", "output"], accumulator = "registers"}
} {
  %padded = "dma.unpad"(%x) {low = array<i64: 1>, high = array<i64: 2>, mode = "reflect"}
      : (tensor<11xf32>) -> tensor<8xf32>
  %taps = tensor.empty() : tensor<f32>
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<8xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<8xf32>) -> tensor<8xf32>
  %cells = linalg.generic {
    indexing_maps = [affine_map<(g) -> (g)>,
                     affine_map<(g) -> ()>,
                     affine_map<(g) -> (g)>],
    iterator_types = ["parallel"],
    padc.loops = ["g"]
  } ins(%padded, %taps : tensor<8xf32>, tensor<f32>) outs(%start : tensor<8xf32>) {
  ^bb0(%a: f32, %b: f32, %o: f32):
    linalg.yield %a : f32
  } -> tensor<8xf32>
  %y = linalg.generic {
    indexing_maps = [affine_map<(g) -> (g)>,
                     affine_map<(g) -> (g)>],
    iterator_types = ["parallel"],
    padc.loops = ["g"]
  } ins(%cells : tensor<8xf32>) outs(%empty : tensor<8xf32>) {
  ^bb0(%a: f32, %o: f32):
    linalg.yield %a : f32
  } -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// CHECK-LABEL: @host_code_keeps_its_tensors(
// CHECK-SAME:    tensor<4xf32>) -> tensor<4xf32>
// CHECK-NOT:     memref
func.func @host_code_keeps_its_tensors(%x: tensor<4xf32>) -> tensor<4xf32> {
  %empty = tensor.empty() : tensor<4xf32>
  %y = linalg.map { math.exp } ins(%x : tensor<4xf32>) outs(%empty : tensor<4xf32>)
  return %y : tensor<4xf32>
}

// -----

// CHECK-LABEL: @on_buffers_already(
// CHECK-NEXT:    return
func.func @on_buffers_already(%y: memref<4xf32>) attributes {padc.kernel = "fill"} {
  return
}
