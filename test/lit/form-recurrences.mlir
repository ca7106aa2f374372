// RUN: padc-opt --form-recurrences=step-rows=2 --split-input-file --verify-diagnostics %s | FileCheck %s
// RUN: padc-opt --form-recurrences=step-rows=2 --lower-recurrences --split-input-file --verify-diagnostics %s | FileCheck %s --check-prefix=CPU
// RUN: padc-opt --form-recurrences=step-rows=2 --lower-recurrences=target=cuda --split-input-file --verify-diagnostics %s | FileCheck %s --check-prefix=CUDA

// The loop becomes a kernel with a step loop. The cell may be any elementwise ops on any gates.

// CHECK-LABEL: func.func @padc_recurrence_0(
// CHECK-SAME:    %[[H0:[^:]+]]: tensor<2x256xf32>, %[[W:[^:]+]]: tensor<256x2x256xf32>, %[[X:[^:]+]]:
// CHECK-SAME:    padc.kernel = "recurrence"
// CHECK:         "kernel.compute"
// CHECK:           %[[H:.+]] = "kernel.carried"(%[[H0]]) {result = 0
// CHECK:           %[[ACC:.+]] = linalg.generic {{.+}} ins(%[[H]], %[[W]] :
// CHECK:           %[[A:.+]] = tensor.extract_slice %[[ACC]][0, 0, 0, 0] [9, 2, 1, 256]
// CHECK:           %[[B:.+]] = tensor.extract_slice %[[ACC]][0, 0, 1, 0] [9, 2, 1, 256]
// CHECK:           %[[NEW:.+]]:2 = linalg.generic {{.+}} ins(%[[A]], %[[B]], %[[X]] :
// CHECK:           "kernel.yield"(%[[NEW]]#0, %[[NEW]]#1) : (tensor<9x2x256xf32>, tensor<2x256xf32>)
// CHECK:         {backwards, loops = [#kernel.loop<t : step, 9>, #kernel.loop<p0 : pixel, 2>, #kernel.loop<q : gate, 2>,
// CHECK-LABEL: func.func @two_gates_backwards(
// CHECK-NOT:     scf.for
// CHECK:         %[[Y:.+]]:2 = flow.dispatch @padc_recurrence_0::@padc_recurrence_0(%arg1, %{{.+}}, %arg0)
// CHECK:         return %[[Y]]#0, %[[Y]]#1

// Threads claim the tiles of a step. Their counters start from zero in each call.
// CPU-LABEL: hal.executable.source private @padc_recurrence_0
// CPU:         llvm.atomicrmw max
// CPU:         math.fma
// CPU:         llvm.atomicrmw add {{.+}} acq_rel
// CPU:         llvm.load {{.+}} atomic acquire
// CPU-LABEL: func.func @two_gates_backwards(
// CPU:         %[[ZERO:.+]] = arith.constant 0 : i64
// CPU:         %[[FLAGS:.+]] = flow.tensor.splat %[[ZERO]]
// CPU:         flow.dispatch {{.+}}, %[[FLAGS]]) {{.+}} -> ({{.+}}, %[[FLAGS]])

// A step polls, multiplies, reduces and publishes. Its weights are loaded only if they are new.
// CUDA-LABEL: hal.executable.source private @padc_recurrence_0
// CUDA:         scf.for
// CUDA:           scf.while
// CUDA:             llvm.load {{.+}} atomic syncscope("device") monotonic
// CUDA:           gpu.barrier
// CUDA:           %[[IS_NEW:.+]] = arith.cmpi ne
// CUDA-NEXT:      scf.if %[[IS_NEW]]
// CUDA:           math.fma
// CUDA:           nvvm.shfl.sync
// CUDA:           gpu.barrier
// CUDA:           llvm.store {{.+}} atomic syncscope("device") monotonic
func.func @two_gates_backwards(%x: tensor<9x2x256xf32>, %h: tensor<2x256xf32>, %w: tensor<256x512xf32>)
    -> (tensor<9x2x256xf32>, tensor<2x256xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c8 = arith.constant 8 : index
  %c9 = arith.constant 9 : index
  %zero = arith.constant 0.0 : f32
  %none = tensor.empty() : tensor<9x2x256xf32>
  %wide = tensor.empty() : tensor<2x512xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%wide : tensor<2x512xf32>) -> tensor<2x512xf32>
  %y:2 = scf.for %i = %c0 to %c9 step %c1 iter_args(%all = %none, %state = %h) -> (tensor<9x2x256xf32>, tensor<2x256xf32>) {
    %t = arith.subi %c8, %i : index
    %sums = linalg.matmul ins(%state, %w : tensor<2x256xf32>, tensor<256x512xf32>) outs(%zeros : tensor<2x512xf32>) -> tensor<2x512xf32>
    %a = tensor.extract_slice %sums[0, 0] [2, 256] [1, 1] : tensor<2x512xf32> to tensor<2x256xf32>
    %b = tensor.extract_slice %sums[0, 256] [2, 256] [1, 1] : tensor<2x512xf32> to tensor<2x256xf32>
    %now = tensor.extract_slice %x[%t, 0, 0] [1, 2, 256] [1, 1, 1] : tensor<9x2x256xf32> to tensor<2x256xf32>
    %gated = linalg.elementwise <mul> ins(%a, %b : tensor<2x256xf32>, tensor<2x256xf32>) outs(%a : tensor<2x256xf32>) -> tensor<2x256xf32>
    %new = linalg.elementwise <add> ins(%gated, %now : tensor<2x256xf32>, tensor<2x256xf32>) outs(%a : tensor<2x256xf32>) -> tensor<2x256xf32>
    %more = tensor.insert_slice %new into %all[%t, 0, 0] [1, 2, 256] [1, 1, 1] : tensor<2x256xf32> into tensor<9x2x256xf32>
    scf.yield %more, %new : tensor<9x2x256xf32>, tensor<2x256xf32>
  }
  return %y#0, %y#1 : tensor<9x2x256xf32>, tensor<2x256xf32>
}

