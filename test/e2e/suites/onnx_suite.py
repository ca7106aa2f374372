"""ONNX's backend node tests through padc.compile.

A case is named OP:TEST. A test with operands that real models hold as constants, such as a shape
or a scale, also runs as OP:TEST+const, with those as initializers.
"""

import harness  # isort: skip (it sets the environment)

import collections
import functools
import random
import re
import sys
import tempfile
import warnings
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase

import padc
from padc import api
from padc.runtime.signature import leaves

# Each op's first operand that real models hold as a constant. The later ones are constants too.
FIRST_CONSTANT = {
    op: first
    for first, ops in enumerate(
        [
            "BlackmanWindow ConstantOfShape HammingWindow HannWindow MelWeightMatrix Range",
            """AffineGrid CenterCropPad Col2Im Compress ConvInteger CumProd CumSum DFT
            DequantizeLinear Dropout Expand GRU LSTM MatMulInteger OneHot Pad QLinearConv
            QLinearMatMul QuantizeLinear RNN ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp
            ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Reshape Resize STFT
            Slice Split Squeeze Tile TopK Trilu Unpack Unsqueeze Upsample""",
            "MaxUnpool NonMaxSuppression",
        ]
    )
    for op in ops.split()
}
NODES_IN_A_GROUP = 40


@dataclass(frozen=True)
class Case:
    test: TestCase
    constants: frozenset[str] = frozenset()  # the inputs that become initializers

    @property
    def graph(self):
        return self.test.model.graph

    @property
    def op(self):
        """An expanded test holds the body of an op's function in place of the op."""
        return "expanded" if "expanded" in self.test.name else self.graph.node[0].op_type

    @property
    def name(self):
        return f"{self.op}:{self.test.name}" + "+const" * bool(self.constants)


def as_array(x):
    return numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def merged(cases):
    """One model with the graphs of `cases` side by side, and its inputs."""
    first = cases[0].test.model
    model = onnx.ModelProto(ir_version=first.ir_version, opset_import=first.opset_import)
    model.graph.name, inputs = "tests", []
    for number, case in enumerate(cases):
        graph = onnx.compose.add_prefix_graph(case.graph, f"t{number}_")
        for old, info, x in zip(case.graph.input, list(graph.input), case.test.data_sets[0][0]):
            if old.name in case.constants:
                graph.initializer.append(numpy_helper.from_array(as_array(x), info.name))
                graph.input.remove(info)
            else:
                inputs.append(as_array(x) if info.type.HasField("tensor_type") else x)
        model.graph.MergeFrom(graph)
    return model, inputs


def build(function, cases, **options):
    model, inputs = merged(cases)
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        onnx.save(model, file.name)
        return function(file.name, inputs, **options), inputs


def check(cases, target, compile_only):
    """Each case is imported alone, which is quick, so that a refusal costs the others nothing."""
    rows = {}
    for case in cases:
        try:
            build(api.lower, [case], until="input")
        except Exception as error:
            rows[case.name] = harness.failure(error)
    if taken := [case for case in cases if case.name not in rows]:
        model, inputs = build(padc.compile, taken, target=target, threads=1)
        if compile_only:
            rows |= {case.name: {"status": "compiled"} for case in taken}
        else:
            given = [x.copy() for x in inputs]
            results = iter(leaves(model(*given)))
            assert [x.tobytes() for x in given] == [x.tobytes() for x in inputs], "inputs changed"
            rows |= {case.name: judge(case, results) for case in taken}
    return [rows[case.name] for case in cases]


def judge(case, results):
    expected = [as_array(x) for x in leaves(list(case.test.data_sets[0][1]))]
    is_narrow = any(x.dtype.name in ("float16", "bfloat16") for x in expected)
    rtol, atol = (2e-2, 2e-3) if is_narrow else (case.test.rtol, max(case.test.atol, 1e-5))
    return harness.verdict(
        harness.difference([next(results) for _ in expected], expected, rtol, atol)
    )


def all_cases():
    for test in sorted(collect_testcases(), key=lambda test: test.name):
        yield (case := Case(test))
        if case.op in FIRST_CONSTANT:
            constants = frozenset(case.graph.node[0].input[FIRST_CONSTANT[case.op] :]) - {""}
            if constants:
                yield Case(test, constants)


def sample(cases, count, seed):
    """`count` cases, which are of as many different ops as can be."""
    turns, ranked = collections.Counter(), []
    for case in random.Random(seed).sample(cases, len(cases)):
        turns[case.op] += 1
        ranked.append((turns[case.op], case))
    return [case for _, case in sorted(ranked, key=lambda pair: pair[0])[:count]]


def grouped(cases):
    """Cases can share a model if they have the same opsets."""
    alike = collections.defaultdict(list)
    for case in cases:
        alike[str(case.test.model.opset_import)].append(case)
    for same_opsets in alike.values():
        group, nodes = [], 0
        for case in same_opsets:
            group.append((case.name, case))
            # Most nodes of an expanded test are constants and shapes.
            nodes += 1 + len(case.graph.node) // 8
            if nodes >= NODES_IN_A_GROUP:
                yield group
                group, nodes = [], 0
        yield group


def summary(rows):
    """The counts in each form, and each op's share of right cases in the better form."""
    as_inputs = {row["name"]: row for row in rows if not row["name"].endswith("+const")}
    as_constants = dict(as_inputs)
    as_constants |= {r["name"][: -len("+const")]: r for r in rows if r["name"].endswith("+const")}
    for form, chosen in (("inputs", as_inputs), ("initializers", as_constants)):
        counts = collections.Counter(row["status"] for row in chosen.values())
        print(f"With shape operands as {form}: {len(chosen)} tests, {dict(counts)}")
    by_op = collections.defaultdict(list)
    for name, row in sorted(as_constants.items()):
        by_op[name.partition(":")[0]].append(row["status"] in ("right", "compiled"))
    print("All right:", ", ".join(op for op, good in by_op.items() if all(good)))
    short = (f"{op} {sum(good)}/{len(good)}" for op, good in by_op.items() if not all(good))
    print("Not all right:", ", ".join(short))


def main():
    args = harness.parser(__doc__).parse_args()
    warnings.simplefilter("ignore")
    cases = list(all_cases())
    # The compiler's modules are loaded once, before the first fork.
    build(api.lower, [next(case for case in cases if case.op == "Conv")])
    cases = [case for case in cases if re.search(args.only, case.name)]
    if args.sample:
        cases = sample(cases, args.sample, args.seed)
    checker = functools.partial(check, target=args.target, compile_only=args.compile_only)
    rows = harness.main(checker, grouped(cases), args)
    summary(rows)
    return bool(harness.faults(rows))


if __name__ == "__main__":
    sys.exit(main())
