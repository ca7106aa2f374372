"""The process that runs kernels on tinygrad's emulator, for `hip_stand_in.c`.

Its arguments are tinygrad's folder, the file of the device's memory, and the address at which the
parent has mapped that file. Its standard input is a socket, on which the launches come.
"""

import ctypes
import functools
import importlib
import mmap
import socket
import struct
import sys

import numpy as np

from padc.runtime.rocm import corrections
from padc.runtime.rocm.code_object import CodeObject

COMMIT = "a9069c17"  # of tinygrad: the one that padc is tested with
REQUEST = struct.Struct("<8Q")  # the code object, the kernel's name, the grid and the block


def main(checkout: str, file: int, parent_address: int) -> None:
    sys.path.insert(0, checkout)
    try:
        emulator = importlib.import_module("test.mockgpu.amd.emu")
    except Exception as error:
        sys.exit(f"it cannot be imported ({error}): check out tinygrad's commit {COMMIT}")
    memory = np.frombuffer(mmap.mmap(file, 0), np.uint8)
    parent, shift = socket.socket(fileno=sys.stdin.fileno()), memory.ctypes.data - parent_address
    corrections.install(emulator, memory)
    load = functools.lru_cache(maxsize=16)(CodeObject)  # No address is used twice.

    def next_argument(size: int, is_address: bool) -> int:
        parent.send(bytes([size]))
        value = int.from_bytes(parent.recv(size, socket.MSG_WAITALL), "little")
        if is_address and value and not 0 <= value - parent_address < len(memory):
            raise ValueError("a binding is not in the device's memory")
        return value + shift * is_address

    while request := parent.recv(REQUEST.size, socket.MSG_WAITALL):
        module, name_address, *sizes = REQUEST.unpack(request)
        code, name = load(module + shift), ctypes.string_at(name_address + shift).decode()
        print(name, file=sys.stderr, flush=True)  # for the report of a crash
        try:
            launch = code.prepare(name, sizes[:3], sizes[3:], next_argument)
            state = ctypes.addressof(launch.arguments), launch.resources, launch.scratch_bytes
            emulator.run_asm(launch.entry, len(code.image), *sizes, *state, "cdna", launch.sgprs)
        except Exception as error:
            sys.exit(f"{name}: " + str(error).partition("\n")[0])
        parent.send(b"\0")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
