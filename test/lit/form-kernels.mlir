// RUN: padc-opt --conv-to-implicit-gemm --form-kernels --split-input-file --verify-diagnostics \
// RUN:   --mlir-print-local-scope %s | FileCheck %s

// A pad, a contraction and the elementwise ops after it become one dispatch.

// The transpose and the broadcast become maps: the kernel reads each argument as it lies.
// CHECK-LABEL: func.func @padc_conv_0(
// CHECK-SAME:    %[[X:.+]]: tensor<2x4x6xf32>, %[[W:.+]]: tensor<3x4x8xf32>, %[[BIAS:.+]]: tensor<8xf32>)
// CHECK-SAME:    attributes {padc.kernel = "conv"}
// CHECK:         %[[PADDED:.+]] = tensor.pad %[[X]] low[0, 0, 1] high[0, 0, 1]
// CHECK:         %[[SUMS:.+]] = linalg.generic {{.*}} -> (d0, d4, d1 + d3)>, {{.*}} ins(%[[PADDED]], %[[W]] :
// CHECK:         %[[Y:.+]] = linalg.generic {{.*}} -> (d2)>, {{.*}} ins(%[[SUMS]], %[[BIAS]] :
// CHECK:           %[[BIASED:.+]] = arith.addf
// CHECK:           math.tanh %[[BIASED]]
// CHECK:         return %[[Y]]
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
  %sums = linalg.conv_1d_nwc_wcf ins(%padded, %w : tensor<2x8x4xf32>, tensor<3x4x8xf32>)
      outs(%start : tensor<2x6x8xf32>) -> tensor<2x6x8xf32>
  %y = linalg.map { math.tanh } ins(%sums : tensor<2x6x8xf32>) outs(%empty : tensor<2x6x8xf32>)
  return %y : tensor<2x6x8xf32>
}

// -----

// Equal kernels are outlined once. Sums that are used elsewhere end their kernel.
// CHECK:       flow.executable private @padc_matmul_0
// CHECK:         attributes {padc.constant, padc.kernel = "matmul"}
// CHECK-NOT:   flow.executable private
// CHECK-LABEL: func.func @twice(
// CHECK:         %[[FIRST:.+]] = flow.dispatch @padc_matmul_0::
// CHECK:         %[[SECOND:.+]] = flow.dispatch @padc_matmul_0::@padc_matmul_0(%[[FIRST]],
// CHECK:         %[[Y:.+]] = linalg.map { math.exp } ins(%[[SECOND]] :
// CHECK:         return %[[SECOND]], %[[Y]]
func.func @twice(%x: tensor<3x2xf32>) -> (tensor<3x2xf32>, tensor<3x2xf32>) {
  %w = arith.constant dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<3x2xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<3x2xf32>) -> tensor<3x2xf32>
  %first = linalg.matmul ins(%x, %w : tensor<3x2xf32>, tensor<2x2xf32>)
      outs(%start : tensor<3x2xf32>) -> tensor<3x2xf32>
  %second = linalg.matmul ins(%first, %w : tensor<3x2xf32>, tensor<2x2xf32>)
      outs(%start : tensor<3x2xf32>) -> tensor<3x2xf32>
  %y = linalg.map { math.exp } ins(%second : tensor<3x2xf32>) outs(%empty : tensor<3x2xf32>)
  return %second, %y : tensor<3x2xf32>, tensor<3x2xf32>
}

// -----

// A result that feeds further ops is stored with its channels last.
// CHECK-LABEL: func.func @padc_conv_0(
// CHECK-SAME:    -> tensor<4x8xf32>
// CHECK-LABEL: func.func @padc_pad_0(
// CHECK-SAME:    %[[X:.+]]: tensor<4x8xf32>)
// CHECK:         "dma.pad"(%[[X]]) {high = array<i64: 2, 0>, low = array<i64: 1, 0>, mode = "reflect"}
// CHECK-LABEL: func.func @channels_last_inside(
// CHECK-NOT:     linalg
// CHECK:         flow.dispatch @padc_conv_0
// CHECK-NOT:     linalg
// CHECK:         flow.dispatch @padc_pad_0{{.*}} -> tensor<8x7xf32>
// CHECK-NOT:     linalg
func.func @channels_last_inside(%x: tensor<1x3x6xf32>, %w: tensor<8x3x3xf32>) -> tensor<1x8x7xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<1x8x4xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<1x8x4xf32>) -> tensor<1x8x4xf32>
  %sums = linalg.conv_1d_ncw_fcw ins(%x, %w : tensor<1x3x6xf32>, tensor<8x3x3xf32>)
      outs(%start : tensor<1x8x4xf32>) -> tensor<1x8x4xf32>
  %y = "dma.pad"(%sums) {low = array<i64: 0, 0, 1>, high = array<i64: 0, 0, 2>, mode = "reflect"}
      : (tensor<1x8x4xf32>) -> tensor<1x8x7xf32>
  return %y : tensor<1x8x7xf32>
}

// -----

// A cast that widens an operand moves into the body, past a pad of zeros.
// CHECK-LABEL: func.func @padc_conv_0(
// CHECK-SAME:    %[[X:.+]]: tensor<4xf8E4M3FN>, %{{.+}}: tensor<3xf32>)
// CHECK:         %[[ZERO:.+]] = arith.constant 0.000000e+00 : f8E4M3FN
// CHECK:         "dma.pad"(%[[X]], %[[ZERO]]) {{.*}} interior = array<i64: 1>
// CHECK:         ^bb0(%[[CELL:.+]]: f8E4M3FN,
// CHECK-NEXT:      %[[WIDE:.+]] = arith.extf %[[CELL]]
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

