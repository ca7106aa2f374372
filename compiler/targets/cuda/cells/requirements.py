"""What the lowering of a cell needs of a kernel, whose stages or tiling may be written by hand."""

from iree.compiler.dialects import func, linalg, scf

from padc.dialects import dma
from padc.dialects.diagnostics import IRError
from padc.dialects.kernel import PreviousOp, Role
from padc.passes.support import edit, stages
from padc.passes.support.kernel import STEPS, WORKERS, fused_factors
from padc.passes.support.maps import Structured
from padc.passes.support.stages import Stage
from padc.passes.support.tiling import Tiling
from padc.targets.cuda.cells.products import FEATURE, PRODUCTS, ROW, WarpMma
from padc.targets.cuda.hopper import WARP

MAX_WARPS = 32


def multiplied_state(kernel: func.FuncOp) -> PreviousOp | None:
    """The state that is copied to L1 in each step. A single step copies none, nor does a scalar."""
    windows = [op.source.owner for op in edit.find(kernel, dma.StartTransferOp)]
    sources = [op.source.owner if isinstance(op, dma.WindowOp) else None for op in windows]
    has_tiles = any(op.result.type.rank for op in edit.find(kernel, PreviousOp))
    if [type(source) for source in sources] != [PreviousOp] * has_tiles:
        raise IRError(kernel, "must copy the state that it multiplies to L1, and nothing else")
    return sources[0] if sources else None


def check(kernel: func.FuncOp, tiling: Tiling) -> None:
    def require(condition: object, need: str) -> None:
        if not condition:
            raise IRError(kernel, f"needs {need} for the product '{tiling.product}'")

    loops = edit.find(kernel, scf.ForOp)
    is_one_pass = all(STEPS in op.attributes or WORKERS in op.attributes for op in loops)
    require(is_one_pass, "a tile with every channel")
    require(tiling.accumulator == dma.Space.L1, "its accumulator in L1")
    fills = [op.inputs[0] for op in edit.find(kernel, linalg.FillOp)]
    require(all(edit.is_zero(x) and str(x.type) == "f32" for x in fills), "sums from zero, in f32")
    rows, features = (tiling.block.get(loop, 1) for loop in (ROW, FEATURE))
    is_even = tiling.size(ROW) % rows == tiling.size(FEATURE) % features == 0
    require(is_even, "a block that divides its tile")
    require(PRODUCTS[tiling.product].warps(tiling) <= MAX_WARPS, f"at most {MAX_WARPS} warps")

    products = list(map(Structured.read, stages.find(kernel, Stage.PRODUCT)))
    for op in products:
        others = [loop for loop in op.loops if Role.of(loop) not in (Role.GATE, Role.CHANNEL)]
        require(fused_factors(op) and set(others) <= {ROW, FEATURE}, "matrix products")
        channels = [tiling.size(loop) for loop in Role.CHANNEL.among(op.loops)] or [1]
        image = op.inputs[0][0].owner
        if isinstance(image, dma.WindowOp):  # It is read in place, in vectors.
            extents = zip(op.inputs[0][1], image.source.type.shape, image.padding.low)
            along = [(n, low) for terms, n, low in extents if Role.CHANNEL.among(terms)]
            channels += [size for pair in along for size in pair]
        require(all(n % tiling.width == 0 for n in channels), "a width that divides its channels")
    if PRODUCTS[tiling.product] is WarpMma:
        elements = [str(value.type.element_type) for op in products for value, _ in op.inputs]
        require(elements in (["f16"] * 2, ["bf16"] * 2), "one product of f16 or bf16")
        shape = rows % WarpMma.ROWS, features, tiling.width
        require(
            shape == (0, WarpMma.FEATURES, WarpMma.WIDTH), "blocks of 8 by 16, and a width of 8"
        )
    else:
        require(WARP % (rows * features) == 0, "a block that divides a warp")

    for window in edit.find(kernel, dma.WindowOp):
        is_zero = window.padding.fill is None or edit.is_zero(window.padding.fill)
        is_constant = window.mode in (dma.Mode.CONSTANT, dma.Mode.POISON)
        require(is_zero and is_constant, "operands padded only with zeros")
    (epilogue,) = map(Structured.read, stages.find(kernel, Stage.EPILOGUE))
    for value, axes in epilogue.inputs:
        window = value.owner
        if isinstance(window, dma.WindowOp) and isinstance(window.source.owner, PreviousOp):
            written = epilogue.outputs[window.source.owner.result_number][1]
            is_own = list(filter(None, axes)) == list(filter(None, written))
            require(is_own and not any(window.padding.low), "states read where they are written")
