// REQUIRES: ascend
// RUN: padc-opt --form-kernels --choose-tiles=target=ascend --tile-for-l1 --promote-pads-to-l1 \
// RUN:   --bufferize --assign-ring-slots --plan-l1 --lower-to-ascend --emulate-hivm %s \
// RUN:   --allow-unregistered-dialect | FileCheck %s

// Each of the 32 cores that have a tile becomes a workgroup.
// CHECK-LABEL: hal.executable.source private @padc_fill_0
// CHECK:         hal.return %c32,
// CHECK:         %[[Y:.+]] = hal.interface.binding.subspan {{.*}} : memref<4096xf32>
// CHECK:         hal.interface.workgroup.id[0]
// CHECK:         %[[PART:.+]] = memref.reinterpret_cast %[[Y]]
// CHECK:         memref.store %{{.+}}, %[[PART]]
// CHECK:       flow.dispatch @padc_fill_0
func.func @fill() -> tensor<4096xf32> {
  %value = arith.constant 1.5 : f32
  %empty = tensor.empty() : tensor<4096xf32>
  %y = linalg.fill ins(%value : f32) outs(%empty : tensor<4096xf32>) -> tensor<4096xf32>
  return %y : tensor<4096xf32>
}
