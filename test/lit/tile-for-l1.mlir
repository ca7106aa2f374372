// RUN: padc-opt --tile-for-l1 --canonicalize --cse --split-input-file --verify-diagnostics \
// RUN:   --mlir-print-local-scope %s | FileCheck %s

// Every tile has one static shape, since extents are rounded up first.

// Ten pixels take three tiles, and six channels two. The filter's lanes go last.
// CHECK-LABEL: @tails(
// CHECK-SAME:    %[[X:.+]]: tensor<20x6xf32>, %[[W:.+]]: tensor<8x3x6xf32>, %[[BIAS:.+]]: tensor<8xf32>)
// CHECK-DAG:     %[[ZERO:.+]] = arith.constant 0.000000e+00
// CHECK-DAG:     %[[TWO:.+]] = arith.constant 2 : index
// CHECK-DAG:     %[[THREE:.+]] = arith.constant 3 : index
// CHECK:         %[[PADDED:.+]] = "dma.pad"(%[[X]])
// CHECK:         %[[IMAGE:.+]] = tensor.pad %[[PADDED]] low[0, 0] high[4, 2]
// CHECK:           tensor.yield %[[ZERO]]
// CHECK:         %[[TURNED:.+]] = linalg.transpose ins(%[[W]] : {{.*}} permutation = [1, 2, 0]
// CHECK:         %[[FILTER:.+]] = tensor.pad %[[TURNED]] low[0, 0, 0] high[0, 2, 0]
// CHECK:         %[[ALL:.+]] = scf.for %{{.+}} to %[[THREE]] step
// CHECK:           %[[START:.+]] = linalg.fill ins(%[[ZERO]] : {{.*}} -> tensor<4x8xf32>
// CHECK:           %[[SUMS:.+]] = scf.for %{{.+}} to %[[TWO]] step {{.*}} iter_args(%[[SO_FAR:.+]] = %[[START]])
// CHECK:             %[[A:.+]] = tensor.extract_slice %[[IMAGE]][{{.*}}] [9, 4] [1, 1] {padc.operand = "image"}
// CHECK:             %[[B:.+]] = tensor.extract_slice %[[FILTER]][{{.*}}] [3, 4, 8] [1, 1, 1] {padc.operand = "filter"}
// CHECK:             linalg.generic {{.*}} ins(%[[A]], %[[B]] : {{.*}} outs(%[[SO_FAR]] : {{.*}} padc.part = "product"
// CHECK:           %[[TILE:.+]] = linalg.generic {{.*}} ins(%[[SUMS]], {{.*}} padc.part = "epilogue"
// CHECK:           tensor.insert_slice %[[TILE]] {{.*}} into tensor<12x8xf32>
// CHECK:         {padc.workers = 3 : i64}
// CHECK:         %[[Y:.+]] = tensor.extract_slice %[[ALL]][0, 0] [10, 8]
// CHECK:         return %[[Y]]
func.func @tails(%x: tensor<20x6xf32>, %w: tensor<8x3x6xf32>, %bias: tensor<8xf32>)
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

