"""The lowering of each ONNX op to padc's primitives, one module for each family of ops.

`table` says how a lowering is written, and `graph` walks a model's nodes. Only `graph`, `order` and
`fallback` need the `onnx` package, so that MLIR files with ONNX ops compile without it.
"""

from padc.frontends.onnx_ops import (  # noqa: F401 (each adds its ops to the table)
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
    recurrent,
    reductions,
    resize,
    sampling,
    sequences,
    shapes,
    signals,
    windows,
)
