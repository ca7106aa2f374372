"""Code that asks the processor whether it has a feature, for each of `runtime/cpu/features.py`."""

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm

from padc.library.native import Unit, equal, select
from padc.passes.support import index
from padc.passes.support.edit import int_type
from padc.passes.support.index import Condition, Int
from padc.targets.cpu.amx import registers

EAX, EBX, ECX, EDX = range(4)
EXTENDED = 0x8000_0000
# By the leaf, the subleaf and the register of `cpuid`: the bit of each feature.
CPUID = {
    (1, 0, ECX): {
        **{"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "movbe": 22},
        **{"popcnt": 23, "osxsave": 27, "avx": 28, "f16c": 29},
    },
    (7, 0, EBX): {
        **{"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512ifma": 21},
        **{"avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    },
    (7, 0, ECX): {
        **{"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11, "avx512bitalg": 12},
        "avx512vpopcntdq": 14,
    },
    (7, 0, EDX): {"amx-bf16": 22, "avx512fp16": 23, "amx-tile": 24, "amx-int8": 25},
    (7, 1, EAX): {"avxvnni": 4, "avx512bf16": 5},
    (EXTENDED + 1, 0, ECX): {"lzcnt": 5, "sse4a": 6, "xop": 11, "fma4": 16, "tbm": 21},
}
# The registers that the operating system must save for a feature, as bits of XCR0.
SAVED_REGISTERS = {"avx": 0x06, "avx512f": 0xE6}
# By Linux's AT_HWCAP and AT_HWCAP2, on AArch64: the bit of each feature.
HWCAP = {
    16: {"neon": 1, "fullfp16": 10, "rdm": 12, "sha3": 17, "dotprod": 20, "sve": 22, "fp16fml": 23},
    26: {"sve2": 1, "i8mm": 13, "bf16": 14, "sme": 23},
}


class Probe:
    """Asks each question once: under a hypervisor, `cpuid` takes tens of microseconds."""

    def __init__(self, unit: Unit, architecture: str) -> None:
        self.bits: dict[str, tuple[Int, int]] = {}
        if architecture == "aarch64":
            for entry, bits in HWCAP.items():
                self.note(unit.call("getauxval", entry), bits)
            return
        last = {first: cpuid(first, 0)[EAX] for first in (0, EXTENDED)}
        answers = {
            (leaf, subleaf): cpuid(leaf, subleaf)
            for leaf, subleaf in dict.fromkeys(key[:2] for key in CPUID)
        }
        for (leaf, subleaf, register), bits in CPUID.items():
            has_leaf = last[leaf & EXTENDED] >= leaf
            self.note(index.choose(has_leaf, answers[leaf, subleaf][register], Int()), bits)
        self.saved = select(self.has("osxsave"), xcr0, Int)

    def note(self, word: Int, bits: dict[str, int]) -> None:
        self.bits |= {feature: (word, 1 << bit) for feature, bit in bits.items()}

    def has(self, feature: str) -> Condition:
        found = all_set(*self.bits[feature])
        if feature == "amx-tile":
            return index.all_of(found, equal(registers.ask(), 0))
        if feature in SAVED_REGISTERS:
            return index.all_of(found, all_set(self.saved, SAVED_REGISTERS[feature]))
        return found


def all_set(word: Int, mask: int) -> Condition:
    return equal(Int.of(arith.andi(word.value, index.constant(mask))), mask)


def cpuid(leaf: int, subleaf: int) -> list[Int]:
    return instruction("cpuid", ["ax", "bx", "cx", "dx"], {"ax": leaf, "cx": subleaf})


def xcr0() -> Int:
    return instruction("xgetbv", ["ax", "dx"], {"cx": 0})[0]


def instruction(name: str, results: list[str], operands: dict[str, int]) -> list[Int]:
    """One x86 instruction on 32-bit registers, which are read as unsigned."""
    word = int_type(32)
    constraints = ",".join([*(f"={{{r}}}" for r in results), *(f"{{{r}}}" for r in operands)])
    values = [Int.of(number).cast(32) for number in operands.values()]
    kind = llvm.StructType.get_literal([word] * len(results))
    found = llvm.InlineAsmOp(kind, values, name, constraints, has_side_effects=True).result
    positions = (ir.DenseI64ArrayAttr.get([number]) for number in range(len(results)))
    read = (llvm.extractvalue(word, found, position) for position in positions)
    return [Int.of(arith.index_castui(ir.IndexType.get(), register)) for register in read]
