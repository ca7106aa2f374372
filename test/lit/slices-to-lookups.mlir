// RUN: padc-opt --slices-to-lookups %s | FileCheck %s
// RUN: padc-opt --slices-to-lookups --form-map-kernels="min-elements=1 lookups" %s \
// RUN:   | FileCheck %s --check-prefix=KERNEL

// CHECK-LABEL: func.func @every_other_column(
// CHECK-SAME:    %[[X:.+]]: tensor<4x8xf32>)
// CHECK:         linalg.generic {{.*}} ins(%{{.+}} : tensor<4xi64>)
// CHECK:           %[[COLUMN:.+]] = arith.index_cast
// CHECK:           %[[ROW:.+]] = linalg.index 0
// CHECK:           tensor.extract %[[X]][%[[ROW]], %[[COLUMN]]]
// CHECK-NOT:     tensor.extract_slice
// KERNEL-LABEL: func.func @padc_map_0(
// KERNEL:         "kernel.lookup"
func.func @every_other_column(%x: tensor<4x8xf32>) -> tensor<4x4xf32> {
  %y = tensor.extract_slice %x[0, 1] [4, 4] [1, 2] : tensor<4x8xf32> to tensor<4x4xf32>
  return %y : tensor<4x4xf32>
}

// CHECK-LABEL: func.func @no_stride(
// CHECK-NEXT:    tensor.extract_slice
func.func @no_stride(%x: tensor<4x8xf32>) -> tensor<4x4xf32> {
  %y = tensor.extract_slice %x[0, 1] [4, 4] [1, 1] : tensor<4x8xf32> to tensor<4x4xf32>
  return %y : tensor<4x4xf32>
}
