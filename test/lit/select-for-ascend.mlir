// RUN: padc-opt --select-for-ascend --verify-diagnostics %s | FileCheck %s

// CHECK-LABEL: @selects(
// CHECK:         linalg.map { math.tanh } {{.*}} : tensor<8x8xbf16>){{ *$}}
// CHECK:         linalg.map { math.floor } {{.*}} {padc.host}
// CHECK:         linalg.matmul {padc.host}
func.func @selects(%x: tensor<8x8xbf16>) -> tensor<8x8xbf16> {
  %empty = tensor.empty() : tensor<8x8xbf16>
  %a = linalg.map { math.tanh } ins(%x : tensor<8x8xbf16>) outs(%empty : tensor<8x8xbf16>)
  // expected-remark @below {{ascend has no kernel for 'math.floor' on bf16}}
  %b = linalg.map { math.floor } ins(%a : tensor<8x8xbf16>) outs(%empty : tensor<8x8xbf16>)
  // expected-remark @below {{no kernel for a convolution, a product or a reduction}}
  %c = linalg.matmul ins(%a, %b : tensor<8x8xbf16>, tensor<8x8xbf16>)
                     outs(%x : tensor<8x8xbf16>) -> tensor<8x8xbf16>
  return %c : tensor<8x8xbf16>
}
