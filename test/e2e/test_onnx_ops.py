"""ONNX's ops against ONNX Runtime, in forms and at sizes that the backend tests leave out."""

import itertools

import numpy as np
import pytest
from batches import TARGETS, kinds
from onnx_graphs import (
    assert_matches,
    check,
    compile_vouched,
    integers,
    normal,
    parsed,
    saved,
    single,
    with_open_sizes,
)

pytestmark = pytest.mark.parametrize("target", TARGETS)
slow = pytest.mark.slow
f32 = np.float32

TRANSFORMS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def check_both_ways(cases, fix_sizes, target, folder):
    check(cases if fix_sizes else list(map(with_open_sizes, cases)), target, folder, fix_sizes)


static_and_open = pytest.mark.parametrize("fix_sizes", [True, pytest.param(False, marks=slow)])


def resized(transform, scales=None, sizes=None, **options):
    weights = [None, None, np.array([1, 2, *sizes])] if sizes else [None, f32([1, 1, *scales])]
    options["coordinate_transformation_mode"] = transform
    return single("Resize", [normal(1, 2, 9, 14)], weights, **options)


@static_and_open
def test_resize(fix_sizes, target, tmp_path):
    cases = [
        resized("half_pixel", sizes=[6, 21], nearest_mode="round_prefer_ceil"),
        resized("asymmetric", [2, 3], nearest_mode="floor"),
        resized("pytorch_half_pixel", sizes=[1, 30], mode="linear"),
        resized("align_corners", sizes=[20, 5], mode="cubic", exclude_outside=1),
        resized("half_pixel", [0.4, 0.15], mode="cubic", antialias=1),
    ]
    check_both_ways(cases, fix_sizes, target, tmp_path)


@slow
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_resize_in_every_mode(transform, target, tmp_path):
    modes = [{"nearest_mode": rounding} for rounding in ROUNDINGS]
    modes += [{"mode": mode, "antialias": n} for mode in ("linear", "cubic") for n in (0, 1)]
    sizes = [{"scales": [1.7, 0.6]}, {"sizes": [6, 28]}]
    cases = [resized(transform, **size, **mode) for size in sizes for mode in modes]
    check(cases, target, tmp_path)


def test_an_upsampling_by_whole_numbers_is_a_kernel_of_padc(target, tmp_path):
    case = single("Resize", [normal(1, 16, 64, 64)], [None, f32([1, 1, 2, 2])])
    assert kinds(check([case], target, tmp_path)) == ["map"]


@pytest.mark.parametrize("opset", [9, pytest.param(6, marks=slow), pytest.param(10, marks=slow)])
def test_old_opsets_keep_their_meaning(opset, target, tmp_path):
    x, old = [normal(2, 3, 4, 5)], {"opset": max(opset, 7)}
    cases = [single(op, x, **old) for op in ("Softmax", "LogSoftmax", "Hardmax")]
    cases += [
        single("Clip", x, min=-0.25, **old),
        single("Pad", x, pads=[0, 0, 1, 2, 0, 0, 3, 0], value=1.5, **old),
        single("ReduceSum", x, axes=[1, 3], keepdims=0, **old),
        single("Split", x, results=2, axis=1, split=[1, 2], **old),
    ]
    for mode in ("nearest", "linear"):
        if opset < 9:
            cases.append(single("Upsample", x, scales=[1, 1, 2.5, 2.0], mode=mode, **old))
        elif opset == 9:
            cases.append(single("Upsample", x, [f32([1, 1, 2.5, 2])], mode=mode, **old))
        else:
            cases.append(single("Resize", x, [f32([1, 1, 0.6, 1.5])], mode=mode, **old))
    if opset < 10:
        cases.append(single("Slice", x, starts=[1, -3], ends=[9, -1], axes=[1, 3], **old))
        cases.append(single("TopK", x, results=2, k=2, **old))
    check(cases, target, tmp_path)


def sampled(mode, padding, corners):
    options = {"mode": mode, "padding_mode": padding, "align_corners": corners}
    return single("GridSample", [normal(2, 3, 5, 7), normal(2, 6, 4, 2) * 3], **options)


