// RUN: padc-opt --expand-f64-math %s | FileCheck %s

// The functions that IREE's cpu runtime lacks in f64 become arithmetic.

// CHECK-LABEL: @in_f64(
// CHECK-NOT:     math.{{(exp|expm1|log|log1p|tanh|erf)}} %
// CHECK:         %[[Y:.+]] = math.sqrt
// CHECK-NEXT:    return %[[Y]]
func.func @in_f64(%x: f64) -> f64 {
  %0 = math.exp %x : f64
  %1 = math.expm1 %0 : f64
  %2 = math.log %1 : f64
  %3 = math.log1p %2 : f64
  %4 = math.tanh %3 : f64
  %5 = math.erf %4 : f64
  %y = math.sqrt %5 : f64
  return %y : f64
}

// CHECK-LABEL: @in_f32(
// CHECK-SAME:    %[[X:.+]]: f32)
// CHECK-NEXT:    %[[Y:.+]] = math.tanh %[[X]]
// CHECK-NEXT:    return %[[Y]]
func.func @in_f32(%x: f32) -> f32 {
  %y = math.tanh %x : f32
  return %y : f32
}
