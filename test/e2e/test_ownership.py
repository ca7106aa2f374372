"""A call writes to no input and no weight, whichever ops IREE computes in place."""

import numpy as np
import pytest
import torch
from batches import TARGETS, Program, check
from faults import assign, write_into_a_clone
from layers import Call
from torch import nn

import padc
from padc.runtime import arrays, commands
from padc.runtime.session import has_commands
from padc.runtime.signature import MAIN_INTO

ROW, SQUARE = "tensor<64xf32>", "tensor<8x8xf32>"
SQUARED = f"tensor.expand_shape %x [[0, 1]] output_shape [8, 8] : {ROW} into {SQUARE}"
FLATTENED = f"%y = tensor.collapse_shape %z [[0, 1]] : {SQUARE} into {ROW}"
STRIDED = f"tensor.insert_slice %four into {{}}[1][4][2] : tensor<4xf32> into {ROW}"
ACCUMULATE = f"""linalg.generic {{{{indexing_maps = [affine_map<(i, j) -> (j)>,
    affine_map<(i, j) -> (i)>], iterator_types = ["parallel", "reduction"]}}}}
  ins(%four : tensor<4xf32>) outs({{}} : {ROW}) {{{{
  ^bb0(%a: f32, %b: f32):
    %c = arith.addf %a, %b : f32
    linalg.yield %c : f32
  }}}} -> {ROW}"""


def replaced(x, where, value):
    y = x.copy()
    y[where] = value
    return y


FOUR = np.float32([1, 2, 3, 4])

