"""The instructions with which Hopper's threads copy what TMA cannot."""

from iree.compiler import ir
from iree.compiler.dialects import nvvm

from padc.passes.support import index
from padc.passes.support.index import Condition, Int
from padc.targets.cuda import device
from padc.targets.gpu.gather import Finish, Gather
from padc.targets.gpu.values import GLOBAL, SHARED, i32, pointer


class CudaGather(Gather):
    def copy_async(self, at: list[Int], source: Int, found: Condition, size: int) -> Finish:
        wanted = None if found is True else index.choose(found, Int.of(size), Int()).cast(32)
        cache = nvvm.LoadCacheModifierKind.CG if size == 16 else nvvm.LoadCacheModifierKind.CA
        target = pointer(self.slot.memory, self.target(at), SHARED)
        origin = pointer(self.window.source.memory, source, GLOBAL)
        return lambda: nvvm.CpAsyncOp(target, origin, size, cache, cpSize=wanted)

    def load_now(self, offset: Int, kind: ir.Type, alignment: int) -> ir.Value:
        return device.load_now(self.window.source.memory, offset, kind, alignment)

    def end_loads(self) -> None:
        nvvm.SyncWarpOp(i32(-1))  # Without it, ptxas may wait for each load before the next.
