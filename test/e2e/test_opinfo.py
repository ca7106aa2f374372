"""Torch's own samples of its ops. `suites/opinfo_suite.py` says what is checked."""

import os

import pytest
from batches import TARGETS
from suites import harness

RIGHT = 0.92  # the least share of the cases


def check(*flags):
    rows = harness.run_script("opinfo_suite.py", *flags)
    assert harness.faults(rows) == []
    return sum(row["status"] == "right" for row in rows) / len(rows)


@pytest.mark.parametrize("target", TARGETS)
def test_a_seeded_sample(target):
    assert check("--target", target, "--sample", 30) >= RIGHT


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_every_op(target):
    assert check("--target", target, "--jobs", os.cpu_count()) >= RIGHT
