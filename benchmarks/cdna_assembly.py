"""Tabulate the inner loop of each of `CONVS` on an AMD chip, from padc's and stock IREE's assembly.

Nothing is run or timed, so it needs no GPU.
"""

import argparse
import re
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from pathlib import Path

from iree.compiler import ir

import padc
from padc import api
from padc.benchmarks.cuda_artifacts import without_data
from padc.benchmarks.markdown import grid
from padc.benchmarks.networks import Case
from padc.benchmarks.workloads import CONVS
from padc.iree import backend
from padc.passes.graph.expand_pads import expand_pads
from padc.targets.rocm.cdna import CHIPS, WAVE
from padc.targets.target import record_cpu
from padc.tools import cli

UNIT = 16 * 16 * 16  # multiply-adds. An MFMA of another shape counts in proportion.
MFMA = re.compile(r"v_mfma\w*?_(\d+)x(\d+)x(\d+)(?:_(\d+)b)?")
LOAD = re.compile(r"(?:buffer|global|flat)_load_(?:lds_)?[us]?(byte|short|dword)(?:x(\d))?")
LOAD_BYTES = {"byte": 1, "short": 2, "dword": 4}
ENDS_BLOCK = "s_branch", "s_cbranch", "s_endpgm"
TITLES = "instructions", "bytes", "spills"


@dataclass(frozen=True)
class Assembly:
    """One kernel's instructions, with its labels, and the numbers in its metadata."""

    lines: Sequence[str]
    metadata: dict[str, int]

    @property
    def lds_bytes(self) -> int:
        return self.metadata["group_segment_fixed_size"]

    @property
    def spills(self) -> int:
        """The vector registers that are spilled to memory."""
        return self.metadata["vgpr_spill_count"]

    def inner_loop(self) -> list[str]:
        """The instructions of the innermost loop around the most MFMAs, on all of its branches.

        It is empty if they are in no loop.
        """
        blocks, edges = control_flow(self.lines)
        looping = [number for number in edges if number in reachable(edges, number)]
        hottest = max(looping, key=lambda number: mfmas(blocks[number]), default=0)
        loop, inner = set[int](), edges
        while mfmas(blocks[hottest]) and hottest in (later := reachable(inner, hottest)):
            loop = {number for number in later if hottest in reachable(inner, number)}
            headers = {to for source in edges.keys() - loop for to in edges[source]} & loop
            inner = {source: inner[source] & (loop - headers) for source in loop}
        return [line for number in sorted(loop) for line in blocks[number] if line[-1] != ":"]


def control_flow(lines: Sequence[str]) -> tuple[list[Sequence[str]], dict[int, set[int]]]:
    """The basic blocks, and the successors of each."""
    starts = [n for n, line in enumerate(lines) if line[-1] == ":"]
    starts += [n + 1 for n, line in enumerate(lines) if line.startswith(ENDS_BLOCK)]
    blocks = [lines[start:end] for start, end in pairwise(sorted({0, *starts, len(lines)}))]
    labels = {block[0].removesuffix(":"): number for number, block in enumerate(blocks)}
    edges = {}
    for number, block in enumerate(blocks):
        opcode, *operands = block[-1].split()
        falls_through = opcode not in ("s_branch", "s_endpgm") and number + 1 < len(blocks)
        edges[number] = {labels[operands[0]]} if "branch" in opcode else set()
        edges[number] |= {number + 1} if falls_through else set()
    return blocks, edges


def reachable(edges: dict[int, set[int]], start: int) -> set[int]:
    found, pending = set[int](), [start]
    while pending:
        new = edges[pending.pop()] - found
        found |= new
        pending += new
    return found


def mfmas(lines: Sequence[str]) -> float:
    shapes = filter(None, map(MFMA.match, lines))
    return sum(prod(map(int, shape.groups("1"))) for shape in shapes) / UNIT


def loaded_bytes(lines: Sequence[str]) -> int:
    """What a whole wave loads from global memory."""
    loads = filter(None, map(LOAD.match, lines))
    return sum(WAVE * LOAD_BYTES[load[1]] * int(load[2] or 1) for load in loads)


def read(folder: Path) -> list[Assembly]:
    """The kernels whose assembly IREE has dumped to `folder`."""
    kernels = []
    for path in sorted(folder.glob("*.rocmasm")):
        text = path.read_text()
        for entry in (
            text.partition("amdhsa.kernels:")[2].partition("\namdhsa.")[0].split("\n  - ")[1:]
        ):
            name = re.findall(r"^    \.name: +(\S+)", entry, re.MULTILINE)[0]
            body = text.partition(f"\n{name}:")[2].partition(".section")[0]
            lines = re.findall(r"^(?:\t(?=[a-z])|(?=\.LBB))([^;\n]*[^;\s])", body, re.MULTILINE)
            numbers = re.findall(r"^    \.(\w+): +(\d+)$", entry, re.MULTILINE)
            kernels.append(Assembly(lines, {key: int(value) for key, value in numbers}))
    return kernels


def of_padc(case: Case, chip: str) -> list[Assembly]:
    with tempfile.TemporaryDirectory() as folder:
        padc.compile(*case, "rocm", cpu=chip, dump_to=folder)
        return read(Path(folder))


def of_stock_iree(case: Case, chip: str) -> list[Assembly]:
    program = api.lower(*case, "rocm", until="input")
    with program.module.context, ir.Location.unknown():
        record_cpu(program.module.operation, chip)
        expand_pads(program.module.operation)
    with tempfile.TemporaryDirectory() as folder:
        backend.compile(program, "rocm", folder)
        return read(Path(folder))


def figures(kernels: Sequence[Assembly]) -> list[str]:
    """For each MFMA of the inner loop, its instructions and loaded bytes; and all the spills."""
    loop = max((kernel.inner_loop() for kernel in kernels), key=mfmas)
    count, spills = mfmas(loop), str(sum(kernel.spills for kernel in kernels))
    if not count:
        return ["-", "-", spills]
    return [f"{len(loop) / count:.1f}", f"{loaded_bytes(loop) / count:.0f}", spills]


def tabulate(flags: argparse.Namespace) -> int:
    titles = ["case", *(f"{who} {title}" for title in TITLES for who in ("padc", "IREE"))]
    print(grid(titles, []), flush=True)
    for name in flags.only or CONVS:
        case = without_data(CONVS[name])
        ours, stock = (figures(compiled(case, flags.cpu)) for compiled in (of_padc, of_stock_iree))
        cells = [f"`{name}`", *(cell for pair in zip(ours, stock) for cell in pair)]
        print(f"| {' | '.join(cells)} |", flush=True)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m padc.benchmarks.cdna_assembly", description=__doc__)
    parser.add_argument("--cpu", choices=CHIPS, default="gfx942", help="(default: gfx942)")
    parser.add_argument("--only", nargs="+", choices=CONVS, metavar="NAME", help="only these cases")
    return cli.run(parser, tabulate, argv)


if __name__ == "__main__":
    sys.exit(main())
