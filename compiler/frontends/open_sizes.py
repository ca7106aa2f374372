"""The open sizes of `main`: their ranges, which of them are one size, and their likely values."""

from collections.abc import Sequence
from typing import Any

from iree.compiler import ir

from padc.errors import Error
from padc.frontends.dynamic_shapes import OpenAxes, label
from padc.frontends.primitives.arithmetic import equal
from padc.frontends.primitives.checks import require
from padc.frontends.primitives.dtypes import Unsupported
from padc.frontends.primitives.tensor import Shape, Size
from padc.passes.support.shapes import LIKELY_SHAPE
from padc.runtime.signature import Parameter, Value


def constrain(
    shapes: Sequence[Shape], axes: OpenAxes, parameters: Sequence[Parameter]
) -> list[list[Size]]:
    """Check the inputs' `shapes`, and give each size of one name as its first axis has it."""
    result = list(map(list, shapes))
    roots: dict[str, tuple[Size, str]] = {}
    firsts: dict[tuple[str, int, int], Size] = {}
    for (number, axis), dim in axes.items():
        size, who = shapes[number][axis], f"axis {axis} of {label(parameters, number)}"
        require(size >= dim.least, f"a size of at least {dim.least}", who)
        if dim.most is not None:
            require(size <= dim.most, f"a size of at most {dim.most}", who)
        if dim.name is None:
            continue
        formula = f"{dim.scale} * " * (dim.scale != 1) + dim.name
        formula += f" {'-+'[dim.offset > 0]} {abs(dim.offset)}" * bool(dim.offset)
        if dim.name in roots:
            root, origin = roots[dim.name]
            need = f"the size {formula}, where {origin} gives {dim.name}"
        else:
            root, _ = roots[dim.name] = (size - dim.offset) // dim.scale, who
            need = f"a size of the form {formula}"
        derived = root * dim.scale + dim.offset
        require(equal(size, derived), need, who)
        own = size if roots[dim.name][1] == who else derived
        result[number][axis] = firsts.setdefault((dim.name, dim.scale, dim.offset), own)
    return result


def require_fitting(
    shapes: Sequence[Sequence[int]], axes: OpenAxes, parameters: Sequence[Parameter]
) -> None:
    """The examples must be sizes that a call could have."""
    try:
        constrain(shapes, axes, parameters)
    except Unsupported as error:
        given = ", ".join(str(list(shape)) for shape in shapes)
        raise Error(f"{error}, but the examples have the shapes {given}") from None


def record_likely_shapes(main: Any, inputs: Sequence[Value], shapes: Sequence[Any]) -> None:
    """`shapes` are the logical shapes of the examples."""

    def attributes(value: Value, shape: Sequence[int]) -> ir.Attribute:
        physical = ir.DenseI64ArrayAttr.get([shape[axis] for axis in value.order])
        return ir.DictAttr.get({LIKELY_SHAPE: physical} if None in value.shape else {})

    if any(None in value.shape for value in inputs):
        main.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(attributes, inputs, shapes)))
