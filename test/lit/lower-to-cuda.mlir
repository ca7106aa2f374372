// RUN: padc-opt --tile-for-l1 --promote-pads-to-l1 --bufferize --assign-ring-slots \
// RUN:   --plan-l1=alignment=1024 --specialize --lower-to-cuda --split-input-file --verify-diagnostics \
// RUN:   --mlir-print-local-scope %s | FileCheck %s
// RUN: not padc-opt --tile-for-l1 --promote-pads-to-l1 --bufferize --assign-ring-slots \
// RUN:   --plan-l1 --lower-to-cuda --split-input-file %s 2>&1 | FileCheck %s --check-prefix=EARLY

// EARLY: error: 'func.func' op has no producer: run --specialize first

// One warpgroup copies tiles into rings, and two multiply them. Barriers join the two sides.

// Zero padding is TMA's out-of-bounds fill.
// CHECK:       hal.device.targets {{.*}}arch = "sm_90a"
// CHECK-LABEL: func.func @tma()
// CHECK:         nvvm.mbarrier.init
// CHECK:         nvvm.barrier
// CHECK:         nvvm.setmaxregister decrease
// CHECK:           nvvm.tensormap.replace {{.*}}fill_mode
// CHECK:           nvvm.fence.proxy.acquire
// CHECK:           scf.for
// CHECK:             nvvm.mbarrier.try_wait.parity
// The barrier expects the bytes of a tile: 128 pixels of 64 channels.
// CHECK:             nvvm.mbarrier.arrive.expect_tx %[[FULL:[0-9]+]], %c16384_i32
// CHECK:             nvvm.cp.async.bulk.tensor.shared.cluster.global %{{.+}}, %{{.+}}, %[[FULL]], box
// CHECK:             nvvm.cp.async.bulk.tensor.shared.cluster.global
// CHECK:         nvvm.setmaxregister increase
// CHECK:           scf.for
// CHECK:             nvvm.mbarrier.try_wait.parity
// CHECK:             nvvm.wgmma.fence.aligned
// CHECK:             %[[SUMS:[0-9]+]] = nvvm.wgmma.mma_async {{.*}} <m = 64, n = 64, k = 16>, D[<f32>, {{.*}} A[<f16>,
// CHECK:             nvvm.wgmma.mma_async %{{.+}}, %{{.+}}, %[[SUMS]],
// CHECK:             nvvm.wgmma.commit.group
// CHECK:             nvvm.wgmma.wait.group
// CHECK:             nvvm.mbarrier.arrive
// CHECK:           nvvm.wgmma.wait.group.sync.aligned 0
// CHECK-NOT:     {{dma\.|linalg\.|padc\.}}
func.func @tma(%x: tensor<256x64xf16>, %w: tensor<64x3x64xf16>)
    -> tensor<256x64xf32> attributes {
  padc.kernel = "conv",
  padc.tiling = {tile = {p0 = 128, k = 64, c = 64}, lanes = "c", product = "wgmma",
                 depth = {image = 2, filter = 2}, in_place = ["side", "output"], accumulator = "registers"}
} {
  %fill = arith.constant 0.0 : f16
  %padded = "dma.pad"(%x, %fill) {low = array<i64: 1, 0>, high = array<i64: 1, 0>, mode = "constant"}
      : (tensor<256x64xf16>, f16) -> tensor<258x64xf16>
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<256x64xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<256x64xf32>) -> tensor<256x64xf32>
  %sums = linalg.generic {
    indexing_maps = [affine_map<(p, k, r, c) -> (p + r, c)>,
                     affine_map<(p, k, r, c) -> (k, r, c)>,
                     affine_map<(p, k, r, c) -> (p, k)>],
    iterator_types = ["parallel", "parallel", "reduction", "reduction"],
    padc.loops = ["p0", "k", "r0", "c"]
  } ins(%padded, %w : tensor<258x64xf16>, tensor<64x3x64xf16>) outs(%start : tensor<256x64xf32>) {
  ^bb0(%a: f16, %b: f16, %o: f32):
    %x1 = arith.extf %a : f16 to f32
    %w1 = arith.extf %b : f16 to f32
    %t = arith.mulf %x1, %w1 : f32
    %u = arith.addf %o, %t : f32
    linalg.yield %u : f32
  } -> tensor<256x64xf32>
  %y = linalg.generic {
    indexing_maps = [affine_map<(p, k) -> (p, k)>,
                     affine_map<(p, k) -> (p, k)>],
    iterator_types = ["parallel", "parallel"],
    padc.loops = ["p0", "k"]
  } ins(%sums : tensor<256x64xf32>) outs(%empty : tensor<256x64xf32>) {
  ^bb0(%a: f32, %o: f32):
    linalg.yield %a : f32
  } -> tensor<256x64xf32>
  return %y : tensor<256x64xf32>
}

