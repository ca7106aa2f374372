"""Builds C programs against a model's library, and runs them here or under `qemu-aarch64`."""

import platform
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from batches import Batch, assert_near, widen
from torch.utils._pytree import tree_leaves

import padc

SOURCES = Path(__file__).parent / "c"
WARNINGS = "-Wall", "-Wextra", "-Werror", "-Wno-type-limits"


@dataclass(frozen=True)
class Machine:
    cpu: str
    compiler: str
    emulator: tuple = ()

    def require_tools(self):
        tools = [self.compiler, *self.emulator[:1]]
        missing = [tool for tool in tools if not shutil.which(tool)]
        if missing or platform.system() != "Linux":
            pytest.skip(f"needs Linux and {', '.join(missing)}: see docs/library.md")

    def compile(self, model, inputs, path):
        self.require_tools()
        padc.compile_library(model, inputs, path=path, cpu=self.cpu)

    def build(self, folder, *arguments):
        """Link the program in `folder` from sources and the names of libraries that are there."""
        command = [self.compiler, "-O1", "-pthread", *WARNINGS, "-I.", "-Wl,-rpath,$ORIGIN"]
        subprocess.run([*command, *arguments, "-o", "program"], cwd=folder, check=True)

    def run(self, folder, *arguments, given=b"", status=0):
        command = [*self.emulator, folder / "program", *map(str, arguments)]
        done = subprocess.run(command, input=given, capture_output=True, timeout=600)
        assert done.returncode == status, done.stderr.decode()
        return done


def arm(cpu, emulated=None):
    emulator = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", emulated or cpu
    return Machine(cpu, "aarch64-linux-gnu-gcc", emulator)


HOST, ARM = Machine("host", "cc"), arm("neoverse-n1")
MACHINES = [pytest.param(HOST, id="host"), pytest.param(ARM, id="arm")]


class Driven:
    """A library that `c/driver.c` calls. All that this knows of the tensors is from the header."""

    def __init__(self, machine, model, inputs, folder):
        self.machine, self.folder, self.tensors = machine, folder, {"input": [], "output": []}
        machine.compile(model, inputs, folder / "model.so")
        machine.build(folder, SOURCES / "driver.c", "model.so")
        for line in machine.run(folder).stdout.decode().splitlines():
            role, dtype, *numbers = line.split()
            shape, strides = (list(map(int, numbers[first::2])) for first in (0, 1))
            self.tensors[role].append((shape, strides, getattr(torch, dtype)))

    def empty(self, role):
        kinds = self.tensors[role]
        return [torch.empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in kinds]

    def __call__(self, calls, threads=2, skew=0):
        """The outputs of each call, in one context."""
        given = b"".join(
            bytes_of(laid_out.copy_(x)).numpy().tobytes()
            for inputs in calls
            for laid_out, x in zip(self.empty("input"), inputs, strict=True)
        )
        done = self.machine.run(self.folder, threads, skew, len(calls), given=given)
        results = [self.empty("output") for _ in calls]
        targets = list(map(bytes_of, tree_leaves(results)))
        found = torch.frombuffer(bytearray(done.stdout), dtype=torch.uint8)
        for target, part in zip(targets, found.split(list(map(len, targets)))):
            target.copy_(part)
        return results


def bytes_of(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def check(machine, programs, folder):
    """Compare a dictionary of programs with torch in f64, in one library, on 1 and 3 threads."""
    inputs = [x for program in programs.values() for x in program.inputs]
    library = Driven(machine, Batch(list(programs.values())), inputs, folder)
    faults = []
    for threads, skew in (1, 8), (3, 0):
        (results,) = map(iter, library([inputs], threads, skew))
        for name, program in programs.items():
            for expected in program.eager(widen):
                try:
                    assert_near(next(results), expected)
                except AssertionError as error:
                    faults.append(f"{name}, on {threads} thread(s): {error}")
    assert not faults, "\n\n".join(faults)
