"""The targets by name."""

from importlib import import_module
from typing import TYPE_CHECKING

from padc.errors import Error

if TYPE_CHECKING:
    from iree.compiler import ir

    from padc.targets.target import Target

NAMES = ("cpu", "cuda", "rocm", "snitch", "ascend")


def get(name: str, cpu: str = "host") -> "Target":
    """`cpu` is LLVM's name for the processor of the target cpu, or for the chip of rocm."""
    if name not in NAMES:
        raise Error(f"unknown target {name!r}: choose from {', '.join(NAMES)}")
    package = import_module(f"{__name__}.{name}")
    if cpu == "host":
        return package.TARGET
    if not hasattr(package, "for_processor"):
        raise Error(f"a processor ({cpu!r}) can be chosen only for cpu and rocm, not {name}")
    return package.for_processor(cpu)


def of(module: "ir.Operation", name: str) -> "Target":
    """The target `name`, for the processor that `module` is being compiled for."""
    from padc.targets.target import recorded_cpu  # The commands import this module for `NAMES`.

    return get(name, recorded_cpu(module))


def iree_flags(name: str, cpu: str = "host") -> list[str]:
    """The flags that select the target in IREE."""
    return list(get(name, cpu).iree_flags)
