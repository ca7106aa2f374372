"""What an artifact says about itself: its arguments, results and kernels."""

import base64
import json
import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import ml_dtypes  # noqa: F401 (gives NumPy the names bfloat16 and float8_*)
import numpy as np

from padc.errors import Error
from padc.runtime.conditions import Condition
from padc.runtime.cpu.features import Needs
from padc.runtime.records import Output, named_tuple

# Format 1 has no parameters, no state and no results with named fields.
FORMAT_VERSION = 2

# `main` allocates its results. `main_into` takes the arguments, then a buffer for each result,
# then one for scratch; it exists where every size is static.
MAIN, MAIN_INTO = "main", "main_into"

# How results nest, or the inputs in an argument. A tree is one of:
#   the number of a result or an input
#   None, or {"constant": value}
#   {"tuple": [trees]}, {"list": [trees]}
#   {"dict": {key: tree}}, with "keys": [...] beside it if they are not all strings
#   {"namedtuple": {field: tree}, "name": ..., "absent": [fields]}, and likewise {"output": ...}
Tree = int | None | dict[str, Any]


@dataclass(frozen=True)
class Kernel:
    """One dispatch, and who generated its code."""

    name: str
    by: Literal["padc", "iree"]


@dataclass(frozen=True)
class Value:
    """An argument or a result, as the caller sees it.

    `dtype` is NumPy's name for it. `shape` is logical, with None for a dynamic size, and `order`
    lists its axes from the outermost in memory: (0, 2, 3, 1) is channels last.
    """

    dtype: str
    shape: tuple[int | None, ...] = ()
    order: tuple[int, ...] = ()
    scalar: bool = False

    @property
    def static(self) -> bool:
        return not self.scalar and None not in self.shape

    @property
    def nbytes(self) -> int:
        return math.prod(size or 0 for size in self.shape) * np.dtype(self.dtype).itemsize

    @property
    def row_major(self) -> bool:
        return list(self.order) == sorted(self.order)

    @property
    def inverse_order(self) -> tuple[int, ...]:
        """The permutation that takes the physical axes back to the logical ones."""
        return tuple(self.order.index(axis) for axis in range(len(self.order)))

    def admits(self, shape: Sequence[int]) -> bool:
        same_rank = len(shape) == len(self.shape)
        return same_rank and all(mine in (None, size) for mine, size in zip(self.shape, shape))

    def __str__(self) -> str:
        return f"a scalar {self.dtype}" if self.scalar else describe(self.dtype, self.shape)


@dataclass(frozen=True)
class Parameter:
    """A parameter of the model as its author declared it. One with no name goes by position."""

    name: str
    tree: Tree
    keyword_only: bool = False
    optional: bool = False  # It is compiled for its default, which is None or a constant.


def named(names: Iterable[str]) -> tuple[Parameter, ...]:
    """The parameters of a model that takes each input by position or by name."""
    return tuple(Parameter(name, number) for number, name in enumerate(names))


@dataclass(frozen=True)
class Kept:
    """A tensor of a model's state. `initial` is its row-major bytes, deflated, in base 64."""

    name: str
    initial: str

    @staticmethod
    def of(name: str, array: np.ndarray) -> "Kept":
        return Kept(name, base64.b64encode(zlib.compress(array.tobytes(), 1)).decode())

    def array(self, value: Value) -> np.ndarray:
        contents, shape = zlib.decompress(base64.b64decode(self.initial)), value.shape
        return np.frombuffer(contents, value.dtype).reshape([size or 0 for size in shape])


class Mismatch(Error):
    """The input `number` is not what the signature asks for."""

    number: int


@dataclass(frozen=True)
class Signature:
    """The entry point's contract.

    inputs:   the caller's, then the `state`
    results:  the caller's, then the new `state`, then the new values of the `mutated` inputs

    The contents of the `unread` inputs have no effect. Without `parameters`, a call takes the
    caller's inputs by position. The sizes of the inputs must meet the `conditions`.
    """

    inputs: tuple[Value, ...]
    results: tuple[Value, ...]
    tree: Tree
    mutated: tuple[int, ...] = ()
    unread: tuple[int, ...] = ()
    parameters: tuple[Parameter, ...] = ()
    state: tuple[Kept, ...] = ()
    conditions: tuple[Condition, ...] = ()

    def without_state(self) -> "Signature":
        """The signature as the caller of a `Model` sees it."""
        count, end = len(self.inputs) - len(self.state), len(self.results) - len(self.mutated)
        results = self.results[: end - len(self.state)] + self.results[end:]
        unread = tuple(number for number in self.unread if number < count)
        return replace(self, inputs=self.inputs[:count], results=results, unread=unread, state=())

    def require_count(self, count: int) -> None:
        if count != len(self.inputs):
            expected = ", ".join(map(str, self.inputs))
            raise Error(f"expected {len(self.inputs)} input(s) ({expected}), but got {count}")

    def require_sizes(self, shapes: Sequence[Sequence[int]]) -> None:
        """Check the `conditions`, unless a shape is wrong in itself, which the call reports."""
        if not all(map(Value.admits, self.inputs, shapes)):
            return
        for condition in self.conditions:
            if violation := condition.violation(shapes):
                given = ", ".join(describe(v.dtype, s) for v, s in zip(self.inputs, shapes))
                raise Error(f"{violation} (the inputs were {given})")

    def mismatch(self, number: int, given: str) -> Error:
        error = Mismatch(f"input {number}: expected {self.inputs[number]}, but got {given}")
        error.number = number
        return error