@static_and_open
def test_sampling_between_pixels(fix_sizes, target, tmp_path):
    image, regions = normal(2, 4, 9, 11), f32([[1, 2, 14, 9], [-6, -3, 30, 25], [4, 4, 4, 4]])
    rois = [image, regions, np.array([1, 0, 1])]
    bins = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5}
    deformed = [normal(6, 2, 3, 2), normal(2, 24, 5, 9) * 4, normal(6), normal(2, 12, 5, 9)]
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 0]}
    numbered = np.concatenate([f32([[1], [0], [1]]), regions], 1)
    cases = [
        sampled("linear", "zeros", 0),
        sampled("nearest", "reflection", 1),
        sampled("cubic", "reflection", 0),
        single("RoiAlign", rois, **bins),
        single("RoiAlign", rois, sampling_ratio=2, mode="max", **bins),
        single("MaxRoiPool", [image, numbered], pooled_shape=[3, 2], spatial_scale=0.5),
        single("DeformConv", [image], deformed, group=2, offset_group=2, **window),
    ]
    check_both_ways(cases, fix_sizes, target, tmp_path)


@slow
def test_grid_sample_in_every_mode(target, tmp_path):
    modes = ["nearest", "linear", "cubic"], ["zeros", "border", "reflection"], [0, 1]
    check([sampled(*mode) for mode in itertools.product(*modes)], target, tmp_path)


@slow
@static_and_open
def test_sizes_that_depend_on_the_data(fix_sizes, target, tmp_path):
    boxes = np.concatenate([normal(2, 300, 2) * 4, normal(2, 300, 2) ** 2 * 9 + 1], 2)
    detections, bars = [boxes, normal(2, 3, 300)], [np.array([40]), f32([0.3])]
    masked = """g (float[4,6] x) => (y, none) {
        zero = Constant<value_float=0.0>()
        positive = Greater(x, zero)
        places = NonZero(positive)
        rows = Transpose(places)
        kept = GatherND(x, rows)
        roots = Sqrt(kept)
        y = ScatterND(x, rows, roots)
        never = Less(kept, zero)
        none = Compress(kept, never)
    }"""
    cases = [
        single("NonMaxSuppression", detections, [*bars, f32([0.6])], center_point_box=1),
        single("NonMaxSuppression", detections, [*bars, f32([99])]),
        single("Unique", [integers("i8", 0, 9, 50)], results=4, sorted=0),
        single("TopK", [normal(3, 200).round(1)], [np.array([20])], results=2),
        parsed(masked, normal(4, 6)),
    ]
    check_both_ways(cases, fix_sizes, target, tmp_path)


@slow
@static_and_open
def test_long_reductions_to_64_bit_integers(fix_sizes, target, tmp_path):
    cases = [single("NonZero", [normal(4096) > 0]), single("ArgMax", [normal(3, 3001)], axis=1)]
    check_both_ways(cases, fix_sizes, target, tmp_path)


@static_and_open
def test_fourier_transforms(fix_sizes, target, tmp_path):
    window = np.hanning(64).astype(f32)
    cases = [
        single("STFT", [normal(2, 500, 1)], [np.array(24), window]),
        single("DFT", [normal(2, 1100, 2) / 8], inverse=1),
        single("DFT", [normal(30, 3, 1)], [np.array(37), np.array(0)], onesided=1),
    ]
    check_both_ways(cases, fix_sizes, target, tmp_path)


def test_shapes_that_a_model_computes_from_open_sizes(target, tmp_path):
    text = """g (float[N,T,12] x, float[M,1] mask) => (heads, grown, halved, ramp, tail) {
        shape = Shape(x)
        zero = Constant<value_ints=[0]>()
        one = Constant<value_ints=[1]>()
        two = Constant<value_ints=[2]>()
        outer = Slice(shape, zero, two)
        inner = Constant<value_ints=[3, -1]>()
        split = Concat<axis=0>(outer, inner)
        heads = Reshape(x, split)

        minus = Constant<value_int=-1>()
        is_kept = Equal(outer, minus)
        wanted = Where(is_kept, one, outer)
        grown = Expand(mask, wanted)

        real = Cast<to=1>(shape)
        scales = Constant<value_floats=[1.0, 0.5, 1.0]>()
        scaled = Mul(real, scales)
        floored = Floor(scaled)
        sizes = Cast<to=7>(floored)
        halved = Resize<mode="linear">(x, "", "", sizes)

        count = ReduceProd<keepdims=0>(outer)
        ramp = Range(count, minus, minus)
        length = Gather(shape, one)
        middle = Div(length, two)
        tail = Slice(x, middle, length, one)
    }"""
    compiled = check([parsed(text, normal(2, 7, 12), normal(1, 1))], target, tmp_path, False)
    assert compiled.signature.results[0].shape == (None, None, 3, 4)


