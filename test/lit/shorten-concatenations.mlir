// RUN: padc-opt --shorten-concatenations %s | FileCheck %s

// CHECK-LABEL: func.func @adjacent_slices(
// CHECK-SAME:    %[[X:.+]]: tensor<12xf32>, %[[Y:.+]]: tensor<3xf32>)
// CHECK:         %[[BOTH:.+]] = tensor.extract_slice %[[X]][1] [8] [1]
// CHECK:         tensor.concat dim(0) %[[BOTH]], %[[Y]] :
func.func @adjacent_slices(%x: tensor<12xf32>, %y: tensor<3xf32>) -> tensor<11xf32> {
  %first = tensor.extract_slice %x[1] [4] [1] : tensor<12xf32> to tensor<4xf32>
  %second = tensor.extract_slice %x[5] [4] [1] : tensor<12xf32> to tensor<4xf32>
  %all = tensor.concat dim(0) %first, %second, %y
      : (tensor<4xf32>, tensor<4xf32>, tensor<3xf32>) -> tensor<11xf32>
  return %all : tensor<11xf32>
}

// CHECK-LABEL: func.func @nine_pieces(
// CHECK:         %[[GROUP:.+]] = tensor.concat {{.*}} -> tensor<12xf32>
// CHECK:         tensor.concat dim(0) %[[GROUP]], {{.*}} -> tensor<18xf32>
!piece = tensor<2xf32>
func.func @nine_pieces(%a: !piece, %b: !piece, %c: !piece) -> tensor<18xf32> {
  %all = tensor.concat dim(0) %a, %b, %c, %c, %b, %a, %b, %a, %c
      : (!piece, !piece, !piece, !piece, !piece, !piece, !piece, !piece, !piece) -> tensor<18xf32>
  return %all : tensor<18xf32>
}
