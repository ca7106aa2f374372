"""Torch's OpInfo samples through `padc.compile`, in f32, f16 and bf16. It needs `expecttest`.

A case is OP:TYPE:NUMBER, for a seeded few samples of each op. One whose number starts with "large"
has inputs big enough for padc's own kernels, with odd sizes and strides, NaN and infinities.
A result is wrong if an element misses torch both in its own type and in f64, if its strides are not
eager's, or if the call changes an input that torch leaves alone.
"""

import collections
import functools
import pickle
import random
import re
import warnings
from unittest import mock

import harness  # first: it sets the environment
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, SampleInput, UnaryUfuncInfo
from torch.utils import _pytree as pytree

import padc
from padc.errors import InternalError
from padc.frontends.program import UnvouchedOpWarning
from padc.runtime.tensors import to_numpy
from padc.support.check import TOLERANCES

NO_GPU = mock.patch("torch.cuda.is_available", lambda: False)
TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# Ops whose results are random or unwritten, or that are not for the cpu or for dense tensors.
NO_REFERENCE = re.compile(
    "dropout|rrelu|fractional|jiterator|empty|rand|normal$|normal\\.|bernoulli|multinomial|cauchy"
    "|exponential$|geometric|uniform|lowrank|sparse|triton|resize_"
)
# The ops that are no part of `nn.functional` or of the common tensor ops. `--all` adds them.
SPECIALISED = re.compile(
    r"^(linalg|special|masked|signal)\.(?!vector_norm|cross|vecdot|det)|cholesky|^lu|qr|svd|solve|pinverse"
    r"|logdet|matrix_exp|gamma[c_.]|^igamma|histogram|_segment|hash_tensor|norm\.nuc|chalf"
)
LARGE = """add div.floor_rounding pow remainder fmod atan2 maximum exp log log1p expm1 rsqrt sigmoid
tanh erf sin round sign nan_to_num nn.functional.gelu nn.functional.silu nn.functional.softplus
nn.functional.mish nn.functional.elu nn.functional.hardswish nn.functional.relu6 nn.functional.relu
nn.functional.logsigmoid sum mean var std amax amin prod logsumexp softmax log_softmax argmax any
linalg.vector_norm cumsum"""
SAMPLES = {"f32": 4, "f16": 1, "bf16": 1}  # of each op
GROUP = 24  # cases in one compile


Case = collections.namedtuple("Case", "name op sample")
CASES = {}  # those that have been drawn, by name


class Calls(torch.nn.Module):
    """Calls each case's op on its sample, whose tensors are the module's inputs."""

    def __init__(self, cases):
        super().__init__()
        self.ops = [case.op for case in cases]
        self.leaves, self.tree = pytree.tree_flatten(
            [(s.input, s.args, s.kwargs) for *_, s in cases]
        )

    def inputs(self, convert):
        return [convert(x.detach()) for x in self.leaves if torch.is_tensor(x)]

    def forward(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(x) else x for x in self.leaves]
        calls = zip(self.ops, pytree.tree_unflatten(leaves, self.tree))
        return [pytree.tree_leaves(op(x, *args, **kwargs)) for op, (x, args, kwargs) in calls]


def widen(x):
    return x.to(
        torch.complex128 if x.is_complex() else torch.float64 if x.is_floating_point() else x.dtype,
        copy=True,
    )


def arrays(results, like):
    return [to_numpy(torch.as_tensor(y).to(z.dtype)) for y, z in zip(results, like, strict=True)]


def nearer(actual, expected, calls):
    """Each element of torch's result, or of its result in f64 where that is nearer."""
    try:
        (exact,) = calls(*calls.inputs(widen))
    except RuntimeError:
        return expected

    def choose(y, own, wide):
        if not (own.is_floating_point() or own.is_complex()):
            return own
        y, rounded = widen(y), widen(wide.to(own.dtype))
        is_nearer = (
            (y == rounded)
            | (y.isnan() & rounded.isnan())
            | ((y - rounded).abs() < (y - widen(own)).abs().nan_to_num(torch.inf))
        )
        return torch.where(is_nearer, wide.to(own.dtype), own)

    return list(map(choose, actual, expected, exact))


def judge(case, actual, inputs):
    """The row of one case, whose `inputs` have been through the compiled model."""
    alone = Calls([case])
    given = alone.inputs(torch.clone)
    (expected,) = alone(*given)
    kinds = [str(x.dtype).removeprefix("torch.") for x in [*given, *expected]]
    tolerance = max(TOLERANCES.get(kind, 0) for kind in [*kinds, "float32"])
    ours = arrays(actual, actual)
    why = harness.difference(ours, arrays(expected, expected), tolerance, tolerance / 10)
    if why and [(y.shape, y.dtype) for y in actual] == [(y.shape, y.dtype) for y in expected]:
        nearest = nearer(actual, expected, alone)
        why = harness.difference(ours, arrays(nearest, expected), tolerance, tolerance)
    if changed := harness.difference(
        arrays(inputs, inputs), arrays(given, given), tolerance, tolerance
    ):
        why = why or f"an input changed: {changed}"
    for y, right in zip(actual, expected):
        is_dense = torch._prims_common.is_non_overlapping_and_dense_or_false(right)
        if is_dense and layout(y) != layout(right):
            why = why or f"the strides are {y.stride()}, and eager's are {right.stride()}"
    return harness.verdict(why)


def layout(x):
    return [stride for stride, size in zip(x.stride(), x.shape) if size > 1 and x.numel()]


