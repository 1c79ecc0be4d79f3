"""BitShift of signed integers. That of unsigned ones is spelled out as they get their carriers."""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.graph.shifts import shift_by_arithmetic
from trtsmith.graph.terms import INT32, Term, is_typed, operands
from trtsmith.passes.lowerings import lowering


@lowering("BitShift")
def bit_shift(node: ir.Node, add: Form) -> ir.Value | None:
    x, amount = operands(node, add, 2)
    if not is_typed(node) or not x.dtype.is_signed():
        return None
    bits, direction = x.dtype.bitwidth, node.attributes.get_string("direction", "")
    if bits >= 32:
        return shift_by_arithmetic(add, x.value, amount.value, direction, bits)
    wide = shift_by_arithmetic(add, x.to(INT32).value, amount.to(INT32).value, direction, bits)
    return ((Term(add, wide) - x.dtype.min) % 2**bits + x.dtype.min).to(x.dtype).value