def test_convolutions_of_a_length_that_the_data_gives(target, tmp_path):
    text = """g (float[1,4,9] x, float[4] scales, float[4,4,3] w) => (y) {
        rows = Constant<value_ints=[1]>()
        image = Unsqueeze(x, rows)
        resized = Resize(image, "", scales)
        signal = Squeeze(resized, rows)
        first = Conv<pads=[1,1]>(signal, w)
        second = Conv<pads=[1,1]>(first, w)
        joined = Add(second, first)
        y = Add(joined, signal)
    }"""
    case = parsed(text, normal(1, 4, 9), f32([1, 1, 1, 2.75]), normal(4, 4, 3))
    check([case], target, tmp_path)


CONTROL_FLOW = """g (float[3,4] x, int64 n, bool flag)
        => (chosen, total, steps, longer, last, squares, joined) {
    chosen = If(flag) <
        then_branch = a () => (doubled) { doubled = Concat<axis=0>(x, x) },
        else_branch = b () => (negated) { negated = Neg(x) }>
    yes = Constant<value = bool {1}>()
    total, steps = Loop(n, yes, x) <
        body = counted (int64 i, bool c, float[3,4] s) => (c2, s2, out) {
        c2 = Identity(c)
        number = Cast<to=1>(i)
        grown = Mul(x, number)
        s2 = Add(s, grown)
        out = ReduceSum<keepdims=0>(s2)
    }>
    longer = Loop("", flag, x) <body = growing (int64 i, bool c, float[?,4] s) => (more, s2) {
        s2 = Concat<axis=0>(s, x)
        count = Size(s2)
        limit = Constant<value_int=40>()
        more = Less(count, limit)
    }>
    last, squares = Scan(total, steps) <num_scan_inputs=1, scan_input_directions=[1],
        body = each (float[3,4] s, float item) => (s2, square) {
            s2 = Sub(s, item)
            square = Mul(item, item)
        }>
    empty = SequenceEmpty()
    three = Constant<value_int=3>()
    rows = Loop(three, yes, empty) <
        body = listing (int64 i, bool c, seq(float) items) => (c2, more) {
        c2 = Identity(c)
        row = Gather(x, i)
        more = SequenceInsert(items, row)
    }>
    joined = ConcatFromSequence<axis=1, new_axis=1>(rows)
}"""


def test_branches_and_loops(target, tmp_path):
    x = normal(3, 4)
    compiled = check([parsed(CONTROL_FLOW, x, np.array(6), np.array(True))], target, tmp_path)
    chosen, total, steps, longer, *_ = compiled(x, np.array(0), np.array(False))
    assert steps.shape == (0,)
    for y in (-chosen, total, longer):
        np.testing.assert_array_equal(y, x)


@static_and_open
def test_each_carried_tensor_keeps_its_own_memory(fix_sizes, target, tmp_path):
    """Tensors that are computed side by side share an allocation, at different offsets."""
    body = """(int64 i, bool c, float[?] p, float[?] q, float[?] r) => (more, p2, q2, r2) {{
        more = {}
        p2 = Sub(q, a)
        q2 = Mul(r, b)
        r2 = Add(p, q)
    }}"""
    text = f"""g (float[5] x, int64 n, bool flag) => (y) {{
        a = Exp(x)
        b = Tanh(x)
        d = Sigmoid(x)
        yes = Constant<value = bool {{1}}>()
        e, f, g = Loop(n, yes, b, d, a) <body = counted {body.format("Identity(c)")}>
        h, j, k = Loop("", yes, g, e, f) <body = tested {body.format("Less(i, n)")}>
        u, v = If(flag) <
            then_branch = t () => (u1, v1) {{ u1 = Sub(h, j) v1 = Mul(k, e) }},
            else_branch = o () => (u2, v2) {{ u2 = Identity(j) v2 = Identity(d) }}>
        y = Concat<axis=0>(u, v, a, b, e, f, g, h, j, k)
    }}"""
    model, (x, count) = parsed(text, normal(5), np.array(2))
    path = saved(model if fix_sizes else with_open_sizes((model, []))[0], tmp_path)
    compiled = compile_vouched(path, target=target)
    for trips, flag in ((count, True), (count + 1, False), (count * 0, False)):
        assert_matches(compiled, path, [x, np.array(trips), np.array(flag)])


