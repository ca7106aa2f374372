"""The instructions with which CDNA's threads copy a window of any layout to LDS."""

from iree.compiler import ir
from iree.compiler.dialects import llvm

from padc.codegen.memory import Lanes
from padc.passes.support.index import Condition, Int
from padc.targets.gpu.gather import Finish, Gather
from padc.targets.gpu.values import GLOBAL, SHARED, pointer
from padc.targets.rocm import device
from padc.targets.rocm.device import BufferResource


class RocmGather(Gather):
    """A chunk of whole words is a buffer load, whose out-of-bounds zero is the padding."""

    @property
    def resource(self) -> BufferResource:
        return BufferResource(self.window.source.memory)

    def asynchronous_lanes(self) -> Lanes | None:
        return super().asynchronous_lanes() if self.resource.is_addressable else None

    def locate_unchecked(self, at: list[Int]) -> tuple[Int, Condition]:
        """The offset of the source element at `at`, which means nothing unless there is one."""
        place, found = self.window.locate(self.window.in_source(at))
        return self.window.source.address(place), found

    def copy_async(self, at: list[Int], source: Int, found: Condition, size: int) -> Finish:
        chunk = self.resource.load(source, found, size)
        target = pointer(self.slot.memory, self.target(at), SHARED)
        return lambda: llvm.store(chunk, target, alignment=size)

    def load_now(self, offset: Int, kind: ir.Type, alignment: int) -> ir.Value:
        source = pointer(self.window.source.memory, offset, GLOBAL)
        return llvm.load(kind, source, alignment=alignment)

    def end_loads(self) -> None:
        device.keep_order()