// Two pads with one fill are one pad, and a fill that is not constant is an argument.
// CHECK-LABEL: func.func @padc_pad_0(
// CHECK-SAME:    %[[X:.+]]: tensor<4xf32>, %[[CELL:.+]]: tensor<f32>)
// CHECK:         %[[FILL:.+]] = tensor.extract %[[CELL]][]
// CHECK:         tensor.pad %[[X]] low[3] high[1]
// CHECK:           tensor.yield %[[FILL]]
// CHECK-LABEL: func.func @pad_of_a_pad(
// CHECK-SAME:    %[[X:.+]]: tensor<4xf32>, %[[FILL:.+]]: f32)
// CHECK-NEXT:    %[[CELL:.+]] = flow.tensor.splat %[[FILL]]
// CHECK-NEXT:    %[[Y:.+]] = flow.dispatch @padc_pad_0::@padc_pad_0(%[[X]], %[[CELL]])
// CHECK-NEXT:    return %[[Y]]
func.func @pad_of_a_pad(%x: tensor<4xf32>, %fill: f32) -> tensor<8xf32> {
  %padded = tensor.pad %x low[1] high[1] {
  ^bb0(%i: index):
    tensor.yield %fill : f32
  } : tensor<4xf32> to tensor<6xf32>
  %y = tensor.pad %padded low[2] high[0] {
  ^bb0(%i: index):
    tensor.yield %fill : f32
  } : tensor<6xf32> to tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

// A pad's shape is found from that of its source.
// CHECK-LABEL: func.func @padc_unpad_0(
// CHECK-SAME:    %[[X:.+]]: tensor<9xf16>) -> tensor<7xf16>
// CHECK:         "dma.unpad"(%[[X]]) {high = array<i64: -1>, low = array<i64: 3>, mode = "replicate"}
// CHECK-LABEL: func.func @backward_of_a_pad(
// CHECK-NEXT:    %[[Y:.+]] = flow.dispatch @padc_unpad_0
// CHECK-NEXT:    tensor.cast %[[Y]]
func.func @backward_of_a_pad(%x: tensor<9xf16>) -> tensor<?xf16> {
  %any = tensor.cast %x : tensor<9xf16> to tensor<?xf16>
  %y = "dma.unpad"(%any) {low = array<i64: 3>, high = array<i64: -1>, mode = "replicate"}
      : (tensor<?xf16>) -> tensor<?xf16>
  return %y : tensor<?xf16>
}

// -----

// A fill reads its one cell from everywhere. A bool is a byte in memory.
// CHECK-LABEL: func.func @padc_fill_0(
// CHECK-SAME:    %[[CELL:.+]]: tensor<i8>) -> tensor<12xi8>
// CHECK:         linalg.generic {indexing_maps = [affine_map<(d0) -> ()>, {{.*}} ins(%[[CELL]],
// CHECK-LABEL: func.func @fill(
// CHECK-SAME:    %[[VALUE:.+]]: i1)
// CHECK-NEXT:    %[[BYTE:.+]] = arith.extui %[[VALUE]]
// CHECK-NEXT:    %[[CELL:.+]] = flow.tensor.splat %[[BYTE]]
// CHECK-NEXT:    %[[BYTES:.+]] = flow.dispatch @padc_fill_0::@padc_fill_0(%[[CELL]])
// CHECK-NEXT:    %[[FLAT:.+]] = flow.tensor.bitcast %[[BYTES]]
// CHECK-NEXT:    %[[Y:.+]] = tensor.expand_shape %[[FLAT]]
// CHECK-NEXT:    return %[[Y]]
func.func @fill(%value: i1) -> tensor<3x4xi1> {
  %empty = tensor.empty() : tensor<3x4xi1>
  %y = linalg.fill ins(%value : i1) outs(%empty : tensor<3x4xi1>) -> tensor<3x4xi1>
  return %y : tensor<3x4xi1>
}

// CHECK-LABEL: func.func @fill_as_an_operand(
// CHECK-NOT:     flow.dispatch
func.func @fill_as_an_operand(%x: tensor<4xf32>) -> tensor<4xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<4xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<4xf32>) -> tensor<4xf32>
  %y = linalg.map { arith.subf } ins(%start, %x : tensor<4xf32>, tensor<4xf32>) outs(%empty : tensor<4xf32>)
  return %y : tensor<4xf32>
}

// -----

// Past the end of the tensors, a kernel would divide by zero.
// CHECK-LABEL: func.func @integer_division_is_not_fused(
// CHECK:         %[[PADDED:.+]] = flow.dispatch
// CHECK:         linalg.map { arith.divsi } ins(%[[PADDED]],
func.func @integer_division_is_not_fused(%x: tensor<4xi32>, %by: tensor<5xi32>) -> tensor<5xi32> {
  %padded = "dma.pad"(%x) {low = array<i64: 1>, high = array<i64: 0>, mode = "circular"}
      : (tensor<4xi32>) -> tensor<5xi32>
  %y = linalg.map { arith.divsi } ins(%padded, %by : tensor<5xi32>, tensor<5xi32>) outs(%by : tensor<5xi32>)
  return %y : tensor<5xi32>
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
    padc.loops = ["p0", "q"]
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

// -----

func.func @reflection_turns_out_too_wide(%x: tensor<3xf32>) -> tensor<?xf32> {
  %any = tensor.cast %x : tensor<3xf32> to tensor<?xf32>
  // expected-error @+1 {{cannot pad axis 0 of 3 cells by 3 in reflect mode}}
  %y = "dma.pad"(%any) {low = array<i64: 3>, high = array<i64: 0>, mode = "reflect"}
      : (tensor<?xf32>) -> tensor<?xf32>
  return %y : tensor<?xf32>
}
