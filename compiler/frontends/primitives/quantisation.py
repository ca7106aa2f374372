"""Between real numbers and integer codes, in the forms that `fold-quantisation` recognises."""

import numpy as np

from padc.frontends.primitives import arithmetic
from padc.frontends.primitives.arithmetic import where
from padc.frontends.primitives.dtypes import wide
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Tensor, map_elements


def quantise(x: Tensor, zero: Tensor | None, least: int, most: int, dtype: np.dtype) -> Tensor:
    """The nearest integers to `x`, plus the zero point, held within `least` and `most`.

    A tie goes to the even integer. A NaN becomes `least`, as in ONNX Runtime.
    """

    def nearest(element: Scalar, offset: Scalar | None) -> Scalar:
        number = element.astype(wide(element.dtype))
        # Its last place is 1, so adding it rounds. A number too large for that is out of range.
        anchor = 1.5 * 2.0 ** np.finfo(number.dtype).nmant
        is_short = max(-least, most) < anchor / 8
        number = number + anchor - anchor if is_short else arithmetic.round_even(number)
        if offset is not None and not offset.is_number(0):
            number = number + offset.astype(number.dtype)
        number = where(number > least, number, least)
        return where(number < most, number, most).astype(dtype)

    return map_elements(nearest, x, zero)


def dequantise(codes: Tensor, scale: Tensor, zero: Tensor | None, dtype: np.dtype) -> Tensor:
    def real(code: Scalar, step: Scalar, offset: Scalar | None) -> Scalar:
        number = code.astype(wide(dtype))
        number = number if offset is None else number - offset.astype(number.dtype)
        return (number * step.astype(number.dtype)).astype(dtype)

    return map_elements(real, codes, scale, zero)
