"""Evaluates a scalar op of the dialects `arith` and `math` on NumPy arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith

# An integer is held as a signed one.
DTYPES = {"f32": "f4", "i1": "?", "i8": "i1", "i16": "i2", "i32": "i4"}


def unsigned(x: np.ndarray) -> np.ndarray:
    return x.view(f"u{x.itemsize}")


def signed(x: np.ndarray) -> np.ndarray:
    """True is -1."""
    return -x.astype(np.int8) if x.dtype == bool else x


# Each result is then cast to the op's type.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("arith.addf", "arith.addi"), np.add),
    **dict.fromkeys(("arith.subf", "arith.subi"), np.subtract),
    **dict.fromkeys(("arith.mulf", "arith.muli"), np.multiply),
    **dict.fromkeys(("arith.sitofp", "arith.extsi"), signed),
    **dict.fromkeys(("arith.uitofp", "arith.extui"), unsigned),
    **dict.fromkeys(("arith.fptosi", "arith.trunci"), np.asarray),
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.divf": np.divide,
    "arith.negf": np.negative,
    "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum,
    "arith.select": np.where,
    "math.absf": np.abs,
    "math.copysign": np.copysign,
    "math.erf": np.vectorize(math.erf),
    "math.exp": np.exp,
    "math.floor": np.floor,
    "math.fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "math.log": np.log,
    "math.sqrt": np.sqrt,
    "math.tanh": np.tanh,
}
RELATIONS = {
    "EQ": np.equal,
    "GT": np.greater,
    "GE": np.greater_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "NE": np.not_equal,
}


def evaluate(op: ir.OpView, operands: Sequence[np.ndarray]) -> np.ndarray | None:
    """The result of `op`, or None for an op or a type that is not known here."""
    if len(op.results) != 1 or (dtype := DTYPES.get(str(op.result.type))) is None:
        return None
    with np.errstate(all="ignore"):
        if isinstance(op, arith.ConstantOp):
            return np.array([bool(op.value) if dtype == "?" else op.value.value], dtype)
        if isinstance(op, arith.BitcastOp):
            return operands[0].view(dtype)
        if isinstance(op, arith.CmpFOp):
            return compare(arith.CmpFPredicate(op.predicate.value).name, *operands)
        is_logic = op.name in ("arith.andi", "arith.ori", "arith.xori", "arith.select")
        if op.name not in FUNCTIONS or (dtype == "?" and not is_logic):
            return None
        return FUNCTIONS[op.name](*operands).astype(dtype)


def compare(predicate: str, a: np.ndarray, b: np.ndarray) -> np.ndarray | None:
    if predicate[1:] not in RELATIONS:
        return None
    return np.where(np.isnan(a) | np.isnan(b), predicate[0] == "U", RELATIONS[predicate[1:]](a, b))
