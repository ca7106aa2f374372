"""Lays out kernels, launch records and buffers in main memory, as one bare-metal executable."""

import struct
from collections.abc import Mapping

import numpy as np

from padc.errors import Error
from padc.runtime.snitch import abi, elf
from padc.runtime.snitch.abi import Control
from padc.runtime.snitch.elf import Executable, Segment, Symbol
from padc.runtime.snitch.emulator import REGISTERS, new_emulator
from padc.runtime.snitch.hardware import L1
from padc.runtime.snitch.isa import A0, RA
from padc.runtime.snitch.memory import PAGE, RETURN, lay_out, pages
from padc.runtime.snitch.schedule import Place, Schedule, result_name

CONTROL, CODE, LAUNCHES, CYCLES = "padc_control", "padc_code", "padc_launches", "padc_cycles"
CODE_ADDRESS = lay_out([abi.CONTROL_BYTES, 0])[1].start

QUERY, LIBRARY_VERSION = "iree_hal_executable_library_query", 6
EXPORTS = struct.Struct("<12xII12xI")  # in IREE's `library`: their count, addresses and names


def kernels(library: elf.Library) -> dict[str, int]:
    """The address of each kernel, from the table that the library's one public function returns."""
    image, last_page = pages(library.image.size), pages(PAGE)
    image[: library.image.size] = library.image
    emulator = new_emulator({library.base: image, RETURN: last_page})
    for register, value in (RA, RETURN), (A0, LIBRARY_VERSION):
        emulator.reg_write(REGISTERS[register], value)
    emulator.emu_start(library.functions[QUERY], RETURN)
    if not (table := emulator.reg_read(REGISTERS[A0])):
        raise Error("the cluster's code is from another version of IREE: compile the model again")
    data = image.tobytes()
    count, *lists = EXPORTS.unpack_from(data, table - library.base)
    entries, names = (struct.unpack_from(f"<{count}I", data, at - library.base) for at in lists)
    found = (data[name - library.base :].partition(b"\0")[0].decode() for name in names)
    return {name: entry for name, entry in zip(found, entries) if name != abi.RUNTIME}


def link(library: elf.Library, schedule: Schedule, contents: Mapping[str, bytes]) -> Executable:
    """`library` is loaded at `CODE_ADDRESS`. Each of `contents` is a buffer, or further data."""
    functions = kernels(library) | {name: library.functions[name] for name in (abi.START, abi.COPY)}
    bindings = max((len(step.places) + 1 for step in schedule.steps), default=0)
    if bindings > abi.MAX_BINDINGS:
        raise Error(f"a kernel has {bindings} bindings, but IREE allows {abi.MAX_BINDINGS}")
    record_bytes, records = abi.BINDINGS + 8 * bindings, len(schedule.steps) + 1
    stored = {CONTROL: bytes(abi.CONTROL_BYTES), CODE: library.image.tobytes()}
    stored |= {LAUNCHES: bytes(records * record_bytes), CYCLES: bytes(4 * records), **contents}
    sizes = {name: len(data) for name, data in stored.items()} | schedule.sizes
    homes = dict(zip(sizes, lay_out(list(sizes.values()))))

    def locate(place: Place) -> range:
        return homes[place.buffer][place.offset :][: place.size]

    launches = bytearray()
    for kernel, places, plan_bytes in schedule.steps:
        if kernel not in functions:
            raise Error(f"the cluster's code has no kernel {kernel!r}")
        record = abi.record(functions[kernel], [*map(locate, places), range(L1, L1 + plan_bytes)])
        launches += record.ljust(record_bytes, b"\0")
    stored[LAUNCHES] = bytes(launches + bytes(record_bytes))
    pointers = homes[LAUNCHES].start, record_bytes, homes[CYCLES].start, 0
    stored[CONTROL] = bytes(Control.RECORDS) + struct.pack("<4I", *pointers)

    named = homes | {result_name(n): locate(place) for n, place in enumerate(schedule.results)}
    symbols = {name: Symbol(home.start, len(home)) for name, home in named.items()}
    symbols |= {name: Symbol(address, is_function=True) for name, address in functions.items()}
    symbols["tohost"] = Symbol(abi.CONTROL + Control.TOHOST, 8)
    symbols["fromhost"] = Symbol(abi.CONTROL + Control.FROMHOST, 8)
    segments = [
        Segment(home.start, len(home), np.frombuffer(stored.get(name, b""), np.uint8).copy())
        for name, home in homes.items()
    ]
    return Executable(functions[abi.START], segments, symbols)
