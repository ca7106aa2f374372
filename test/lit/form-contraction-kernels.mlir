// RUN: padc-opt --conv-to-implicit-gemm --split-input-file --verify-diagnostics --mlir-print-local-scope %s \
// RUN:   --form-contraction-kernels="min-elements=1024 reduction-threads=4096 prologue-inputs=1 second-results" \
// RUN:   | FileCheck %s
// RUN: padc-opt --conv-to-implicit-gemm --split-input-file --verify-diagnostics %s \
// RUN:   --form-contraction-kernels="min-elements=1024 reduction-threads=4096" | FileCheck %s --check-prefix=PLAIN

// A pad, a contraction and the elementwise ops after it become one dispatch.

// The transpose and the broadcast become maps: the kernel reads each argument as it lies.
// CHECK-LABEL: func.func @padc_conv_0(
// CHECK-SAME:    %[[X:.+]]: tensor<2x4x6xf32>, %[[W:.+]]: tensor<3x4x8xf32>, %[[BIAS:.+]]: tensor<8xf32>)
// CHECK-SAME:    attributes {padc.kernel = "conv"}
// CHECK:         %[[PADDED:.+]] = tensor.pad %[[X]] low[0, 0, 1] high[0, 0, 1]
// CHECK:         %[[ACC:.+]] = linalg.generic {{.*}} -> (d0, d4, d1 + d3)>, {{.*}} ins(%[[PADDED]], %[[W]] :
// CHECK:         %[[Y:.+]] = linalg.generic {{.*}} -> (d2)>, {{.*}} ins(%[[ACC]], %[[BIAS]] :
// CHECK:           %[[BIASED:.+]] = arith.addf
// CHECK:           math.tanh %[[BIASED]]
// CHECK:         "kernel.yield"(%[[Y]])
// CHECK:         loops = [#kernel.loop<p0 : pixel, 2>, #kernel.loop<p1 : pixel, 6>, #kernel.loop<k : feature, 8>, #kernel.loop<r0 : tap, 3>, #kernel.loop<c : channel, 4>]
// CHECK-LABEL: func.func @convolution(
// CHECK-SAME:    %[[X:.+]]: tensor<2x4x6xf32>, %[[W:.+]]: tensor<3x4x8xf32>, %[[BIAS:.+]]: tensor<8xf32>)
// CHECK-NOT:     linalg
// CHECK:         %[[Y:.+]] = flow.dispatch @padc_conv_0::@padc_conv_0(%[[X]], %[[W]], %[[BIAS]])
// CHECK-NEXT:    return %[[Y]]
func.func @convolution(%x: tensor<2x4x6xf32>, %w: tensor<3x4x8xf32>, %bias: tensor<8xf32>) -> tensor<2x6x8xf32> {
  %zero = arith.constant 0.0 : f32
  %into = tensor.empty() : tensor<2x6x4xf32>
  %last = linalg.transpose ins(%x : tensor<2x4x6xf32>) outs(%into : tensor<2x6x4xf32>) permutation = [0, 2, 1]
  %padded = tensor.pad %last low[0, 1, 0] high[0, 1, 0] {
  ^bb0(%i: index, %j: index, %k: index):
    tensor.yield %zero : f32
  } : tensor<2x6x4xf32> to tensor<2x8x4xf32>
  %empty = tensor.empty() : tensor<2x6x8xf32>
  %start = linalg.broadcast ins(%bias : tensor<8xf32>) outs(%empty : tensor<2x6x8xf32>) dimensions = [0, 1]
  %acc = linalg.conv_1d_nwc_wcf ins(%padded, %w : tensor<2x8x4xf32>, tensor<3x4x8xf32>)
      outs(%start : tensor<2x6x8xf32>) -> tensor<2x6x8xf32>
  %y = linalg.map { math.tanh } ins(%acc : tensor<2x6x8xf32>) outs(%empty : tensor<2x6x8xf32>)
  return %y : tensor<2x6x8xf32>
}

// -----

