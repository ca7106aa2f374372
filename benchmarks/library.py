"""The time of a call through a model's C library, beside that of the call from Python.

python -m padc.benchmarks.library [CASE ...]
"""

import ctypes
import functools
import re
import sys
import tempfile
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

import padc
from padc.benchmarks import wall_time
from padc.benchmarks.networks import NETWORKS
from padc.benchmarks.workloads import CONVS, MODELS, build

CASES = MODELS | NETWORKS | CONVS
DEFAULT = "nsnet2_frame", "nsnet2_second", "resnet_3x3", "resnet50"


def pointers(tensors: list[torch.Tensor]) -> ctypes.Array[ctypes.c_void_p]:
    return (ctypes.c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors))


def measure(name: str, folder: Path) -> None:
    module, inputs = build(CASES[name], "cpu")
    inputs = [x.clone() for x in inputs]  # Each is then aligned.
    model, path = padc.compile(module, inputs), folder / f"{name}.so"
    padc.compile_library(module, inputs, path=path)
    (checksum,) = re.findall(r"UINT64_C\((\w+)\)", path.with_suffix(".h").read_text())
    library = ctypes.CDLL(str(path))
    create, run, destroy = (library[f"padc_{name}_{x}"] for x in ("create", "run", "destroy"))
    for threads in 1, 2:
        torch.set_num_threads(threads)
        expected, context = tree_leaves(model(*inputs)), ctypes.c_void_p()
        outputs = [torch.zeros_like(y) for y in expected]
        call = functools.partial(run, context, pointers(inputs), pointers(outputs))
        if create(ctypes.c_uint64(int(checksum, 16)), threads, ctypes.byref(context)) or call():
            raise padc.Error(f"the library of {name} failed")
        torch.testing.assert_close(outputs, expected, rtol=0, atol=0)
        us = wall_time.medians_us({"python": lambda: model(*inputs), "c": call})
        print(f"| {name} | {threads} | {us['python']:,.0f} | {us['c']:,.0f} |", flush=True)
        destroy(context)


def main(names: list[str]) -> None:
    if unknown := [name for name in names if name not in CASES]:
        sys.exit(f"unknown case {unknown[0]}: choose from {', '.join(CASES)}")
    print("| Case | Threads | Python, µs | C, µs |\n|---|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as folder:
        for name in names or DEFAULT:
            measure(name, Path(folder))


if __name__ == "__main__":
    main(sys.argv[1:])
