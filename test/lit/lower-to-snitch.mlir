// RUN: padc-opt --tile-for-l1 --promote-pads-to-l1 --bufferize --assign-ring-slots --plan-l1 \
// RUN:   --lower-to-snitch --split-input-file --verify-diagnostics %s | FileCheck %s

// Eight cores compute and one copies. They meet at the barrier before each tile product.

// The constants of tanh are a table, which the engine copies to L1 first.
// CHECK:       memref.global "private" constant @double_literals
// CHECK-LABEL: func.func @double()
// A core's part comes from its workgroup, not from its hart ID.
// CHECK:         hal.interface.workgroup.id[0]
// CHECK:         scf.if
// The streams' loops are set once, and their pointers for each block.
// CHECK:           ".insn i 0x2b, 2, x0, $0, 32"
// CHECK:           scf.for
// CHECK:             "fence"
// CHECK-NEXT:        csrr x0, 0x7c2
// CHECK:             ".insn i 0x2b, 2, x0, $0, 768"
// CHECK:             ".insn i 0x2b, 2, x0, $0, 801"
// CHECK:             "csrsi 0x7c0, 1\0A.insn i 0xb, 0, x1, $8, 3\0Afmadd.d $0, ft0, ft1, $0
// CHECK-NOT:       {{math.tanh|arith.divf|i64 to f64}}
// A power of two is made with the FPU's own store and load, which stay in order.
// CHECK:           "fsw $2, 4($1)\0Afld $0, 0($1)"
// CHECK-NOT:       {{math.tanh|arith.divf|i64 to f64}}
// CHECK:           csrr x0, 0x7c2
// CHECK:         else
// CHECK:           memref.get_global @double_literals
// The first step's copies start before the loop, and each later one's after a barrier.
// CHECK:           ".insn r 0x2b, 0, 2, x0, $0, x0"
// CHECK:           scf.for
// CHECK:             "fence"
// It waits until the engine is not busy, and then for the ID of the last transfer.
// CHECK-NEXT:        "1: .insn r 0x2b, 0, 4, $0, x0, x2\0Abnez $0, 1b{{.*}}bne $1, $0, 2b"
// CHECK:             csrr x0, 0x7c2
// CHECK:             scf.if
// 161 is no multiple of the tile: the engine copies what there is, and the core stores zeros.
// CHECK:             ".insn r 0x2b, 0, 2, x0, $0, x0"
// CHECK:             scf.for
// CHECK:               memref.store {{.*}}xf64
// CHECK:             ".insn r 0x2b, 0, 2, x0, $0, x0"
// The tile leaves after the last barrier, and is waited for.
// CHECK:           csrr x0, 0x7c2
// CHECK:           ".insn r 0x2b, 0, 2, x0, $0, x0"
// CHECK:           bne $1, $0, 2b
// CHECK-NOT:     {{dma\.|linalg\.|padc\.}}
func.func @double(%x: tensor<161xf64>, %w: tensor<161x32xf64>) -> tensor<32xf64> attributes {
  padc.kernel = "matmul",
  padc.tiling = {tile = {k = 32, c = 64}, block = {k = 4}, lanes = "k",
                 product = "frep", workers = 1, depth = {image = 2, filter = 2}}
} {
  %zero = arith.constant 0.0 : f64
  %empty = tensor.empty() : tensor<32xf64>
  %start = linalg.fill ins(%zero : f64) outs(%empty : tensor<32xf64>) -> tensor<32xf64>
  %sums = linalg.generic {
    indexing_maps = [affine_map<(k, c) -> (c)>, affine_map<(k, c) -> (c, k)>, affine_map<(k, c) -> (k)>],
    iterator_types = ["parallel", "reduction"], padc.loops = ["k", "c"]
  } ins(%x, %w : tensor<161xf64>, tensor<161x32xf64>) outs(%start : tensor<32xf64>) {
  ^bb0(%a: f64, %b: f64, %o: f64):
    %p = arith.mulf %a, %b : f64
    %s = arith.addf %o, %p : f64
    linalg.yield %s : f64
  } -> tensor<32xf64>
  %y = linalg.generic {
    indexing_maps = [affine_map<(k) -> (k)>, affine_map<(k) -> (k)>],
    iterator_types = ["parallel"], padc.loops = ["k"]
  } ins(%sums : tensor<32xf64>) outs(%empty : tensor<32xf64>) {
  ^bb0(%s: f64, %o: f64):
    %t = math.tanh %s : f64
    linalg.yield %t : f64
  } -> tensor<32xf64>
  return %y : tensor<32xf64>
}

// -----

