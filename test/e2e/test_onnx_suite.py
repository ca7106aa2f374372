"""ONNX's backend node tests: a seeded sample, and under `slow` all of them."""

import os

import pytest
from batches import TARGETS
from suites import harness


def assert_sound(rows):
    """No fault, and few refusals once shape operands are initializers."""
    assert harness.faults(rows) == []
    names = {row["name"] for row in rows}
    best = [row for row in rows if f"{row['name']}+const" not in names]
    refused = [row for row in best if row["status"] == "refused"]
    assert len(refused) <= len(best) / 10, refused


@pytest.mark.parametrize("target", TARGETS)
def test_a_sample(target):
    """Of the ops of the standard domain, less those on strings and sequences."""
    only = "^(?!.*(ai_onnx_ml|[Ss]tring|Regex|Seq|Optional))"
    flags = "--sample", 60, "--only", only, "--target", target
    assert_sound(harness.run_script("onnx_suite.py", *flags))


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_all(target):
    assert_sound(harness.run_script("onnx_suite.py", "--target", target, "--jobs", os.cpu_count()))


@pytest.mark.slow
def test_all_compile_for_cuda():
    flags = "--target", "cuda", "--compile-only", "--jobs", os.cpu_count()
    assert_sound(harness.run_script("onnx_suite.py", *flags))
