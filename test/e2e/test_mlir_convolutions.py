"""Each of linalg's convolutions, products and poolings is one kernel, with its pad folded in."""

import numpy as np
import pytest
from batches import each
from iree.compiler.dialects import linalg
from programs import TARGETS, Program

CONVOLUTIONS = {
    "conv_1d": "w,w->w",
    "conv_2d": "hw,hw->hw",
    "conv_3d": "dhw,dhw->dhw",
    "conv_1d_ncw_fcw": "ncw,fcw->nfw",
    "conv_1d_nwc_wcf": "nwc,wcf->nwf",
    "conv_2d_nchw_fchw": "nchw,fchw->nfhw",
    "conv_2d_nchw_fchw_q": "nchw,fchw->nfhw",
    "conv_2d_ngchw_fgchw": "ngchw,fgchw->ngfhw",
    "conv_2d_ngchw_gfchw": "ngchw,gfchw->ngfhw",
    "conv_2d_ngchw_gfchw_q": "ngchw,gfchw->ngfhw",
    "conv_2d_nhwc_fhwc": "nhwc,fhwc->nhwf",
    "conv_2d_nhwc_fhwc_q": "nhwc,fhwc->nhwf",
    "conv_2d_nhwc_hwcf": "nhwc,hwcf->nhwf",
    "conv_2d_nhwc_hwcf_q": "nhwc,hwcf->nhwf",
    "conv_2d_nhwgc_gfhwc": "nhwgc,gfhwc->nhwgf",
    "conv_2d_nhwgc_gfhwc_q": "nhwgc,gfhwc->nhwgf",
    "conv_3d_ncdhw_fcdhw": "ncdhw,fcdhw->nfdhw",
    "conv_3d_ndhwc_dhwcf": "ndhwc,dhwcf->ndhwf",
    "conv_3d_ndhwc_dhwcf_q": "ndhwc,dhwcf->ndhwf",
    "depthwise_conv_1d_ncw_cw": "ncw,cw->ncw",
    "depthwise_conv_1d_nwc_wc": "nwc,wc->nwc",
    "depthwise_conv_1d_nwc_wcm": "nwc,wcm->nwcm",
    "depthwise_conv_2d_nchw_chw": "nchw,chw->nchw",
    "depthwise_conv_2d_nhwc_hwc": "nhwc,hwc->nhwc",
    "depthwise_conv_2d_nhwc_hwc_q": "nhwc,hwc->nhwc",
    "depthwise_conv_2d_nhwc_hwcm": "nhwc,hwcm->nhwcm",
    "depthwise_conv_2d_nhwc_hwcm_q": "nhwc,hwcm->nhwcm",
    "depthwise_conv_3d_ncdhw_cdhw": "ncdhw,cdhw->ncdhw",
    "depthwise_conv_3d_ndhwc_dhwc": "ndhwc,dhwc->ndhwc",
    "depthwise_conv_3d_ndhwc_dhwcm": "ndhwc,dhwcm->ndhwcm",
}
POOLINGS = [
    *("nchw_max", "nchw_sum", "ncw_max", "ncw_sum", "ndhwc_max", "ndhwc_min", "ndhwc_sum"),
    *(f"{axes}_{how}" for axes in ("nwc", "nhwc") for how in ("sum", "max", "min")),
    *(f"{axes}_{how}_unsigned" for axes in ("nwc", "nhwc") for how in ("max", "min")),
]
SIZES = {"n": 2, "g": 3, "c": 5, "f": 7, "m": 2, "d": 4, "h": 6, "w": 11}
TAPS = {"d": 2, "h": 3, "w": 2}
PROMOTE, GEMM = "--promote-pads-to-l1", "--conv-to-implicit-gemm"


def padded_input(program, axes, element="f32", fill=0, **kind):
    x = program.input([SIZES[axis] for axis in axes], element, **kind)
    low = [{"d": 1, "w": 2}.get(axis, 0) for axis in axes]
    return program.pad(x, low, [int(axis in "hw") for axis in axes], fill)


