"""Finds the stages of a kernel that is not tiled yet, and checks that it is well formed.

    [prologue ->] [pad ->] product -+-> [a slice for each gate ->] epilogue -> results
                           product -+

A last result may be the sums of one factor of the first product, over that product's reduced loops.

A kernel is a function that returns the results of a `kernel.compute`. A function that holds the
stages directly is taken too, with the loops that those name.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import arith, func, linalg, tensor

from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.dialects.kernel import STEP, AllReduceOp, CarriedOp, ComputeOp, LookupOp, ReverseOp, Role
from padc.passes.support import edit, maps, pads, shapes
from padc.passes.support.maps import Access, Structured
from padc.passes.support.symbolic import Size

FACTOR_SUMS = "padc.factor_sums"  # on a generic: it adds up a factor of a product


class Gate(NamedTuple):
    """What an epilogue reads of a product: its accumulator, at one trip of any gate loop."""

    product: int
    number: int | None  # None if the product has no gate loop


@dataclass(frozen=True)
class Form:
    extents: dict[str, Size]
    products: Sequence[Structured]
    gates: Sequence[Gate]  # the epilogue's first inputs
    epilogue: Structured
    backwards: bool
    factor_sums: Structured | None = None


def loop_order(loop: str) -> tuple[int, int]:
    """Sorts loops by their roles, and then by their numbers."""
    return list(Role).index(Role.of(loop)), int(loop[1:] or 0)


def is_reduction(loop: str) -> bool:
    return Role.of(loop).is_reduction


def is_contraction(op: Structured) -> bool:
    """Whether `op` reduces an image and a filter, with each loop in the role that its name says."""
    if maps.LOOPS not in op.op.attributes or len(op.inputs) != 2 or len(op.op.results) != 1:
        return False
    image, weights, output = (maps.loops_in(axes) for _, axes in (*op.inputs, op.output))
    reduced = set(filter(is_reduction, op.loops))
    is_pooling = not edit.has_uses(op.body.arguments[1])
    shares_filter = not any(Role.of(loop) in (Role.STEP, Role.PIXEL) for loop in weights)
    is_reduced_map = set(image) == set(weights) == set(op.loops) and maps.is_whole(op.inputs[0])
    return (
        list(op.loops) == sorted(op.loops, key=loop_order)
        and all(isinstance(value.type, ir.RankedTensorType) for value in op.op.operands)
        and all(map(maps.is_whole, (op.inputs[1], op.output)))
        and set(output) == set(op.loops) - reduced
        and len(set(image)) == len(image)
        and reduced <= set(image) & set(weights)
        and not any(Role.of(loop) in (Role.GATE, Role.FEATURE) for loop in image)
        and all({channel: 1} in op.inputs[0][1] for channel in Role.CHANNEL.among(reduced))
        and (is_pooling or shares_filter or is_reduced_map)
    )


def is_sum_of_factor(op: Structured, product: Structured) -> bool:
    reads_factor = len(op.inputs) == 1 and op.inputs[0] in product.inputs
    if not (reads_factor and maps.LOOPS in op.op.attributes and maps.is_whole(op.inputs[0])):
        return False
    *casts, total, _ = op.body.operations
    return (
        list(op.output[1]) == maps.identity(loop for loop in op.loops if not is_reduction(loop))
        and edit.is_zero(edit.constant_fill(op.output[0]))
        and str(op.op.result.type.element_type) == "f32"
        and isinstance(total, arith.AddFOp)
        and all(isinstance(cast, arith.ExtFOp) for cast in casts)
    )


def unpadded(value: ir.Value) -> ir.Value:
    """The source of `value`, if that is a pad by static amounts."""
    pad = pads.read_pad(value.owner)
    if not pad or pad.window or any(pad.padding.tail):
        return value
    amounts = pads.static([*pad.padding.low, *pad.padding.high])
    return value if dma.DYNAMIC in amounts else pad.source


def prologue_of(source: ir.Value) -> Structured | None:
    """The elementwise op that makes `source`. Its first input is the tensor that it maps."""
    op = Structured.match(source.owner) if isinstance(source.owner, linalg.GenericOp) else None
    if op is None or not op.is_elementwise or not op.inputs:
        return None
    in_order = maps.identity(op.loops)
    return op if list(op.inputs[0][1]) == list(op.output[1]) == in_order else None


def inline_stages(function: func.FuncOp) -> None:
    """Replace a kernel's `kernel.compute` by the ops that it holds."""
    for compute in edit.find(function, ComputeOp):
        for result, value in zip(compute.results, compute.yielded):
            result.replace_all_uses_with(value)
        for op in list(compute.body.operations)[:-1]:
            op.move_before(compute)
        edit.erase(compute)


