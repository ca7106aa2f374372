"""Calls and files that IREE's runtime would take on trust."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from layers import Call
from torch._subclasses import FakeTensorMode

import padc
from padc.frontends import import_model

T = "tensor<?x?xf32>"
PRODUCT = f"""
func.func @main(%a: {T}, %b: {T}, %c: {T}) -> {T} {{
  %y = linalg.matmul ins(%a, %b : {T}, {T}) outs(%c : {T}) -> {T}
  return %y : {T}
}}
"""


def ones(*shape):
    return np.ones(shape, np.float32)


def written(folder, text):
    (folder / "model.mlir").write_text(text)
    return folder / "model.mlir"


@pytest.fixture(scope="module")
def product(tmp_path_factory):
    return padc.compile(written(tmp_path_factory.mktemp("guards"), PRODUCT))


def test_dynamic_sizes_must_agree(product):
    with pytest.raises(padc.Error) as raised:
        product(ones(2, 3), ones(4000, 5), ones(2, 5))
    assert "model.mlir:3:8 needs axis 1 of operand 0 and axis 0 of operand 1" in str(raised.value)
    assert "(the inputs were float32[2, 3], float32[4000, 5], float32[2, 5])" in str(raised.value)
    assert product(ones(2, 3), ones(3, 1), ones(2, 1)).tolist() == [[4], [4]]


def test_dynamic_sizes_of_onnx_must_agree(tmp_path):
    header = '<ir_version: 9, opset_import: ["": 17]>'
    text = "g (float[N] a, float[M] b) => (float[K] y) { y = Add(a, b) }"
    onnx.save(onnx.parser.parse_model(f"{header} {text}"), tmp_path / "add.onnx")
    add = padc.compile(tmp_path / "add.onnx")
    assert add(ones(3), ones(3)).tolist() == [2] * 3
    with pytest.raises(padc.Error, match="to have one size"):
        add(ones(4000), ones(3))


def test_empty_strided_negated_and_aliased_inputs_of_dynamic_size(product):
    x = torch.randn(6, 6)
    for a, b, c in [
        (x[:0], x, x[:0]),
        (x[:, :0], x[:0], x),
        (x, x, x),
        (torch._neg_view(x), x.t(), x[0].expand(6, 6)),
        (x[1:, 1::2], x[::2], x[1:]),
    ]:
        torch.testing.assert_close(product(a, b, c), a @ b + c)
    backwards = x.numpy()[::-1, ::-1]
    torch.testing.assert_close(
        product(backwards, ones(6, 6), backwards * 0)[::-1, 0].copy(), x.sum(1).numpy()
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (torch.ones(2, 2).to_sparse(), "a torch.sparse_coo tensor"),
        (torch.ones(2, 2, device="meta"), "on meta, not cpu"),
        (np.ma.ones((2, 2), np.float32), "a MaskedArray"),
        (np.ones((2, 2), ml_dtypes.bfloat16), r"bfloat16\[2, 2\]"),
        (torch.ones(2), r"float32\[2\]"),
    ],
)
def test_wrong_inputs_of_dynamic_size(product, given, message):
    with pytest.raises(
        padc.Error, match=f"input 1: expected float32.\\?, \\?., but got .*{message}"
    ):
        product(torch.ones(2, 2), given, torch.ones(2, 2))


V, FOUR = "tensor<?xf32>", "%i = arith.constant 4 : index\n"


@pytest.mark.parametrize(
    ("body", "result", "fits", "message"),
    [
        (f"%y = arith.mulf %a, %b : {V}", V, 4, "operands of one size"),
        (f"%y = tensor.cast %a : {V} to tensor<5xf32>", "tensor<5xf32>", 5, "a tensor<5xf32>"),
        (f"{FOUR}%y = tensor.extract %a[%i] : {V}", "f32", 5, "an index within axis 0"),
        (
            f"%y = tensor.extract_slice %a[1][2][2] : {V} to tensor<2xf32>",
            "tensor<2xf32>",
            4,
            "a slice within axis 0",
        ),
        (
            f"{FOUR}%y = tensor.insert_slice %a into %b[0][%i][1] : {V} into {V}",
            V,
            4,
            "a source of its sizes",
        ),
        (
            f"%y = linalg.conv_1d ins(%a, %b : {V}, {V}) outs(%b : {V}) -> {V}",
            V,
            7,
            "more elements on axis 0 of operand 0",
        ),
    ],
    ids=["elementwise", "cast", "extract", "slice", "insert", "window"],
)
def test_each_op_takes_the_least_size_and_no_less(tmp_path, body, result, fits, message):
    """Example inputs decide the checks at once, which spares a compile for each op."""
    text = f"func.func @main(%a: {V}, %b: {V}) -> {result} {{ {body}\nreturn %y : {result} }}"
    path = written(tmp_path, text)
    assert "cf.assert" not in str(import_model(path, [ones(fits), ones(4)]).module)
    assert message in str(import_model(path).module)
    with pytest.raises(padc.Error):
        import_model(path, [ones(fits - 1), ones(4)])


@pytest.fixture(scope="module")
def doubling():
    return padc.compile(Call(lambda x, y: x.mul_(2) + y), [torch.zeros(32), torch.zeros(32)])


@pytest.mark.parametrize("kind", [torch.Tensor.detach, torch.Tensor.numpy])
def test_a_changed_input_must_lie_apart_from_the_others(doubling, kind):
    whole = kind(torch.ones(64))
    for other in (whole[:32], whole[31:63], whole[::2]):
        with pytest.raises(padc.Error, match="input 0, which .* shares memory with input 1"):
            doubling(whole[:32], other)
    assert doubling(whole[::2], whole[1::2]).tolist() == [3] * 32
    assert doubling(whole[:32], whole[32:]).tolist() == [6, 3] * 16


def test_a_changed_input_must_be_writable(doubling):
    with pytest.raises(padc.Error, match="input 0: .* more than one element"):
        doubling(torch.ones(1).expand(32), torch.ones(32))
    with pytest.raises(padc.Error, match="input 0: .* a read-only array"):
        doubling(np.broadcast_to(np.float32(1), 32), np.ones(32, np.float32))


@pytest.mark.filterwarnings("ignore:.*(nested tensors|data pointer of FakeTensor)")
def test_tensors_that_hold_no_plain_cells(doubling, product):
    for call, shape in [
        (lambda x: doubling(torch.ones(32), x), [32]),
        (lambda x: product(torch.ones(2, 2), x, torch.ones(2, 2)), [2, 2]),
    ]:
        x, pair = torch.ones(shape), torch.ones(2, *shape)
        for function, given, message in [
            (call, torch.nested.nested_tensor(list(pair)), "a nested tensor"),
            (call, FakeTensorMode().from_tensor(x), "a fake tensor"),
            (torch.vmap(call), pair, "a tensor inside vmap"),
            (torch.func.functionalize(call), x, "a tensor inside vmap"),
        ]:
            with pytest.raises(padc.Error, match=f"expected float32.*, but got {message}"):
                function(given)
    x, strided = torch.ones(32), torch.ones(64)[::2]
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(padc.Error, match="Fake"):
        doubling(x, strided)


def test_an_index_out_of_range_reads_nan():
    def forward(table, at):
        return torch.embedding(table, at), table[at], table[0].gather(0, at)

    table, at = torch.randn(4, 4), torch.tensor([0, 3, 4, -5, 2**40])
    ours = padc.compile(Call(forward), [table, at])(table, at)
    for y, expected in zip(ours, forward(table, at[:2])):
        assert torch.equal(y[:2], expected) and y[2:].isnan().all()


def test_example_inputs_fix_the_sizes_of_results(tmp_path):
    body = f"%s = arith.addf %a, %b : {V}\n%y = math.absf %s : {V}\nreturn %y : {V}"
    path = written(tmp_path, f"func.func @main(%a: {V}, %b: {V}) -> {V} {{ {body} }}")
    f, subnormal = padc.compile(path, [ones(3), ones(3)]), ones(3) * np.float32(1e-40)
    assert f.signature.results[0].shape == (3,)
    assert f(subnormal, subnormal).tolist() == (2 * subnormal).tolist() != [0] * 3
