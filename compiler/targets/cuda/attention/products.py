"""The second product of an attention, with its image in registers and its filter transposed."""

from collections.abc import Callable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, nvvm, vector

from padc.codegen.memory import Buffer
from padc.codegen.windows import Operand
from padc.passes.support.edit import int_type
from padc.passes.support.index import Int
from padc.targets.cuda import wgmma

STEP_KEYS = 16  # of one instruction
STEP_WEIGHTS = 8  # those of them that a thread holds: the accumulators of as many keys


class WeightedSum(wgmma.Wgmma):
    """An accumulator of one `wgmma` has the layout in which the next takes its image."""

    def registers(self) -> list[ir.Value]:
        struct, f32 = self.accumulators[0].get(), ir.F32Type.get()
        return [llvm.extractvalue(f32, struct, [number]) for number in range(self.columns // 2)]

    def set_registers(self, values: Sequence[ir.Value]) -> None:
        struct = llvm.mlir_undef(self.accumulators[0].kind)
        for number, value in enumerate(values):
            struct = llvm.insertvalue(struct, value, [number])
        self.accumulators[0].set(struct)

    def add(
        self, weights: Sequence[ir.Value], values: Operand, take_turn: Callable[[], None]
    ) -> None:
        """`weights` are this thread's f32 accumulators. `values` is chunks of [keys, features]."""
        assert isinstance(values.memory, Buffer)
        *_, keys, features = values.memory.shape
        element = values.memory.element
        words = [packed(weights[at : at + 2], element) for at in range(0, len(weights), 2)]
        b = wgmma.Descriptors(values, Int(), features, wgmma.CORE_ROWS, keys * features)
        totals = [wgmma.pinned(total) for total in self.registers()]
        take_turn()
        nvvm.WgmmaFenceAlignedOp()
        for step in range(keys // STEP_KEYS):
            image = words[step * STEP_WEIGHTS // 2 :][: STEP_WEIGHTS // 2]
            totals = instruction(totals, image, b.at(step * STEP_KEYS * features), element)
        nvvm.WgmmaGroupSyncAlignedOp()
        self.set_registers(totals)


def packed(pair: Sequence[ir.Value], element: ir.Type) -> ir.Value:
    wide = vector.from_elements(ir.VectorType.get([2], pair[0].type), list(pair))
    word = llvm.bitcast(int_type(32), arith.truncf(ir.VectorType.get([2], element), wide))
    return llvm.inline_asm(word.type, [word], "", "=r,0", has_side_effects=True)


def instruction(
    totals: Sequence[ir.Value], image: Sequence[ir.Value], descriptor: ir.Value, element: ir.Type
) -> list[ir.Value]:
    """One `wgmma` that reads its image from registers, which the `nvvm` dialect has no op for."""
    count, f32 = len(totals), totals[0].type

    def operands(first: int, number: int) -> str:
        return "{" + ", ".join(f"${first + n}" for n in range(number)) + "}"

    shape, kind = f"m{wgmma.ROWS}n{2 * count}k{STEP_KEYS}", wgmma.TYPES[str(element)]
    sources = f"{operands(2 * count, len(image))}, ${2 * count + len(image)}"
    # The last four operands say: add to the accumulator, negate neither factor, and transpose B.
    text = f"wgmma.mma_async.sync.aligned.{shape}.f32.{kind}.{kind} "
    text += f"{operands(0, count)}, {sources}, 1, 1, 1, 1;"
    constraints = ",".join([*["=f"] * count, *map(str, range(count)), *["r"] * len(image), "l"])
    result = llvm.StructType.get_literal([f32] * count)
    sums = llvm.inline_asm(
        result, [*totals, *image, descriptor], text, constraints, has_side_effects=True
    )
    return [llvm.extractvalue(f32, sums, [number]) for number in range(count)]
