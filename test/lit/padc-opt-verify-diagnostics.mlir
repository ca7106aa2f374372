// RUN: %test-opt --split-input-file --verify-diagnostics --pass-pipeline="func.func(test-decline{some-reason=why})" %s \
// RUN:   | FileCheck %s

// A part that fails does not stop the others, and lines count from the top of the file.
// RUN: not padc-opt --split-input-file %s 2> %t.err | FileCheck %s
// RUN: FileCheck %s --check-prefix=LINES < %t.err

// A message that nothing expects fails the run, and so does an expectation that nothing meets.
// RUN: not %test-opt --split-input-file --verify-diagnostics --pass-pipeline="func.func(test-decline{some-reason=other})" %s 2> %t.err
// RUN: FileCheck %s --check-prefix=WRONG < %t.err

// WRONG: verify-diagnostics.mlir:[[# @LINE + 3]]:1: error: unexpected remark: left alone: other
// WRONG: verify-diagnostics.mlir:[[# @LINE + 2]]:{{[0-9]+}}: error: expected remark "alone: why" was not produced
// CHECK: @same_line
func.func private @same_line() // expected-remark {{alone: why}}

// expected-remark @below {{left}}
// expected-remark-re @below {{left {{[a-z]+}}: why}}
func.func private @stacked()
// expected-remark @above {{alone}}

// -----

// expected-note @+1 {{prior use here}}
func.func @parse_error(%x: i32) -> i64 {
  // LINES: verify-diagnostics.mlir:[[# @LINE + 1]]:10: error: use of value
  return %x : i64
  // expected-error @-1 {{expects different type than prior uses}}
}

// -----

// CHECK: // -----
// CHECK: @after_the_error
// expected-remark @+1 {{left alone}}
func.func private @after_the_error()
