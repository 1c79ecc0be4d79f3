"""BitShift as a product or a quotient with a power of two."""

import numpy as np
import onnx_ir as ir

from trtsmith.graph.edit import Add


def shift_by_arithmetic(
    add: Add, x: ir.Value, amount: ir.Value, direction: str, bits: int
) -> ir.Value:
    """Shift in the signed type of `x`, which may carry a type of fewer `bits`.

    A left shift wraps around in the signed type. A shift by `bits` or more leaves only the sign.
    """
    assert x.dtype is not None
    number = x.dtype.numpy().type
    within = add("And", add("GreaterOrEqual", amount, number(0)), add("Less", amount, number(bits)))
    place = add("Where", within, amount, number(bits))
    powers = np.append(np.left_shift(number(1), np.arange(bits, dtype=number)), number(0))
    if direction == "LEFT":
        return add("Mul", x, add("Gather", powers, place))
    # A negative number is shifted as its complement, since division rounds towards zero.
    negative = add("Less", x, number(0))
    size = add("Where", negative, add("Sub", number(-1), x), x)
    size = add("Div", size, add("Gather", np.maximum(powers, number(1)), place))
    size = add("Mul", size, add("Gather", (powers > 0).astype(number), place))
    return add("Where", negative, add("Sub", number(-1), size), size)
