"""The `kernel` dialect: a loop nest with a role for each loop, and the stages that run in it."""

from padc.dialects.kernel.loops import Loop, Role
from padc.dialects.kernel.ops import AnyNotFiniteOp, ComputeOp, YieldOp

__all__ = ["AnyNotFiniteOp", "ComputeOp", "Loop", "Role", "YieldOp"]