// -----

// A step with no loop is taken if it has few rows, and nothing else needs its sums.

// CHECK-LABEL: func.func @padc_recurrence_0(
// CHECK-NOT:     kernel.carried
// CHECK:         {loops = [#kernel.loop<p0 : pixel, 2>, #kernel.loop<q : gate, 2>,
// CHECK-LABEL: func.func @single_steps(
// CHECK:         %[[Y:.+]] = flow.dispatch @padc_recurrence_0::@padc_recurrence_0(%arg0, %{{.+}})
// CHECK:         %[[SUMS:.+]] = linalg.matmul ins(%[[Y]], %arg1
// CHECK-NOT:     flow.dispatch
// CHECK:         return %{{.+}}, %[[SUMS]]
#id = affine_map<(i, j) -> (i, j)>
#glu = {indexing_maps = [#id, #id, #id], iterator_types = ["parallel", "parallel"]}
func.func @single_steps(%x: tensor<2x4xf32>, %w: tensor<4x8xf32>) -> (tensor<2x4xf32>, tensor<2x8xf32>) {
  %zero = arith.constant 0.0 : f32
  %wide = tensor.empty() : tensor<2x8xf32>
  %none = tensor.empty() : tensor<2x4xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%wide : tensor<2x8xf32>) -> tensor<2x8xf32>
  %s = linalg.matmul ins(%x, %w : tensor<2x4xf32>, tensor<4x8xf32>) outs(%zeros : tensor<2x8xf32>) -> tensor<2x8xf32>
  %a = tensor.extract_slice %s[0, 0] [2, 4] [1, 1] : tensor<2x8xf32> to tensor<2x4xf32>
  %b = tensor.extract_slice %s[0, 4] [2, 4] [1, 1] : tensor<2x8xf32> to tensor<2x4xf32>
  %y = linalg.generic #glu ins(%a, %b : tensor<2x4xf32>, tensor<2x4xf32>) outs(%none : tensor<2x4xf32>) {
  ^bb0(%p: f32, %q: f32, %_: f32):
    %r = arith.mulf %p, %q : f32
    linalg.yield %r : f32
  } -> tensor<2x4xf32>
  %t = linalg.matmul ins(%y, %w : tensor<2x4xf32>, tensor<4x8xf32>) outs(%zeros : tensor<2x8xf32>) -> tensor<2x8xf32>
  %c = tensor.extract_slice %t[0, 0] [2, 4] [1, 1] : tensor<2x8xf32> to tensor<2x4xf32>
  %d = tensor.extract_slice %t[0, 4] [2, 4] [1, 1] : tensor<2x8xf32> to tensor<2x4xf32>
  %z = linalg.generic #glu ins(%c, %d : tensor<2x4xf32>, tensor<2x4xf32>) outs(%none : tensor<2x4xf32>) {
  ^bb0(%p: f32, %q: f32, %_: f32):
    %r = arith.mulf %p, %q : f32
    linalg.yield %r : f32
  } -> tensor<2x4xf32>
  return %z, %t : tensor<2x4xf32>, tensor<2x8xf32>
}

// -----