# Each makes %y of %x, with what NumPy makes of them.
STRAIGHT = {
    "a strided slice": ("%y = " + STRIDED.format("%x"), lambda x: replaced(x, np.s_[1:9:2], FOUR)),
    "a dense slice": (
        f"%y = tensor.insert_slice %four into %x[16][4][1] : tensor<4xf32> into {ROW}",
        lambda x: replaced(x, np.s_[16:20], FOUR),
    ),
    "a slice of a reshape": (
        f"""%s = {SQUARED}
        %z = tensor.insert_slice %four into %s[0, 1][4, 1][1, 1] : tensor<4xf32> into {SQUARE}
        {FLATTENED}""",
        lambda x: replaced(x, np.s_[1:32:8], FOUR),
    ),
    "a slice of a slice": (
        f"""%s = tensor.extract_slice %x[0][32][1] : {ROW} to tensor<32xf32>
        %z = tensor.insert_slice %four into %s[1][4][2] : tensor<4xf32> into tensor<32xf32>
        %y = tensor.concat dim(0) %z, %z : (tensor<32xf32>, tensor<32xf32>) -> {ROW}""",
        lambda x: np.tile(replaced(x, np.s_[1:9:2], FOUR)[:32], 2),
    ),
    "a slice of a bit cast": (
        f"""%s = flow.tensor.bitcast %x : {ROW} -> tensor<64xi32>
        %bits = flow.tensor.bitcast %four : tensor<4xf32> -> tensor<4xi32>
        %z = tensor.insert_slice %bits into %s[1][4][2] : tensor<4xi32> into tensor<64xi32>
        %y = flow.tensor.bitcast %z : tensor<64xi32> -> {ROW}""",
        lambda x: replaced(x, np.s_[1:9:2], FOUR),
    ),
    "a slice, then a read": (
        f"%z = {STRIDED.format('%x')}\n%y = arith.addf %z, %x : {ROW}",
        lambda x: replaced(x, np.s_[1:9:2], FOUR) + x,
    ),
    "an accumulator": ("%y = " + ACCUMULATE.format("%x"), lambda x: x + 10),
    "an accumulator inside": (
        f"%z = {ACCUMULATE.format('%x')}\n%y = {STRIDED.format('%z')}",
        lambda x: replaced(x + 10, np.s_[1:9:2], FOUR),
    ),
    "mmt4d": (
        f"""%s = tensor.expand_shape %x [[0, 1, 2, 3]] output_shape [4, 4, 2, 2]
          : {ROW} into tensor<4x4x2x2xf32>
        %one = arith.constant dense<1.0> : tensor<4x3x2x1xf32>
        %z = linalg.mmt4d ins(%one, %one : tensor<4x3x2x1xf32>, tensor<4x3x2x1xf32>)
          outs(%s : tensor<4x4x2x2xf32>) -> tensor<4x4x2x2xf32>
        %y = tensor.collapse_shape %z [[0, 1, 2, 3]] : tensor<4x4x2x2xf32> into {ROW}""",
        lambda x: x + 3,
    ),
    "a sort": (
        f"""%y = iree_linalg_ext.sort dimension(0) ins(%x : {ROW}) outs(%x : {ROW}) {{
        ^bb0(%a: f32, %b: f32):
          %less = arith.cmpf olt, %a, %b : f32
          iree_linalg_ext.yield %less : i1
        }} -> {ROW}""",
        np.sort,
    ),
    "a scatter": (
        f"""%places = arith.constant dense<[[9], [2], [40], [7]]> : tensor<4x1xi32>
        %y = iree_linalg_ext.scatter dimension_map = [0] unique_indices(true)
          ins(%four, %places : tensor<4xf32>, tensor<4x1xi32>) outs(%x : {ROW}) {{
        ^bb0(%new: f32, %old: f32):
          %sum = arith.addf %new, %old : f32
          iree_linalg_ext.yield %sum : f32
        }} -> {ROW}""",
        lambda x: x + replaced(0 * x, [9, 2, 40, 7], FOUR),
    ),
}
BRANCHING = {
    "an element": (
        f"%y = tensor.insert %seven into %x[%n] : {ROW}",
        lambda x: replaced(x, 3, 7),
    ),
    "a loop": (
        f"""%y = scf.for %i = %c0 to %n step %c1 iter_args(%t = %x) -> {ROW} {{
          %z = {ACCUMULATE.format("%t")}
          scf.yield %z : {ROW}
        }}""",
        lambda x: x + 30,
    ),
    "a loop that reads from outside": (
        f"""%zeros = arith.constant dense<0.0> : {ROW}
        %y = scf.for %i = %c0 to %n step %c1 iter_args(%t = %zeros) -> {ROW} {{
          %z = {ACCUMULATE.format("%x")}
          %sum = arith.addf %z, %t : {ROW}
          scf.yield %sum : {ROW}
        }}""",
        lambda x: 3 * (x + 10),
    ),
    "a while loop": (
        f"""%y, %last = scf.while (%t = %x, %i = %c0) : ({ROW}, index) -> ({ROW}, index) {{
          %more = arith.cmpi slt, %i, %n : index
          scf.condition(%more) %t, %i : {ROW}, index
        }} do {{
        ^bb0(%u: {ROW}, %j: index):
          %z = {ACCUMULATE.format("%u")}
          %next = arith.addi %j, %c1 : index
          scf.yield %z, %next : {ROW}, index
        }}""",
        lambda x: x + 30,
    ),
    "a branch": (
        f"""%s = scf.if %true -> {ROW} {{
          scf.yield %x : {ROW}
        }} else {{
          %zeros = arith.constant dense<0.0> : {ROW}
          %other = {STRIDED.format("%zeros")}
          scf.yield %other : {ROW}
        }}
        %y = {ACCUMULATE.format("%s")}""",
        lambda x: x + 10,
    ),
    "a selection": (
        f"""%zeros = arith.constant dense<0.0> : {ROW}
        %s = arith.select %true, %x, %zeros : {ROW}
        %y = {ACCUMULATE.format("%s")}""",
        lambda x: x + 10,
    ),
    "a call": (
        f"%y = util.call @accumulate(%x, %four) : ({ROW}, tensor<4xf32>) -> {ROW}",
        lambda x: x + 10,
    ),
    "a global": (
        f"""util.global.store %x, @kept : {ROW}
        util.call @accumulate_kept(%four) : (tensor<4xf32>) -> ()
        %y = util.global.load @kept : {ROW}""",
        lambda x: x + 10,
    ),
}
CALLED = f"""
util.global private mutable @kept : {ROW}
util.func private @accumulate(%x: {ROW}, %four: tensor<4xf32>) -> {ROW}
    attributes {{inlining_policy = #util.inline.never}} {{
  %y = {ACCUMULATE.format("%x")}
  util.return %y : {ROW}
}}
util.func private @accumulate_kept(%four: tensor<4xf32>)
    attributes {{inlining_policy = #util.inline.never}} {{
  %x = util.global.load @kept : {ROW}
  %y = {ACCUMULATE.format("%x")}
  util.global.store %y, @kept : {ROW}
  util.return
}}
"""


