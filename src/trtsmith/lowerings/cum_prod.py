"""CumProd multiplies each element by the one that lies 1, 2, 4 and so on before it."""

import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.lowerings.form import Form
from trtsmith.lowerings.terms import Term, is_typed, operands

OPERATORS = ("CumProd",)
_LONGEST = 2**31  # No axis in TensorRT is longer.


def lower(node: ir.Node, add: Form) -> ir.Value | None:
    x, axis = operands(node, add, 2)
    if not is_typed(node):
        return None
    if (known := constant(axis.value)) is not None:
        return _along(node, x, known.item() % x.rank).value
    y = _along(node, x, 0)
    for each in range(1, x.rank):
        y = _along(node, x, each).where((axis % x.rank).equals(each), y)
    return y.value


def _along(node: ir.Node, x: Term, axis: int) -> Term:
    assert x.value.shape is not None
    longest, later_axes, size = x.value.shape[axis], x.rank - 1 - axis, x.size(axis)

    def earlier(y: Term, distance: int) -> Term:
        places = size.count() + (distance if node.attributes.get_int("reverse") else -distance)
        inside = (places >= 0) & (places < size)
        return y.take(places.where(inside, 0), axis).where(inside.trailing(later_axes), 1)

    y = earlier(x, 1) if node.attributes.get_int("exclusive") else x
    for step in range(((longest if isinstance(longest, int) else _LONGEST) - 1).bit_length()):
        y *= earlier(y, 2**step)
    return y
