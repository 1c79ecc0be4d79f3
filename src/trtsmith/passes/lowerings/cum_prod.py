"""CumProd is, for each place, the product of the whole axis with the later factors set to 1."""

import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.form import Form
from trtsmith.graph.terms import Term, is_typed, operands
from trtsmith.passes.lowerings import lowering


@lowering("CumProd")
def cum_prod(node: ir.Node, add: Form) -> ir.Value | None:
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
    places = x.size(axis).count()
    ahead = places - places.trailing(1)  # By result, and by factor.
    if node.attributes.get_int("reverse"):
        ahead = -ahead
    counted = ahead < 0 if node.attributes.get_int("exclusive") else ahead <= 0
    return x.unsqueeze(axis).where(counted.trailing(x.rank - 1 - axis), 1).reduce("Prod", axis + 1)
