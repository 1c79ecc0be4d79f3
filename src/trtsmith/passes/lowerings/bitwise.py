"""Bit operators in integer arithmetic, on two's complement.

Or and Xor follow from And. With a constant, And takes a few steps for each run of its ones.
Otherwise it looks at every bit, along an axis of its own.
"""

import re

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.form import Form
from trtsmith.graph.terms import INT32, Term, is_typed, operands
from trtsmith.passes.lowerings import lowering


@lowering("BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor")
def bitwise(node: ir.Node, add: Form) -> ir.Value | None:
    a, b = operands(node, add, 2)
    if not is_typed(node) or not a.dtype.is_signed():  # Unsigned ones are carried in signed ones.
        return None
    dtype, wide = a.dtype, INT32 if a.dtype.bitwidth < 32 else a.dtype
    if b is None:
        return (-1 - a.to(wide)).to(dtype).value
    if constant(a.value) is not None:
        a, b = b, a
    mask = constant(b.value)
    a, b = a.to(wide), b.to(wide)
    if mask is not None and mask.size == 1:
        shared = _and_with(_without_sign(a), mask.item() & wide.max)
    else:
        shared = _and(_without_sign(a), _without_sign(b), wide.bitwidth - 1)
    shared += a.like(wide.min).where((a < 0) & (b < 0), 0)
    if node.op_type == "BitwiseAnd":
        return shared.to(dtype).value
    return (a - shared + (b if node.op_type == "BitwiseOr" else b - shared)).to(dtype).value


def _without_sign(x: Term) -> Term:
    return x - x.like(x.dtype.min).where(x < 0, 0)


def _and(a: Term, b: Term, bits: int) -> Term:
    if bits > 31:  # Runtimes may sum INT64 as floats, so it is taken in pieces.
        high_a, high_b = a / 2**31, b / 2**31
        low = _and(a - high_a * 2**31, b - high_b * 2**31, 31)
        return _and(high_a, high_b, bits - 31) * 2**31 + low
    powers = 2 ** np.arange(bits)
    left, right = (each.to(INT32).trailing(1) / powers for each in (a, b))
    return ((left - left / 2 * 2) * (right - right / 2 * 2) * powers).reduce("Sum", -1).to(a.dtype)


def _and_with(x: Term, mask: int) -> Term:
    def from_bit(bit: int) -> Term:
        return x / 2**bit * 2**bit if bit < x.dtype.bitwidth - 1 else x.like(0)

    runs = re.finditer("1+", f"{mask:b}"[::-1])
    return sum((from_bit(run.start()) - from_bit(run.end()) for run in runs), x * 0)
