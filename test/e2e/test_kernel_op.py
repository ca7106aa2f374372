"""What a `kernel.compute` can hold beyond a plain convolution, run against NumPy."""

import numpy as np
import pytest
from programs import TARGETS

import padc
from padc import api

# A norm and a ReLU before a padded convolution, whose result is kept before and after a tanh.
KERNEL = """
!x = tensor<2x37x20xf16>
!normed = tensor<2x37x20xf32>
!y = tensor<2x37x9xf32>
!turned = tensor<9x2x37xf32>
#whole = affine_map<(a, b, c) -> (a, b, c)>
flow.executable private @padc_conv_0 {
  flow.executable.export @padc_conv_0
  builtin.module {
    func.func @padc_conv_0(%x: !x, %mean: tensor<2x20xf32>, %w: tensor<9x3x20xf32>) -> (!y, !turned)
        attributes {padc.kernel = "conv" TILING} {
      %results:2 = "kernel.compute"() ({
        %zero = arith.constant 0.0 : f32
        %0 = tensor.empty() : !normed
        %normed = linalg.generic {indexing_maps = [#whole, affine_map<(a, b, c) -> (a, c)>, #whole],
            iterator_types = ["parallel", "parallel", "parallel"]}
            ins(%x, %mean : !x, tensor<2x20xf32>) outs(%0 : !normed) {
        ^bb0(%narrow: f16, %m: f32, %_: f32):
          %wide = arith.extf %narrow : f16 to f32
          %centred = arith.subf %wide, %m : f32
          %positive = arith.maximumf %centred, %zero : f32
          linalg.yield %positive : f32
        } -> !normed
        %padded = tensor.pad %normed low[0, 1, 0] high[0, 1, 0] {
        ^bb0(%a: index, %b: index, %c: index):
          tensor.yield %zero : f32
        } : !normed to tensor<2x39x20xf32>
        %1 = tensor.empty() : !y
        %zeros = linalg.fill ins(%zero : f32) outs(%1 : !y) -> !y
        %accumulator = linalg.generic {indexing_maps = [
              affine_map<(n, p, k, r, c) -> (n, p + r, c)>,
              affine_map<(n, p, k, r, c) -> (k, r, c)>,
              affine_map<(n, p, k, r, c) -> (n, p, k)>],
            iterator_types = ["parallel", "parallel", "parallel", "reduction", "reduction"]}
            ins(%padded, %w : tensor<2x39x20xf32>, tensor<9x3x20xf32>) outs(%zeros : !y)
            attrs = {padc.loops = ["p0", "p1", "k", "r0", "c"]} {
        ^bb0(%a: f32, %b: f32, %total: f32):
          %product = arith.mulf %a, %b : f32
          %sum = arith.addf %total, %product : f32
          linalg.yield %sum : f32
        } -> !y
        %2 = tensor.empty() : !turned
        %y:2 = linalg.generic {indexing_maps = [#whole, #whole, affine_map<(n, p, k) -> (k, n, p)>],
            iterator_types = ["parallel", "parallel", "parallel"]}
            ins(%accumulator : !y) outs(%1, %2 : !y, !turned)
            attrs = {padc.loops = ["p0", "p1", "k"]} {
        ^bb0(%total: f32, %_: f32, %__: f32):
          %squashed = math.tanh %total : f32
          linalg.yield %total, %squashed : f32, f32
        } -> (!y, !turned)
        "kernel.yield"(%y#0, %y#1) : (!y, !turned) -> ()
      }, {}) {loops = [#kernel.loop<p0 : pixel, 2>, #kernel.loop<p1 : pixel, 37>,
                   #kernel.loop<k : feature, 9>, #kernel.loop<r0 : tap, 3>,
                   #kernel.loop<c : channel, 20>]} : () -> (!y, !turned)
      return %results#0, %results#1 : !y, !turned
    }
  }
}
func.func @main(%x: !x, %mean: tensor<2x20xf32>, %w: tensor<9x3x20xf32>) -> (!y, !turned) {
  %y:2 = flow.dispatch @padc_conv_0::@padc_conv_0(%x, %mean, %w)
      : (!x, tensor<2x20xf32>, tensor<9x3x20xf32>) -> (!y, !turned)
  return %y#0, %y#1 : !y, !turned
}
"""
ALONG_CHANNELS = 'tile = {p1 = 8, k = 2, r0 = 3, c = 8}, lanes = "c", block = {c = 8}, width = 8'


@pytest.fixture
def kernel(tmp_path):
    def write(tiling=None):
        path = tmp_path / "kernel.mlir"
        path.write_text(KERNEL.replace("TILING", f", padc.tiling = {{{tiling}}}" if tiling else ""))
        return path

    return write


def check(path, target):
    random = np.random.default_rng(0)
    x = random.standard_normal((2, 37, 20)).astype(np.float16)
    # The prologue would make the padding positive, if that came first.
    mean = -1 - random.random((2, 20), np.float32)
    w = random.standard_normal((9, 3, 20), np.float32) / 8
    padded = np.pad(np.maximum(x - mean[:, None], 0), [(0, 0), (1, 1), (0, 0)])
    wanted = sum(padded[:, tap : tap + 37] @ w[:, tap].T for tap in range(3))
    y, turned = padc.compile(path, target=target)(x, mean, w)
    np.testing.assert_allclose(y, wanted, rtol=2e-4, atol=2e-4)
    np.testing.assert_allclose(turned, np.tanh(wanted).transpose(2, 0, 1), rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("target", TARGETS)
def test_a_prologue_comes_before_the_padding_and_each_result_is_stored(kernel, target):
    check(kernel(), target)


def test_a_prologue_is_applied_to_an_image_that_is_read_in_place(kernel):
    check(kernel(ALONG_CHANNELS + ', in_place = ["image", "output"]'), "cpu")


def test_cuda_lowers_a_prologue_and_several_results(kernel):
    assert [k.by for k in padc.compile(kernel(), target="cuda").kernels] == ["padc"]


def test_snitch_refuses_a_prologue(kernel):
    with pytest.raises(padc.Error, match="has a prologue, which this target cannot lower"):
        api.lower(kernel(), target="snitch")
