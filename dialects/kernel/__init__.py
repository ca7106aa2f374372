"""The `kernel` dialect: a loop nest with a role for each loop, and the stages that run in it."""

from padc.dialects.kernel.attention import AttentionOp, ClearTailOp, RunningSoftmaxOp
from padc.dialects.kernel.loops import LOOP_NAME, STEP, Loop, Role
from padc.dialects.kernel.ops import (
    AllReduceOp,
    AnyNotFiniteOp,
    CarriedOp,
    ComputeOp,
    LookupOp,
    PreviousOp,
    ReverseOp,
    YieldOp,
)

__all__ = [
    "LOOP_NAME",
    "STEP",
    "AllReduceOp",
    "AnyNotFiniteOp",
    "AttentionOp",
    "CarriedOp",
    "ClearTailOp",
    "ComputeOp",
    "LookupOp",
    "Loop",
    "PreviousOp",
    "ReverseOp",
    "Role",
    "RunningSoftmaxOp",
    "YieldOp",
]
