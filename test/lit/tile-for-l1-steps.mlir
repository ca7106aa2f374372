// RUN: padc-opt --tile-for-l1 --canonicalize --cse --split-input-file --verify-diagnostics %s | FileCheck %s
// RUN: padc-opt --tile-for-l1 --promote-pads-to-l1 --bufferize --split-input-file --verify-diagnostics %s \
// RUN:   | FileCheck %s --check-prefix=BUFFERS

// The loop over steps holds the loop over tiles. A state is what the step before wrote.

// CHECK-LABEL: @two_gates(
// CHECK-SAME:    %[[H0:.+]]: tensor<6xf32>, %[[C0:.+]]: tensor<6xf32>, %{{.+}}: tensor<2x6x6xf32>)
// CHECK-NOT:     kernel.compute
// CHECK:         scf.for %[[STEP:[^ ]+]] = {{.*}} iter_args(%[[HS:.+]] = %{{.+}}, %[[CS:.+]] = %{{.+}}) -> (tensor<5x8xf32>, tensor<8xf32>)
// CHECK:           "kernel.previous"(%[[H0]], %[[HS]], %[[STEP]]) {backwards, result = 0 : i64}
// CHECK:           "kernel.previous"(%[[C0]], %[[CS]], %[[STEP]]) {backwards, result = 1 : i64}
// CHECK:           scf.for
// CHECK:             %[[ACC:.+]] = linalg.generic {{.*}}padc.loops = ["q", "k", "c"], padc.part = "product"
// CHECK:             %[[FORGET:.+]] = tensor.extract_slice %[[ACC]][0, 0] [1, 4]
// CHECK:             %[[INPUT:.+]] = tensor.extract_slice %[[ACC]][1, 0] [1, 4]
// CHECK:             %[[NEW:.+]]:2 = linalg.generic {{.*}} ins(%[[FORGET]], %[[INPUT]], {{.*}} padc.part = "epilogue"
// CHECK:             tensor.insert_slice %[[NEW]]#0 {{.*}} into tensor<5x8xf32>
// CHECK:             tensor.insert_slice %[[NEW]]#1 {{.*}} into tensor<8xf32>
// CHECK:           {padc.workers = 2 : i64}
// CHECK:         {padc.steps}

// On buffers, a state is read from the kernel's own result.
// BUFFERS-LABEL: @two_gates(
// BUFFERS-SAME:    memref<2x6x6xf32>, %[[HS:.+]]: memref<5x6xf32>, %[[CS:.+]]: memref<6xf32>)
// BUFFERS-SAME:    padc.results = 2
// BUFFERS:         %[[H:.+]] = "kernel.previous"(%arg0, %[[HS]],
// BUFFERS:         %[[C:.+]] = "kernel.previous"(%arg1, %[[CS]],
// BUFFERS-DAG:     "dma.window"(%[[H]]
// BUFFERS-DAG:     "dma.window"(%[[C]]
// BUFFERS:         %[[H_TILE:.+]] = "dma.window"(%[[HS]]
// BUFFERS:         %[[C_TILE:.+]] = "dma.window"(%[[CS]]
// BUFFERS:         linalg.generic {{.*}} outs(%[[H_TILE]], %[[C_TILE]] :
#gate = affine_map<(t, k) -> (t, 0, k)>
#last = affine_map<(t, k) -> (k)>
!gates = tensor<5x2x6xf32>
!gate = tensor<5x1x6xf32>
!sequence = tensor<5x6xf32>
!state = tensor<6xf32>
func.func @two_gates(%h0: !state, %c0: !state, %w: tensor<2x6x6xf32>) -> (!sequence, !state) attributes {
  padc.kernel = "recurrence",
  padc.tiling = {tile = {q = 2, k = 4, c = 6}, lanes = "k", in_place = ["side", "output"]}
} {
  %results:2 = "kernel.compute"() ({
    %h = "kernel.carried"(%h0) {result = 0} : (!state) -> !sequence
    %c = "kernel.carried"(%c0) {result = 1} : (!state) -> !state
    %zero = arith.constant 0.0 : f32
    %0 = tensor.empty() : !gates
    %zeros = linalg.fill ins(%zero : f32) outs(%0 : !gates) -> !gates
    %gates = linalg.generic {
      indexing_maps = [affine_map<(t, q, k, c) -> (t, c)>,
                       affine_map<(t, q, k, c) -> (q, k, c)>,
                       affine_map<(t, q, k, c) -> (t, q, k)>],
      iterator_types = ["parallel", "parallel", "parallel", "reduction"],
      padc.loops = ["t", "q", "k", "c"]
    } ins(%h, %w : !sequence, tensor<2x6x6xf32>) outs(%zeros : !gates) {
    ^bb0(%a: f32, %b: f32, %total: f32):
      %product = arith.mulf %a, %b : f32
      %sum = arith.addf %total, %product : f32
      linalg.yield %sum : f32
    } -> !gates
    %forget = tensor.extract_slice %gates[0, 0, 0] [5, 1, 6] [1, 1, 1] : !gates to !gate
    %input = tensor.extract_slice %gates[0, 1, 0] [5, 1, 6] [1, 1, 1] : !gates to !gate
    %1 = tensor.empty() : !sequence
    %2 = tensor.empty() : !state
    %new:2 = linalg.generic {
      indexing_maps = [#gate, #gate, #last, affine_map<(t, k) -> (t, k)>, #last],
      iterator_types = ["parallel", "parallel"],
      padc.loops = ["t", "k"]
    } ins(%forget, %input, %c : !gate, !gate, !state) outs(%1, %2 : !sequence, !state) {
    ^bb0(%f: f32, %i: f32, %old: f32, %_: f32, %__: f32):
      %next = math.fma %f, %old, %i : f32
      %squashed = math.tanh %next : f32
      linalg.yield %squashed, %next : f32, f32
    } -> (!sequence, !state)
    "kernel.yield"(%new#0, %new#1) : (!sequence, !state) -> ()
  }, {}) {backwards, loops = [#kernel.loop<t : step, 5>, #kernel.loop<q : gate, 2>,
                              #kernel.loop<k : feature, 6>, #kernel.loop<c : channel, 6>]}
      : () -> (!sequence, !state)
  return %results#0, %results#1 : !sequence, !state
}

// -----

// expected-error @+1 {{is no kernel: 'padc.sizes' must name an index for each '?'}}
func.func @symbolic_extent(%x: tensor<?xf32>) -> tensor<?xf32> attributes {padc.kernel = "map"} {
  %c0 = arith.constant 0 : index
  %size = tensor.dim %x, %c0 : tensor<?xf32>
  %y = "kernel.compute"(%size) ({
    "kernel.yield"(%x) : (tensor<?xf32>) -> ()
  }, {}) {loops = [#kernel.loop<p0 : pixel, ?>]} : (index) -> tensor<?xf32>
  return %y : tensor<?xf32>
}
