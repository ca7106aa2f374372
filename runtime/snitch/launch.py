"""Starting a kernel on the cluster, by the calling convention of IREE's CPU executables."""

import struct
from collections.abc import Sequence

import numpy as np

from padc.errors import Error
from padc.runtime.snitch import elf
from padc.runtime.snitch.cluster import A0, RA, RETURN, Cluster
from padc.runtime.snitch.emulator import REGISTERS, new_emulator
from padc.runtime.snitch.hardware import L1, MAIN_MEMORY
from padc.runtime.snitch.memory import PAGE, Memory, pages
from padc.runtime.snitch.trace import Launch

# IREE's `dispatch_state` of one workgroup, then its `workgroup_state`, on a 32-bit machine.
DISPATCH, WORKGROUP = struct.Struct("<IIHHIIHBBIII"), struct.Struct("<24x")
QUERY, LIBRARY_VERSION = "iree_hal_executable_library_query", 6
EXPORTS = struct.Struct("<12xII12xI")  # in IREE's `library`: their count, addresses and names


def kernels(library: elf.Library) -> dict[str, int]:
    """The address of each kernel, from the table that the library's one public function returns."""
    image, last_page = pages(library.image.size), pages(PAGE)
    image[: library.image.size] = library.image
    emulator = new_emulator({MAIN_MEMORY: image, RETURN: last_page})
    for register, value in (RA, RETURN), (A0, LIBRARY_VERSION):
        emulator.reg_write(REGISTERS[register], value)
    emulator.emu_start(library.functions[QUERY], RETURN)
    if not (table := emulator.reg_read(REGISTERS[A0])):
        raise Error("the cluster's code is from another version of IREE: compile the model again")
    data = image.tobytes()
    count, *lists = EXPORTS.unpack_from(data, table - MAIN_MEMORY)
    entries, names = (struct.unpack_from(f"<{count}I", data, at - MAIN_MEMORY) for at in lists)
    found = (data[name - MAIN_MEMORY :].partition(b"\0")[0].decode() for name in names)
    return dict(zip(found, entries))


def launch(
    file: bytes, kernel: str, inputs: Sequence[np.ndarray], result_bytes: int, plan_bytes: int
) -> tuple[np.ndarray, Launch]:
    """Run a function of the ELF `file`. Its bindings are `inputs`, the result, and L1."""
    library = elf.load(file, MAIN_MEMORY)
    entry = kernels(library).get(kernel)
    if entry is None:
        raise Error(f"the cluster's code has no kernel {kernel!r}")
    count = len(inputs) + 2
    state_bytes = DISPATCH.size + WORKGROUP.size + 8 * count
    sizes = [library.image.size, state_bytes, *(x.nbytes for x in inputs), result_bytes]
    memory = Memory(sizes, plan_bytes)
    _, state, *bindings = memory.buffers
    workgroup = state.start + DISPATCH.size
    pointers = workgroup + WORKGROUP.size
    record = DISPATCH.pack(1, 1, 1, 0, 1, 1, 1, 1, count, 0, pointers, pointers + 4 * count)
    lists = [*(b.start for b in bindings), L1, *map(len, bindings), plan_bytes]
    record += WORKGROUP.pack() + struct.pack(f"<{2 * count}I", *lists)
    arrays = library.image, np.frombuffer(record, np.uint8), *inputs
    for buffer, contents in zip(memory.buffers, arrays):
        memory.view(buffer.start, len(buffer))[:] = contents.ravel().view(np.uint8)
    cluster = Cluster(memory, entry, [0, state.start, workgroup])
    try:
        cycles = cluster.run()
    except Error as error:
        raise Error(f"in {kernel}, {error}") from error
    return memory.view(bindings[-1].start, result_bytes), Launch(kernel, cycles, cluster.spans)
