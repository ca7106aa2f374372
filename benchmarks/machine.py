"""The hardware and software that a run is recorded with."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

PACKAGES = (
    "padc",
    "iree-base-compiler",
    "iree-base-runtime",
    "torch",
    "triton",
    "onnxruntime",
    "openvino",
    "transformers",
    "diffusers",
)


def hardware() -> dict[str, str]:
    listing = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else None
    return {
        "cpu": model[1] if model else platform.machine(),
        "logical_cores": str(os.cpu_count()),
        "system": platform.platform(),
    }


def versions() -> dict[str, str]:
    installed = {name: d.version for name in PACKAGES for d in metadata.distributions(name=name)}
    return {"python": platform.python_version(), **installed}
