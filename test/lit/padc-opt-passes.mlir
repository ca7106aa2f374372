// Naming passes, their options, their order and their nesting.

func.func @f(%x: i32, %buffer: memref<2xi32>) -> i32 {
  %a = arith.muli %x, %x : i32
  %b = arith.muli %x, %x : i32
  affine.for %i = 0 to 2 {
    affine.store %a, %buffer[%i] : memref<2xi32>
  }
  return %b : i32
}

module @inner {
  func.func private @g()
}

// RUN: padc-opt -cse %s | FileCheck %s --check-prefix=CSE
// CSE:     arith.muli
// CSE-NOT: arith.muli

// A pass on func.func, and one on any kind of function, are nested without being asked.
// RUN: padc-opt --affine-loop-tile="tile-size=1" %s | FileCheck %s --check-prefix=TILED
// TILED:      affine.for
// TILED-NEXT:   affine.for
// RUN: padc-opt --affine-loop-unroll="unroll-factor=2" %s | FileCheck %s --check-prefix=UNROLLED
// UNROLLED-NOT:     affine.for
// UNROLLED-COUNT-2: affine.store

// RUN: padc-opt --iree-import-public %s | FileCheck %s --check-prefix=IREE
// IREE: util.func public @f(

// A bare flag does not take the input for its options.
// RUN: %test-opt --test-mark %s | FileCheck %s --check-prefix=DEFAULTS
// DEFAULTS: module attributes {test.mark = " None False"}

// RUN: %test-opt --test-mark="tag='a, b' times=3 loud" %s | FileCheck %s --check-prefix=OPTIONS
// RUN: %test-opt --pass-pipeline="builtin.module(test-mark{tag={a, b} times=3 loud=true})" %s | FileCheck %s --check-prefix=OPTIONS
// OPTIONS: module attributes {test.mark = "a, b 3 True"}

// RUN: %test-opt --pass-pipeline "builtin.module(func.func(cse, test-mark{tag=f}), builtin.module(any(test-mark{tag=g})))" %s \
// RUN:   | FileCheck %s --check-prefix=NESTED
// NESTED:      module {
// NESTED-NEXT:   func.func @f({{.*}} attributes {test.mark = "f None False"}
// NESTED-NEXT:     arith.muli
// NESTED-NEXT:     affine.for
// NESTED:        module @inner {
// NESTED-NEXT:     func.func private @g() attributes {test.mark = "g None False"}

// RUN: %test-opt --cse --test-mark --lower-affine --mlir-print-ir-before-all --mlir-print-ir-after-all --mlir-timing %s -o %t 2>&1 \
// RUN:   | FileCheck %s --check-prefix=ORDER
// ORDER:      IR Dump Before cse
// ORDER:      IR Dump After cse
// ORDER:      IR Dump Before test-mark
// ORDER-NEXT: module {
// ORDER:      IR Dump After test-mark
// ORDER-NEXT: module attributes {test.mark
// ORDER:        affine.for
// ORDER:      IR Dump After lower-affine
// ORDER:        scf.for
// ORDER:      Execution time report
// ORDER:      %) cse
// ORDER:      %) test-mark
// ORDER:      %) lower-affine
// ORDER:      (100.0%) Total

// RUN: %test-opt --help | FileCheck %s --check-prefix=HELP
// HELP:      --test-mark
// HELP-NEXT:   Record the options on the op.
// HELP-NEXT:   tag=<str>
// HELP-NEXT:   times=<int> (default: None)