// Equal kernels are outlined once. A value that a later kernel uses ends its own.
// CHECK:       flow.executable private @padc_matmul_0
// CHECK:         attributes {padc.constant, padc.kernel = "matmul"}
// CHECK-NOT:   flow.executable private
// CHECK-LABEL: func.func @twice(
// CHECK:         %[[FIRST:.+]] = flow.dispatch @padc_matmul_0::
// CHECK:         %[[SECOND:.+]] = flow.dispatch @padc_matmul_0::@padc_matmul_0(%[[FIRST]],
// CHECK:         return %[[SECOND]]
func.func @twice(%x: tensor<3x2xf32>) -> tensor<3x2xf32> {
  %w = arith.constant dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<3x2xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<3x2xf32>) -> tensor<3x2xf32>
  %first = linalg.matmul ins(%x, %w : tensor<3x2xf32>, tensor<2x2xf32>)
      outs(%start : tensor<3x2xf32>) -> tensor<3x2xf32>
  %second = linalg.matmul ins(%first, %w : tensor<3x2xf32>, tensor<2x2xf32>)
      outs(%start : tensor<3x2xf32>) -> tensor<3x2xf32>
  return %second : tensor<3x2xf32>
}

// -----

// The residual and the activation that the next product reads are two results of one kernel.
// CHECK-LABEL: func.func @padc_matmul_0(
// CHECK:         ^bb0(%[[TOTAL:[a-z_0-9]+]]: f32, %{{[a-z_0-9]+}}: f32, %{{[a-z_0-9]+}}: f32):
// CHECK:           %[[ACTIVE:.+]] = math.tanh %[[TOTAL]]
// CHECK-NEXT:      linalg.yield %[[TOTAL]], %[[ACTIVE]]
// CHECK-LABEL: func.func @residual(
// CHECK:         %[[BOTH:.+]]:2 = flow.dispatch @padc_matmul_0::
// CHECK:         flow.dispatch @padc_matmul_1::@padc_matmul_1(%[[BOTH]]#1, %{{.+}}, %[[BOTH]]#0)
// PLAIN-LABEL: func.func @residual(
// PLAIN:         %[[FIRST:[0-9]+]] = flow.dispatch
// PLAIN:         linalg.map { math.tanh } ins(%[[FIRST]] :
func.func @residual(%x: tensor<3x2xf32>, %w: tensor<2x2xf32>) -> tensor<3x2xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<3x2xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<3x2xf32>) -> tensor<3x2xf32>
  %first = linalg.matmul ins(%x, %w : tensor<3x2xf32>, tensor<2x2xf32>)
      outs(%start : tensor<3x2xf32>) -> tensor<3x2xf32>
  %active = linalg.map { math.tanh } ins(%first : tensor<3x2xf32>) outs(%empty : tensor<3x2xf32>)
  %y = linalg.matmul ins(%active, %w : tensor<3x2xf32>, tensor<2x2xf32>)
      outs(%first : tensor<3x2xf32>) -> tensor<3x2xf32>
  return %y : tensor<3x2xf32>
}

// No second result: one that would be stored in another order, or that nothing needs in memory.
// CHECK-LABEL: func.func @one_result(
// CHECK-NOT:     :2 = flow.dispatch
// CHECK:         math.tanh
// CHECK-NOT:     :2 = flow.dispatch
// CHECK:         math.exp
func.func @one_result(%x: tensor<2x2xf32>) -> (tensor<2x2xf32>, tensor<2x2xf32>, tensor<2x2xf32>, tensor<2xf32>) {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<2x2xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<2x2xf32>) -> tensor<2x2xf32>
  %a = linalg.matmul ins(%x, %x : tensor<2x2xf32>, tensor<2x2xf32>) outs(%start : tensor<2x2xf32>) -> tensor<2x2xf32>
  %turned = linalg.transpose ins(%a : tensor<2x2xf32>) outs(%empty : tensor<2x2xf32>) permutation = [1, 0]
  %b = linalg.map { math.tanh } ins(%turned : tensor<2x2xf32>) outs(%empty : tensor<2x2xf32>)
  %c = linalg.matmul ins(%x, %x : tensor<2x2xf32>, tensor<2x2xf32>) outs(%start : tensor<2x2xf32>) -> tensor<2x2xf32>
  %e = linalg.map { math.exp } ins(%c : tensor<2x2xf32>) outs(%empty : tensor<2x2xf32>)
  %d = tensor.extract_slice %e[0, 0] [1, 2] [1, 1] : tensor<2x2xf32> to tensor<2xf32>
  return %a, %b, %c, %d : tensor<2x2xf32>, tensor<2x2xf32>, tensor<2x2xf32>, tensor<2xf32>
}

