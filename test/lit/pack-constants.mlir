// RUN: padc-opt --pack-constants --split-input-file --verify-diagnostics %s | FileCheck %s

// A kernel's pack of its filter is done at compile time, once for each constant.

// CHECK-LABEL: func.func @kernel(
// CHECK-SAME:    %[[PACKED:.+]]: tensor<2x1x2x2xi8>)
// CHECK-NOT:     linalg.pack
// CHECK:         return %[[PACKED]]
// CHECK-LABEL: func.func @two_calls(
// CHECK-NEXT:    %[[W:.+]] = arith.constant dense_resource<packed> : tensor<2x1x2x2xi8>
// CHECK-NEXT:    flow.dispatch @kernel::@kernel(%[[W]])
// CHECK-NEXT:    flow.dispatch @kernel::@kernel(%[[W]])
// After its alignment come the columns, the last of which is padding.
// CHECK:       packed: "0x{{........}}0104020503060000"
flow.executable private @kernel {
  flow.executable.export @kernel
  builtin.module {
    func.func @kernel(%w: tensor<2x3xi8>) -> tensor<2x1x2x2xi8> attributes {padc.kernel = "matmul"} {
      %zero = arith.constant 0 : i8
      %empty = tensor.empty() : tensor<2x1x2x2xi8>
      %packed = linalg.pack %w padding_value(%zero : i8) outer_dims_perm = [1, 0]
          inner_dims_pos = [1, 0] inner_tiles = [2, 2] into %empty : tensor<2x3xi8> -> tensor<2x1x2x2xi8>
      return %packed : tensor<2x1x2x2xi8>
    }
  }
}
func.func @two_calls() -> (tensor<2x1x2x2xi8>, tensor<2x1x2x2xi8>) {
  %flat = arith.constant dense<[1, 2, 3, 4, 5, 6]> : tensor<6xi8>
  %w = tensor.expand_shape %flat [[0, 1]] output_shape [2, 3] : tensor<6xi8> into tensor<2x3xi8>
  %0 = flow.dispatch @kernel::@kernel(%w) : (tensor<2x3xi8>) -> tensor<2x1x2x2xi8>
  %1 = flow.dispatch @kernel::@kernel(%w) : (tensor<2x3xi8>) -> tensor<2x1x2x2xi8>
  return %0, %1 : tensor<2x1x2x2xi8>, tensor<2x1x2x2xi8>
}

// -----

flow.executable private @kernel {
  flow.executable.export @kernel
  builtin.module {
    func.func @kernel(%w: tensor<2x3xi8>) -> tensor<2x1x2x2xi8> attributes {padc.kernel = "matmul"} {
      %zero = arith.constant 0 : i8
      %empty = tensor.empty() : tensor<2x1x2x2xi8>
      %packed = linalg.pack %w padding_value(%zero : i8) outer_dims_perm = [1, 0]
          inner_dims_pos = [1, 0] inner_tiles = [2, 2] into %empty : tensor<2x3xi8> -> tensor<2x1x2x2xi8>
      return %packed : tensor<2x1x2x2xi8>
    }
  }
}
// A filter that is not constant is packed by the host.
// CHECK-LABEL: func.func @not_constant(
// CHECK:         tensor.pad %arg0 low[0, 0] high[0, 1]
// CHECK:         %[[PACKED:.+]] = linalg.transpose {{.+}} permutation = [2, 0, 3, 1]
// CHECK:         flow.dispatch @kernel::@kernel(%[[PACKED]])
func.func @not_constant(%w: tensor<2x3xi8>) -> tensor<2x1x2x2xi8> {
  %0 = flow.dispatch @kernel::@kernel(%w) : (tensor<2x3xi8>) -> tensor<2x1x2x2xi8>
  return %0 : tensor<2x1x2x2xi8>
}

// -----

flow.executable private @one_axis {
  flow.executable.export @one_axis
  builtin.module {
    func.func @one_axis(%w: tensor<2x3xi8>) -> tensor<1x3x2xi8> attributes {padc.kernel = "matmul"} {
      %zero = arith.constant 0 : i8
      %empty = tensor.empty() : tensor<1x3x2xi8>
      // expected-error @+1 {{must have a static tile for every axis}}
      %packed = linalg.pack %w inner_dims_pos = [0] inner_tiles = [2] into %empty : tensor<2x3xi8> -> tensor<1x3x2xi8>
      return %packed : tensor<1x3x2xi8>
    }
  }
}
