// RUN: padc-opt --captures-to-inputs %s | FileCheck %s
// RUN: padc-opt --resolve-sizes --form-kernels="min-elements=1 open-sizes lookups open-lookups" %s \
// RUN:   | FileCheck %s --check-prefix=KERNEL

#id = affine_map<(d0) -> (d0)>

// CHECK-LABEL: func.func @from_the_end(
// CHECK:         %[[SIZE:.+]] = arith.index_cast
// CHECK:         %[[HELD:.+]] = linalg.generic
// CHECK:           linalg.yield %[[SIZE]]
// CHECK:         linalg.generic {{.*}} ins(%{{.+}}, %[[HELD]] : tensor<?xi64>, tensor<i64>)
// CHECK-NEXT:    ^bb0(%[[BACK:.+]]: i64, %[[ELEMENT:.+]]: i64, %{{.+}}: f32):
// CHECK-NEXT:      arith.subi %[[ELEMENT]], %[[BACK]]
// KERNEL-LABEL: func.func @padc_map_0(
// KERNEL:         "kernel.lookup"
func.func @from_the_end(%x: tensor<?xf32>, %backs: tensor<?xi64>) -> tensor<?xf32> {
  %c0 = arith.constant 0 : index
  %length = tensor.dim %x, %c0 : tensor<?xf32>
  %count = tensor.dim %backs, %c0 : tensor<?xi64>
  %size = arith.index_cast %length : index to i64
  %empty = tensor.empty(%count) : tensor<?xf32>
  %y = linalg.generic {indexing_maps = [#id, #id], iterator_types = ["parallel"]}
      ins(%backs : tensor<?xi64>) outs(%empty : tensor<?xf32>) {
  ^bb0(%back: i64, %out: f32):
    %place = arith.subi %size, %back : i64
    %at = arith.index_cast %place : i64 to index
    %element = tensor.extract %x[%at] : tensor<?xf32>
    linalg.yield %element : f32
  } -> tensor<?xf32>
  return %y : tensor<?xf32>
}

// CHECK-LABEL: func.func @no_lookup(
// CHECK-NOT:     tensor<i64>
func.func @no_lookup(%empty: tensor<?xi64>, %number: i32) -> tensor<?xi64> {
  %wide = arith.extsi %number : i32 to i64
  %y = linalg.generic {indexing_maps = [#id], iterator_types = ["parallel"]}
      outs(%empty : tensor<?xi64>) {
  ^bb0(%out: i64):
    linalg.yield %wide : i64
  } -> tensor<?xi64>
  return %y : tensor<?xi64>
}
