"""Functions, calls and memory in the LLVM dialect, on indices: every argument is one word."""

from collections.abc import Callable

from iree.compiler import ir
from iree.compiler.dialects import arith, hal, llvm

from padc.passes.support import edit, index
from padc.passes.support.edit import int_type
from padc.passes.support.index import Condition, Int
from padc.targets.cpu.walk import pointer, pointer_type

DATA = "_binary_data_start"  # the linker's name for the contents of the file `data`
WORD, INT = 64, 32  # the bits of a pointer, and of a C `int`
# The bits of each result, and the number of arguments. IREE would link in a slow `memcpy` and
# `memset` of its own, so their less common twins stand here.
# On AArch64 and x86-64 under Linux, a narrower argument is the low half of a word.
IMPORTS = {
    "bzero": (INT, 2),
    "getauxval": (WORD, 1),
    "getpid": (INT, 0),
    "iree_hal_executable_library_query": (WORD, 2),
    "madvise": (INT, 3),
    "mempcpy": (WORD, 3),
    "mmap": (WORD, 6),
    "mremap": (WORD, 5),
    "munmap": (INT, 2),
    "pthread_create": (INT, 4),
    "pthread_join": (INT, 2),
    "pthread_sigmask": (INT, 3),
    "sched_yield": (INT, 0),
    "sigfillset": (INT, 1),
    "strcmp": (INT, 2),
    "syscall": (WORD, 5),
}


class Unit:
    """Code that IREE compiles to the file `functions.o`, for the baseline of `architecture`."""

    def __init__(self, architecture: str) -> None:
        self.module, self.signatures = ir.Module.create(), dict[str, ir.Type]()
        target = ir.Attribute.parse(
            '#hal.executable.target<"llvm-cpu", "static", {cpu = "generic", cpu_features = "", '
            f'target_triple = "{architecture}-linux-gnu", link_embedded = false, '
            'link_static = true, static_library_output = "functions.o"}>'
        )
        executable = hal.ExecutableOp("functions", ip=ir.InsertionPoint(self.module.body))
        with ir.InsertionPoint(executable.body.blocks.append()):
            variant = hal.ExecutableVariantOp("functions", target)
            hal.ExecutableEndOp()
        with ir.InsertionPoint(variant.body.blocks.append()):
            self.inner = ir.Operation.create("builtin.module", regions=1)
            hal.ExecutableVariantEndOp()
        self.body = self.inner.regions[0].blocks.append()
        linkage = ir.Attribute.parse("#llvm.linkage<external>")
        with ir.InsertionPoint(self.body):
            llvm.GlobalOp(int_type(8), DATA, linkage, dso_local=True)

    def lowered(self) -> ir.Module:
        """The module, as it would be after IREE's phase `executable-targets`."""
        passes = "convert-scf-to-cf,iree-convert-to-llvm,reconcile-unrealized-casts"
        edit.run_upstream(self.inner, passes)
        return self.module

    def declare(self, name: str, result: int, arguments: list[int]) -> ir.OpView:
        kind = llvm.FunctionType.get(int_type(result), list(map(int_type, arguments)))
        self.signatures[name] = kind
        return llvm.LLVMFuncOp(name, ir.TypeAttr.get(kind), ip=ir.InsertionPoint(self.body))

    def define(
        self, name: str, result: int, arguments: list[int], body: Callable[..., Int]
    ) -> None:
        """A function whose result and arguments have so many bits."""
        block = self.declare(name, result, arguments).body.blocks.append(*map(int_type, arguments))
        with ir.InsertionPoint(block):
            llvm.return_(arg=body(*map(Int.of, block.arguments)).cast(result))

    def export(self, function: str, name: str) -> None:
        """IREE makes every function private to its object file, but leaves an alias alone."""
        linkage = ir.Attribute.parse("#llvm.linkage<external>")
        alias = llvm.AliasOp(
            self.signatures[function], name, linkage, ip=ir.InsertionPoint(self.body)
        )
        with ir.InsertionPoint(alias.regions[0].blocks.append()):
            llvm.return_(arg=llvm.AddressOfOp(pointer_type(), function).result)

    def address(self, name: str) -> Int:
        if name in IMPORTS and name not in self.signatures:
            self.declare(name, IMPORTS[name][0], [WORD] * IMPORTS[name][1])
        return Int.of(llvm.ptrtoint(int_type(WORD), llvm.AddressOfOp(pointer_type(), name).result))

    def call(self, name: str, *arguments: Int | int) -> Int:
        """Through a pointer, since IREE would make a direct call to libc an import of its own."""
        operands = [pointer(self.address(name)), *(Int.of(a).cast(WORD) for a in arguments)]
        return Int.of(llvm.CallOp(self.signatures[name].return_type, operands, [], []).result)


def store(address: Int, value: Int | int) -> None:
    llvm.store(Int.of(value).cast(WORD), pointer(address), alignment=8)


def stack(size: int) -> Int:
    memory = llvm.alloca(
        pointer_type(), index.constant(size, int_type(32)), int_type(8), alignment=8
    )
    return Int.of(llvm.ptrtoint(int_type(WORD), memory))


def equal(a: Int, b: Int | int) -> Condition:
    return arith.cmpi(arith.CmpIPredicate.eq, a.value, Int.of(b).value)


def unequal(a: Int, b: Int | int) -> Condition:
    return arith.cmpi(arith.CmpIPredicate.ne, a.value, Int.of(b).value)


def select(condition: Condition, then: Callable[[], Int], otherwise: Callable[[], Int]) -> Int:
    """Run only one of the two cases."""
    cases = (lambda: [then().value]), (lambda: [otherwise().value])
    return Int.of(index.branch(condition, [ir.IndexType.get()], *cases)[0])


def each(start: Int | int, stop: Int | int, body: Callable[[Int], object]) -> None:
    def visit(number: Int, carried: list[ir.Value]) -> list[ir.Value]:
        body(number)
        return carried

    index.loop(start, stop, 1, [], visit)


def count(start: Int | int, stop: Int | int, holds: Callable[[Int], Condition]) -> Int:
    def visit(number: Int, total: list[ir.Value]) -> list[ir.Value]:
        return [(Int.of(total[0]) + index.choose(holds(number), Int.of(1), Int())).value]

    return Int.of(index.loop(start, stop, 1, [index.constant(0)], visit)[0])
