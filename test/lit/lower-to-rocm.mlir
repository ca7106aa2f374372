// DEFINE: %{steps} = padc-opt --tile-for-l1 --promote-pads-to-l1 --bufferize --assign-ring-slots
// DEFINE: %{lower} = %{steps} --pipeline-copies --plan-l1=alignment=1024 --lower-to-rocm
// RUN: %{lower} %s | FileCheck %s --check-prefix=GFX942
// RUN: sed 's/= "gfx942"/= "gfx950"/' %s | %{lower} | FileCheck %s --check-prefix=GFX950
// RUN: not %{steps} --plan-l1=alignment=1024 --lower-to-rocm %s 2>&1 | FileCheck %s --check-prefix=EARLY
// RUN: not %{steps} --pipeline-copies --plan-l1 --lower-to-rocm %s 2>&1 | FileCheck %s --check-prefix=ALIGN
// RUN: sed 's/{k = 32}/{k = 24}/' %s | not %{lower} 2>&1 | FileCheck %s --check-prefix=BLOCK

// EARLY: error: 'func.func' op has no barrier after its copies: run --pipeline-copies first
// ALIGN: error: 'dma.ring' op must have its slots aligned to 1024 bytes
// BLOCK: error: 'func.func' op needs a block of k that is a multiple of 16, and divides the tile

// Zero padding is an offset that is out of the buffer's bounds. On gfx942, the next tile waits in
// registers while this one is multiplied.
// GFX942-LABEL: func.func @conv()
// GFX942:         %[[OFFSET:[0-9]+]] = arith.select %{{.+}}, %{{.+}}, %c-2147483648_i32
// GFX942:         rocdl.raw.ptr.buffer.load %{{.+}}, %[[OFFSET]],
// GFX942:         scf.for
// GFX942:           llvm.store {{.*}} : vector<4xi32>, !llvm.ptr<3>
// GFX942:           amdgpu.lds_barrier
// GFX942:           rocdl.raw.ptr.buffer.load
// GFX942:           amdgpu.mfma 16x16x16
// GFX942-NOT:     {{dma\.|linalg\.}}

// On gfx950, it goes straight to LDS, and each wave waits for its loads before the barrier.
// GFX950-LABEL: func.func @conv()
// GFX950:         rocdl.raw.ptr.buffer.load.async.lds
// GFX950:         scf.for
// GFX950:           amdgpu.memory_counter_wait load(0)
// GFX950:           amdgpu.lds_barrier
// GFX950:           rocdl.raw.ptr.buffer.load.async.lds
// GFX950-NOT:       amdgpu.memory_counter_wait
// GFX950:           amdgpu.mfma 16x16x32
// GFX950-NOT:     {{dma\.|linalg\.}}
module attributes {padc.cpu = "gfx942"} {
func.func @conv(%x: tensor<256x64xf16>, %w: tensor<64x3x64xf16>)
    -> tensor<256x64xf32> attributes {
  padc.kernel = "conv",
  padc.tiling = {tile = {p0 = 100, k = 64, c = 64}, block = {k = 32}, lanes = "c", product = "mfma",
                 depth = {image = 2, filter = 2}, in_place = ["side", "output"], accumulator = "registers"}
} {
  %fill = arith.constant 0.0 : f16
  %padded = "dma.pad"(%x, %fill) {low = array<i64: 1, 0>, high = array<i64: 1, 0>, mode = "constant"}
      : (tensor<256x64xf16>, f16) -> tensor<258x64xf16>
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<256x64xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<256x64xf32>) -> tensor<256x64xf32>
  %accumulator = linalg.generic {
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
  } ins(%accumulator : tensor<256x64xf32>) outs(%empty : tensor<256x64xf32>) {
  ^bb0(%a: f32, %o: f32):
    linalg.yield %a : f32
  } -> tensor<256x64xf32>
  return %y : tensor<256x64xf32>
}
}