def read(function: func.FuncOp) -> Form:
    return Reader(function).read()


class Reader:
    def __init__(self, function: func.FuncOp) -> None:
        self.function = function
        self.compute: ComputeOp | None = next(iter(edit.find(function, ComputeOp)), None)

    def require(self, condition: object, fault: str) -> None:
        if not condition:
            raise IRError(self.function, f"is no kernel: {fault}")

    def read(self) -> Form:
        generics = edit.find(self.function, linalg.GenericOp)
        sums = [Structured.read(op) for op in generics if FACTOR_SUMS in op.attributes]
        generics = [op for op in generics if FACTOR_SUMS not in op.attributes]
        named = [Structured.read(op) for op in generics if maps.LOOPS in op.attributes]
        self.require(len(named) > 1, f"it needs a product and an epilogue, with '{maps.LOOPS}'")
        is_known = all(shapes.is_known(value) for op in generics for value in op.operands)
        self.require(is_known, "its operands must be tensors of known sizes, none of them zero")
        *products, epilogue = named
        for product in products:
            starts = is_contraction(product) and edit.constant_fill(product.output[0]) is not None
            self.require(starts, "each product must be a contraction that starts from a constant")
        gates = self.read_epilogue(epilogue, products, [op.op.result for op in sums])
        self.require(
            len(sums) <= 1 and all(is_sum_of_factor(op, products[0]) for op in sums),
            f"one stage at most is marked '{FACTOR_SUMS}', and adds up a whole factor in f32",
        )
        bodies = [op.regions[0].blocks[0] for op in generics if op != epilogue.op]
        is_arithmetic = all(map(edit.is_scalar_code, bodies)) and edit.is_scalar_code(
            epilogue.body, AllReduceOp.OPERATION_NAME, LookupOp.OPERATION_NAME
        )
        self.require(is_arithmetic, "the bodies of its generics must be plain arithmetic")
        prologues = [op for product in products for op in self.read_factors(product)]
        self.require(
            len(named) + len(prologues) == len(generics), "it has a stage of no known kind"
        )
        for value, axes in epilogue.inputs[len(gates) :]:
            self.check_source((unpadded(value), axes), is_multiplied=False)
        backwards = self.compute is not None and self.compute.backwards
        return Form(self.read_extents(named), products, gates, epilogue, backwards, *sums)

    def read_extents(self, stages: Sequence[Structured]) -> dict[str, Size]:
        found = {pair for stage in stages for pair in stage.extents.items()}
        extents = dict(sorted(found, key=lambda pair: loop_order(pair[0])))
        self.require(len(extents) == len(found), "its stages must agree on each loop's extent")
        if self.compute:
            symbols = map(shapes.read, self.compute.operands)
            declared = {loop.name: loop.extent or next(symbols) for loop in self.compute.loops}
            self.require(declared == extents, "its stages must run over the loops that it lists")
        return extents

    def read_epilogue(
        self, epilogue: Structured, products: Sequence[Structured], sums: Sequence[ir.Value]
    ) -> list[Gate]:
        found = [self.read_gate(access, products) for access in epilogue.inputs]
        gates = [gate for gate in found if gate]
        returned = list(self.function.entry_block.operations[-1].operands)
        if self.compute and returned == list(self.compute.results):
            returned = self.compute.yielded

        def kept_loops(product: Structured) -> list[str]:
            return [n for n in product.loops if not is_reduction(n) and not Role.GATE.has(n)]

        def is_written_whole(output: Access) -> bool:
            spans_loops = {*maps.loops_in(output[1]), STEP} == {*epilogue.loops, STEP}
            is_new = isinstance(output[0].owner, tensor.EmptyOp)
            return maps.is_whole(output) and spans_loops and is_new

        self.require(
            found[: len(gates)] == gates
            and {gate.product for gate in gates} == set(range(len(products)))
            and all(kept_loops(product) == list(epilogue.loops) for product in products)
            and all(maps.is_projection(axes) for _, axes in epilogue.inputs)
            and all(map(is_written_whole, epilogue.outputs))
            and not any(map(edit.has_uses, list(epilogue.body.arguments)[len(epilogue.inputs) :]))
            and returned == [*epilogue.op.results, *sums],
            "it must return an elementwise epilogue of its accumulators",
        )
        return gates

    def read_gate(self, access: Access, products: Sequence[Structured]) -> Gate | None:
        value, axes = access
        for number, product in enumerate(products):
            whole, written = product.op.result, list(product.output[1])
            is_gate = [any(map(Role.GATE.has, terms)) for terms in written]
            if list(axes) != [{} if gate else terms for gate, terms in zip(is_gate, written)]:
                continue
            if value == whole and not any(is_gate):
                return Gate(number, None)
            part = value.owner
            if sum(is_gate) == 1 and isinstance(part, tensor.ExtractSliceOp):
                sizes = [1 if gate else n for gate, n in zip(is_gate, whole.type.shape)]
                is_plain = list(part.static_sizes) == sizes and len(part.operands) == 1
                if part.source == whole and is_plain:
                    return Gate(number, part.static_offsets[is_gate.index(True)])
        return None

    def read_factors(self, product: Structured) -> list[Structured]:
        """Check where a product's operands come from, and give its image's prologue if any."""
        (image, axes), (weights, along) = product.inputs
        if isinstance(reversal := weights.owner, ReverseOp):
            weights, loops = reversal.source, maps.loops_in([along[n] for n in reversal.axes])
            self.require(all(map(Role.TAP.has, loops)), "it may reverse only a filter's taps")
        if edit.has_uses(product.body.arguments[1]):
            self.require_argument(weights)
        prologue = prologue_of(unpadded(image))
        if prologue is None:
            self.check_source((unpadded(image), axes), is_multiplied=True)
            return []
        self.require(not edit.has_uses(prologue.body.arguments[-1]), "a prologue must only write")
        for value, _ in prologue.inputs:
            self.require_argument(value)
        return [prologue]

    def check_source(self, access: Access, *, is_multiplied: bool) -> None:
        """An operand is an argument of the kernel or a state."""
        value, axes = access
        state = value.owner
        if not isinstance(state, CarriedOp):
            return self.require_argument(value)
        assert self.compute
        self.require_argument(state.initial)
        result = self.compute.yielded[state.result_number]
        written = list(Structured.read(result.owner).outputs[result.result_number][1])
        is_sequence = value.type.rank > state.initial.type.rank
        first_axes = [written[:1], list(axes[:1])]
        has_steps = first_axes == [[{STEP: 1}]] * 2 and is_sequence
        # Each step overwrites any other state, so only the worker that writes an element reads it.
        is_elementwise = list(axes) == written and not is_multiplied and not is_sequence
        self.require(
            has_steps or (is_elementwise and STEP not in maps.loops_in(written)),
            "a state must have the step as its first axis, or else be read where it is written",
        )

    def require_argument(self, value: ir.Value) -> None:
        self.require(
            isinstance(value.owner, ir.Block) and shapes.is_known(value),
            "it must read its arguments, and pad only its image, by static amounts",
        )
