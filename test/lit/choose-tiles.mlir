// RUN: padc-opt --choose-tiles --split-input-file --verify-diagnostics \
// RUN:   --mlir-print-local-scope %s | FileCheck %s
// RUN: padc-opt --choose-tiles=target=cuda --split-input-file --verify-diagnostics %s \
// RUN:   | FileCheck %s --check-prefix=CUDA

// The choice is only recorded. Its sizes are the cost models' business, and are not checked.

// CHECK-LABEL: @convolution(
// CHECK-SAME:    padc.tiling = {accumulator = "l1", {{.*}} packed = true, panel = {{[0-9]+}} : i64, product = "fma",
// CHECK-NOT:     scf.for
// CUDA-LABEL:  @convolution(
// CUDA-SAME:     padc.tiling = {accumulator = "registers", {{.*}} packed = true, panel = 0 : i64, product = "{{wgmma|pingpong}}",
func.func @convolution(%x: tensor<4096x128xf16>, %w: tensor<128x3x128xf16>, %bias: tensor<128xf32>)
    -> tensor<4096x128xf32> attributes {
  padc.kernel = "conv", padc.constant
} {
  %fill = arith.constant 0.0 : f16
  %padded = "dma.pad"(%x, %fill) {low = array<i64: 1, 0>, high = array<i64: 1, 0>, mode = "constant"}
      : (tensor<4096x128xf16>, f16) -> tensor<4098x128xf16>
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<4096x128xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<4096x128xf32>) -> tensor<4096x128xf32>
  %sums = linalg.generic {
    indexing_maps = [affine_map<(p, k, r, c) -> (p + r, c)>,
                     affine_map<(p, k, r, c) -> (k, r, c)>,
                     affine_map<(p, k, r, c) -> (p, k)>],
    iterator_types = ["parallel", "parallel", "reduction", "reduction"],
    padc.loops = ["p0", "k", "r0", "c"]
  } ins(%padded, %w : tensor<4098x128xf16>, tensor<128x3x128xf16>) outs(%start : tensor<4096x128xf32>) {
  ^bb0(%a: f16, %b: f16, %o: f32):
    %x1 = arith.extf %a : f16 to f32
    %w1 = arith.extf %b : f16 to f32
    %t = arith.mulf %x1, %w1 : f32
    %u = arith.addf %o, %t : f32
    linalg.yield %u : f32
  } -> tensor<4096x128xf32>
  %y = linalg.generic {
    indexing_maps = [affine_map<(p, k) -> (p, k)>,
                     affine_map<(p, k) -> (k)>,
                     affine_map<(p, k) -> (p, k)>],
    iterator_types = ["parallel", "parallel"],
    padc.loops = ["p0", "k"]
  } ins(%sums, %bias : tensor<4096x128xf32>, tensor<128xf32>) outs(%empty : tensor<4096x128xf32>) {
  ^bb0(%a: f32, %b: f32, %o: f32):
    %u = arith.addf %a, %b : f32
    linalg.yield %u : f32
  } -> tensor<4096x128xf32>
  return %y : tensor<4096x128xf32>
}

// CHECK-LABEL: @keeps_its_tiling(
// CHECK-SAME:    padc.tiling = {lanes = "p0", tile = {p0 = 3 : i64}}}
func.func @keeps_its_tiling(%x: tensor<8x6xf32>, %w: tensor<6xf32>)
    -> tensor<8xf32> attributes {
  padc.kernel = "matmul",
  padc.tiling = {tile = {p0 = 3}, lanes = "p0"}
} {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<8xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<8xf32>) -> tensor<8xf32>
  %sums = linalg.generic {
    indexing_maps = [affine_map<(p, r) -> (p, r)>,
                     affine_map<(p, r) -> (r)>,
                     affine_map<(p, r) -> (p)>],
    iterator_types = ["parallel", "reduction"],
    padc.loops = ["p0", "r0"]
  } ins(%x, %w : tensor<8x6xf32>, tensor<6xf32>) outs(%start : tensor<8xf32>) {
  ^bb0(%a: f32, %b: f32, %o: f32):
    %t = arith.mulf %a, %b : f32
    %u = arith.addf %o, %t : f32
    linalg.yield %u : f32
  } -> tensor<8xf32>
  %y = linalg.generic {
    indexing_maps = [affine_map<(p) -> (p)>,
                     affine_map<(p) -> (p)>],
    iterator_types = ["parallel"],
    padc.loops = ["p0"]
  } ins(%sums : tensor<8xf32>) outs(%empty : tensor<8xf32>) {
  ^bb0(%a: f32, %o: f32):
    linalg.yield %a : f32
  } -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// CHECK-LABEL: @no_kernel(
