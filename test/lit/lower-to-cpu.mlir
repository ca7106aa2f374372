// RUN: padc-opt --tile-for-l1 --promote-pads-to-l1 --bufferize --assign-ring-slots \
// RUN:   --plan-l1 --lower-to-cpu --canonicalize --split-input-file --verify-diagnostics \
// RUN:   --mlir-print-local-scope %s | FileCheck %s
// RUN: not padc-opt --tile-for-l1 --promote-pads-to-l1 --bufferize --assign-ring-slots \
// RUN:   --lower-to-cpu --split-input-file %s 2>&1 | FileCheck %s --check-prefix=EARLY

// EARLY: error: 'func.func' op has no plan for L1: run --plan-l1 first

// A kernel becomes an executable of loops over vectors, with a workgroup for each tile.

// CHECK-LABEL: hal.executable.source private @convolution
// CHECK:         %[[THREE:.+]] = arith.constant 3 : index
// CHECK:         hal.return %[[THREE]],
// CHECK:       func.func @convolution() {{.*}} #iree_codegen.no_pipeline
// CHECK:         %[[X:.+]] = hal.interface.binding.subspan {{.*}} binding(0) {{.*}} : memref<120xf32,
// CHECK:         %[[BIAS:.+]] = hal.interface.binding.subspan {{.*}} binding(2)
// CHECK:         %[[Y:.+]] = hal.interface.binding.subspan {{.*}} binding(3) {{.*}} : memref<80xf32,
// CHECK:         hal.interface.workgroup.id[0]
// CHECK-DAG:     %[[IMAGE:.+]] = memref.alloc() {{.*}} memref<36xf32, #iree_codegen.workgroup_local>
// CHECK-DAG:     %[[FILTER:.+]] = memref.alloc() {{.*}} memref<96xf32, #iree_codegen.workgroup_local>
// The copy reflects each row, and masks the channels past the end.
// CHECK:         arith.select
// CHECK:         %[[ROW:.+]] = vector.maskedload %[[X]]
// CHECK:         vector.store %[[ROW]], %[[IMAGE]]
// CHECK:         vector.store %{{.+}}, %[[FILTER]]
// The two pixels of a block share each vector of the filter.
// CHECK:         %[[CELL:.+]] = memref.load %[[IMAGE]]
// CHECK:         %[[A:.+]] = vector.broadcast %[[CELL]]
// CHECK:         %[[B:.+]] = vector.load %[[FILTER]]
// CHECK:         math.fma %[[A]], %[[B]], %{{.+}} : vector<8xf32>
// CHECK:         math.fma %{{.+}}, %[[B]], %{{.+}} : vector<8xf32>
// CHECK:         %[[SIDE:.+]] = vector.load %[[BIAS]]
// CHECK:         %[[BIASED:.+]] = arith.addf %{{.+}}, %[[SIDE]]
// CHECK:         scf.if
// CHECK:           vector.store %[[BIASED]], %[[Y]]
// CHECK-NOT:     {{dma\.|linalg\.|padc\.}}
func.func @convolution(%x: tensor<20x6xf32>, %w: tensor<8x3x6xf32>, %bias: tensor<8xf32>)
    -> tensor<10x8xf32> attributes {
  padc.kernel = "conv",
  padc.tiling = {tile = {p0 = 4, k = 8, r0 = 3, c = 4}, lanes = "k", block = {p0 = 2, k = 8},
                 width = 8, in_place = ["side", "output"]}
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
                     affine_map<(p, k) -> (k)>,
                     affine_map<(p, k) -> (p, k)>],
    iterator_types = ["parallel", "parallel"],
    padc.loops = ["p0", "k"]
  } ins(%sums, %bias : tensor<10x8xf32>, tensor<8xf32>) outs(%empty : tensor<10x8xf32>) {
  ^bb0(%a: f32, %b: f32, %o: f32):
    %u = arith.addf %a, %b : f32
    linalg.yield %u : f32
  } -> tensor<10x8xf32>
  return %y : tensor<10x8xf32>
}

// -----

