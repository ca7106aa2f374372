// Input, output and printing.

// RUN: padc-opt %s | FileCheck %s
// RUN: padc-opt < %s | FileCheck %s
// RUN: padc-opt - -o - < %s | FileCheck %s
// RUN: padc-opt %s -o %t.mlir
// RUN: FileCheck %s < %t.mlir

// CHECK-LABEL: func.func @twice(
// CHECK:         arith.constant dense<[1, 2, 3]>
// CHECK:         arith.addi
// CHECK-NOT:     loc(

// RUN: padc-opt --emit-bytecode %s -o %t.mlirbc
// RUN: not grep -q "func.func @twice" %t.mlirbc
// RUN: padc-opt %t.mlirbc | FileCheck %s
// RUN: padc-opt < %t.mlirbc | FileCheck %s

// A file from Windows: a byte order mark, and CRLF.
// RUN: python -c "import sys; open(sys.argv[1], 'w', encoding='utf-8-sig', newline='\r\n').write(sys.stdin.read())" %t.crlf < %s
// RUN: padc-opt %t.crlf | FileCheck %s

// RUN: padc-opt -mlir-print-op-generic --mlir-elide-elementsattrs-if-larger 2 %s | FileCheck %s --check-prefix=GENERIC
// GENERIC: "arith.constant"() <{value = dense_resource<__elided__>

// RUN: padc-opt --mlir-print-debuginfo --mlir-print-local-scope %s | FileCheck %s --check-prefix=LOC
// LOC: func.func @twice(%{{.*}}: tensor<3xi32> loc("{{.*}}padc-opt.mlir":[[# @LINE + 2]]:18))
// LOC: arith.constant {{.*}} loc("{{.*}}padc-opt.mlir":[[# @LINE + 2]]:8)
func.func @twice(%x: tensor<3xi32>) -> tensor<3xi32> {
  %c = arith.constant dense<[1, 2, 3]> : tensor<3xi32>
  %y = arith.addi %x, %c : tensor<3xi32>
  return %y : tensor<3xi32>
}

// RUN: python -c "import sys, padc.tools.opt; sys.exit('torch' in sys.modules)"