// -----

// TMA cannot reflect, so threads gather the image. The filter still comes by TMA.
// CHECK-LABEL: func.func @gather()
// CHECK-NOT:     nvvm.cp.async.bulk.tensor
// CHECK:         nvvm.cp.async.shared.global
// CHECK:         nvvm.cp.async.mbarrier.arrive
// CHECK:         nvvm.cp.async.bulk.tensor
// CHECK-NOT:     nvvm.cp.async.bulk.tensor
// CHECK:         nvvm.wgmma.mma_async
func.func @gather(%x: tensor<256x64xf16>, %w: tensor<64x3x64xf16>)
    -> tensor<256x64xf32> attributes {
  padc.kernel = "conv",
  padc.tiling = {tile = {p0 = 128, k = 64, c = 64}, lanes = "c", product = "wgmma",
                 depth = {image = 2, filter = 2}, in_place = ["side", "output"], accumulator = "registers"}
} {
  %padded = "dma.pad"(%x) {low = array<i64: 1, 0>, high = array<i64: 1, 0>, mode = "reflect"}
      : (tensor<256x64xf16>) -> tensor<258x64xf16>
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<256x64xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<256x64xf32>) -> tensor<256x64xf32>
  %sums = linalg.generic {
    indexing_maps = [affine_map<(p, k, r, c) -> (p + r, c)>,
                     affine_map<(p, k, r, c) -> (k, r, c)>,
                     affine_map<(p, k, r, c) -> (p, k)>],
    iterator_types = ["parallel", "parallel", "reduction", "reduction"],
    padc.loops = ["p0", "k", "r0", "c"]
  } ins(%padded, %w : tensor<258x64xf16>, tensor<64x3x64xf16>) outs(%start : tensor<256x64xf32>) {
  ^bb0(%a: f16, %b: f16, %o: f32):
    %x1 = arith.extf %a : f16 to f32
    %w1 = arith.extf %b : f16 to f32
    %t = arith.mulf %x1, %w1 : f32
    %u = arith.addf %o, %t : f32
    linalg.yield %u : f32
  } -> tensor<256x64xf32>
  %y = linalg.generic {
    indexing_maps = [affine_map<(p, k) -> (p, k)>,
                     affine_map<(p, k) -> (p, k)>],
    iterator_types = ["parallel", "parallel"],
    padc.loops = ["p0", "k"]
  } ins(%sums : tensor<256x64xf32>) outs(%empty : tensor<256x64xf32>) {
  ^bb0(%a: f32, %o: f32):
    linalg.yield %a : f32
  } -> tensor<256x64xf32>
  return %y : tensor<256x64xf32>
}

// -----