// A pad's backward is a gather: it loads, adds and stores each vector once.
// CHECK-LABEL: func.func @backward_of_a_pad()
// CHECK:         %[[X:.+]] = hal.interface.binding.subspan {{.*}} binding(0)
// CHECK:         %[[Y:.+]] = hal.interface.binding.subspan {{.*}} binding(1)
// CHECK-NOT:     memref.alloc
// CHECK:         vector.load %[[X]]
// CHECK:         arith.addf
// CHECK:         vector.store %{{.+}}, %[[Y]]
// CHECK-NOT:     {{atomic|store}}
// CHECK:         return
func.func @backward_of_a_pad(%x: tensor<19xf32>)
    -> tensor<16xf32> attributes {
  padc.kernel = "unpad",
  padc.tiling = {tile = {g = 4}, lanes = "g", block = {g = 4}, width = 4, in_place = ["image", "output"]}
} {
  %padded = "dma.unpad"(%x) {low = array<i64: 1>, high = array<i64: 2>, mode = "replicate"}
      : (tensor<19xf32>) -> tensor<16xf32>
  %taps = tensor.empty() : tensor<f32>
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<16xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<16xf32>) -> tensor<16xf32>
  %cells = linalg.generic {
    indexing_maps = [affine_map<(g) -> (g)>,
                     affine_map<(g) -> ()>,
                     affine_map<(g) -> (g)>],
    iterator_types = ["parallel"],
    padc.loops = ["g"]
  } ins(%padded, %taps : tensor<16xf32>, tensor<f32>) outs(%start : tensor<16xf32>) {
  ^bb0(%a: f32, %b: f32, %o: f32):
    linalg.yield %a : f32
  } -> tensor<16xf32>
  %y = linalg.generic {
    indexing_maps = [affine_map<(g) -> (g)>,
                     affine_map<(g) -> (g)>],
    iterator_types = ["parallel"],
    padc.loops = ["g"]
  } ins(%cells : tensor<16xf32>) outs(%empty : tensor<16xf32>) {
  ^bb0(%a: f32, %o: f32):
    linalg.yield %a : f32
  } -> tensor<16xf32>
  return %y : tensor<16xf32>
}

// -----

// An 8-bit float is widened by arithmetic on its bits.
// CHECK-LABEL: func.func @fp8()
// CHECK-NOT:     arith.extf
// CHECK:         arith.bitcast %{{.+}} : vector<8xf8E4M3FN> to vector<8xi8>
// CHECK-NOT:     arith.extf
// CHECK:         math.fma
func.func @fp8(%x: tensor<20x6xf8E4M3FN>, %w: tensor<8x3x6xf8E4M3FN>)
    -> tensor<10x8xf32> attributes {
  padc.kernel = "conv",
  padc.tiling = {tile = {p0 = 4, k = 8, r0 = 3, c = 4}, lanes = "k", block = {k = 8}, width = 8}
} {
  %padded = "dma.pad"(%x) {low = array<i64: 1, 0>, high = array<i64: 0, 0>, mode = "reflect"}
      : (tensor<20x6xf8E4M3FN>) -> tensor<21x6xf8E4M3FN>
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<10x8xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<10x8xf32>) -> tensor<10x8xf32>
  %sums = linalg.generic {
    indexing_maps = [affine_map<(p, k, r, c) -> (p * 2 + r, c)>,
                     affine_map<(p, k, r, c) -> (k, r, c)>,
                     affine_map<(p, k, r, c) -> (p, k)>],
    iterator_types = ["parallel", "parallel", "reduction", "reduction"],
    padc.loops = ["p0", "k", "r0", "c"]
  } ins(%padded, %w : tensor<21x6xf8E4M3FN>, tensor<8x3x6xf8E4M3FN>) outs(%start : tensor<10x8xf32>) {
  ^bb0(%a: f8E4M3FN, %b: f8E4M3FN, %o: f32):
    %x1 = arith.extf %a : f8E4M3FN to f32
    %w1 = arith.extf %b : f8E4M3FN to f32
    %t = arith.mulf %x1, %w1 : f32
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

// -----

// expected-error @+1 {{needs a fill of its accumulator, one product and one epilogue}}
func.func @no_product(%y: memref<4xf32>) attributes {padc.kernel = "fill", padc.tiling = {tile = {}, lanes = "g"}} {
  return
}
