// RUN: padc-opt --choose-tiles=target=cuda --tile-for-l1 --bufferize --expand-attention %s | FileCheck %s

// The queries are copied once for a tile, and the keys and values once for each block of keys.

// CHECK-LABEL: func.func @attention(
// CHECK-SAME:    memref<65536xf16>
// CHECK:         scf.for
// CHECK:           "dma.start_transfer"
// CHECK:           scf.for
// CHECK:             "dma.start_transfer"
// CHECK:             padc.part = "product"
// CHECK:             "kernel.running_softmax"
// CHECK:             "dma.start_transfer"
// CHECK:             padc.part = "product"
// CHECK:           padc.part = "epilogue"
!flat = tensor<65536xf16>
func.func @attention(%query: !flat, %key: !flat, %value: !flat) -> !flat
    attributes {padc.kernel = "attention"} {
  %y = "kernel.attention"(%query, %key, %value) ({
  ^bb0(%score: f32):
    %scale = arith.constant 0.125 : f32
    %scaled = arith.mulf %score, %scale : f32
    "kernel.yield"(%scaled) : (f32) -> ()
  }, {}) {
    extents = array<i64: 2, 512, 512, 64, 64>,
    layouts = [array<i64: 32768, 64, 0, 1, 0, 0>, array<i64: 32768, 0, 64, 1, 0, 0>,
               array<i64: 32768, 0, 64, 0, 1, 0>, array<i64: 32768, 64, 0, 0, 1, 0>]
  } : (!flat, !flat, !flat) -> !flat
  return %y : !flat
}
