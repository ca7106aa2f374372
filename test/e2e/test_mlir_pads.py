"""A pad gives the same cells before and after `--promote-pads-to-l1`, in a kernel or not."""

import numpy as np
import pytest
from programs import DTYPES, TARGETS, Program, padded

PROMOTE = "--promote-pads-to-l1"
MODES = ["reflect", "replicate", "circular"]


def assert_promoted(path):
    text = path.read_text()
    assert "dma.start_tensor_copy" in text and "tensor.pad" not in text and "dma.pad" not in text


@pytest.mark.parametrize("target", TARGETS)
def test_static_pads_are_kernels(target, tmp_path):
    program = Program()
    x = program.input((5, 37))
    amounts = {
        "low": ([2, 3], [0, 0]),
        "high": ([0, 0], [1, 70]),
        "crop": ([-1, -5], [-2, -3]),
        "crop and grow": ([-2, 4], [3, -9]),
        "crop all of the source": ([-6, 0], [3, 0]),
        "crop all from the end": ([0, 40], [0, -39]),
    }
    for case, (low, high) in amounts.items():
        program.expect(case, program.pad(x, low, high, 1.5))
    program.expect("nofold", program.pad(x, [1, 0], [0, 1], nofold=True))
    program.expect("negative zero", program.pad(x, [1, 0], [0, 1], -0.0))
    program.expect("infinity", program.pad(x, [1, 0], [0, 1], -np.inf))
    program.expect("one cell", program.pad(program.input((1, 1, 1)), [0, 2, 0], [0, 0, 1], 2))
    x6 = program.input((2, 1, 3, 2, 2, 3))
    program.expect("six axes", program.pad(x6, [1, 0, 0, 1, 0, 1], [0, 1, 1, 0, 0, 2], 2))
    argument = program.given(7, scalar=True)
    program.expect("fill from an argument", program.pad(x, [1, 1], [2, 2], argument))
    square = program.emit(
        f"arith.mulf {argument.name}, {argument.name} : $T", 49, "f32", scalar=True
    )
    program.expect("fill computed outside", program.pad(x, [1, 2], [2, 2], square))
    anything = padded(np.zeros(x.shape, bool), [1, 2], [3, 4], True)
    program.expect("poison", program.pad(x, [1, 2], [3, 4], None), anything)
    for mode in MODES:
        program.expect(mode, program.fold(x, [4, 0], [1, 36], mode, "start_tensor_copy"))
    assert_promoted(path := program.write(tmp_path, PROMOTE))
    assert program.check(path, target) == ["pad"] * len(program.results)


@pytest.mark.parametrize("target", TARGETS)
def test_element_types(target, tmp_path):
    program = Program()
    for element in [name for name in DTYPES if name != "index"]:  # IREE stores no indices.
        program.expect(element, program.pad(program.input((3, 21), element), [1, 2], [0, 3], 1))
    assert_promoted(path := program.write(tmp_path, PROMOTE))
    kinds = program.check(path, target)
    assert kinds.count("pad") == len(set(DTYPES) - {"index", "complex<f32>"})


@pytest.mark.parametrize("specialised", [True, False])
def test_dynamic_shapes_and_amounts(specialised, tmp_path):
    program = Program()
    static, dynamic = program.input((4, 6)), program.input((5, 3), dynamic=True)
    two, less = (program.given(n, "index", scalar=True) for n in (2, -1))
    program.expect("shape", program.pad(dynamic, [1, 0], [2, 3], 5))
    program.expect("amounts", program.pad(static, [two, 1], [0, two], 5))
    program.expect("both", program.pad(dynamic, [two, less], [less, two], 5))
    program.expect("crop", program.pad(dynamic, [-1, 1], [1, -2], 5))
    program.expect("empty source", program.pad(program.input((0, 3)), [1, 0], [1, 1], 5))
    for mode in MODES:
        program.expect(mode, program.fold(dynamic, [4, 0], [1, 2], mode, "start_tensor_copy"))
    assert_promoted(path := program.write(tmp_path, PROMOTE))
    assert program.check(path, specialised=specialised).count("pad") == 5
    if not specialised:
        program.check_by_iree(path)


