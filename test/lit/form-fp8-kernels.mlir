// RUN: padc-opt --form-fp8-kernels=min-elements=1024 %s | FileCheck %s
// RUN: padc-opt --form-fp8-kernels %s | FileCheck %s --check-prefix=NO-MAPS

// An op on fp8 becomes a dispatch however small it is, with the ops around it.

// CHECK-LABEL: func.func @padc_map_0(
// CHECK:         %[[WIDE:.+]] = arith.extf %{{.+}} : f8E5M2 to f32
// CHECK-NEXT:    math.tanh %[[WIDE]]
// CHECK-LABEL: func.func @cast(
// CHECK-SAME:    %[[X:.+]]: tensor<4xf8E5M2>)
// CHECK-NEXT:    %[[Y:.+]] = flow.dispatch @padc_map_0::@padc_map_0(%[[X]])
// CHECK-NEXT:    return %[[Y]]
// NO-MAPS-NOT: flow.dispatch
func.func @cast(%x: tensor<4xf8E5M2>) -> tensor<4xf32> {
  %empty = tensor.empty() : tensor<4xf32>
  %wide = linalg.copy ins(%x : tensor<4xf8E5M2>) outs(%empty : tensor<4xf32>) -> tensor<4xf32>
  %y = linalg.map { math.tanh } ins(%wide : tensor<4xf32>) outs(%empty : tensor<4xf32>)
  return %y : tensor<4xf32>
}