def write_module(path, cases, weights):
    """Each case is applied to an input of its own, and then to a weight of its own."""
    functions, calls = [CALLED], []
    for number, ((body, _), weight) in enumerate(zip(cases.values(), weights)):
        functions.append(f"""
func.func private @case{number}(%x: {ROW}, %four: tensor<4xf32>, %n: index) -> {ROW} {{
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %seven = arith.constant 7.0 : f32
  %true = arith.cmpi sgt, %n, %c0 : index
  {body}
  return %y : {ROW}
}}""")
        calls.append(f"%w{number} = arith.constant dense<{weight.tolist()}> : {ROW}")
        for source in "xw":
            calls.append(
                f"%{source}y{number} = func.call @case{number}(%{source}{number}, %four, %n)"
                f" : ({ROW}, tensor<4xf32>, index) -> {ROW}"
            )
    numbers, newline = range(len(cases)), "\n"
    kinds = ", ".join([ROW] * 2 * len(cases))
    count = (
        "arith.constant 3 : i32"
        if cases.keys() <= STRAIGHT.keys()
        else "tensor.extract %count[] : tensor<i32>"
    )
    path.write_text(f"""{"".join(functions)}
func.func @main({"".join(f"%x{n}: {ROW}, " for n in numbers)} %four: tensor<4xf32>,
    %count: tensor<i32>) -> ({kinds}) {{
  %narrow = {count}
  %n = arith.index_cast %narrow : i32 to index
  {newline.join(calls)}
  return {", ".join(f"%xy{n}, %wy{n}" for n in numbers)} : {kinds}
}}""")
    return path


def call_main(model, inputs):
    """Call `main` as `iree-run-module` does. Gives the results, then the inputs afterwards."""
    session, signature = model._session(0), model.signature
    with session.current:
        views = [arrays.upload(session.device, *pair) for pair in zip(inputs, signature.inputs)]
        results = session.call(views)
        for view in views:
            results.push_ref(view)
        values = enumerate(signature.results + signature.inputs)
        return [arrays.download(session.device, results, *value) for value in values]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("cases", [STRAIGHT, BRANCHING], ids=["straight", "branching"])
def test_mlir_that_is_computed_in_place(cases, target, tmp_path):
    is_straight = cases is STRAIGHT
    if target == "cuda":  # IREE cannot generate this one for a GPU.
        cases = {name: case for name, case in cases.items() if name != "a sort"}
    xs, weights = np.random.default_rng(0).integers(0, 99, (2, len(cases), 64)).astype("f")
    model = padc.compile(write_module(tmp_path / "m.mlir", cases, weights), target=target)
    assert has_commands(model._module) == is_straight
    inputs = [*xs, FOUR, np.array(3, np.int32)]
    expected = {}
    for (name, (_, function)), x, weight in zip(cases.items(), xs, weights):
        expected |= {f"{name} of an input": function(x), f"{name} of a weight": function(weight)}
    expected |= {f"the input of {name}": x for name, x in zip([*cases, "four", "n"], inputs)}

    def call_with_tensors():
        tensors = [torch.tensor(x, device=target) for x in inputs]
        return [y.cpu().numpy() for y in (*model(*tensors), *tensors)]

    for call in (call_with_tensors, lambda: call_main(model, inputs)) * 2:
        wrong = [n for n, y in zip(expected, call()) if not np.array_equal(y, expected[n])]
        assert not wrong, ", ".join(wrong)


