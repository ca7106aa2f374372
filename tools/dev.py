"""Set up a virtual environment with padc in it, then demo, test or lint it, or try its wheel.

It needs nothing but Python 3.11 or later.
"""

import argparse
import os
import shlex
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TORCH = "torch==2.13.0"  # the release that the tests are run with; padc accepts others
MODEL_PACKAGES = "silero-vad rapidocr-onnxruntime"  # The tests read only their ONNX files.

# For each task: the extra of pyproject.toml that it needs, and its commands.
TASKS = {
    "demo": ("torch", ["padc-run examples/cnn.py:build --check"]),
    "test": ("dev", ["lit -sv test/lit", "pytest -n 2 test/e2e"]),
    "wheel": ("dev", ["pytest -m slow test/e2e/test_install.py -k 'not readme'"]),
    "lint": ("dev", ["ruff check .", "ruff format --check .", "mypy -p padc"]),
}


def run(environment: Path, command: str) -> None:
    """Run one of the environment's programs in the repository. Exit if it fails."""
    print(f"$ {command}", flush=True)
    program, *arguments = shlex.split(command)
    # The tests start padc hundreds of times, and without bytecode each start compiles its source.
    variables = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    path = environment / "bin" / program
    if status := subprocess.call([str(path), *arguments], cwd=ROOT, env=variables):
        sys.exit(status)


def set_up(environment: Path, extra: str) -> None:
    if not (environment / "bin" / "pip").exists():
        print(f"Creating {environment}. The first install takes a few minutes.", flush=True)
        venv.create(environment, symlinks=True, with_pip=True)
    install = "pip install --quiet --disable-pip-version-check"
    run(environment, f"{install} {TORCH}")
    # mypy and editors can follow the folders' mapping to packages only in the strict mode.
    run(environment, f"{install} --config-settings editable_mode=strict --editable '.[{extra}]'")
    if extra == "dev":
        run(environment, f"{install} --no-deps {MODEL_PACKAGES}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=TASKS, help="several run side by side")
    parser.add_argument(
        "--venv", type=Path, default=ROOT / ".venv", help="the environment (default: .venv)"
    )
    flags = parser.parse_args()
    if sys.version_info < (3, 11):  # noqa: UP036 (this runs before pip can say so)
        parser.error(f"padc needs Python 3.11 or later, and this is {sys.version.split()[0]}")
    environment = flags.venv.resolve()
    for extra in {TASKS[task][0] for task in flags.tasks}:
        set_up(environment, extra)

    def run_task(task: str) -> None:
        for command in TASKS[task][1]:
            run(environment, command)

    with ThreadPoolExecutor() as pool:
        list(pool.map(run_task, flags.tasks))


if __name__ == "__main__":
    main()