@dataclass(frozen=True)
class Manifest:
    """All that padc stores in the `iree.reflection` of `main`."""

    target: str
    signature: Signature
    kernels: list[Kernel] = field(default_factory=list)
    tf32: bool = False  # whether any kernel may round f32 operands to TF32
    needs: Needs | None = None  # of the processor, if it runs any kernel

    def to_reflection(self) -> dict[str, str]:
        return {"padc.format": str(FORMAT_VERSION), "padc.manifest": json.dumps(asdict(self))}

    @staticmethod
    def from_reflection(reflection: dict[str, str]) -> "Manifest":
        version = reflection["padc.format"]
        if version not in map(str, range(1, FORMAT_VERSION + 1)):
            raise Error(
                f"the artifact has format {version}, but this padc reads formats up to "
                f"{FORMAT_VERSION}: upgrade padc, or compile the model again"
            )
        manifest = json.loads(reflection["padc.manifest"])
        stored = manifest["signature"]
        inputs, results = (
            tuple(Value(v["dtype"], tuple(v["shape"]), tuple(v["order"]), v["scalar"]) for v in vs)
            for vs in (stored["inputs"], stored["results"])
        )
        mutated, unread = tuple(stored["mutated"]), tuple(stored["unread"])
        parameters = tuple(Parameter(**fields) for fields in stored.get("parameters", ()))
        state = tuple(Kept(**fields) for fields in stored.get("state", ()))
        conditions = tuple(
            Condition(fields["need"], tuple(map(tuple, fields["steps"])))
            for fields in stored.get("conditions", ())
        )
        signature = Signature(
            inputs, results, stored["tree"], mutated, unread, parameters, state, conditions
        )
        kernels = [Kernel(**kernel) for kernel in manifest["kernels"]]
        cpu = manifest.get("needs")
        needs = Needs(cpu["architecture"], tuple(cpu["features"])) if cpu else None
        return Manifest(manifest["target"], signature, kernels, manifest["tf32"], needs)


def describe(dtype: object, shape: Sequence[int | None]) -> str:
    sizes = ", ".join("?" if size is None else str(size) for size in shape)
    return f"{str(dtype).removeprefix('torch.')}[{sizes}]"


def flat_tree(count: int) -> Tree:
    """A single result comes bare, and any other number as a tuple."""
    return 0 if count == 1 else {"tuple": list(range(count))}


def nest(tree: Tree, results: Sequence[Any]) -> Any:
    match tree:
        case int():
            return results[tree]
        case {"tuple": children}:
            return tuple([results[x] if type(x) is int else nest(x, results) for x in children])
        case {"list": children}:
            return [nest(child, results) for child in children]
        case {"dict": _} as keyed:
            return {key: nest(child, results) for key, child in items(keyed)}
        case {"output": fields, "absent": absent}:
            return Output({key: nest(child, results) for key, child in fields.items()}, absent)
        case {"namedtuple": fields, "name": name, "absent": absent}:
            values = [nest(child, results) for child in fields.values()]
            return named_tuple(name, tuple(fields), tuple(absent), values)
        case {"constant": value}:
            return value
    return None


def items(tree: Any) -> Iterable[tuple[Any, Tree]]:
    """The children of a container, each with its key or position."""
    children = next(iter(tree.values()))
    if isinstance(children, list):
        return enumerate(children)
    return zip(tree.get("keys", children), children.values())


def leaves(nested: Any) -> list[Any]:
    """Undo `nest`."""
    if isinstance(nested, dict):
        nested = list(nested.values())
    if isinstance(nested, list | tuple):
        return [leaf for child in nested for leaf in leaves(child)]
    return [] if nested is None else [nested]