// -----

// A cast that widens an operand moves into the body, past a pad of zeros.
// CHECK-LABEL: func.func @padc_conv_0(
// CHECK-SAME:    %[[X:.+]]: tensor<4xf8E4M3FN>, %{{.+}}: tensor<3xf32>)
// CHECK:         %[[ZERO:.+]] = arith.constant 0.000000e+00 : f8E4M3FN
// CHECK:         "dma.pad"(%[[X]], %[[ZERO]]) {{.*}} interior = array<i64: 1>
// CHECK:         ^bb0(%[[ELEMENT:.+]]: f8E4M3FN,
// CHECK-NEXT:      %[[WIDE:.+]] = arith.extf %[[ELEMENT]]
// CHECK-NEXT:      arith.mulf %[[WIDE]],
// CHECK-LABEL: func.func @narrow_transposed_convolution(
// CHECK-NOT:     linalg
func.func @narrow_transposed_convolution(%x: tensor<4xf8E4M3FN>, %w: tensor<3xf32>) -> tensor<9xf32> {
  %into = tensor.empty() : tensor<4xf32>
  %wide = linalg.generic {
    indexing_maps = [affine_map<(p) -> (p)>,
                     affine_map<(p) -> (p)>],
    iterator_types = ["parallel"]
  } ins(%x : tensor<4xf8E4M3FN>) outs(%into : tensor<4xf32>) {
  ^bb0(%a: f8E4M3FN, %o: f32):
    %u = arith.extf %a : f8E4M3FN to f32
    linalg.yield %u : f32
  } -> tensor<4xf32>
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<9xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<9xf32>) -> tensor<9xf32>
  %spread = "dma.pad"(%wide, %zero) {low = array<i64: 2>, high = array<i64: 2>, interior = array<i64: 1>, mode = "constant"}
      : (tensor<4xf32>, f32) -> tensor<11xf32>
  %y = linalg.conv_1d ins(%spread, %w : tensor<11xf32>, tensor<3xf32>) outs(%start : tensor<9xf32>) -> tensor<9xf32>
  return %y : tensor<9xf32>
}

// -----

// A long reduction with few results runs in stages, which accumulate in f32. The first takes in the op
// before it as a prologue. Where the policy allows none, that op is a map kernel.

// CHECK-LABEL: func.func @padc_reduce_0(
// CHECK-SAME:    %[[X:.+]]: tensor<32x32x8xf16>, %[[CENTRE:.+]]: tensor<8xf16>) -> tensor<32x8xf32>
// CHECK:         %[[TERMS:.+]] = linalg.generic {{.*}} ins(%[[X]], %[[CENTRE]] :
// CHECK:           %[[TERM:.+]] = arith.subf
// CHECK-NEXT:      %[[WIDE:.+]] = arith.extf %[[TERM]]
// CHECK-NEXT:      linalg.yield %[[WIDE]]
// CHECK:         linalg.generic {{.*}} ins(%[[TERMS]],
// CHECK-NEXT:    ^bb0
// CHECK-NEXT:      arith.addf
// CHECK-NEXT:      linalg.yield
// PLAIN-LABEL: func.func @stages(
// PLAIN:         flow.dispatch @padc_map_0
// PLAIN:         flow.dispatch @padc_reduce_0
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

// No stage divides an axis whose size is a large prime, so the first takes it in padded windows.
// CHECK-LABEL: func.func @padc_reduce_0(
// CHECK:         tensor.pad
// CHECK-LABEL: func.func @prime(
// CHECK:         flow.dispatch @padc_reduce_0
// CHECK-NOT:     linalg.reduce
func.func @prime(%x: tensor<4099xf32>) -> tensor<f32> {
  %zero = arith.constant 0.0 : f32
  %one = tensor.empty() : tensor<f32>
  %start = linalg.fill ins(%zero : f32) outs(%one : tensor<f32>) -> tensor<f32>
  %y = linalg.reduce { arith.addf } ins(%x : tensor<4099xf32>) outs(%start : tensor<f32>) dimensions = [0]
  return %y : tensor<f32>
}