def convolution(program, op, number, element="f32", result=None, dynamic=False):
    """`op` after a pad. Its `number` varies the steps, the filter and the initial value."""
    image_axes, filter_axes = CONVOLUTIONS[op].split("->")[0].split(",")
    shifts, rank = (), sum(axis in TAPS for axis in filter_axes)
    if op.endswith("_q"):
        element, result = "i8", "i32"
        shifts = program.constant(-2, "i32"), program.constant(3, "i32")
    x = padded_input(program, image_axes, element, fill=number % 4 == 1, dynamic=dynamic)
    shape = [(SIZES | TAPS)[axis] for axis in filter_axes]
    constant = number % 2 and not dynamic
    w = program.weights(shape, element) if constant else program.input(shape, element)
    steps = [[1 + (number + axis) % period for axis in range(rank)] for period in (3, 2)]

    def initial(shape):
        if number % 3:
            return program.zeros(shape, result or element, dynamic)
        return program.input(shape, result or element, dynamic=dynamic)

    steps = steps if len(image_axes) > rank else ()
    return program.convolve(op, CONVOLUTIONS[op], x, w, *steps, into=initial, shifts=shifts)


def assert_only_kernels(program, path, target, kinds):
    """Nothing runs but these kernels, so there is no padded tensor and no im2col matrix."""
    assert program.check(path, target) == kinds
    assert program.host_tensors(path) == []


def test_the_tables_name_every_op():
    classes = [getattr(linalg, name) for name in dir(linalg) if name.endswith("Op")]
    ops = {op.OPERATION_NAME.removeprefix("linalg.") for op in classes}
    assert {op for op in ops if "conv_" in op} == set(CONVOLUTIONS)
    assert {op[8:] for op in ops if op.startswith("pooling_")} == set(POOLINGS)


@pytest.mark.parametrize("target", TARGETS)
def test_every_named_convolution(target, tmp_path):
    program = Program()
    for number, op in enumerate(CONVOLUTIONS):
        program.expect(op, convolution(program, op, number))
    path = program.write(tmp_path, GEMM)
    assert "linalg.conv" not in path.read_text() and "linalg.depthwise" not in path.read_text()
    assert_only_kernels(program, path, target, ["conv"] * len(CONVOLUTIONS))


@pytest.mark.parametrize(
    "passes",
    each([(), (PROMOTE,), (GEMM, PROMOTE), (PROMOTE, GEMM)], [(), (GEMM, PROMOTE)]),
    ids=str,
)
def test_what_the_passes_print_is_the_same_program(passes, tmp_path):
    program = Program()
    program.expect("static", convolution(program, "conv_2d_nhwgc_gfhwc", 1))
    program.expect("dynamic", convolution(program, "conv_2d_nchw_fchw", 3, dynamic=True))
    x = program.fold(program.input((2, 9, 3), dynamic=True), [0, 2, 0], [0, 1, 0], "reflect")
    w = program.weights((3, 3))
    program.expect("reflect", program.convolve("depthwise_conv_1d_nwc_wc", "nwc,wc->nwc", x, w))
    assert_only_kernels(program, program.write(tmp_path, *passes), "cpu", ["conv"] * 3)


@pytest.mark.parametrize("passes", [(GEMM,), (GEMM, PROMOTE)], ids=str)
def test_sizes_that_stay_open(passes, tmp_path):
    program = Program()
    for number, op in enumerate(["conv_2d_nhwc_hwcf", "depthwise_conv_1d_nwc_wcm"]):
        program.expect(op, convolution(program, op, number, dynamic=True))
    path = program.write(tmp_path, *passes)
    assert program.check(path, specialised=False) == ["conv"] * 2
    program.check_by_iree(path)


@pytest.mark.parametrize("target", TARGETS)
def test_element_types(target, tmp_path):
    program = Program()
    pairs = ["f16 f16", "bf16 bf16", "f64 f64", "f16 f32", "bf16 f32", "f32 f64", "f32 f16"]
    pairs += ["i8 i8", "i8 i32", "i16 i64", "i32 i32", "i8 f32"]
    for number, pair in enumerate(pairs):
        program.expect(pair, convolution(program, "conv_2d_nhwc_fhwc", number, *pair.split()))
    assert_only_kernels(program, program.write(tmp_path), target, ["conv"] * len(pairs))


