"""How many multiprocessors to compile for. The code is right on a Hopper with any number."""

import functools
import os
import subprocess
import sys
from dataclasses import replace

from padc.errors import Error
from padc.runtime.cuda import driver
from padc.targets.cuda.hopper import HOPPER, Hopper

VARIABLE = "PADC_MULTIPROCESSORS"


def hopper() -> Hopper:
    """The record of the GPU to compile for."""
    return replace(HOPPER, multiprocessors=multiprocessors())


def multiprocessors() -> int:
    """The number in the environment, or else that of this machine's Hopper GPU if it has one."""
    text = os.environ.get(VARIABLE)
    if not text:
        return detected() or HOPPER.multiprocessors
    if not (text.isdecimal() and 1 <= int(text) <= 1024):
        raise Error(f"{VARIABLE} must be a number from 1 to 1024, but is {text!r}")
    return int(text)


@functools.cache
def detected() -> int:
    """The multiprocessors of this machine's Hopper GPU, or 0 if it has none."""
    try:
        if driver.is_initialized():
            return driver.hopper_multiprocessors()
    except Error:
        return 0
    # Another process asks, so that this one can still fork a child that uses the GPU.
    script = f"import {driver.__name__} as driver; print(driver.hopper_multiprocessors())"
    answer = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True)
    return int(answer.stdout) if answer.stdout.strip().isdecimal() else 0