@pytest.mark.parametrize("target", TARGETS)
def test_torch_that_is_computed_in_place(target):
    def columns(x, u):
        return assign(x, np.s_[:, 2:6], u)

    def rows(x, u):
        return assign(x, np.s_[4:8], u.t())

    x, u, places = torch.randn(16, 16), torch.randn(16, 4), torch.tensor([9, 2, 14, 7])
    programs = {
        "columns": Program(columns, [x, u]),
        "rows": Program(rows, [x, u]),
        "columns of a weight": Program(lambda u, x: columns(x, u), [u], [x]),
        "rows of a weight": Program(lambda u, x: rows(x, u), [u], [x]),
        "a view": Program(lambda x, u: rows(x.view(16, 16), u), [x.view(-1), u]),
        "index_put": Program(lambda x, u, i: x.index_put((i,), u.t()), [x, u, places]),
        "scatter": Program(lambda x, u, i: x.scatter(1, i.expand(16, 4), u), [x, u, places]),
        "sort": Program(lambda x: x.sort()[0], [x]),
        "cumsum": Program(lambda x: x.cumsum(1), [x]),
        "addmm": Program(lambda x, u: torch.addmm(x, u, u.t()), [x, u]),
    }
    check(programs, target)


def test_a_parameter_under_torch_compile():
    class Patch(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(16, 16))

        def forward(self, x, u):
            return assign(self.table, np.s_[:, 2:6], u), assign(x, np.s_[:, 1:5], u)

    module, (_, inputs) = Patch(), write_into_a_clone()
    before = [x.clone() for x in (module.table, *inputs)]
    with torch.no_grad():
        results = torch.compile(module, backend="padc")(*inputs)
        torch.testing.assert_close([module.table, *inputs], before, rtol=0, atol=0)
        torch.testing.assert_close(results, module(*inputs))


def test_only_what_is_borrowed_is_copied():
    def copies(function):
        model = padc.compile(Call(function), write_into_a_clone()[1])
        reflection = model._module.lookup_function(MAIN_INTO).reflection
        listed = commands.from_json(reflection[commands.COMMANDS])
        return sum(isinstance(command, commands.Copy) for command in listed)

    def twice(x, u):
        return assign(assign(x, np.s_[2:6], u.t()), np.s_[:, 9:13], u)

    assert copies(twice) == copies(lambda x, u: twice(x.exp(), u)) + 1


def test_a_result_that_is_also_written_needs_no_allocation():
    def forward(x, u):
        return (y := x.exp()), assign(y, np.s_[:, 2:6], u), y

    inputs = write_into_a_clone()[1]
    model = padc.compile(Call(forward), inputs)
    torch.testing.assert_close(model(*inputs), forward(*inputs))
    assert has_commands(model._module)


def test_an_input_of_any_size(tmp_path):
    (tmp_path / "m.mlir").write_text("""
func.func @main(%x: tensor<?xf32>, %four: tensor<4xf32>) -> tensor<?xf32> {
  %y = tensor.insert_slice %four into %x[1][4][2] : tensor<4xf32> into tensor<?xf32>
  return %y : tensor<?xf32>
}""")
    x = np.zeros(11, np.float32)
    y, x_after, _ = call_main(padc.compile(tmp_path / "m.mlir"), [x, FOUR])
    assert (y.tolist(), x_after.tolist()) == (replaced(x, np.s_[1:9:2], FOUR).tolist(), [0] * 11)
