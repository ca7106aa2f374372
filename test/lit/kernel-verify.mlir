// RUN: padc-opt --symbol-dce --split-input-file --verify-diagnostics %s | padc-opt --split-input-file | FileCheck %s

// An extent may be a symbol, whose value is an operand.
// CHECK-LABEL: @symbolic_extent(
// CHECK-SAME:    %[[X:.+]]: tensor<?x8xf32>, %[[ROWS:.+]]: index)
// CHECK:         "kernel.compute"(%[[ROWS]])
// CHECK:         loops = [#kernel.loop<p0 : pixel, ?>, #kernel.loop<k : feature, 8>]
func.func @symbolic_extent(%x: tensor<?x8xf32>, %rows: index) -> tensor<?x8xf32> {
  %y = "kernel.compute"(%rows) ({
    "kernel.yield"(%x) : (tensor<?x8xf32>) -> ()
  }, {}) {loops = [#kernel.loop<p0 : pixel, ?>, #kernel.loop<k : feature, 8>]} : (index) -> tensor<?x8xf32>
  return %y : tensor<?x8xf32>
}

// -----

func.func @symbol_without_a_value(%x: tensor<?xf32>) -> tensor<?xf32> {
  // expected-error @+1 {{needs 1 operand(s), but has 0}}
  %y = "kernel.compute"() ({
    "kernel.yield"(%x) : (tensor<?xf32>) -> ()
  }, {}) {loops = [#kernel.loop<p0 : pixel, ?>]} : () -> tensor<?xf32>
  return %y : tensor<?xf32>
}

// -----

func.func @wrong_role(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @+1 {{has a loop k, whose role must be feature}}
  %y = "kernel.compute"() ({
    "kernel.yield"(%x) : (tensor<4xf32>) -> ()
  }, {}) {loops = [#kernel.loop<k : tap, 4>]} : () -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

func.func @wrong_result(%x: tensor<4xf32>) -> tensor<4xf16> {
  // expected-error @+1 {{must yield the types of its results}}
  %y = "kernel.compute"() ({
    "kernel.yield"(%x) : (tensor<4xf32>) -> ()
  }, {}) {loops = []} : () -> tensor<4xf16>
  return %y : tensor<4xf16>
}

// -----

func.func @state_without_steps(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = "kernel.compute"() ({
    // expected-error @+1 {{must be in a kernel.compute that has a step loop}}
    %state = "kernel.carried"(%x) {result = 0} : (tensor<4xf32>) -> tensor<4xf32>
    "kernel.yield"(%state) : (tensor<4xf32>) -> ()
  }, {}) {loops = [#kernel.loop<k : feature, 4>]} : () -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

func.func @state_of_no_result(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = "kernel.compute"() ({
    // expected-error @+1 {{must have the type of the result that it names}}
    %state = "kernel.carried"(%x) {result = 1} : (tensor<4xf32>) -> tensor<4xf32>
    "kernel.yield"(%state) : (tensor<4xf32>) -> ()
  }, {}) {loops = [#kernel.loop<t : step, 3>]} : () -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

func.func @initial_value_of_another_shape(%x: tensor<5xf32>) -> tensor<3x4xf32> {
  %y = "kernel.compute"() ({
    // expected-error @+1 {{cannot start a state tensor<3x4xf32> from tensor<5xf32>}}
    %state = "kernel.carried"(%x) {result = 0} : (tensor<5xf32>) -> tensor<3x4xf32>
    "kernel.yield"(%state) : (tensor<3x4xf32>) -> ()
  }, {}) {loops = [#kernel.loop<t : step, 3>]} : () -> tensor<3x4xf32>
  return %y : tensor<3x4xf32>
}

// -----

func.func @reversal_of_no_axis(%w: tensor<3x4xf16>) -> tensor<3x4xf16> {
  // expected-error @+1 {{names an axis it lacks}}
  %reversed = "kernel.reverse"(%w) {axes = array<i64: 2>} : (tensor<3x4xf16>) -> tensor<3x4xf16>
  return %reversed : tensor<3x4xf16>
}
