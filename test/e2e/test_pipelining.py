"""`pipeline-copies` keeps each tile's operands, for any depths of rings and any number of workers.

No target takes all of these yet, so the IR is interpreted, with descriptions in place of numbers.
"""

import operator
import random
from dataclasses import dataclass, field
from itertools import product

import pytest
from iree.compiler import ir
from layers import F32, build, conv

from padc import api, pipeline
from padc.codegen.lowering import worker_grid, worker_level
from padc.passes.support.kernel import TILING, WORKERS, kernels
from padc.passes.support.tiling import Tiling

ARITHMETIC = {
    "arith.addi": operator.add,
    "arith.muli": operator.mul,
    "arith.divui": operator.floordiv,
    "arith.remui": operator.mod,
    "arith.andi": operator.and_,
}
COMPARISONS = {2: operator.lt, 4: operator.gt}  # slt and sgt


@dataclass
class Buffer:
    contents: object = None
    touched: int = -1  # how many barriers had passed when it last changed hands


@dataclass
class Ring:
    slots: list
    consumer_starts: bool
    counts: dict = field(default_factory=lambda: {"publish": 0, "release": 0})


class Worker:
    """Runs one worker's share of a kernel. With `strict`, data passes only through barriers."""

    def __init__(self, kernel, place, strict):
        self.place, self.strict, self.barriers = place, strict, 0
        self.values = {argument: argument.arg_number for argument in kernel.arguments}
        self.written = {}
        self.run(kernel.entry_block)
        for ring in self.values.values():
            assert not isinstance(ring, Ring) or len(set(ring.counts.values())) == 1

    def run(self, block):
        for op in block.operations:
            result = self.step(op, *(self.values[value] for value in op.operands))
            self.values.update(zip(op.results, [result]))

    def read(self, value):
        if isinstance(value, tuple):
            return tuple(map(self.read, value))
        if not isinstance(value, Buffer):
            return value
        assert not self.strict or value.touched < self.barriers
        return value.contents

    def step(self, op, *operands):
        match op.name.removeprefix("dma."):
            case "arith.constant":
                return op.literal_value
            case "arith.cmpi":
                return COMPARISONS[op.predicate.value](*operands)
            case name if name in ARITHMETIC:
                return ARITHMETIC[name](*operands)
            case "scf.for":
                trips = range(*operands)
                if WORKERS in op.attributes:
                    trips = trips[self.place[worker_level(op)] :: op.attributes[WORKERS].value]
                for self.values[op.induction_variable] in trips:
                    self.run(op.body)
            case "scf.if":
                return operands[0] and self.run(op.then_block)
            case "gpu.barrier":
                self.barriers += 1
            case "memref.alloc":
                return Buffer()
            case "ring":
                goes_out = op.attributes["padc.operand"].value == "output"
                return Ring([Buffer() for _ in range(op.depth)], goes_out)
            case "acquire" | "wait_for_slot" | "publish" | "release" as name:
                return self.use_ring(name, operands[0])
            case "start_transfer":
                return self.transfer(*operands)
            case "linalg.fill":
                operands[1].contents = 0
            case "linalg.generic":
                *inputs, output = operands
                if is_epilogue(op):
                    output.contents, output.touched = hash(self.read(tuple(inputs))), self.barriers
                else:
                    output.contents = hash(self.read(operands))
            case "window":
                return operands[0], *(self.values.get(i, i) for i in op.window.offsets)
            case _:
                return operands

    def use_ring(self, name, ring):
        depth, counts = len(ring.slots), ring.counts
        filled = counts["publish"] - counts["release"] + depth * ring.consumer_starts
        slot = ring.slots[
            counts["publish" if name in ("acquire", "publish") else "release"] % depth
        ]
        if name in counts:
            counts[name] += 1
            slot.touched = self.barriers
            return None
        assert filled < depth if name == "acquire" else filled > 0
        if name == "wait_for_slot" and not ring.consumer_starts:
            slot.touched = self.barriers
        else:
            self.read(slot)
        return slot

    def transfer(self, source, target):
        if isinstance(target, Buffer):
            target.contents = source
        else:
            assert target not in self.written
            self.written[target] = self.read(source)


def is_epilogue(generic):
    return generic.attributes["padc.part"].value == "epilogue"


def run_workers(module, strict):
    (kernel,) = kernels(module, bufferized=True)
    return [Worker(kernel, place, strict) for place in product(*map(range, worker_grid(kernel)))]


@pytest.fixture(scope="module")
def untiled():
    layer = conv((1, 6, 5, 4), 6, 3, F32, padding=1, residual=True)
    return api.lower(*build(layer), "snitch", until="form-elementwise-kernels").module


@pytest.mark.parametrize("seed", range(40))
def test_each_tile_is_made_of_the_same_copies(untiled, seed):
    pick = random.Random(seed).choice
    module = untiled.operation.clone(ip=False)
    with untiled.context, ir.Location.unknown():
        (function,) = kernels(module, bufferized=False)
        tile = {"p0": pick([2, 5]), "p1": pick([2, 4]), "k": pick([2, 6]), "c": pick([2, 6])}
        tile |= {"r0": pick([1, 3]), "r1": pick([1, 3])}
        depth = {name: pick([1, 2, 2, 3, 4]) for name in ("image", "filter", "side")}
        choices = {"halo": pick([[], ["r1"]]), "resident": pick([False, True])}
        tiling = Tiling(tile, "c", workers=pick([1, 2, 5]), depth=depth, **choices)
        function.attributes[TILING] = tiling.attribute()
        for name in "tile-for-l1", "promote-pads-to-l1", "bufferize", "assign-ring-slots":
            pipeline.PASSES[name](module)
        before = run_workers(module, strict=False)
        pipeline.PASSES["pipeline-copies"](module)
        after = run_workers(module, strict=True)
    assert before[0].written
    assert [worker.written for worker in after] == [worker.written for worker in before]
