"""What a processor must have to run an artifact's machine code, and what this one has."""

import ctypes
import functools
import platform
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from padc.errors import Error

CPUINFO = Path("/proc/cpuinfo")
AMX = "amx-tile", "amx-int8", "amx-bf16"
# Linux's `arch_prctl`, ARCH_REQ_XCOMP_PERM, and the number of AMX's registers in a saved state.
AMX_REQUEST = 158, 0x1023, 18

# The features that LLVM may use for arithmetic, by its name and by Linux's, the weightiest first.
# A processor has many more, for ciphers and the like, and a virtual machine hides some of those.
FEATURES = {
    "x86_64": {
        **{name: name for name in ("avx512f", "avx2", "avx", "fma", "f16c")},
        **{f"avx512{name}": f"avx512{name}" for name in ("vl", "bw", "dq", "cd", "ifma", "vbmi")},
        **{
            f"avx512{name}": f"avx512_{name}"
            for name in ("vbmi2", "vnni", "bitalg", "vpopcntdq", "bf16", "fp16")
        },
        **{name: name for name in ("gfni", "bmi2", "movbe", "popcnt", "ssse3", "sse4a")},
        **{name: name for name in ("fma4", "xop", "tbm")},
        **{name: name.replace("-", "_") for name in AMX},
        "avxvnni": "avx_vnni",
        "sse4.2": "sse4_2",
        "sse4.1": "sse4_1",
        "sse3": "pni",
        "bmi": "bmi1",
        "lzcnt": "abm",
    },
    "aarch64": {
        **{name: name for name in ("sve", "sve2", "sme", "bf16", "i8mm", "sha3")},
        "neon": "asimd",
        "fullfp16": "asimdhp",
        "fp16fml": "asimdfhm",
        "dotprod": "asimddp",
        "rdm": "asimdrdm",
    },
}


@dataclass(frozen=True)
class Needs:
    """An architecture and features of it, by LLVM's names."""

    architecture: str
    features: tuple[str, ...]

    @staticmethod
    def among(architecture: str, enabled: Iterable[str]) -> "Needs":
        """What code may need if LLVM compiled it with the features `enabled`."""
        found = set(enabled)
        return Needs(architecture, tuple(f for f in FEATURES.get(architecture, ()) if f in found))

    def missing(self) -> list[str]:
        """The features that this machine lacks. Only Linux says which it has."""
        names, flags = FEATURES.get(self.architecture, {}), host_flags()
        return [name for name in self.features if flags and names.get(name, name) not in flags]

    def require(self, what: str) -> None:
        if self.architecture != host_architecture():
            raise Error(
                f"{what} is compiled for {self.architecture}, but this machine is "
                f"{host_architecture()}"
            )
        if missing := self.missing():
            raise Error(f"{what} needs CPU features that this machine lacks: {', '.join(missing)}")


def host_architecture() -> str:
    name = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


@functools.cache
def host_flags() -> frozenset[str]:
    """AMX counts only if Linux lets this process use it."""
    text = CPUINFO.read_text() if CPUINFO.exists() else ""
    line = re.search(r"^(?:flags|Features)\s*:(.*)$", text, re.MULTILINE)
    flags = frozenset(line[1].split() if line else ())
    if "amx_tile" in flags and ctypes.CDLL(None).syscall(*map(ctypes.c_long, AMX_REQUEST)):
        return frozenset(flag for flag in flags if not flag.startswith("amx_"))
    return flags
