"""The loop that each thread runs through a call's commands. `runtime/cpu/queue.py` has its data.

    for step:
      for part, starting with this thread's own:
        while (first = atomic add(part.taken, share)) < part.size: run the share
      atomic add(step.done, what this thread ran);  wait until step.done == step.workgroups

A thread has the same part of each step and each call, so it finds its elements in its own cache.
A step ends when its work is done, not when every thread has come, so a late one delays nobody.
"""

import ctypes
from collections.abc import Callable
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, hal, llvm, scf

from padc.passes.support import edit, index
from padc.passes.support.edit import int_type
from padc.passes.support.index import Condition, Int
from padc.runtime.cpu.queue import LINE, PIECE, WALK, Job, Step, WorkgroupState

SHARES = 4  # A thread takes at most this fraction of what is left of a part.
SPINS = 4096  # before a waiting thread lets others have its core


def add_walk(module: ir.Module) -> None:
    """Add the loop as an executable like the others, which are translated to LLVM by now."""
    executable = edit.find(module.operation, hal.ExecutableOp)[0].clone(
        ir.InsertionPoint(module.body)
    )
    executable.attributes["sym_name"] = ir.StringAttr.get(WALK)
    executable.attributes["sym_visibility"] = ir.StringAttr.get("public")  # No dispatch names it.
    (export,) = edit.find(executable, hal.ExecutableExportOp)
    export.attributes["sym_name"] = ir.StringAttr.get(WALK)
    (inner,) = (op for op in export.operation.block.operations if op.name == "builtin.module")
    for op in list(inner.body.operations):
        edit.erase(op)
    kind = llvm.FunctionType.get(int_type(32), [pointer_type()] * 3)
    function = llvm.LLVMFuncOp(WALK, ir.TypeAttr.get(kind), ip=ir.InsertionPoint(inner.body))
    with ir.InsertionPoint(block := function.body.blocks.append(*[pointer_type()] * 3)):
        Walk(Int.of(llvm.ptrtoint(int_type(64), block.arguments[0]))).build()
        llvm.return_(arg=index.constant(0, int_type(32)))
    edit.run_upstream(inner, "convert-scf-to-cf,iree-convert-to-llvm,reconcile-unrealized-casts")


