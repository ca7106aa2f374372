// RUN: padc-opt --split-long-sums %s | FileCheck %s

// A prime number of terms is filled up with zeros to equal parts.
// CHECK-LABEL: func.func @prime
// CHECK:       %[[PADDED:.+]] = tensor.pad %{{.+}} low[0] high[2]
// CHECK:       %[[PARTS:.+]] = tensor.expand_shape %[[PADDED]] {{.*}} into tensor<489x2045xf32>
// CHECK:       %[[PARTIAL:.+]] = linalg.generic {{.*}} ins(%[[PARTS]] : {{.*}} outs(%{{.+}} : tensor<489xf32>)
// CHECK:       %[[TOTAL:.+]] = linalg.generic {{.*}} ins(%[[PARTIAL]] : {{.*}} outs(%{{.+}} : tensor<f32>)
// CHECK:       linalg.generic {{.*}} ins(%[[TOTAL]], %arg1 :
func.func @prime(%x: tensor<1000003xf32>, %start: tensor<f32>) -> tensor<f32> {
  %y = linalg.reduce { arith.addf } ins(%x : tensor<1000003xf32>) outs(%start : tensor<f32>) dimensions = [0]
  return %y : tensor<f32>
}

// Short axes that are long together are added up one after the other, and narrow floats in f32.
// CHECK-LABEL: func.func @two_axes
// CHECK:       arith.extf
// CHECK:       linalg.generic {{.*}} outs(%{{.+}} : tensor<100x3xf32>)
// CHECK:       linalg.generic {{.*}} outs(%{{.+}} : tensor<3xf32>)
// CHECK:       arith.truncf
func.func @two_axes(%x: tensor<100x3x100xf16>, %start: tensor<3xf16>) -> tensor<3xf16> {
  %y = linalg.reduce { arith.addf } ins(%x : tensor<100x3x100xf16>) outs(%start : tensor<3xf16>) dimensions = [0, 2]
  return %y : tensor<3xf16>
}

// CHECK-LABEL: func.func @dynamic
// CHECK:       tensor.expand_shape {{.*}} into tensor<?x?xf32>
func.func @dynamic(%x: tensor<?xf32>, %start: tensor<f32>) -> tensor<f32> {
  %y = linalg.reduce { arith.addf } ins(%x : tensor<?xf32>) outs(%start : tensor<f32>) dimensions = [0]
  return %y : tensor<f32>
}

// A short sum stays, and so does a maximum, which does not round.
// CHECK-LABEL: func.func @untouched
// CHECK-NEXT:  linalg.reduce
// CHECK-NEXT:  linalg.reduce
// CHECK-NEXT:  return
func.func @untouched(%x: tensor<2048xf32>, %z: tensor<9000xf32>, %start: tensor<f32>) -> tensor<f32> {
  %y = linalg.reduce { arith.addf } ins(%x : tensor<2048xf32>) outs(%start : tensor<f32>) dimensions = [0]
  %m = linalg.reduce { arith.maximumf } ins(%z : tensor<9000xf32>) outs(%y : tensor<f32>) dimensions = [0]
  return %m : tensor<f32>
}