// In f32 a word is two channels, and the FMA is `vfmac.s`. Transposing the filter takes rows.
// CHECK-LABEL: func.func @single()
// CHECK:         .insn r 0x33, 0, 0x48, $0, ft0, ft1
// CHECK:         ".insn r 0x2b, 0, 2, x0, $0, x2"
func.func @single(%x: tensor<161xf32>, %w: tensor<161x32xf32>) -> tensor<32xf32> attributes {
  padc.kernel = "matmul",
  padc.tiling = {tile = {k = 32, c = 64}, block = {k = 4}, lanes = "c",
                 product = "frep", workers = 1, depth = {image = 2, filter = 2}}
} {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<32xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<32xf32>) -> tensor<32xf32>
  %sums = linalg.generic {
    indexing_maps = [affine_map<(k, c) -> (c)>, affine_map<(k, c) -> (c, k)>, affine_map<(k, c) -> (k)>],
    iterator_types = ["parallel", "reduction"], padc.loops = ["k", "c"]
  } ins(%x, %w : tensor<161xf32>, tensor<161x32xf32>) outs(%start : tensor<32xf32>) {
  ^bb0(%a: f32, %b: f32, %o: f32):
    %p = arith.mulf %a, %b : f32
    %s = arith.addf %o, %p : f32
    linalg.yield %s : f32
  } -> tensor<32xf32>
  %y = linalg.generic {
    indexing_maps = [affine_map<(k) -> (k)>, affine_map<(k) -> (k)>],
    iterator_types = ["parallel"], padc.loops = ["k"]
  } ins(%sums : tensor<32xf32>) outs(%empty : tensor<32xf32>) {
  ^bb0(%s: f32, %o: f32):
    %t = math.tanh %s : f32
    linalg.yield %t : f32
  } -> tensor<32xf32>
  return %y : tensor<32xf32>
}

// -----

func.func @lanes_apart(%x: tensor<161xf32>, %w: tensor<161x32xf32>) -> tensor<32xf32> attributes {
  padc.kernel = "matmul",
  padc.tiling = {tile = {k = 32, c = 64}, block = {k = 4}, lanes = "k",
                 product = "frep", workers = 1, depth = {image = 2, filter = 2}}
} {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<32xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<32xf32>) -> tensor<32xf32>
  // expected-error @+1 {{needs its lanes along c for an FREP loop in f32}}
  %sums = linalg.generic {
    indexing_maps = [affine_map<(k, c) -> (c)>, affine_map<(k, c) -> (c, k)>, affine_map<(k, c) -> (k)>],
    iterator_types = ["parallel", "reduction"], padc.loops = ["k", "c"]
  } ins(%x, %w : tensor<161xf32>, tensor<161x32xf32>) outs(%start : tensor<32xf32>) {
  ^bb0(%a: f32, %b: f32, %o: f32):
    %p = arith.mulf %a, %b : f32
    %s = arith.addf %o, %p : f32
    linalg.yield %s : f32
  } -> tensor<32xf32>
  %y = linalg.generic {
    indexing_maps = [affine_map<(k) -> (k)>, affine_map<(k) -> (k)>],
    iterator_types = ["parallel"], padc.loops = ["k"]
  } ins(%sums : tensor<32xf32>) outs(%empty : tensor<32xf32>) {
  ^bb0(%s: f32, %o: f32):
    %t = math.tanh %s : f32
    linalg.yield %t : f32
  } -> tensor<32xf32>
  return %y : tensor<32xf32>
}

// -----

// expected-error @+1 {{is not tiled for snitch}}
func.func @ragged_block(%x: tensor<161xf64>, %w: tensor<161x32xf64>) -> tensor<32xf64> attributes {
  padc.kernel = "matmul",
  padc.tiling = {tile = {k = 32, c = 64}, block = {k = 5}, lanes = "k",
                 product = "frep", workers = 1, depth = {image = 2, filter = 2}}
} {
  %zero = arith.constant 0.0 : f64
  %empty = tensor.empty() : tensor<32xf64>
  %start = linalg.fill ins(%zero : f64) outs(%empty : tensor<32xf64>) -> tensor<32xf64>
  %sums = linalg.generic {
    indexing_maps = [affine_map<(k, c) -> (c)>, affine_map<(k, c) -> (c, k)>, affine_map<(k, c) -> (k)>],
    iterator_types = ["parallel", "reduction"], padc.loops = ["k", "c"]
  } ins(%x, %w : tensor<161xf64>, tensor<161x32xf64>) outs(%start : tensor<32xf64>) {
  ^bb0(%a: f64, %b: f64, %o: f64):
    %p = arith.mulf %a, %b : f64
    %s = arith.addf %o, %p : f64
    linalg.yield %s : f64
  } -> tensor<32xf64>
  %y = linalg.generic {
    indexing_maps = [affine_map<(k) -> (k)>, affine_map<(k) -> (k)>],
    iterator_types = ["parallel"], padc.loops = ["k"]
  } ins(%sums : tensor<32xf64>) outs(%empty : tensor<32xf64>) {
  ^bb0(%s: f64, %o: f64):
    %t = math.tanh %s : f64
    linalg.yield %t : f64
  } -> tensor<32xf64>
  return %y : tensor<32xf64>
}