// CHECK-NOT:     padc.tiling
func.func @no_kernel(%x: tensor<4xf32>) -> tensor<4xf32> {
  return %x : tensor<4xf32>
}

// -----

// expected-error @+1 {{is no kernel: it needs a product and an epilogue}}
func.func @nothing_in_it(%x: tensor<4xf32>) -> tensor<4xf32> attributes {padc.kernel = "conv"} {
  return %x : tensor<4xf32>
}

// -----

// expected-error @+1 {{is no kernel: it needs a kind, one block, and tensors}}
func.func private @declaration(tensor<4xf32>) -> tensor<4xf32> attributes {padc.kernel = "conv"}

// -----

// expected-error @+1 {{is no kernel: it must read its arguments}}
func.func @computed_image(%x: tensor<8x6xf32>, %w: tensor<6xf32>)
    -> tensor<8xf32> attributes {
  padc.kernel = "matmul"
} {
  %twice = arith.addf %x, %x : tensor<8x6xf32>
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<8xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<8xf32>) -> tensor<8xf32>
  %sums = linalg.generic {
    indexing_maps = [affine_map<(p, r) -> (p, r)>,
                     affine_map<(p, r) -> (r)>,
                     affine_map<(p, r) -> (p)>],
    iterator_types = ["parallel", "reduction"],
    padc.loops = ["p0", "r0"]
  } ins(%twice, %w : tensor<8x6xf32>, tensor<6xf32>) outs(%start : tensor<8xf32>) {
  ^bb0(%a: f32, %b: f32, %o: f32):
    %t = arith.mulf %a, %b : f32
    %u = arith.addf %o, %t : f32
    linalg.yield %u : f32
  } -> tensor<8xf32>
  %y = linalg.generic {
    indexing_maps = [affine_map<(p) -> (p)>,
                     affine_map<(p) -> (p)>],
    iterator_types = ["parallel"],
    padc.loops = ["p0"]
  } ins(%sums : tensor<8xf32>) outs(%empty : tensor<8xf32>) {
  ^bb0(%a: f32, %o: f32):
    linalg.yield %a : f32
  } -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

// expected-error @+1 {{is no kernel: it must return an elementwise epilogue of its accumulators}}
func.func @returns_its_sums(%x: tensor<8x6xf32>, %w: tensor<6xf32>)
    -> tensor<8xf32> attributes {
  padc.kernel = "matmul"
} {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<8xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<8xf32>) -> tensor<8xf32>
  %sums = linalg.generic {
    indexing_maps = [affine_map<(p, r) -> (p, r)>,
                     affine_map<(p, r) -> (r)>,
                     affine_map<(p, r) -> (p)>],
    iterator_types = ["parallel", "reduction"],
    padc.loops = ["p0", "r0"]
  } ins(%x, %w : tensor<8x6xf32>, tensor<6xf32>) outs(%start : tensor<8xf32>) {
  ^bb0(%a: f32, %b: f32, %o: f32):
    %t = arith.mulf %a, %b : f32
    %u = arith.addf %o, %t : f32
    linalg.yield %u : f32
  } -> tensor<8xf32>
  %y = linalg.generic {
    indexing_maps = [affine_map<(p) -> (p)>,
                     affine_map<(p) -> (p)>],
    iterator_types = ["parallel"],
    padc.loops = ["p0"]
  } ins(%sums : tensor<8xf32>) outs(%empty : tensor<8xf32>) {
  ^bb0(%a: f32, %o: f32):
    linalg.yield %a : f32
  } -> tensor<8xf32>
  return %sums : tensor<8xf32>
}
