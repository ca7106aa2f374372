"""How many multiprocessors to compile for. The code is right on a Hopper with any number."""

import functools
import os
import subprocess
import sys

from padc.errors import Error
from padc.runtime import cuda_driver

VARIABLE = "PADC_MULTIPROCESSORS"
DEFAULT = 132  # those of an H100 SXM and an H200


def multiprocessors() -> int:
    """The number in the environment, or else that of this machine's Hopper GPU if it has one."""
    text = os.environ.get(VARIABLE)
    if not text:
        return detected()
    if not (text.isdecimal() and 1 <= int(text) <= 1024):
        raise Error(f"{VARIABLE} must be a number from 1 to 1024, but is {text!r}")
    return int(text)


@functools.cache
def detected() -> int:
    try:
        if cuda_driver.is_initialized():
            return of_current_gpu()
    except Error:
        return DEFAULT
    # Another process asks, so that this one can still fork a child that uses the GPU.
    command = [sys.executable, "-P", "-m", __name__]
    answer = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return int(answer) if answer.isdecimal() else DEFAULT


def of_current_gpu() -> int:
    found = cuda_driver.gpu(cuda_driver.current_index())
    return DEFAULT if cuda_driver.HOPPER_ISA.unmet_need(found) else found.multiprocessors


if __name__ == "__main__":
    print(of_current_gpu())