// CHECK-LABEL: func.func @declined(
// CHECK-NOT:     flow.dispatch
// CHECK-COUNT-6: scf.for
// CHECK-NOT:     flow.dispatch
!square = tensor<4x4xf32>
func.func @declined(%h: !square, %w: !square, %wide: tensor<4x8xf32>, %x: tensor<10x4x4xf32>, %n: index) -> !square {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c9 = arith.constant 9 : index
  %zero = arith.constant 0.0 : f32
  %none = tensor.empty() : !square
  %zeros = linalg.fill ins(%zero : f32) outs(%none : !square) -> !square
  // expected-remark @+1 {{its steps must be counted from zero to a constant}}
  %0 = scf.for %t = %c0 to %n step %c1 iter_args(%state = %h) -> !square {
    %s = linalg.matmul ins(%state, %w : !square, !square) outs(%zeros : !square) -> !square
    %new = linalg.elementwise <tanh> ins(%s : !square) outs(%none : !square) -> !square
    scf.yield %new : !square
  }
  // expected-remark @+1 {{a step may multiply only one state, and nothing else}}
  %1 = scf.for %t = %c0 to %c9 step %c1 iter_args(%state = %0) -> !square {
    %s = linalg.matmul ins(%state, %w : !square, !square) outs(%zeros : !square) -> !square
    %again = linalg.matmul ins(%s, %w : !square, !square) outs(%zeros : !square) -> !square
    %new = linalg.elementwise <tanh> ins(%again : !square) outs(%none : !square) -> !square
    scf.yield %new : !square
  }
  // expected-remark @+1 {{only the product may mix the elements of a state}}
  %2 = scf.for %t = %c0 to %c9 step %c1 iter_args(%state = %1) -> !square {
    %s = linalg.matmul ins(%state, %w : !square, !square) outs(%zeros : !square) -> !square
    %turned = linalg.transpose ins(%state : !square) outs(%none : !square) permutation = [1, 0]
    %new = linalg.elementwise <add> ins(%s, %turned : !square, !square) outs(%none : !square) -> !square
    scf.yield %new : !square
  }
  // expected-remark @+1 {{each gate must be a whole block of the product's columns}}
  %3 = scf.for %t = %c0 to %c9 step %c1 iter_args(%state = %2) -> !square {
    %room = tensor.empty() : tensor<4x8xf32>
    %start = linalg.fill ins(%zero : f32) outs(%room : tensor<4x8xf32>) -> tensor<4x8xf32>
    %s = linalg.matmul ins(%state, %wide : !square, tensor<4x8xf32>) outs(%start : tensor<4x8xf32>) -> tensor<4x8xf32>
    %middle = tensor.extract_slice %s[0, 2] [4, 4] [1, 1] : tensor<4x8xf32> to !square
    %new = linalg.elementwise <tanh> ins(%middle : !square) outs(%none : !square) -> !square
    scf.yield %new : !square
  }
  // expected-remark @+1 {{a step may multiply only one state, and nothing else}}
  %4:2 = scf.for %t = %c0 to %c9 step %c1 iter_args(%first = %3, %second = %h) -> (!square, !square) {
    %a = linalg.matmul ins(%second, %w : !square, !square) outs(%zeros : !square) -> !square
    %b = linalg.matmul ins(%first, %w : !square, !square) outs(%zeros : !square) -> !square
    scf.yield %a, %b : !square, !square
  }
  // expected-remark @+1 {{its operands must move along axes of their own, all one way in time}}
  %5 = scf.for %t = %c0 to %c9 step %c1 iter_args(%state = %4#0) -> !square {
    %back = arith.subi %c9, %t : index
    %a = tensor.extract_slice %x[%t, 0, 0] [1, 4, 4] [1, 1, 1] : tensor<10x4x4xf32> to !square
    %b = tensor.extract_slice %x[%back, 0, 0] [1, 4, 4] [1, 1, 1] : tensor<10x4x4xf32> to !square
    %s = linalg.matmul ins(%state, %w : !square, !square) outs(%zeros : !square) -> !square
    %both = linalg.elementwise <add> ins(%a, %b : !square, !square) outs(%none : !square) -> !square
    %new = linalg.elementwise <add> ins(%s, %both : !square, !square) outs(%none : !square) -> !square
    scf.yield %new : !square
  }
  return %5 : !square
}

// -----

// Any number of states, in any order. The sequence of the multiplied one is the first result.

// CHECK-LABEL: func.func @three_states(
// CHECK-NOT:     scf.for
// CHECK:         %[[Y:.+]]:4 = flow.dispatch {{.+}} -> (tensor<9x4x4xf32>, tensor<4x4xf32>,
// CHECK:         return %[[Y]]#1, %[[Y]]#3, %[[Y]]#2
!square = tensor<4x4xf32>
func.func @three_states(%a: !square, %b: !square, %c: !square, %w: !square) -> (!square, !square, !square) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c9 = arith.constant 9 : index
  %zero = arith.constant 0.0 : f32
  %none = tensor.empty() : !square
  %zeros = linalg.fill ins(%zero : f32) outs(%none : !square) -> !square
  %y:3 = scf.for %t = %c0 to %c9 step %c1 iter_args(%old = %a, %state = %b, %older = %c) -> (!square, !square, !square) {
    %s = linalg.matmul ins(%state, %w : !square, !square) outs(%zeros : !square) -> !square
    %new = linalg.elementwise <add> ins(%s, %older : !square, !square) outs(%none : !square) -> !square
    scf.yield %state, %new, %old : !square, !square, !square
  }
  return %y#0, %y#1, %y#2 : !square, !square, !square
}
