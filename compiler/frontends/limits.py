"""The largest models that padc takes. Past these, MLIR, IREE or NumPy would crash or crawl."""

import math
import re

import numpy as np
from iree.compiler import ir

from padc.dialects.diagnostics import IRError
from padc.errors import Error
from padc.passes.support import edit

RANK = 16
ELEMENTS = 2**36  # of one tensor
NESTING = 200  # of regions, types, attributes and literals in MLIR text

# Strings, comments and operators, whose brackets nest nothing.
INERT = re.compile(r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"|//.*|->|[<>]=')
DEPTH_CHANGES = np.array([(chr(n) in "([{<") - (chr(n) in ")]}>") for n in range(256)], np.int8)


def require_shallow(text: str, name: str) -> None:
    """MLIR's parser recurses, and overflows the stack on text that is some thousands deep."""
    changes = DEPTH_CHANGES[np.frombuffer(INERT.sub("", text).encode(), np.uint8)]
    depth = np.cumsum(changes[changes != 0]).max(initial=0)
    if depth > NESTING:
        raise Error(f"{name} nests brackets {depth} deep, but the limit is {NESTING}")


def require_small(module: ir.Operation) -> None:
    """Check each tensor of the host code. A dynamic size counts as 1."""
    for op in edit.find(module, ir.OpView, host_only=True):
        arguments = [x for region in op.regions for block in region for x in block.arguments]
        for kind in (value.type for value in [*op.results, *arguments]):
            if not isinstance(kind, ir.RankedTensorType):
                continue
            if kind.rank > RANK:
                raise IRError(op, f"has a tensor of rank {kind.rank}, but the limit is {RANK}")
            elements = math.prod(max(size, 1) for size in kind.shape)
            if elements > ELEMENTS:
                raise IRError(
                    op, f"has a tensor of {elements} elements, but the limit is {ELEMENTS}"
                )