@static_and_open
def test_half_precision(fix_sizes, target, tmp_path):
    def half(*shape):
        return normal(*shape).astype(np.float16)

    image, long = half(1, 4, 6, 6), np.ones((2, 5000), np.float16)
    filled = """g (float16[3] x, float16 fill) => (y) {
        amounts = Constant<value_ints=[1, 2]>()
        y = Pad(x, amounts, fill)
    }"""
    cases = [
        single("ReduceMean", [long], [np.array([1])]),
        single("LayerNormalization", [half(3, 40) + 30], [half(40), half(40)]),
        single("LRN", [image * 600], size=3),
        single("Resize", [image], [None, f32([1, 1, 1.5, 2])], mode="linear"),
        single("Clip", [image, np.array(-0.25, np.float16)]),
        single("LSTM", [half(3, 2, 4)], [half(1, 12, 4), half(1, 12, 3)], hidden_size=3),
        parsed(filled, half(3), half(1).reshape(())),
    ]
    check_both_ways(cases, fix_sizes, target, tmp_path)


def quantised(x, scale, zero):
    return [x, f32(scale), np.array(zero, x.dtype)]


@pytest.mark.parametrize("dtype", ["u1", pytest.param("i1", marks=slow)])
def test_quantised_ops_of_onnx_runtime(dtype, target, tmp_path):
    """The scales keep the results from ties. The weights have 7 bits, because ONNX Runtime adds
    pairs of products in 16 bits on a processor without VNNI.
    """
    least = np.iinfo(dtype).min

    def op(name, shapes, **options):
        x, *others = (integers(dtype, least, least + 256, *shape) for shape in shapes)
        weights = quantised(x, 1 / 32, least + 100)[1:]
        weights += [y for other in others for y in quantised(other, 1 / 64, least + 140)]
        weights += quantised(x, 0.0123457 if "Softmax" in name else 0.0712347, least + 90)[1:]
        return single(f"com.microsoft.{name}", [x], weights, **options)

    image, matrix = (2, 3, 5, 7), integers("i1", -64, 64, 6, 20)
    gemm = [*quantised(integers(dtype, least, least + 256, 4, 20), 1 / 32, least + 128)]
    gemm += [matrix, np.abs(normal(6)) / 99, np.zeros(6, "i1"), integers("i4", -900, 900, 6)]
    packed = [integers("u1", 0, 256, 6, 2, 8), normal(12), integers("u1", 0, 256, 6)]
    cases = [
        op("QLinearAdd", [image, (3, 1, 1)]),
        op("QLinearMul", [image, image]),
        op("QLinearSigmoid", [image]),
        op("QLinearLeakyRelu", [image], alpha=0.2),
        op("QLinearGlobalAveragePool", [image], channels_last=1),
        op("QLinearAveragePool", [image], kernel_shape=[3, 3], pads=[1, 0, 1, 1]),
        single("com.microsoft.QGemm", gemm[:1], gemm[1:], transB=1, alpha=0.5),
        single("com.microsoft.DynamicQuantizeMatMul", [normal(3, 6)], [matrix, np.abs(normal(20))]),
        single("com.microsoft.MatMulNBits", [normal(3, 32)], packed, K=32, N=6, block_size=16),
    ]
    check(cases, target, tmp_path)


@slow
def test_the_rarer_ops_of_onnx_runtime(target, tmp_path):
    def op(name, *operands, **options):
        return single(f"com.microsoft.{name}", *operands, **options)

    image, matrix = integers("u1", 0, 256, 2, 5, 6, 3), integers("i1", -64, 64, 3, 4)
    before, after = [f32(1 / 32), np.uint8(100)], [f32(0.0712347), np.uint8(90)]
    filters = quantised(integers("i1", -64, 64, 4, 3, 2, 2), 1 / 128, 0)
    x = normal(2, 3, 4, 4)
    cases = [
        op("QLinearWhere", [image > 99, image], [*before, ~image, *after, *after]),
        op("QLinearConv", [image], [*before, *filters, *after], channels_last=1),
        op("MatMulIntegerToFloat", [image], [matrix, before[0], np.abs(normal(4)), before[1]]),
        op("QuantizeLinear", [x], after),
        op("DequantizeLinear", [image], before),
        op("Gelu", [x]),
        op("TransposeMatMul", [x, -x], transA=1),
        op("GridSample", [x, normal(2, 3, 3, 2)]),
        op("Trilu", [x], upper=0),
        single("SimplifiedLayerNormalization", [x], [normal(4)]),
    ]
    check(cases, target, tmp_path)


@slow
def test_sequences(target, tmp_path):
    text = """g (float[4,3] x, int64 n) => (chosen, joined, count) {
        one = Constant<value_int=1>()
        negated = Neg(x)
        pair = SequenceConstruct(x, negated)
        chosen = SequenceAt(pair, n)
        rows = SplitToSequence<keepdims=0>(x)
        fewer = SequenceErase(rows, one)
        first = SequenceAt(rows, one)
        shifted = SequenceMap(fewer, first) <body = b (float[3] a, float[3] b) => (float[3] c) {
            c = Add(a, b)
        }>
        wrapped = Optional(shifted)
        items = OptionalGetElement(wrapped)
        joined = ConcatFromSequence<axis=0>(items)
        count = SequenceLength(items)
    }"""
    check([parsed(text, normal(4, 3), np.array(-1))], target, tmp_path)


