"""The lowering of each ONNX op to padc's primitives, one module for each family of ops.

`table` says how a lowering is written, and `graph` walks a model's nodes. Only `graph`, `order` and
`fallback` need the `onnx` package, so that MLIR files with ONNX ops compile without it.
"""

# ruff: noqa: F401 (each module is imported for what it adds to the table)
from padc.frontends.onnx.ops import (
    attention,
    casts,
    control_flow,
    detection,
    elementwise,
    fused,
    lookups,
    normalisations,
    padding,
    products,
    quantised,
    random,
    recurrent,
    reductions,
    resize,
    sampling,
    sequences,
    shapes,
    signals,
    windows,
)
