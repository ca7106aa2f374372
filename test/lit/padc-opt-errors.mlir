// Bad input gives one clear error and a non-zero exit.

// RUN: %test-opt --pass-pipeline="func.func(test-decline{some-reason=why})" %s -o %t 2>&1 \
// RUN:   | FileCheck %s --check-prefix=REMARK --strict-whitespace
// RUN: not %test-opt --pass-pipeline="func.func(test-refuse)" %s 2>&1 | FileCheck %s --check-prefix=REFUSED
// REMARK: padc-opt-errors.mlir:[[# @LINE + 4]]:3: remark: left alone: why
// REMARK-NEXT: {{^}}  func.func @f(%x: i32) {
// REMARK-NEXT: {{^}}  ^
// REFUSED: padc-opt-errors.mlir:[[# @LINE + 1]]:3: error: 'func.func' op is refused
  func.func @f(%x: i32) {
  %y = arith.addi %x, %x : i32
  return
}

// The verifier runs after a Python pass.
// RUN: not %test-opt --pass-pipeline="func.func(test-drop-terminator)" %s 2>&1 | FileCheck %s --check-prefix=BROKEN
// BROKEN: error: block with no terminator

// RUN: not padc-opt --transform-interpreter %s 2>&1 | FileCheck %s --check-prefix=NATIVE
// NATIVE: error: could not find a nested named sequence

// A failed run leaves the output as it was.
// RUN: echo kept > %t
// RUN: not %test-opt --test-give-up %s -o %t 2>&1 | FileCheck %s --check-prefix=GAVE-UP
// RUN: grep -q kept %t
// GAVE-UP: error: gave up

// RUN: not padc-opt %t.missing 2> %t.err
// RUN: not padc-opt %s -o %t.missing/out.mlir 2>> %t.err
// RUN: python -c "open(r'%t.binary', 'wb').write(bytes([255, 254, 0]))"
// RUN: not padc-opt %t.binary 2>> %t.err
// RUN: echo "func.func @f(" | not padc-opt 2>> %t.err
// RUN: echo '"other.op"() : () -> ()' | not padc-opt 2>> %t.err
// RUN: not padc-opt --no-such-pass %s 2>> %t.err
// RUN: not padc-opt --canonicalize=colour=red %s 2>> %t.err
// RUN: not %test-opt --test-mark=colour=red %s 2>> %t.err
// RUN: not %test-opt --test-mark=times=many %s 2>> %t.err
// RUN: not %test-opt --test-decline %s 2>> %t.err
// RUN: not padc-opt --pass-pipeline="func.func(cse" %s 2>> %t.err
// RUN: not padc-opt --pass-pipeline="func.func(one-shot-bufferize)" %s 2>> %t.err
// RUN: not padc-opt --emit-bytecode --split-input-file %s 2>> %t.err
// RUN: FileCheck %s < %t.err

// CHECK:      padc-opt: error: cannot read {{.*}}.missing: No such file or directory
// CHECK-NEXT: padc-opt: error: cannot write {{.*}}out.mlir: No such file or directory
// CHECK-NEXT: padc-opt: error: {{.*}} is neither MLIR bytecode nor UTF-8 text
// CHECK-NEXT: <stdin>:1:14: error: expected non-function type
// CHECK-NEXT: func.func @f(
// CHECK-NEXT: ^
// CHECK-NEXT: <stdin>:1:1: error: 'other.op' op is not registered
// CHECK-NEXT: "other.op"
// CHECK-NEXT: ^
// CHECK-NEXT: padc-opt: error: unknown pass or option 'no-such-pass'
// CHECK-NEXT: padc-opt: error: pass 'canonicalize': no such option colour
// CHECK-NEXT: padc-opt: error: pass 'test-mark' has no option 'colour': its options are tag, times, loud
// CHECK-NEXT: padc-opt: error: pass 'test-mark': option 'times' takes a value of type int, not 'many'
// CHECK-NEXT: padc-opt: error: pass 'test-decline' needs the option 'some-reason'
// CHECK-NEXT: padc-opt: error: missing ')' in the pass pipeline
// CHECK-NEXT: padc-opt: error: pass 'one-shot-bufferize': {{.*}} restricted to 'builtin.module'
// CHECK-NEXT: padc-opt: error: --emit-bytecode writes one module

// RUN: echo '"other.op"() : () -> ()' | padc-opt --allow-unregistered-dialect | FileCheck %s --check-prefix=ALLOWED
// ALLOWED: "other.op"
