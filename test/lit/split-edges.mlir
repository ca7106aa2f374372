// RUN: padc-opt --conv-to-implicit-gemm --split-edges %s | FileCheck %s
// RUN: padc-opt --conv-to-implicit-gemm --split-edges="least-elements=65" %s \
// RUN:   | FileCheck %s --check-prefix=SMALL
// RUN: padc-opt --conv-to-implicit-gemm --split-edges="least-terms=7" %s \
// RUN:   | FileCheck %s --check-prefix=SMALL

// Each edge is one element wide, and is added to the second from its end.

// CHECK-LABEL: func.func @reflect(
// CHECK:         %[[LOW:.+]] = linalg.generic {{.*}} outs(%{{.+}} : tensor<1x1x4xf32>)
// CHECK:         %[[FIRST:.+]] = tensor.pad %[[LOW]] low[0, 1, 0] high[0, 14, 0]
// CHECK:         %[[HIGH:.+]] = linalg.generic {{.*}} outs(%{{.+}} : tensor<1x1x4xf32>)
// CHECK:         %[[LAST:.+]] = tensor.pad %[[HIGH]] low[0, 14, 0] high[0, 1, 0]
// CHECK:         %[[MIDDLE:.+]] = linalg.generic {{.*}} outs(%{{.+}} : tensor<1x16x4xf32>)
// CHECK:         %[[SUM:.+]] = linalg.generic {{.*}} ins(%[[MIDDLE]], %[[FIRST]], %[[LAST]] :
// CHECK-NOT:     dma.unpad
// CHECK:         return %[[SUM]]
// SMALL:         dma.unpad
func.func @reflect(%x: tensor<1x16x2xf32>, %w: tensor<3x2x4xf32>) -> tensor<1x16x4xf32> {
  %zero = arith.constant 0.0 : f32
  %padded = tensor.pad %x low[0, 2, 0] high[0, 2, 0] {
  ^bb0(%n: index, %i: index, %c: index):
    tensor.yield %zero : f32
  } : tensor<1x16x2xf32> to tensor<1x20x2xf32>
  %empty = tensor.empty() : tensor<1x18x4xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<1x18x4xf32>) -> tensor<1x18x4xf32>
  %y = linalg.conv_1d_nwc_wcf ins(%padded, %w : tensor<1x20x2xf32>, tensor<3x2x4xf32>)
      outs(%zeros : tensor<1x18x4xf32>) -> tensor<1x18x4xf32>
  %folded = "dma.unpad"(%y) {low = array<i64: 0, 1, 0>, high = array<i64: 0, 1, 0>, mode = "reflect"}
      : (tensor<1x18x4xf32>) -> tensor<1x16x4xf32>
  return %folded : tensor<1x16x4xf32>
}
