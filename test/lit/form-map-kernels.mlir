// RUN: padc-opt --form-map-kernels=min-elements=1024 --split-input-file %s | FileCheck %s
// RUN: padc-opt --form-map-kernels="min-elements=1024 transposing-maps=false" --split-input-file %s \
// RUN:   | FileCheck %s --check-prefix=IN-ORDER

// The elementwise ops and data movement that lead up to a large result become a dispatch.

// Elementwise ops and the transposes around them are one kernel, over as few loops as can be.

// CHECK-LABEL: func.func @padc_map_0(
// CHECK-SAME:    tensor<32x64xf32>, %{{.+}}: tensor<32x64xf32>) -> tensor<64x32xf32>
// CHECK:         %[[SUM:.+]] = arith.addf
// CHECK-NEXT:    math.tanh %[[SUM]]
// CHECK-LABEL: func.func @chain(
// CHECK-SAME:    %[[A:.+]]: tensor<32x64xf32>, %[[B:.+]]: tensor<32x64xf32>)
// CHECK-NEXT:    %[[Y:.+]] = flow.dispatch @padc_map_0::@padc_map_0(%[[A]], %[[B]])
// CHECK-NEXT:    return %[[Y]]
// IN-ORDER-LABEL: func.func @chain(
// IN-ORDER-NOT:     flow.dispatch
// IN-ORDER:         return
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

// Left to IREE: small tensors, dynamic sizes, and a reshape alone.

// CHECK-NOT:   flow.executable
// CHECK-LABEL: func.func @declined(
// CHECK-NOT:     flow.dispatch
// CHECK:         return
func.func @declined(%small: tensor<8xf32>, %dynamic: tensor<?xf32>, %x: tensor<32x64xf32>)
    -> (tensor<8xf32>, tensor<?xf32>, tensor<2048xf32>) {
  %a = linalg.map { math.tanh } ins(%small : tensor<8xf32>) outs(%small : tensor<8xf32>)
  %b = linalg.map { math.tanh } ins(%dynamic : tensor<?xf32>) outs(%dynamic : tensor<?xf32>)
  %c = tensor.collapse_shape %x [[0, 1]] : tensor<32x64xf32> into tensor<2048xf32>
  return %a, %b, %c : tensor<8xf32>, tensor<?xf32>, tensor<2048xf32>
}
