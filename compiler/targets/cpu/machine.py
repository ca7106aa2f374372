"""What the cost model knows of the processor, and how IREE is told of it."""

import re
import subprocess
from dataclasses import dataclass, replace
from functools import cache

from iree.compiler.tools.binaries import find_tool

from padc.errors import Error
from padc.runtime.cpu.features import AMX, FEATURES, Needs
from padc.targets.target import HOST


@dataclass(frozen=True)
class Machine:
    vector_bytes: int
    registers: int
    # padc's "L1" is the cache that a core has to itself, which is the processor's second level.
    l1_bytes: int = 512 * 1024
    # Whether one instruction adds the products of four bytes to each lane.
    has_dot_product: bool = False
    has_amx: bool = False

    @property
    def cache_bytes(self) -> int:
        """The likely size of that cache: processors with AVX-512 have larger ones."""
        return self.l1_bytes * (2 if self.vector_bytes > 32 else 1)


# By the width of a vector: AVX-512, AVX2, and NEON or SSE.
AVX512, AVX2, NEON, SSE = Machine(64, 32), Machine(32, 16), Machine(16, 32), Machine(16, 16)


@dataclass(frozen=True)
class Processor:
    """As LLVM sees it."""

    name: str
    architecture: str
    features: frozenset[str]


def iree_flags(cpu: str = HOST) -> list[str]:
    return selection(cpu, None if cpu == HOST else processor(cpu).architecture)


def selection(cpu: str, architecture: str | None) -> list[str]:
    return [
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-cpu={cpu}",
        *([f"--iree-llvmcpu-target-triple={architecture}-linux-gnu"] if architecture else []),
    ]


@cache
def processor(cpu: str = HOST) -> Processor:
    """Ask IREE. For a name that an architecture lacks it only warns, and enables nothing."""
    for architecture in [None] if cpu == HOST else FEATURES:
        flags = [*selection(cpu, architecture), "--compile-to=preprocessing"]
        command = [find_tool("iree-compile"), "-", *flags]
        answer = subprocess.run(command, input="module {}", capture_output=True, text=True).stdout
        found = dict(re.findall(r'(\w+) = "([^"]*)"', answer))
        features = frozenset(re.findall(r"\+([^,]+)", found.get("cpu_features", "")))
        if cpu and features:
            built_for = found["target_triple"].partition("-")[0].replace("arm64", "aarch64")
            return Processor(found["cpu"], built_for, features)
    raise Error(
        f"unknown processor {cpu!r}: give LLVM's name for an x86-64 or AArch64 one, such as "
        "x86-64-v3, znver4, sapphirerapids or neoverse-n1"
    )


def needs(cpu: str = HOST) -> Needs:
    """What a machine must have to run code for `cpu`."""
    found = Needs.among(processor(cpu).architecture, processor(cpu).features)
    # LLVM asks the host itself, and so knows of features that an older Linux does not name.
    unnamed = found.missing() if cpu == HOST else []
    return replace(found, features=tuple(name for name in found.features if name not in unnamed))


def describe(cpu: str = HOST) -> str:
    """All of the processor that the code depends on."""
    found = processor(cpu)
    return repr((found.name, sorted(found.features), needs(cpu)))


def machine(cpu: str = HOST) -> Machine:
    """The processor that LLVM knows as `cpu`, as IREE will compile for it."""
    found = processor(cpu)
    x86 = AVX512 if "avx512f" in found.features else AVX2 if "avx2" in found.features else SSE
    has_dot_product = bool({"avx512vnni", "avxvnni", "dotprod"} & found.features)
    has_amx = set(AMX) <= found.features and set(AMX) <= set(needs(cpu).features)
    base = NEON if found.architecture == "aarch64" else x86
    return replace(base, has_dot_product=has_dot_product, has_amx=has_amx)
