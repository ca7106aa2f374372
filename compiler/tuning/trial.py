"""One kernel as a program of its own, with random operands."""

from dataclasses import dataclass
from math import prod, sqrt

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import flow, func

from padc import pipeline
from padc.frontends.mlir import MlirSource, entry
from padc.frontends.program import reporting
from padc.iree import backend
from padc.passes.support import constants, dispatch, edit
from padc.passes.support.kernel import TILING, Kernel, kernels
from padc.passes.support.tiling import Tiling
from padc.runtime.signature import MAIN
from padc.support import check


@dataclass(frozen=True)
class Trial:
    """It holds no MLIR object, so several threads may compile it at once."""

    bytecode: bytes
    inputs: list[np.ndarray]
    # How far the results of two tilings may differ.
    tolerance: float

    @staticmethod
    def of(function: func.FuncOp, kernel: Kernel, original: ir.Operation) -> "Trial":
        """`kernel` is what was read from `function`, which is in the module `original`."""
        module = ir.Module.create()
        for name in original.attributes:
            if name.startswith("padc."):
                module.operation.attributes[name] = original.attributes[name]
        holder = dispatch.executable_of(function)
        assert holder is not None
        with ir.InsertionPoint(module.body):
            holder.operation.clone()
            main = func.FuncOp(MAIN, function.type)
        signature, generator = entry.signature_of(main), np.random.default_rng(0)
        weights = kernel.filter.source.arg_number if kernel.filter else None
        # Results of order one keep the tolerance meaningful, and an activation from saturating.
        scale = 1 / sqrt(prod(kernel.extent(loop) for loop in kernel.reduced))
        arrays = [
            random(generator, kind.shape, value.dtype, scale if number == weights else 1)
            for number, (kind, value) in enumerate(zip(function.type.inputs, signature.inputs))
        ]
        constant = weights if kernel.constant_filter else None
        entry_point = [holder.sym_name.value, function.name.value]
        with constants.outside(None):
            inputs = build_body(main, entry_point, arrays, constant)
        bytecode = edit.bytecode_of(module.operation)
        return Trial(bytecode, inputs, check.tolerance_of(signature, kernel.tf32))

    def compile(self, tiling: Tiling, target: str) -> memoryview:
        program = MlirSource(self.bytecode, "<trial>").to_program(None)
        with reporting(program.module.context), constants.outside(program.weights):
            (function,) = kernels(program.module.operation, bufferized=False)
            function.attributes[TILING] = tiling.attribute()
            pipeline.run(program.module, target)
        return backend.compile(program, target)


def random(
    generator: np.random.Generator, shape: list[int], dtype: str, scale: float
) -> np.ndarray:
    if np.dtype(dtype).kind in "biu":
        return np.asarray(generator.integers(0, 4, shape, np.int8)).astype(dtype)
    return np.asarray(generator.standard_normal(shape, np.float32) * scale).astype(dtype)


def build_body(
    main: func.FuncOp, entry_point: list[str], arrays: list[np.ndarray], constant: int | None
) -> list[np.ndarray]:
    """Make `main` a dispatch, with operand number `constant` built in. Gives the other arrays."""
    kinds, results = list(main.type.inputs), main.type.results
    passed = [number for number in range(len(kinds)) if number != constant]
    kind = ir.FunctionType.get([kinds[number] for number in passed], results)
    main.attributes["function_type"] = ir.TypeAttr.get(kind)
    with ir.InsertionPoint(main.add_entry_block()):
        operands = list(main.arguments)
        if constant is not None:
            bits = arrays[constant].view(f"i{arrays[constant].itemsize}")
            operands.insert(constant, constants.build_constant(bits, kinds[constant].element_type))
        func.return_(flow.DispatchOp(results, [], [entry_point], operands, [], []).results)
    return [arrays[number] for number in passed]
