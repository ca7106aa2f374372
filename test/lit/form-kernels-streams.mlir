// RUN: padc-opt --split-input-file --form-kernels="stream-cells=1024 threads=4096" %s | FileCheck %s

// Elementwise ops and the transposes around them are one kernel, over as few loops as can be.

// CHECK-LABEL: func.func @padc_map_0(
// CHECK-SAME:    tensor<32x64xf32>, %{{.+}}: tensor<32x64xf32>) -> tensor<64x32xf32>
// CHECK:         %[[SUM:.+]] = arith.addf
// CHECK-NEXT:    math.tanh %[[SUM]]
// CHECK-LABEL: func.func @chain(
// CHECK-SAME:    %[[A:.+]]: tensor<32x64xf32>, %[[B:.+]]: tensor<32x64xf32>)
// CHECK-NEXT:    %[[Y:.+]] = flow.dispatch @padc_map_0::@padc_map_0(%[[A]], %[[B]])
// CHECK-NEXT:    return %[[Y]]
func.func @chain(%a: tensor<32x64xf32>, %b: tensor<32x64xf32>) -> tensor<64x32xf32> {
  %wide = tensor.empty() : tensor<32x64xf32>
  %tall = tensor.empty() : tensor<64x32xf32>
  %sum = linalg.map { arith.addf } ins(%a, %b : tensor<32x64xf32>, tensor<32x64xf32>) outs(%wide : tensor<32x64xf32>)
  %t = linalg.transpose ins(%sum : tensor<32x64xf32>) outs(%tall : tensor<64x32xf32>) permutation = [1, 0]
  %y = linalg.map { math.tanh } ins(%t : tensor<64x32xf32>) outs(%tall : tensor<64x32xf32>)
  return %y : tensor<64x32xf32>
}

// -----

// The pieces of a concatenation are padded with zeros, and their bits joined.

// CHECK-LABEL: func.func @padc_map_0(
// CHECK-SAME:    %[[LARGE:.+]]: tensor<64x24xf16>, %[[SMALL:.+]]: tensor<64x8xf16>)
// CHECK:         tensor.pad %[[LARGE]] low[0, 8] high[0, 0]
// CHECK:         tensor.pad %[[SMALL]] low[0, 0] high[0, 24]
// CHECK:         arith.ori
// CHECK-LABEL: func.func @concatenation(
// CHECK-NEXT:    %[[Y:.+]] = flow.dispatch @padc_map_0
// CHECK-NEXT:    return %[[Y]]
func.func @concatenation(%a: tensor<64x8xf16>, %b: tensor<64x24xf16>) -> tensor<64x32xf16> {
  %y = tensor.concat dim(1) %a, %b : (tensor<64x8xf16>, tensor<64x24xf16>) -> tensor<64x32xf16>
  return %y : tensor<64x32xf16>
}

// -----

// A long reduction with few results runs in stages, with sums in f32. The first takes in the op
// before it, whose second operand stands where a filter would.

// CHECK-LABEL: func.func @padc_reduce_0(
// CHECK-SAME:    tensor<32x32x8xf16>, %{{.+}}: tensor<8xf16>) -> tensor<32x8xf32>
// CHECK:         %[[TERM:.+]] = arith.subf
// CHECK-NEXT:    %[[WIDE:.+]] = arith.extf %[[TERM]]
// CHECK-NEXT:    arith.addf %{{.+}}, %[[WIDE]]
// CHECK-LABEL: func.func @stages(
// CHECK:         %[[PARTS:.+]] = flow.dispatch @padc_reduce_0
// CHECK:         %[[Y:.+]] = flow.dispatch @padc_reduce_1::@padc_reduce_1(%[[PARTS]]) : (tensor<32x8xf32>) -> tensor<8xf16>
// CHECK-NEXT:    return %[[Y]]
func.func @stages(%x: tensor<1024x8xf16>, %centre: tensor<8xf16>) -> tensor<8xf16> {
  %zero = arith.constant 0.0 : f16
  %all = tensor.empty() : tensor<1024x8xf16>
  %row = tensor.empty() : tensor<8xf16>
  %rows = linalg.broadcast ins(%centre : tensor<8xf16>) outs(%all : tensor<1024x8xf16>) dimensions = [0]
  %terms = linalg.map { arith.subf } ins(%x, %rows : tensor<1024x8xf16>, tensor<1024x8xf16>) outs(%all : tensor<1024x8xf16>)
  %zeros = linalg.fill ins(%zero : f16) outs(%row : tensor<8xf16>) -> tensor<8xf16>
  %y = linalg.reduce { arith.addf } ins(%terms : tensor<1024x8xf16>) outs(%zeros : tensor<8xf16>) dimensions = [0]
  return %y : tensor<8xf16>
}

// -----

// Left to IREE: small tensors, dynamic sizes, a reshape alone, and an axis that no stage divides.

// CHECK-NOT:   flow.executable
// CHECK-LABEL: func.func @declined(
// CHECK-NOT:     flow.dispatch
// CHECK:         return
func.func @declined(%small: tensor<8xf32>, %dynamic: tensor<?xf32>, %x: tensor<32x64xf32>, %prime: tensor<4099xf32>)
    -> (tensor<8xf32>, tensor<?xf32>, tensor<2048xf32>, tensor<f32>) {
  %a = linalg.map { math.tanh } ins(%small : tensor<8xf32>) outs(%small : tensor<8xf32>)
  %b = linalg.map { math.tanh } ins(%dynamic : tensor<?xf32>) outs(%dynamic : tensor<?xf32>)
  %c = tensor.collapse_shape %x [[0, 1]] : tensor<32x64xf32> into tensor<2048xf32>
  %zero = arith.constant 0.0 : f32
  %one = tensor.empty() : tensor<f32>
  %start = linalg.fill ins(%zero : f32) outs(%one : tensor<f32>) -> tensor<f32>
  %d = linalg.reduce { arith.addf } ins(%prime : tensor<4099xf32>) outs(%start : tensor<f32>) dimensions = [0]
  return %a, %b, %c, %d : tensor<8xf32>, tensor<?xf32>, tensor<2048xf32>, tensor<f32>
}
