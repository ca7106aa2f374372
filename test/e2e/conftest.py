"""The markers: `gpu` tests need a CUDA device, and `slow` ones run only with `-m slow`."""

import os
from pathlib import Path

import pytest
import torch

from padc.support import fingerprint

# Tests replace parts of the compiler, which no key can see. One that wants a cache makes its own.
os.environ["PADC_CACHE"] = "off"


@pytest.fixture(autouse=True)
def exact_f32(monkeypatch: pytest.MonkeyPatch) -> None:
    """Torch lets convolutions use TF32 by default. A test that wants it turns it on."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def own_cache(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """An empty cache, which stays valid even if padc's source is edited during the test."""
    monkeypatch.setenv("PADC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(fingerprint, "sources", list)
    return tmp_path / "cache"


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpu: needs a CUDA device, and is skipped without one")
    config.addinivalue_line("markers", "slow: left out unless -m names it")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if "slow" not in config.option.markexpr:
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
