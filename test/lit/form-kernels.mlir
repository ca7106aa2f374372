// RUN: padc-opt --conv-to-implicit-gemm --form-kernels=min-elements=1024 --split-input-file %s | FileCheck %s
// RUN: padc-opt --conv-to-implicit-gemm --form-kernels="stream-cells=1024 threads=4096" --split-input-file %s | FileCheck %s

// The fusion passes in a row. Each has a file of its own.

// A result that feeds further ops is stored with its channels last.
// CHECK-LABEL: func.func @padc_conv_0(
// CHECK-SAME:    -> tensor<4x8xf32>
// CHECK-LABEL: func.func @padc_pad_0(
// CHECK-SAME:    %[[X:.+]]: tensor<4x8xf32>)
// CHECK:         "dma.pad"(%[[X]]) {high = array<i64: 2, 0>, low = array<i64: 1, 0>, mode = "reflect"}
// CHECK-LABEL: func.func @channels_last_inside(
// CHECK-NOT:     linalg
// CHECK:         flow.dispatch @padc_conv_0
// CHECK-NOT:     linalg
// CHECK:         flow.dispatch @padc_pad_0{{.*}} -> tensor<8x7xf32>
// CHECK-NOT:     linalg
func.func @channels_last_inside(%x: tensor<1x3x6xf32>, %w: tensor<8x3x3xf32>) -> tensor<1x8x7xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<1x8x4xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<1x8x4xf32>) -> tensor<1x8x4xf32>
  %acc = linalg.conv_1d_ncw_fcw ins(%x, %w : tensor<1x3x6xf32>, tensor<8x3x3xf32>)
      outs(%start : tensor<1x8x4xf32>) -> tensor<1x8x4xf32>
  %y = "dma.pad"(%acc) {low = array<i64: 0, 0, 1>, high = array<i64: 0, 0, 2>, mode = "reflect"}
      : (tensor<1x8x4xf32>) -> tensor<1x8x7xf32>
  return %y : tensor<1x8x7xf32>
}

// -----

// A pad's shape is found from that of its source.
// CHECK-LABEL: func.func @padc_unpad_0(
// CHECK-SAME:    %[[X:.+]]: tensor<9xf16>) -> tensor<7xf16>
// CHECK:         "dma.unpad"(%[[X]]) {high = array<i64: -1>, low = array<i64: 3>, mode = "replicate"}
// CHECK-LABEL: func.func @backward_of_a_pad(
// CHECK-NEXT:    %[[Y:.+]] = flow.dispatch @padc_unpad_0
// CHECK-NEXT:    tensor.cast %[[Y]]
func.func @backward_of_a_pad(%x: tensor<9xf16>) -> tensor<?xf16> {
  %any = tensor.cast %x : tensor<9xf16> to tensor<?xf16>
  %y = "dma.unpad"(%any) {low = array<i64: 3>, high = array<i64: -1>, mode = "replicate"}
      : (tensor<?xf16>) -> tensor<?xf16>
  return %y : tensor<?xf16>
}

// -----

// The earlier spelling of the options means the same.
// CHECK-LABEL: func.func @large_map(
// CHECK-NEXT:    %[[Y:.+]] = flow.dispatch @padc_map_0
// CHECK-NEXT:    return %[[Y]]
func.func @large_map(%x: tensor<1024xf32>) -> tensor<1024xf32> {
  %empty = tensor.empty() : tensor<1024xf32>
  %y = linalg.map { math.tanh } ins(%x : tensor<1024xf32>) outs(%empty : tensor<1024xf32>)
  return %y : tensor<1024xf32>
}