def test_half_precision_sums_are_kept_in_f32(tmp_path):
    program = Program()
    for element in ("f16", "bf16"):  # In either type, 2048 + 1 is 2048.
        a, b = (program.given(np.ones(shape), element) for shape in [(2, 4096), (4096, 3)])
        program.expect(element, program.matmul(a, b))
    assert program.check(program.write(tmp_path)) == ["matmul"] * 2


@pytest.mark.parametrize("target", TARGETS)
def test_every_named_pooling(target, tmp_path):
    program = Program()
    for number, name in enumerate(POOLINGS):
        axes, element = (
            name.split("_")[0],
            "i32" if "unsigned" in name or number % 4 == 2 else "f32",
        )
        taps = "".join(axis for axis in axes if axis in TAPS)
        x = padded_input(program, axes, element, fill=-1)
        w = program.empty([TAPS[axis] for axis in taps], element)

        def initial(shape, number=number, element=element):
            if number % 3:
                return program.fill(shape, program.constant(1, element))
            return program.input(shape, element)

        steps = [[1 + (number + n) % period for n in range(len(taps))] for period in (3, 2)]
        op = f"pooling_{name}", f"{axes},{taps}->{axes}"
        program.expect(name, program.convolve(*op, x, w, *steps, into=initial))
    assert_only_kernels(program, program.write(tmp_path, GEMM), target, ["pool"] * len(POOLINGS))


@pytest.mark.parametrize("target", TARGETS)
def test_products(target, tmp_path):
    program, sizes = Program(), {"b": 3, "m": 9, "n": 21, "k": 19, "l": 2}
    products = [
        ("matmul", "mk,kn->mn"),
        ("batch_matmul", "bmk,bkn->bmn"),
        ("batch_reduce_matmul", "bmk,bkn->mn"),
        ("matvec", "mk,k->m"),
        ("vecmat", "k,kn->n"),
        ("batch_matvec", "bmk,bk->bm"),
        ("batch_vecmat", "bk,bkn->bn"),
        ("dot", "k,k->"),
        ("quantized_matmul", "mk,kn->mn"),
        ("quantized_batch_matmul", "bmk,bkn->bmn"),
        *(("contract", axes) for axes in ("km,nk->nm", "mlbk,kln->bnm", "bmk,kn->bmn")),
    ]
    for number, (op, axes) in enumerate(products):
        parts = axes.replace("->", ",").split(",")
        first, second, third = ([sizes[axis] for axis in part] for part in parts)
        element, result = ("i8", "i32") if "quantized" in op else ("f32", "f32")
        a, out = program.input(first, element), program.input(third, result)
        b = (program.weights if number % 2 else program.input)(second, element)
        shifts = [program.constant(n, "i32") for n in (1, -2) if "quantized" in op]
        cells = out.wide + np.einsum(axes, a.wide - bool(shifts), b.wide + 2 * bool(shifts))
        loops = ", ".join(dict.fromkeys("".join(parts)))
        maps = ", ".join(f"affine_map<({loops}) -> ({', '.join(part)})>" for part in parts)
        maps = f"indexing_maps = [{maps}]" if op == "contract" else ""
        program.expect(f"{op} {axes}", program.named(op, [a, b, *shifts], out, cells, maps))
    assert_only_kernels(program, program.write(tmp_path, GEMM), target, ["matmul"] * len(products))


