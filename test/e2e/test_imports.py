"""Imports run one way, as the table of folders in docs/architecture.md says."""

import ast
from graphlib import TopologicalSorter
from importlib import import_module
from pathlib import Path

import pytest

from padc.moved import MOVED

ROOT = Path(__file__).parents[2]
FOLDERS = ("dialects", "passes", "runtime", "compiler", "benchmarks", "tools")
BELOW_TARGETS = ("padc.dialects", "padc.passes", "padc.runtime", "padc.codegen")


def name_of(path):
    parts = [part for part in path.with_suffix("").parts if part not in ("compiler", "__init__")]
    return ".".join(["padc", *parts])


PATHS = {
    name_of(path.relative_to(ROOT)): path
    for folder in FOLDERS
    for path in (ROOT / folder).rglob("*.py")
}


def imports_of(path):
    """The modules that a file names, in its functions too."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in PATHS or not name.startswith("padc.") else node.module


IMPORTS = {name: set(imports_of(path)) for name, path in PATHS.items()}


def within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def edges(*packages):
    found = [(a, b) for a in IMPORTS if within(a, *packages) for b in IMPORTS[a]]
    assert found
    return found


@pytest.mark.parametrize(
    ("layer", "below"),
    [
        ("padc.dialects", []),
        ("padc.passes", ["padc.dialects"]),
        ("padc.passes.support", ["padc.dialects"]),
        ("padc.runtime", []),
        ("padc.codegen", ["padc.dialects", "padc.passes"]),
        ("padc.targets", [*BELOW_TARGETS, "padc.iree.iree_compile"]),
    ],
)
def test_a_layer_imports_only_those_below_it(layer, below):
    own = [(a, b) for a, b in edges(layer) if within(b, "padc")]
    assert [(a, b) for a, b in own if not within(b, layer, "padc.errors", *below)] == []


def test_the_compiler_imports_no_command_and_no_benchmark():
    above = "padc.tools", "padc.benchmarks"
    assert [(a, b) for a, b in edges("padc") if within(b, *above) and not within(a, *above)] == []


def test_the_runtime_imports_no_compiler():
    assert [(a, b) for a, b in edges("padc.runtime") if within(b, "iree.compiler")] == []


def test_no_module_imports_itself_through_others():
    order = TopologicalSorter(IMPORTS).static_order()  # A cycle raises, and is named.
    assert set(PATHS) <= set(order)


@pytest.mark.parametrize(("old", "new"), MOVED.items())
def test_an_import_path_of_a_release_gives_the_module_that_moved(old, new):
    assert import_module(f"padc.{old}") is import_module(f"padc.{new}")