class Walk:
    """Every number is an index here, addresses too."""

    def __init__(self, job: Int) -> None:
        self.job = read(job, Job)
        size = index.constant(ctypes.sizeof(WorkgroupState), int_type(32))
        state = llvm.alloca(pointer_type(), size, int_type(8), alignment=LINE)
        self.state = Int.of(llvm.ptrtoint(int_type(64), state))

    def build(self) -> None:
        job = self.job
        self.thread = thread = Int.of(
            index.branch(
                job["threads"] >= 2,
                [ir.IndexType.get()],
                lambda: [call(job["thread"]).value],
                lambda: [index.constant(0)],
            )[0]
        )
        self.describe(processor=thread, l1=job["l1"] + times(thread, job["l1_bytes"]))
        self.describe(l1_bytes=job["l1_bytes"])
        index.loop(0, job["count"], 1, [], lambda number, _: self.step(number))

    def describe(self, **fields: Int) -> None:
        for name, value in fields.items():
            field = getattr(WorkgroupState, name)
            llvm.store(value.cast(8 * field.size), pointer(self.state + field.offset))

    def step(self, number: Int) -> list[ir.Value]:
        step = read(self.job["steps"] + number * ctypes.sizeof(Step), Step)
        threads, count = self.job["threads"], step["workgroups"]
        done = self.job["counters"] + times(number, threads + 1) * LINE

        def visit(turn: Int, ran: list[ir.Value]) -> list[ir.Value]:
            part = self.thread + turn
            part = index.choose(part < threads, part, part - threads)
            start, stop = (divide(times(n, count) + threads - 1, threads) for n in (part, part + 1))
            more = self.take(step, done + (part + 1) * LINE, start, stop)
            return [(Int.of(ran[0]) + more).value]

        def wait(spins: Int) -> tuple[Condition, Int]:
            with index.when(spins >= SPINS):
                call(self.job["rest"])
            return atomic_load(done) < count, spins + 1

        atomic_add(done, Int.of(index.loop(0, threads, 1, [index.constant(0)], visit)[0]))
        repeat(wait)
        return []

    def take(self, step: dict[str, Int], taken: Int, start: Int, end: Int) -> Int:
        """Run what is left of the workgroups from `start` to `end`, and count them."""

        def share(ran: Int) -> tuple[Condition, Int]:
            size = divide(end - start - atomic_load(taken), Int.of(SHARES))
            size = index.choose(size < 1, Int.of(1), size)
            first = start + atomic_add(taken, size)
            stop = index.choose(first + size < end, first + size, end)
            index.loop(first, stop, 1, [], lambda workgroup, _: self.run(step, workgroup))
            return stop < end, ran + index.choose(first < stop, stop - first, Int())

        any_left = start + atomic_load(taken) < end
        cases = (lambda: [repeat(share).value]), lambda: [index.constant(0)]
        return Int.of(index.branch(any_left, [ir.IndexType.get()], *cases)[0])

    def run(self, step: dict[str, Int], workgroup: Int) -> list[ir.Value]:
        def kernel() -> None:
            row = divide(workgroup, step["x"])
            z = divide(row, step["y"])
            self.describe(x=workgroup - times(row, step["x"]), y=row - times(z, step["y"]), z=z)
            # The first argument is the environment, which these kernels do not read.
            call(step["kernel"], self.state, step["state"], self.state)

        def copy() -> None:
            left = step["x"] - workgroup * PIECE
            target = load(step["state"]) + workgroup * PIECE
            source = load(step["source"]) + times(workgroup, step["y"])
            call(self.job["copy"], target, source, index.choose(left < PIECE, left, Int.of(PIECE)))

        index.either(step["kernel"] >= 1, kernel, copy)
        return []


def repeat(body: Callable[[Int], tuple[Condition, Int]]) -> Int:
    """Run `body` on a number that starts at zero, until it says to stop."""
    kind = ir.IndexType.get()
    loop = scf.WhileOp([kind], [index.constant(0)])
    with ir.InsertionPoint(block := loop.before.blocks.append(kind)):
        again, number = body(Int.of(block.arguments[0]))
        scf.condition(index.as_value(again), [number.value])
    with ir.InsertionPoint(block := loop.after.blocks.append(kind)):
        scf.yield_(list(block.arguments))
    return Int.of(loop.result)


def pointer_type() -> ir.Type:
    return llvm.PointerType.get()


def pointer(address: Int) -> ir.Value:
    return llvm.inttoptr(pointer_type(), address.cast(64))


def times(a: Int, b: Int) -> Int:
    return Int.of(arith.muli(a.value, b.value))


def divide(a: Int, b: Int) -> Int:
    return Int.of(arith.divsi(a.value, b.value))


def load(address: Int, **options: Any) -> Int:
    return Int.of(llvm.load(int_type(64), pointer(address), alignment=8, **options))


def read(address: Int, record: Any) -> dict[str, Int]:
    return {name: load(address + getattr(record, name).offset) for name, _ in record._fields_}


def atomic_load(address: Int) -> Int:
    return load(address, ordering=llvm.AtomicOrdering.acquire)


def atomic_add(address: Int, amount: Int) -> Int:
    add, order = llvm.AtomicBinOp.add, llvm.AtomicOrdering.acq_rel
    return Int.of(llvm.atomicrmw(add, pointer(address), amount.cast(64), order))


def call(function: Int, *arguments: Int) -> Int:
    """Call through a pointer. The result is read as a C `int`."""
    operands = [pointer(function), *(a.cast(64) for a in arguments)]
    return Int.of(llvm.CallOp(int_type(32), operands, [], []).result)