@pytest.mark.parametrize("target", TARGETS)
def test_generics(target, tmp_path):
    program = Program()
    multiply = "%t = arith.mulf %b, %a : f32\n%y = arith.addf %t, %c : f32"

    def case(name, loops, x, x_axes, w, w_axes, cells, axes, body=multiply, start=0):
        out = program.fill(cells.shape, program.constant(start))
        inputs = [(x, x_axes), (w, w_axes)][:: -1 if name == "filter first" else 1]
        program.expect(name, program.generic(loops, inputs, (out, axes), body, cells))

    x = program.pad(program.input((5, 20)), [0, 2], [0, 1])
    w = program.weights((4, 3, 5))
    taps = x.wide[:, np.arange(9)[:, None] * 2 + np.arange(3) * 3]
    cells = np.einsum("cpr,krc->pk", taps, w.wide)
    case("filter first", "rkcp", x, ["c", "r * 3 + p * 2"], w, "krc", cells, "pk")

    distance = "%t = arith.subf %a, %b : f32\n%u = math.absf %t : f32\n%y = arith.addf %c, %u : f32"
    cells = np.abs(taps[..., None] - w.wide.T[:, None]).sum((0, 2))
    case("no product", "pkrc", x, ["c", "p * 2 + r * 3"], w, "krc", cells, "pk", distance)

    dilate = "%t = arith.addf %a, %b : f32\n%y = arith.maximumf %c, %t : f32"
    cells = (taps[..., None] + w.wide.T[:, None]).max((0, 2))
    case("max plus", "pkrc", x, ["c", "p * 2 + r * 3"], w, "krc", cells, "pk", dilate, -np.inf)

    x, w = program.input((7, 12)), program.input((3, 2, 4))
    cells = np.einsum("pgc,gkc->pgk", x.wide.reshape(7, 3, 4), w.wide)
    case("groups in one axis", "pgkc", x, ["p", "g * 4 + c"], w, "gkc", cells, "pgk")

    x, w = program.input((30,)), program.weights((3, 4))
    taps = x.wide[np.arange(17)[:, None, None] + np.arange(3)[:, None] * 5 + np.arange(4)]
    cells = np.einsum("prs,rs->p", taps, w.wide)
    case("two taps on one axis", "prs", x, ["p + r * 5 + s"], w, "rs", cells, "p")
    assert_only_kernels(program, program.write(tmp_path, GEMM), target, ["conv"] * 5)


@pytest.mark.parametrize("target", TARGETS)
def test_loops_of_one_trip_and_operands_that_repeat(target, tmp_path):
    program = Program()
    for m, k, n in [(1, 1, 1), (5, 1, 1), (1, 1, 5), (4, 1, 3)]:
        program.expect((m, k, n), program.matmul(program.input((m, k)), program.weights((k, n))))
    x = program.pad(program.input((1, 1, 1, 2)), [0, 1, 1, 0], [0, 1, 1, 0], 2)
    program.expect("one cell, padded", program.conv2d(x, program.weights((3, 3, 2, 1))))
    x = program.input((1, 4, 5, 2))
    program.expect("unread cells", program.conv2d(x, program.weights((1, 1, 2, 3)), [4, 7]))
    x = program.input((6, 6))
    program.expect("its own filter", program.matmul(x, program.transpose(x, (1, 0))))
    for axis in (0, 1):
        repeated = program.broadcast(program.weights((6,)), (6, 6), [axis])
        program.expect(f"image along {axis}", program.matmul(repeated, x))
        program.expect(f"filter along {axis}", program.matmul(x, repeated))
    kinds = program.check(program.write(tmp_path), target)
    assert kinds.count("conv") + kinds.count("matmul") == len(program.results)


def test_what_no_kernel_takes_is_still_right(tmp_path):
    program = Program()
    a, b = program.input((4, 5), "i8"), program.input((5, 3), "i8")
    shifts = [program.given(n, "i32", scalar=True) for n in (1, 2)]
    cells, out = (a.wide - 1) @ (b.wide - 2), program.zeros((4, 3), "i32")
    program.expect("zero points", program.named("quantized_matmul", [a, b, *shifts], out, cells))
    a, b = program.input((2, 3, 4, 2)), program.input((3, 3, 2, 2))
    cells = np.einsum("mkac,nkbc->mnab", a.wide, b.wide)
    program.expect(
        "mmt4d", program.named("mmt4d", [a, b], program.zeros(cells.shape, "f32"), cells)
    )
    program.expect("no channels", program.matmul(program.input((3, 0)), program.input((0, 2))))
    a, b = program.input((3, 4), "complex<f32>"), program.input((4, 2), "complex<f32>")
    out = program.zeros((3, 2), "complex<f32>")
    program.expect("complex", program.named("matmul", [a, b], out, a.cells @ b.cells))
    assert not {"conv", "matmul"} & set(program.check(program.write(tmp_path, GEMM)))
