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

// A gradient has two first products and no softmax. Its first key's tile is also its value's.

// CHECK-LABEL: func.func @gradient(
// CHECK:           %[[KEYS:.+]] = memref.alloc() {padc.operand = "keys"}
// CHECK:           ins(%{{.+}}, %[[KEYS]] : {{.*}}padc.part = "product"
// CHECK:           padc.operand = "second_keys"
// CHECK:           padc.part = "product"
// CHECK:           padc.part = "score"
// CHECK:           "kernel.clear_tail"
// CHECK-NOT:       "dma.start_transfer"
// CHECK:           ins(%{{.+}}, %[[KEYS]] : {{.*}}padc.part = "product"
func.func @gradient(%query: !flat, %key: !flat, %gradient: !flat, %value: !flat) -> !flat
    attributes {padc.kernel = "attention"} {
  %y = "kernel.attention"(%query, %key, %gradient, %value) ({
  ^bb0(%score: f32, %of_weight: f32):
    %weight = math.exp %score : f32
    %of_score = arith.mulf %weight, %of_weight : f32
    "kernel.yield"(%of_score) : (f32) -> ()
  }, {}) {
    extents = array<i64: 2, 512, 512, 64, 64>, paired, unnormalised,
    layouts = [array<i64: 32768, 64, 0, 1, 0, 0>, array<i64: 32768, 0, 64, 1, 0, 0>,
               array<i64: 32768, 64, 0, 1, 0, 0>, array<i64: 32768, 0, 64, 1, 0, 0>,
               array<i64: 32768, 64, 0, 0, 1, 0>]
  } : (!flat, !flat, !flat, !flat) -> !flat
  return %y : !flat
}