// With one tap in a tile, the window skips the cells that the stride skips.
// CHECK-LABEL: @strided_window(
// CHECK:         tensor.extract_slice {{.*}} [5, 6] [2, 1] {padc.operand = "image"}
// CHECK:         linalg.generic {indexing_maps = [affine_map<(d0, d1, d2, d3) -> (d0 + d2, d3)>,
func.func @strided_window(%x: tensor<20x6xf32>, %w: tensor<8x3x6xf32>)
    -> tensor<10x8xf32> attributes {
  padc.kernel = "conv",
  padc.tiling = {tile = {p0 = 5, k = 8, c = 6}, lanes = "k"}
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

// The filter is packed and sliced once for all tiles. One halo serves the three taps.
// CHECK-LABEL: @halo_and_resident_filter(
// CHECK:         %[[PACKED:.+]] = linalg.pack {{.*}} -> tensor<2x1x3x1x6x4xf32>
// CHECK:         scf.for
// CHECK:           %[[BLOCK:.+]] = tensor.extract_slice %[[PACKED]][{{.*}} {padc.operand = "filter"}
// CHECK:           scf.for
// CHECK:             %[[HALO:.+]] = tensor.extract_slice {{.*}} [7, 6] [1, 1] {padc.operand = "image"}
// CHECK:             scf.for %[[TAP:[a-z0-9]+]] =
// CHECK:               %[[A:.+]] = tensor.extract_slice %[[HALO]][%[[TAP]], 0] [5, 6] [1, 1] :
// CHECK:               %[[B:.+]] = tensor.extract_slice %[[BLOCK]][0, 0, %[[TAP]], 0, 0, 0]
// CHECK:               linalg.generic {{.*}} ins(%[[A]], %[[B]] :
// CHECK:           {padc.workers = 3 : i64}
// CHECK:         {padc.workers = 2 : i64}
func.func @halo_and_resident_filter(%x: tensor<20x6xf32>, %w: tensor<8x3x6xf32>)
    -> tensor<20x8xf32> attributes {
  padc.kernel = "conv",
  padc.tiling = {tile = {p0 = 5, k = 4, c = 6}, lanes = "k", halo = ["r0"],
                 resident = true, packed = true, workers = 6}
} {
  %padded = "dma.pad"(%x) {low = array<i64: 1, 0>, high = array<i64: 1, 0>, mode = "reflect"}
      : (tensor<20x6xf32>) -> tensor<22x6xf32>
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<20x8xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<20x8xf32>) -> tensor<20x8xf32>
  %sums = linalg.generic {
    indexing_maps = [affine_map<(p, k, r, c) -> (p + r, c)>,
                     affine_map<(p, k, r, c) -> (k, r, c)>,
                     affine_map<(p, k, r, c) -> (p, k)>],
    iterator_types = ["parallel", "parallel", "reduction", "reduction"],
    padc.loops = ["p0", "k", "r0", "c"]
  } ins(%padded, %w : tensor<22x6xf32>, tensor<8x3x6xf32>) outs(%start : tensor<20x8xf32>) {
  ^bb0(%a: f32, %b: f32, %o: f32):
    %t = arith.mulf %a, %b : f32
    %u = arith.addf %o, %t : f32
    linalg.yield %u : f32
  } -> tensor<20x8xf32>
  %y = linalg.generic {
    indexing_maps = [affine_map<(p, k) -> (p, k)>,
                     affine_map<(p, k) -> (p, k)>],
    iterator_types = ["parallel", "parallel"],
    padc.loops = ["p0", "k"]
  } ins(%sums : tensor<20x8xf32>) outs(%empty : tensor<20x8xf32>) {
  ^bb0(%a: f32, %o: f32):
    linalg.yield %a : f32
  } -> tensor<20x8xf32>
  return %y : tensor<20x8xf32>
}

// -----

// expected-error @+1 {{has no 'padc.tiling': run --choose-tiles first}}
func.func @no_tiling(%x: tensor<8x6xf32>, %w: tensor<6xf32>)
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
  return %y : tensor<8xf32>
}

// -----

