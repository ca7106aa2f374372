// RUN: padc-opt --split-input-file --form-kernels="stream-cells=1 threads=65536" --choose-tiles=target=cuda %s | FileCheck %s

// In a transpose a thread holds a square, so that it both loads and stores whole vectors.

// CHECK-LABEL: func.func @padc_map_0(
// CHECK-SAME:    block = {p0 = 8 : i64, p1 = 8 : i64}
// CHECK-SAME:    lanes = "p1"
// CHECK-SAME:    tile = {p0 = 256 : i64, p1 = 64 : i64}
// CHECK-SAME:    width = 8
func.func @transpose(%x: tensor<4096x2048xbf16>) -> tensor<2048x4096xbf16> {
  %empty = tensor.empty() : tensor<2048x4096xbf16>
  %y = linalg.transpose ins(%x : tensor<4096x2048xbf16>) outs(%empty : tensor<2048x4096xbf16>) permutation = [1, 0]
  return %y : tensor<2048x4096xbf16>
}

// -----

// Even where there are many rows, a team of threads shares each, so that it reads whole lines.

// CHECK-LABEL: func.func @padc_reduce_0(
// CHECK-SAME:    block = {r0 = 24 : i64}
// CHECK-SAME:    lanes = "r0"
// CHECK-SAME:    team = {r0 = 4 : i64}
// CHECK-SAME:    tile = {p0 = 64 : i64, r0 = 96 : i64}
// CHECK-SAME:    width = 8
func.func @rows(%x: tensor<65536x96xbf16>) -> tensor<65536xbf16> {
  %zero = arith.constant 0.0 : bf16
  %empty = tensor.empty() : tensor<65536xbf16>
  %zeros = linalg.fill ins(%zero : bf16) outs(%empty : tensor<65536xbf16>) -> tensor<65536xbf16>
  %y = linalg.reduce { arith.addf } ins(%x : tensor<65536x96xbf16>) outs(%zeros : tensor<65536xbf16>) dimensions = [1]
  return %y : tensor<65536xbf16>
}
