// RUN: padc-opt --refine-pads --split-input-file --verify-diagnostics %s | FileCheck %s

// A `dma` pad whose source and amounts turn out to be static gets a static result.

// CHECK-LABEL: func.func @static_source(
// CHECK-SAME:    %[[X:.+]]: tensor<9xf16>)
// CHECK-NEXT:    %[[Y:.+]] = "dma.unpad"(%[[X]]) {{.*}} -> tensor<7xf16>
// CHECK-NEXT:    tensor.cast %[[Y]]
func.func @static_source(%x: tensor<9xf16>) -> tensor<?xf16> {
  %any = tensor.cast %x : tensor<9xf16> to tensor<?xf16>
  %y = "dma.unpad"(%any) {low = array<i64: 3>, high = array<i64: -1>, mode = "replicate"}
      : (tensor<?xf16>) -> tensor<?xf16>
  return %y : tensor<?xf16>
}

// CHECK-LABEL: func.func @dynamic_source(
// CHECK-NEXT:    "dma.pad"({{.*}} -> tensor<?xf32>
func.func @dynamic_source(%x: tensor<?xf32>) -> tensor<?xf32> {
  %y = "dma.pad"(%x) {low = array<i64: 3>, high = array<i64: 0>, mode = "reflect"}
      : (tensor<?xf32>) -> tensor<?xf32>
  return %y : tensor<?xf32>
}

// -----

func.func @reflection_turns_out_too_wide(%x: tensor<3xf32>) -> tensor<?xf32> {
  %any = tensor.cast %x : tensor<3xf32> to tensor<?xf32>
  // expected-error @+1 {{cannot pad axis 0 of 3 elements by 3 in reflect mode}}
  %y = "dma.pad"(%any) {low = array<i64: 3>, high = array<i64: 0>, mode = "reflect"}
      : (tensor<?xf32>) -> tensor<?xf32>
  return %y : tensor<?xf32>
}