@pytest.mark.slow
def test_slices_and_pads_of_pads(tmp_path):
    program = Program()
    x, offset = program.input((6, 9)), program.given(3, "index", scalar=True)
    pad = program.pad(x, [2, 1], [3, 2], 4)
    program.expect("corner", program.slice(pad, [0, 0], [4, 4], [1, 1]))
    program.expect("strided", program.slice(pad, [1, 0], [5, 4], [2, 3]))
    program.expect("only padding", program.slice(pad, [8, 0], [3, 12], [1, 1]))
    program.expect("moving", program.slice(pad, [offset, offset], [8, 9], [1, 1]))
    program.expect("whole", pad)
    for mode in MODES:
        folded = program.fold(x, [2, 3], [1, 4], mode)
        program.expect(f"slice of {mode}", program.slice(folded, [1, 1], [4, 5], [2, 3]))
        program.expect(f"zeros after {mode}", program.pad(folded, [0, 0], [2, 1]))
        program.expect(f"{mode} twice", program.fold(folded, [3, 0], [0, 2], mode))
    for inner, outer in [(0, 0), (4, 0), (0, 4), (4, 4)]:
        for high in ([1, 2], [-1, -2]):
            first = program.pad(x, [1, -1], high, inner)
            program.expect((inner, outer, *high), program.pad(first, [0, 0], [2, 3], outer))
    program.expect(
        "crop of a pad", program.pad(program.pad(x, [2, 2], [2, 2], 4), [-3, -1], [1, -3])
    )
    assert_promoted(path := program.write(tmp_path, PROMOTE))
    program.check(path)
    program.check(program.write(tmp_path))


def test_declined_pads_are_still_right(tmp_path):
    program = Program()
    x = program.input((3, 4), "i32")
    rows, columns = np.indices((6, 7))
    cells = np.where(padded(np.ones(x.shape, bool), [1, 2], [2, 1], False), 0, rows * columns)
    text = f"""tensor.pad {x.name} low[1, 2] high[2, 1] {{ ^bb0(%i: index, %j: index):
        %n = arith.muli %i, %j : index
        %fill = arith.index_cast %n : index to i32
        tensor.yield %fill : i32 }} : {x.type} to $T"""
    program.expect("indices", program.emit(text, cells + padded(x.cells, [1, 2], [2, 1], 0), "i32"))
    program.expect("too large", large := program.pad(x, [9, 9], [9, 9], 2))
    program.expect("a window that fits", program.slice(large, [8, 8], [4, 4], [1, 1]))
    text = (path := program.write(tmp_path, f"{PROMOTE}=l1-bytes=256")).read_text()
    assert (text.count("tensor.pad"), text.count("dma.start_tensor_copy")) == (2, 1)
    program.check(path)


@pytest.mark.parametrize("passes", [(), (PROMOTE,)], ids=str)
def test_pads_in_loops(passes, tmp_path):
    program = Program()
    x = program.input((4, 6))
    zero, one, three = (program.constant(n, "index").name for n in (0, 1, 3))
    fill = program.constant(9).name
    loop = f"scf.for %n = {zero} to {three} step {one} iter_args(%t = {x.name}) -> $T"
    body = f"{{ ^bb0(%i: index, %j: index): tensor.yield {fill} : f32 }}"

    shift = f"""{loop} {{ %p = "dma.pad"(%t, {fill}) {{mode = "constant",
        low = array<i64: 0, 1>, high = array<i64: 0, -1>}} : ($T, f32) -> $T
        scf.yield %p : $T }}"""
    program.expect("carried", program.emit(shift, padded(x.cells, [0, 3], [0, -3], 9), "f32"))

    pad = program.pad(x, [1, 1], [1, 1], 2)
    taps = f"""{loop} {{
        %s = tensor.extract_slice {pad.name}[%n, %n] [4, 6] [1, 1] : {pad.type} to $T
        %sum = arith.addf %t, %s : $T
        scf.yield %sum : $T }}"""
    cells = x.cells + sum(pad.cells[n : n + 4, n : n + 6] for n in range(3))
    program.expect("windows", program.emit(taps, cells, "f32"))

    growing = f"""{loop} {{ %p = tensor.pad %t low[%n, 0] high[0, 0] {body} : $T to tensor<?x6xf32>
        %s = tensor.extract_slice %p[0, 0] [4, 6] [1, 1] : tensor<?x6xf32> to $T
        scf.yield %s : $T }}"""
    program.expect("amounts", program.emit(growing, padded(x.cells, [3, 0], [-3, 0], 9), "f32"))
    program.check(program.write(tmp_path, *passes))
