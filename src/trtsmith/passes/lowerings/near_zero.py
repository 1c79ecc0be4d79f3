"""Log1p and Expm1 are their series near zero, where the plain formulas lose every digit."""

import math

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.graph.terms import Term, is_typed, operands
from trtsmith.passes.lowerings import lowering

_NEAR = 0.25  # The series reach FP32's precision up to here.


@lowering("Expm1", "Log1p")
def near_zero(node: ir.Node, add: Form) -> ir.Value | None:
    (x,) = operands(node, add.wide, 1)
    if not is_typed(node):
        return None
    if node.op_type == "Expm1":
        series = x * _polynomial(x, [1 / math.factorial(n) for n in range(1, 8)])
        return series.where(x.op("Abs") < _NEAR, x.op("Exp") - 1).value
    ratio = x / (2 + x)  # Log1p is twice its inverse hyperbolic tangent.
    series = x * (_polynomial(ratio * ratio, [2 / n for n in range(1, 10, 2)]) / (2 + x))
    return series.where(x.op("Abs") < _NEAR, (1 + x).op("Log")).value


def _polynomial(x: Term, rising: list[float]) -> Term:
    total = x.like(rising[-1])
    for coefficient in reversed(rising[:-1]):
        total = total * x + coefficient
    return total