def test_fused_ops_of_onnx_runtime(target, tmp_path):
    x, vectors = normal(2, 5, 8), [normal(8) for _ in range(3)]
    clipped = {"activation": "Clip", "activation_params": [0.0, 0.6], "pads": [1] * 4}
    leaky = {"activation": "LeakyRelu", "activation_alpha": 0.3, "transB": 1}
    cases = [
        single("com.microsoft.BiasGelu", [x], vectors[:1]),
        single("com.microsoft.FastGelu", [x]),
        single("com.microsoft.QuickGelu", [x]),
        single("com.microsoft.FusedConv", [normal(1, 2, 5, 5)], [normal(3, 2, 3, 3)], **clipped),
        single("com.microsoft.FusedGemm", [x[0]], [normal(8, 8), vectors[0]], **leaky),
        single(
            "com.microsoft.FusedMatMul", [x, normal(3, 2, 8)], transBatchB=1, transB=1, alpha=0.5
        ),
        single("com.microsoft.SkipLayerNormalization", [x, -x * x], vectors),
        single("com.microsoft.SkipSimplifiedLayerNormalization", [x, -x * x], vectors[:2]),
    ]
    check(cases, target, tmp_path)


@slow
@pytest.mark.parametrize("fix_sizes", [True, False])
def test_attention_of_onnx_runtime(fix_sizes, target, tmp_path):
    def op(name, inputs, weights=(), results=1, **options):
        case = single(f"com.microsoft.{name}", inputs, weights, results, **options)
        return case if fix_sizes else with_open_sizes(case, [0, 1])

    x, narrow, tables = normal(2, 3, 32), normal(2, 3, 16), [normal(9, 8), normal(9, 8)]
    flags, past = np.int32([[1, 1, 1], [1, 1, 0]]), [normal(2, 1, 4, 16), normal(2, 1, 4, 16)]
    projection, heads = [normal(32, 48), normal(48)], {"num_heads": 2}
    grouped = {"results": 3, "kv_num_heads": 1, "do_rotary": 1, **heads}
    later, first = [np.int32([6, 6]), np.int32(7)], [np.int32([2, 2]), np.int32(3)]
    integral = [integers("i1", -64, 64, 32, 48), normal(48), f32(0.02), f32(0.01), flags]
    embeddings = [normal(5, 8), normal(4, 8), normal(2, 8), normal(8), normal(8), flags]
    cases = [
        op("Attention", [x], [*projection, np.int32([3, 2])], **heads),
        op(
            "Attention",
            [x],
            [*projection, None, normal(2, 2, 2, 4, 8)],
            2,
            unidirectional=1,
            **heads,
        ),
        op("QAttention", [integers("u1", 0, 99, 2, 3, 32)], integral, **heads),
        op("MultiHeadAttention", [x, -x, narrow], [normal(80), flags, normal(1, 2, 3, 3)], **heads),
        op("RotaryEmbedding", [x], [np.array([4]), *tables], interleaved=1),
        op("RotaryEmbedding", [x], [np.array([[0, 1, 2], [5, 4, 3]]), *tables]),
        op("GroupQueryAttention", [x, narrow, -narrow], [None, None, *first, *tables], **grouped),
        op(
            "GroupQueryAttention",
            [x[:1], narrow[:1], -narrow[:1]],
            [*(p[:1] for p in past), later[0][:1], later[1], *tables],
            local_window_size=3,
            softcap=0.5,
            **grouped,
        ),
        op("EmbedLayerNormalization", [flags * 4, 1 - flags], embeddings, 2),
    ]
    check(cases, target, tmp_path, fix_sizes)


@static_and_open
def test_einstein_sums_and_determinants(fix_sizes, target, tmp_path):
    singular = np.concatenate([normal(3, 6, 6) * 2, np.zeros((1, 6, 6), f32)])
    chain = [normal(2, 3, 4), normal(2, 4, 5), normal(5, 6)]
    cases = [
        single("Einsum", chain, equation="...ij,...jk,kl->l...i"),
        single("Einsum", [normal(3, 3, 4), normal(5)], equation="iij,k"),
        single("Det", [singular]),
    ]
    check_both_ways(cases, fix_sizes, target, tmp_path)