@NO_GPU
def check(cases, args):
    """If the group is refused, importing each case alone finds the causes without compiling."""
    try:
        return check_together(cases, args)
    except (padc.Error, UnvouchedOpWarning) as error:
        if isinstance(error, InternalError):
            raise
        rows = [refusal(case, args) for case in cases]
        if not any(rows):
            raise
    rest = [case for case, row in zip(cases, rows) if not row]
    others = iter(check_together(rest, args) if rest else [])
    return [row or next(others) for row in rows]


def refusal(case, args):
    module = Calls([case])
    try:
        padc.api.lower(module, module.inputs(torch.clone), args.target, until="input")
    except UnvouchedOpWarning as warning:
        with warnings.catch_warnings(action="ignore"):
            return {**check_together([case], args)[0], "why": str(warning)}
    except Exception as error:
        return harness.failure(error)
    return None


def check_together(cases, args):
    """Importing OpInfo starts CUDA, which a forked child then cannot use. So the parent calls."""
    module = Calls(cases)
    compiled = padc.compile(module, module.inputs(torch.clone), args.target, threads=1)
    if args.compile_only:
        return [{"status": "compiled"}] * len(cases)
    if args.target == "cpu":
        return call(compiled, cases, "cpu")
    later = pickle.dumps(compiled), tuple(case.name for case in cases)
    return [{"status": "compiled", "later": later}] * len(cases)


def call(compiled, cases, device):
    inputs = Calls(cases).inputs(lambda x: x.to(device, copy=True))
    results = pytree.tree_map(torch.Tensor.cpu, compiled(*inputs))
    rest = (x.cpu() for x in inputs)
    own_inputs = [[next(rest) for _ in Calls([case]).inputs(id)] for case in cases]
    return list(map(judge, cases, results, own_inputs))


@functools.lru_cache(maxsize=1)
def call_on_the_gpu(pickled, names):
    try:
        return call(pickle.loads(pickled), [CASES[name] for name in names], "cuda")
    except Exception as error:
        return [{"status": "crash", "why": str(error)}] * len(names)


def finish(row):
    if "later" not in row:
        return row
    pickled, names = row["later"]
    return {"name": row["name"], **call_on_the_gpu(pickled, names)[names.index(row["name"])]}


def large_tensor(dtype, shape=(7, 101, 131), plants=3):
    x = (3 * torch.randn(shape)).permute(1, 2, 0)
    special = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, -0.0, 2.5, 100, -100, 1e-6, 1e4])
    for value in special.repeat(plants):
        x[tuple(random.randrange(size) for size in x.shape)] = value
    return x.to(dtype)


def large_samples(op, dtype):
    if isinstance(op, BinaryUfuncInfo):
        x, y = large_tensor(dtype), large_tensor(dtype).contiguous()
        kwargs = op.sample_kwargs("cpu", dtype, x)[0]
        return [SampleInput(x, other, **kwargs) for other in (y, y[:, :1].clone())]
    if isinstance(op, UnaryUfuncInfo) or op.name.startswith("nn."):
        return [SampleInput(large_tensor(dtype))]
    shapes = (1155, 13, 7), (13, 7, 1155)
    return [
        SampleInput(large_tensor(dtype, shape, 1), dim=dim) for shape, dim in zip(shapes, (2, 1))
    ]


def is_random(sample):
    drops = "attn_mask" in sample.kwargs and sample.kwargs.get("training") and sample.args[9]
    return bool(sample.kwargs.get("dropout_p") or drops)


def cases_of(op, args):
    for name, dtype in TYPES.items():
        if dtype not in op.supported_dtypes("cpu") or name not in args.types:
            continue
        seed = f"{args.seed} {op.full_name} {name}"
        random.seed(seed)
        torch.manual_seed(random.getrandbits(32))
        samples = [
            pair for pair in enumerate(op.sample_inputs("cpu", dtype)) if not is_random(pair[1])
        ]
        chosen = random.Random(seed).sample(samples, min(SAMPLES[name] * args.scale, len(samples)))
        if op.full_name in LARGE.split():
            chosen += [(f"large{n}", sample) for n, sample in enumerate(large_samples(op, dtype))]
        yield from (
            Case(f"{op.full_name}:{name}:{number}", op, sample) for number, sample in chosen
        )


def groups(args):
    ops = [op for op in op_db if not NO_REFERENCE.search(op.full_name)]
    ops = [op for op in ops if args.all or not SPECIALISED.search(op.full_name)]
    ops = [op for op in ops if re.search(args.only.partition(":")[0], op.full_name)]
    if args.sample:
        ops = random.Random(args.seed).sample(ops, args.sample)
    done, group = harness.read_results(args.results), []
    for op in ops:
        with NO_GPU:  # Some samples would name it as a device.
            cases = list(cases_of(op, args))
        for case in cases:
            name, CASES[case.name] = case.name, case
            is_done = done.get(name, {}).get("status") in ("right", "compiled")
            if re.search(args.only.partition(":")[2], name) and not is_done:
                group.append((name, case))
        if len(group) >= GROUP:
            yield group
            group = []
    yield group


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument(
        "--all", action="store_true", help="linear algebra and special functions too"
    )
    parser.add_argument("--types", nargs="+", choices=TYPES, default=list(TYPES))
    parser.add_argument("--scale", type=int, default=1, help="times as many samples of each op")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", UnvouchedOpWarning)
    torch._C._set_cudnn_allow_tf32(False)  # Importing OpInfo has frozen `torch.backends`.
    padc.api.lower(torch.nn.ReLU(), [torch.ones(2)])  # The first export is slow, so do it once.
    harness.main(lambda cases: check(cases, args), groups(args), args, finish)