// expected-error @+1 {{has a malformed 'padc.tiling'}}
func.func @unknown_field(%x: tensor<8x6xf32>, %w: tensor<6xf32>)
    -> tensor<8xf32> attributes {
  padc.kernel = "matmul",
  padc.tiling = {tile = {}, lanes = "p0", colour = 1}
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

// -----

// expected-error @+1 {{has a malformed 'tile' in its 'padc.tiling'}}
func.func @empty_tile(%x: tensor<8x6xf32>, %w: tensor<6xf32>)
    -> tensor<8xf32> attributes {
  padc.kernel = "matmul",
  padc.tiling = {tile = {p0 = 0}, lanes = "p0"}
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

// -----

// expected-error @+1 {{cannot tile loop k of 1 trips by 2}}
func.func @unknown_loop(%x: tensor<8x6xf32>, %w: tensor<6xf32>)
    -> tensor<8xf32> attributes {
  padc.kernel = "matmul",
  padc.tiling = {tile = {k = 2}, lanes = "p0"}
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

// -----

// expected-error @+1 {{needs a tile of r0 that divides 6, not 4}}
func.func @tail_of_taps(%x: tensor<13xf32>, %w: tensor<6xf32>)
    -> tensor<8xf32> attributes {
  padc.kernel = "conv",
  padc.tiling = {tile = {r0 = 4}, lanes = "p0"}
} {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<8xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<8xf32>) -> tensor<8xf32>
  %sums = linalg.generic {
    indexing_maps = [affine_map<(p, r) -> (p + r)>,
                     affine_map<(p, r) -> (r)>,
                     affine_map<(p, r) -> (p)>],
    iterator_types = ["parallel", "reduction"],
    padc.loops = ["p0", "r0"]
  } ins(%x, %w : tensor<13xf32>, tensor<6xf32>) outs(%start : tensor<8xf32>) {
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

// expected-error @+1 {{needs a block of p0 that divides 4, not 3}}
func.func @tail_of_blocks(%x: tensor<8x6xf32>, %w: tensor<6xf32>)
    -> tensor<8xf32> attributes {
  padc.kernel = "matmul",
  padc.tiling = {tile = {p0 = 4}, block = {p0 = 3}, lanes = "p0"}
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

// -----

// expected-error @+1 {{needs a width that divides 2, not 4}}
func.func @tail_of_lanes(%x: tensor<8x6xf32>, %w: tensor<6xf32>)
    -> tensor<8xf32> attributes {
  padc.kernel = "matmul",
  padc.tiling = {tile = {p0 = 4}, block = {p0 = 2}, lanes = "p0", width = 4}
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

// -----

// A filter in panels is packed block by block, and the product gets a loop over a tile's panels.

// CHECK-LABEL: func.func @panels(
// CHECK:         %[[PACKED:.+]] = linalg.pack {{.*}} tensor<6x16xf32> -> tensor<1x4x6x4xf32>
// CHECK:         %[[TILE:.+]] = tensor.extract_slice %[[PACKED]]{{.*}} to tensor<1x2x6x4xf32>
// CHECK:         linalg.generic {{.*}}, %[[TILE]] : {{.*}}padc.loops = ["p0", "k0", "k", "c"]
func.func @panels(%x: tensor<8x6xf32>, %w: tensor<6x16xf32>) -> tensor<8x16xf32> attributes {
  padc.kernel = "matmul", padc.constant,
  padc.tiling = {tile = {p0 = 4, k = 8, c = 6}, block = {k = 4}, lanes = "k", width = 4,
                 packed = true, panel = 4}
} {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<8x16xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<8x16xf32>) -> tensor<8x16xf32>
  %sums = linalg.generic {
    indexing_maps = [affine_map<(p, k, c) -> (p, c)>,
                     affine_map<(p, k, c) -> (c, k)>,
                     affine_map<(p, k, c) -> (p, k)>],
    iterator_types = ["parallel", "parallel", "reduction"],
    padc.loops = ["p0", "k", "c"]
  } ins(%x, %w : tensor<8x6xf32>, tensor<6x16xf32>) outs(%start : tensor<8x16xf32>) {
  ^bb0(%a: f32, %b: f32, %o: f32):
    %t = arith.mulf %a, %b : f32
    %u = arith.addf %o, %t : f32
    linalg.yield %u : f32
  } -> tensor<8x16xf32>
  %y = linalg.generic {
    indexing_maps = [affine_map<(p, k) -> (p, k)>,
                     affine_map<(p, k) -> (p, k)>],
    iterator_types = ["parallel", "parallel"],
    padc.loops = ["p0", "k"]
  } ins(%sums : tensor<8x16xf32>) outs(%empty : tensor<8x16xf32>) {
  ^bb0(%a: f32, %o: f32):
    linalg.yield %a : f32
  } -> tensor<8x16xf32>
  return %y : tensor<8x16xf32>
}
