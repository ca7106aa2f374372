"""What the cost model knows of the processor."""

import re
from dataclasses import dataclass
from functools import cache

from iree.compiler import tools

from padc.errors import Error


@dataclass(frozen=True)
class Machine:
    vector_bytes: int
    registers: int
    # padc's "L1" is the cache that a core has to itself, which is the processor's second level.
    l1_bytes: int = 512 * 1024


# By the width of a vector: AVX-512, AVX2, and NEON or SSE.
AVX512, AVX2, NEON, SSE = Machine(64, 32), Machine(32, 16), Machine(16, 32), Machine(16, 16)


def iree_flags(cpu: str = "host") -> list[str]:
    return [
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-cpu={cpu}",
    ]


@cache
def machine(cpu: str = "host") -> Machine:
    """The processor that LLVM knows as `cpu`, as IREE will compile for it."""
    flags = [*iree_flags(cpu), "--compile-to=preprocessing"]
    try:
        target = tools.compile_str("module {}", extra_args=flags).decode()
    except tools.CompilerToolError as error:
        raise Error(f"unknown processor {cpu!r}") from error
    if re.search(r'target_triple = "(aarch64|arm64)', target):
        return NEON
    return AVX512 if "+avx512f" in target else AVX2 if "+avx2" in target else SSE
