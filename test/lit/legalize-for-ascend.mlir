// RUN: padc-opt --form-kernels --form-elementwise-kernels --legalize-for-ascend \
// RUN:   --split-input-file --verify-diagnostics %s | FileCheck %s

// The vector unit computes in f32, and its reciprocal square root is only an estimate.
// CHECK-LABEL: flow.executable private @padc_map_0
// CHECK:         %[[WIDE:.+]] = arith.extf %{{.+}} : bf16 to f32
// CHECK:         %[[ROOT:.+]] = math.sqrt %[[WIDE]]
// CHECK:         %[[INVERSE:.+]] = arith.divf %{{.+}}, %[[ROOT]]
// CHECK:         %[[NARROW:.+]] = arith.truncf %[[INVERSE]] : f32 to bf16
// CHECK:         linalg.yield %[[NARROW]]
func.func @expands(%x: tensor<64xbf16>) -> tensor<64xbf16> {
  %empty = tensor.empty() : tensor<64xbf16>
  %y = linalg.map { math.rsqrt } ins(%x : tensor<64xbf16>) outs(%empty : tensor<64xbf16>)
  return %y : tensor<64xbf16>
}

// -----

// CHECK-NOT:   flow.executable
// CHECK-LABEL: func.func @f64(
// CHECK-NOT:     flow.dispatch
// CHECK:         "dma.pad"(%arg0)
// CHECK-NOT:     flow.dispatch
// CHECK:         return
func.func @f64(%x: tensor<4xf64>) -> tensor<7xf64> {
  // expected-remark @below {{ascend has no kernel for elements of f64}}
  %y = "dma.pad"(%x) {low = array<i64: 1>, high = array<i64: 2>, mode = "reflect"}
      : (tensor<4xf64>) -> tensor<7xf64>
  return %y : tensor<7xf64>
}

// -----

// CHECK-NOT:   flow.executable
// CHECK-LABEL: func.func @backward_of_integers(
// CHECK:         "dma.unpad"(%arg0)
func.func @backward_of_integers(%x: tensor<7xi32>) -> tensor<4xi32> {
  // expected-remark @below {{no kernel for the backward of a pad on i32}}
  %y = "dma.unpad"(%x) {low = array<i64: 1>, high = array<i64: 2>, mode = "reflect"}
      : (tensor<7xi32>) -> tensor<4xi32>
  return %y : tensor<4xi32>
}

// -----

// CHECK-NOT:   flow.executable
// CHECK-LABEL: func.func @interior(
// CHECK:         "dma.pad"(%arg0, %{{.+}}) {{.*}}interior = array<i64: 1>
func.func @interior(%x: tensor<4xf32>) -> tensor<7xf32> {
  %zero = arith.constant 0.0 : f32
  // expected-remark @below {{no kernel for padding between elements}}
  %y = "dma.pad"(%x, %zero)
      {low = array<i64: 0>, high = array<i64: 0>, interior = array<i64: 1>, mode = "constant"}
      : (tensor<4xf32>, f32) -> tensor<7xf32>
  return %y : tensor<7xf32>
}
