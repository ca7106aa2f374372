"""Unicorn, set up for rv32imafd."""

import numpy as np

from padc.errors import Error

try:
    import unicorn
    from unicorn import riscv_const
except ImportError as error:
    raise Error("the Snitch simulator needs Unicorn: pip install 'padc[snitch]'") from error

PC = riscv_const.UC_RISCV_REG_PC
# Unicorn's name for each register, as `isa` numbers them.
REGISTERS = [
    first + number
    for first in (riscv_const.UC_RISCV_REG_X0, riscv_const.UC_RISCV_REG_F0)
    for number in range(32)
]
FPU_ON = 0x6000  # in mstatus
TRANSLATION_BYTES = 16 << 20


def new_emulator(memories: dict[int, np.ndarray]) -> unicorn.Uc:
    """An emulator that sees each array at its address. The caller keeps the arrays alive."""
    emulator = unicorn.Uc(unicorn.UC_ARCH_RISCV, unicorn.UC_MODE_RISCV32)
    emulator.ctl_set_tcg_buffer_size(TRANSLATION_BYTES)
    for address, array in memories.items():
        emulator.mem_map_ptr(address, array.size, unicorn.UC_PROT_ALL, array.ctypes.data)
    emulator.reg_write(riscv_const.UC_RISCV_REG_MSTATUS, FPU_ON)
    return emulator