// -----

// CHECK-LABEL: @dynamic(
// CHECK-NOT:     flow.dispatch
func.func @dynamic(%x: tensor<?x4xf32>, %w: tensor<4x5xf32>, %start: tensor<?x5xf32>) -> tensor<?x5xf32> {
  // expected-remark @+1 {{left to IREE: a kernel needs static sizes, none of them zero}}
  %y = linalg.matmul ins(%x, %w : tensor<?x4xf32>, tensor<4x5xf32>)
      outs(%start : tensor<?x5xf32>) -> tensor<?x5xf32>
  return %y : tensor<?x5xf32>
}

// CHECK-LABEL: @nothing_to_sum(
// CHECK-NOT:     flow.dispatch
func.func @nothing_to_sum(%x: tensor<3x0xf32>, %w: tensor<0x5xf32>, %start: tensor<3x5xf32>) -> tensor<3x5xf32> {
  // expected-remark @+1 {{left to IREE: a kernel needs static sizes, none of them zero}}
  %y = linalg.matmul ins(%x, %w : tensor<3x0xf32>, tensor<0x5xf32>)
      outs(%start : tensor<3x5xf32>) -> tensor<3x5xf32>
  return %y : tensor<3x5xf32>
}

// CHECK-LABEL: @nibbles(
// CHECK-NOT:     flow.dispatch
func.func @nibbles(%x: tensor<3x4xi4>, %w: tensor<4x5xi4>, %start: tensor<3x5xi4>) -> tensor<3x5xi4> {
  // expected-remark @+1 {{left to IREE: kernels do not take this element type}}
  %y = linalg.matmul ins(%x, %w : tensor<3x4xi4>, tensor<4x5xi4>)
      outs(%start : tensor<3x5xi4>) -> tensor<3x5xi4>
  return %y : tensor<3x5xi4>
}

// CHECK-LABEL: @zero_point_at_run_time(
// CHECK-NOT:     flow.dispatch
func.func @zero_point_at_run_time(%x: tensor<4x4xi8>, %shift: i32, %start: tensor<4x4xi32>) -> tensor<4x4xi32> {
  // expected-remark @+1 {{left to IREE: its body or its initial value is not constant}}
  %y = linalg.quantized_matmul ins(%x, %x, %shift, %shift : tensor<4x4xi8>, tensor<4x4xi8>, i32, i32)
      outs(%start : tensor<4x4xi32>) -> tensor<4x4xi32>
  return %y : tensor<4x4xi32>
}

// -----

func.func @unknown_loop(%x: tensor<6xf32>, %w: tensor<3xf32>, %start: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @+1 {{needs 'padc.loops' to give its 2 loops names}}
  %y = linalg.generic {
    indexing_maps = [affine_map<(p, r) -> (p + r)>,
                     affine_map<(p, r) -> (r)>,
                     affine_map<(p, r) -> (p)>],
    iterator_types = ["parallel", "reduction"],
    padc.loops = ["p0", "x"]
  } ins(%x, %w : tensor<6xf32>, tensor<3xf32>) outs(%start : tensor<4xf32>) {
  ^bb0(%a: f32, %b: f32, %o: f32):
    %t = arith.mulf %a, %b : f32
    %u = arith.addf %o, %t : f32
    linalg.yield %u : f32
  } -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

func.func @wrong_roles(%x: tensor<6xf32>, %w: tensor<3xf32>, %start: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @+1 {{is not the contraction that they describe}}
  %y = linalg.generic {
    indexing_maps = [affine_map<(p, r) -> (p + r)>,
                     affine_map<(p, r) -> (r)>,
                     affine_map<(p, r) -> (p)>],
    iterator_types = ["parallel", "reduction"],
    padc.loops = ["p0", "k"]
  } ins(%x, %w : tensor<6xf32>, tensor<3xf32>) outs(%start : tensor<4xf32>) {
  ^bb0(%a: f32, %b: f32, %o: f32):
    %t = arith.mulf %a, %b : f32
    %u = arith.addf %o, %t : f32
    linalg.yield %u : f32
  } -> tensor<4xf32>
  return %y : tensor<4xf32>
}
