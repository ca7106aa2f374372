// RUN: padc-opt --select-for-snitch --form-elementwise-kernels --split-input-file %s | FileCheck %s

// A run of elementwise ops is one kernel, however its first op's operands are broadcast.
// CHECK:       flow.executable private @padc_map_0
// CHECK:         %[[SUM:.+]] = arith.addf
// CHECK:         math.tanh %[[SUM]]
// CHECK:       func.func @fused(
// CHECK-NOT:     linalg.
// CHECK:         flow.dispatch @padc_map_0::@padc_map_0(%arg1, %arg0)
// CHECK-NOT:     linalg.
// CHECK:         return
func.func @fused(%row: tensor<8xf64>, %x: tensor<4x8xf64>) -> tensor<4x8xf64> {
  %empty = tensor.empty() : tensor<4x8xf64>
  %sum = linalg.generic {
    indexing_maps = [affine_map<(i, j) -> (j)>, affine_map<(i, j) -> (i, j)>,
                     affine_map<(i, j) -> (i, j)>],
    iterator_types = ["parallel", "parallel"]
  } ins(%row, %x : tensor<8xf64>, tensor<4x8xf64>) outs(%empty : tensor<4x8xf64>) {
  ^bb0(%a: f64, %b: f64, %o: f64):
    %s = arith.addf %a, %b : f64
    linalg.yield %s : f64
  } -> tensor<4x8xf64>
  %y = linalg.map { math.tanh } ins(%sum : tensor<4x8xf64>) outs(%empty : tensor<4x8xf64>)
  return %y : tensor<4x8xf64>
}

// -----

// The cluster has no sine, so the kernel ends before it.
// CHECK:       func.func @unknown_function(
// CHECK:         %[[POWER:.+]] = flow.dispatch @padc_map_0
// CHECK:         linalg.map { math.sin } ins(%[[POWER]] {{.*}}padc.host
func.func @unknown_function(%x: tensor<8xf32>) -> tensor<8xf32> {
  %empty = tensor.empty() : tensor<8xf32>
  %power = linalg.map { math.exp } ins(%x : tensor<8xf32>) outs(%empty : tensor<8xf32>)
  %y = linalg.map { math.sin } ins(%power : tensor<8xf32>) outs(%empty : tensor<8xf32>)
  return %y : tensor<8xf32>
}

// -----

// CHECK-LABEL: func.func @left_alone(
// CHECK-NEXT:    linalg.map { arith.addf } {{.*}}f16{{.*}}padc.host
// CHECK-NEXT:    linalg.map { arith.divsi } {{.*}}padc.host
// CHECK-NEXT:    linalg.map { math.exp } {{.*}}tensor<?xf32>){{$}}
// CHECK-NEXT:    linalg.transpose
func.func @left_alone(%h: tensor<8xf16>, %n: tensor<8xi64>, %d: tensor<?xf32>, %m: tensor<3x3xf32>)
    -> (tensor<8xf16>, tensor<8xi64>, tensor<?xf32>, tensor<3x3xf32>) {
  %narrow = linalg.map { arith.addf } ins(%h, %h : tensor<8xf16>, tensor<8xf16>) outs(%h : tensor<8xf16>)
  %wide = linalg.map { arith.divsi } ins(%n, %n : tensor<8xi64>, tensor<8xi64>) outs(%n : tensor<8xi64>)
  %dynamic = linalg.map { math.exp } ins(%d : tensor<?xf32>) outs(%d : tensor<?xf32>)
  %view = linalg.transpose ins(%m : tensor<3x3xf32>) outs(%m : tensor<3x3xf32>) permutation = [1, 0]
  return %narrow, %wide, %dynamic, %view : tensor<8xf16>, tensor<8xi64>, tensor<?xf32>, tensor<3x3xf32>
}
