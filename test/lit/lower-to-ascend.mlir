// RUN: padc-opt --form-kernels --legalize-for-ascend --choose-tiles=target=ascend --tile-for-l1 \
// RUN:   --promote-pads-to-l1 --bufferize --assign-ring-slots --plan-l1 --lower-to-ascend \
// RUN:   --allow-unregistered-dialect --split-input-file %s | FileCheck %s

// Each core takes every 48th tile. The tile is filled, the source's part of it is copied in, and
// the same buffer is copied out.
// CHECK-LABEL: func.func @padc_pad_0(
// CHECK-SAME:    %[[X:.+]]: memref<2097152xf32, #hivm.address_space<gm>>, %[[Y:.+]]: memref<
// CHECK-SAME:    hacc.block_dim = 48 : i64, hacc.entry
// CHECK:         %[[CORE:.+]] = "hivm.hir.get_block_idx"
// CHECK:         %[[FIRST:.+]] = arith.index_cast %[[CORE]]
// CHECK:         scf.for %{{.+}} = %[[FIRST]] to %{{.+}} step %c48
// CHECK:           %[[TILE:.+]] = memref.alloc() : memref<{{.+}}x520xf32, #hivm.address_space<ub>>
// CHECK:           "annotation.mark"(%[[TILE]]) {hivm.multi_buffer = 2 : i32}
// CHECK:           "hivm.hir.vbrc"(%[[FILL:.+]], %[[TILE]])
// CHECK:           %[[INSIDE:.+]] = memref.subview %[[TILE]][0, 3]
// CHECK:           %[[SOURCE:.+]] = memref.reinterpret_cast %[[X]]
// CHECK:           "hivm.hir.load"(%[[SOURCE]], %[[INSIDE]], %[[FILL]])
// CHECK:           %[[ROWS:.+]] = memref.subview %[[TILE]][0, 0]
// CHECK:           %[[TARGET:.+]] = memref.reinterpret_cast %[[Y]]
// CHECK:           "hivm.hir.store"(%[[ROWS]], %[[TARGET]])
func.func @constant(%x: tensor<4096x512xf32>) -> tensor<4096x516xf32> {
  %value = arith.constant 1.5 : f32
  %y = tensor.pad %x low[0, 3] high[0, 1] {
  ^bb0(%i: index, %j: index):
    tensor.yield %value : f32
  } : tensor<4096x512xf32> to tensor<4096x516xf32>
  return %y : tensor<4096x516xf32>
}

// -----

// One run for the inside and three for the borders. Each is added in f32, and rounded at the end.
// CHECK-LABEL: func.func @padc_unpad_0(
// CHECK:         "hivm.hir.vbrc"(%{{.+}}, %[[SUM:[a-z0-9_]+]]) {{.*}} (f32, memref<
// CHECK:         scf.for %{{.+}} = %c0 to %c4
// CHECK:           "hivm.hir.load"
// CHECK:           %[[PART:.+]] = memref.subview %[[SUM]]
// CHECK:           "hivm.hir.vcast"(%{{.+}}, %[[TERM:[a-z0-9_]+]])
// CHECK:           "hivm.hir.vadd"(%[[PART]], %[[TERM]], %[[PART]])
// CHECK:         "hivm.hir.vcast"(%[[SUM]], %[[TILE:[a-z0-9_]+]])
// CHECK:         "hivm.hir.store"(%[[TILE]],
func.func @backward(%x: tensor<67xbf16>) -> tensor<64xbf16> {
  %y = "dma.unpad"(%x) {low = array<i64: 1>, high = array<i64: 2>, mode = "replicate"}
      : (tensor<67xbf16>) -> tensor<64xbf16>
  return %y : tensor<64xbf16>
}
