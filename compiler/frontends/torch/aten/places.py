"""Where in the user's model a node comes from."""

import re
from collections.abc import Iterable
from pathlib import Path

import torch
from iree.compiler import ir
from torch import fx

LIBRARIES = tuple(str(path) for path in (Path(torch.__file__).parent, Path(__file__).parents[3]))
FRONT_END = str(Path(__file__).parents[1] / "__init__.py")  # fx takes it for torch's own file


def frames_of(node: fx.Node) -> list[tuple[str, int]]:
    """The file and line of each call that led to `node`, the innermost first."""
    found = re.findall(r'File "([^"]+)", line (\d+),', node.stack_trace or "")
    return [(file, int(line)) for file, line in reversed(found) if file != FRONT_END]


def location_of(node: fx.Node) -> ir.Location:
    frames = [ir.Location.file(file, line, 0) for file, line in frames_of(node)]
    if len(frames) > 1:
        return ir.Location.callsite(frames[0], frames[1:])
    return frames[0] if frames else ir.Location.unknown()


def users_line(frames: Iterable[tuple[str, int | None]]) -> str | None:
    """The first of `frames` that is outside torch and padc."""
    lines = (f"{file}:{line}" for file, line in frames if not file.startswith((*LIBRARIES, "<")))
    return next(lines, None)


def place_of(node: fx.Node) -> str:
    """The innermost line of the user's, and else the layer or the node."""
    if line := users_line(frames_of(node)):
        return line
    layers = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    return f"layer {layers[-1]}" if layers else f"node {node.name}"


def name_of(node: fx.Node) -> str:
    """The op that the model called, and what became of it if it was decomposed."""
    own = getattr(node.target, "overloadpacket", node.target)
    origins = [source.target for source in node.meta.get("from_node", [])]
    called = ".".join(origins[0].split(".")[:2]) if origins else ""
    is_decomposed = called.startswith("aten.") and called != str(own)
    return f"{called} (through {own})" if is_decomposed else str(own)


def describe(node: fx.Node) -> str:
    return f"{name_of(node)} at {place_of(node)}"