// Nor can it put zeros between elements. A gather copies no bytes for those, which zeroes them.
// CHECK-LABEL: func.func @interior_padding()
// CHECK-NOT:     nvvm.cp.async.bulk.tensor
// CHECK:         nvvm.cp.async.shared.global {{.*}}, 16, cache = {{.*}}, %
// CHECK:         nvvm.wgmma.mma_async
func.func @interior_padding(%x: tensor<128x64xf16>, %w: tensor<64x3x64xf16>)
    -> tensor<256x64xf32> attributes {
  padc.kernel = "conv",
  padc.tiling = {tile = {p0 = 128, k = 64, c = 64}, lanes = "c", product = "wgmma",
                 depth = {image = 2, filter = 2}, in_place = ["side", "output"], accumulator = "registers"}
} {
  %fill = arith.constant 0.0 : f16
  %padded = "dma.pad"(%x, %fill) {low = array<i64: 1, 0>, high = array<i64: 2, 0>, interior = array<i64: 1, 0>, mode = "constant"}
      : (tensor<128x64xf16>, f16) -> tensor<258x64xf16>
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<256x64xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<256x64xf32>) -> tensor<256x64xf32>
  %sums = linalg.generic {
    indexing_maps = [affine_map<(p, k, r, c) -> (p + r, c)>,
                     affine_map<(p, k, r, c) -> (k, r, c)>,
                     affine_map<(p, k, r, c) -> (p, k)>],
    iterator_types = ["parallel", "parallel", "reduction", "reduction"],
    padc.loops = ["p0", "k", "r0", "c"]
  } ins(%padded, %w : tensor<258x64xf16>, tensor<64x3x64xf16>) outs(%start : tensor<256x64xf32>) {
  ^bb0(%a: f16, %b: f16, %o: f32):
    %x1 = arith.extf %a : f16 to f32
    %w1 = arith.extf %b : f16 to f32
    %t = arith.mulf %x1, %w1 : f32
    %u = arith.addf %o, %t : f32
    linalg.yield %u : f32
  } -> tensor<256x64xf32>
  %y = linalg.generic {
    indexing_maps = [affine_map<(p, k) -> (p, k)>,
                     affine_map<(p, k) -> (p, k)>],
    iterator_types = ["parallel", "parallel"],
    padc.loops = ["p0", "k"]
  } ins(%sums : tensor<256x64xf32>) outs(%empty : tensor<256x64xf32>) {
  ^bb0(%a: f32, %o: f32):
    linalg.yield %a : f32
  } -> tensor<256x64xf32>
  return %y : tensor<256x64xf32>
}

// -----

// A kernel that works in place has no rings and no sides.
// CHECK-LABEL: func.func @in_place()
// CHECK:         %[[X:.+]] = hal.interface.binding.subspan {{.*}} binding(0)
// CHECK:         %[[Y:.+]] = hal.interface.binding.subspan {{.*}} binding(1)
// CHECK-NOT:     {{binding\(2\)|nvvm.mbarrier|nvvm.setmaxregister}}
// CHECK:         load %[[X]]
// CHECK:         store %{{.+}}, %[[Y]]
func.func @in_place(%x: tensor<1000xf32>)
    -> tensor<1003xf32> attributes {
  padc.kernel = "pad",
  padc.tiling = {tile = {g = 256}, lanes = "g", in_place = ["image", "output"], accumulator = "registers"}
} {
  %padded = "dma.pad"(%x) {low = array<i64: 1>, high = array<i64: 2>, mode = "circular"}
      : (tensor<1000xf32>) -> tensor<1003xf32>
  %taps = tensor.empty() : tensor<f32>
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<1003xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<1003xf32>) -> tensor<1003xf32>
  %elements = linalg.generic {
    indexing_maps = [affine_map<(g) -> (g)>,
                     affine_map<(g) -> ()>,
                     affine_map<(g) -> (g)>],
    iterator_types = ["parallel"],
    padc.loops = ["g"]
  } ins(%padded, %taps : tensor<1003xf32>, tensor<f32>) outs(%start : tensor<1003xf32>) {
  ^bb0(%a: f32, %b: f32, %o: f32):
    linalg.yield %a : f32
  } -> tensor<1003xf32>
  %y = linalg.generic {
    indexing_maps = [affine_map<(g) -> (g)>,
                     affine_map<(g) -> (g)>],
    iterator_types = ["parallel"],
    padc.loops = ["g"]
  } ins(%elements : tensor<1003xf32>) outs(%empty : tensor<1003xf32>) {
  ^bb0(%a: f32, %o: f32):
    linalg.yield %a : f32
  } -> tensor<1003xf32>
  return %y : tensor<1003xf32>
}

// -----

// expected-error @+1 {{is not tiled for cuda: run --choose-tiles=target=cuda}}
func.func @tiled_for_the_cpu(%x: tensor<8x6xf32>, %w: tensor<6xf32>)
    -> tensor<8xf32> attributes {
  padc.kernel = "matmul",
  padc.tiling = {tile = {p0 = 4}, lanes = "p0"}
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
