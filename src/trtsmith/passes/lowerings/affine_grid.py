"""AffineGrid is a sum of each axis' coordinates, times a column of theta."""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.graph.terms import is_typed, operands
from trtsmith.passes.lowerings import lowering


@lowering("AffineGrid")
def affine_grid(node: ir.Node, add: Form) -> ir.Value | None:
    theta, size = operands(node, add.wide, 2)
    if not is_typed(node):
        return None
    rank, length = theta.value.shape[1], size.value.shape[0]
    if not isinstance(rank := length - 2 if isinstance(length, int) else rank, int):
        return None
    columns = theta.unsqueeze(*range(1, rank + 1))
    grid = columns.take(rank, -1)
    for axis in range(rank):  # The grid's coordinates are in the order x, y, z.
        count = size.take(2 + axis)
        span = (count - 1).at_least(1) if node.attributes.get_int("align_corners", 0) else count
        places = (2 * count.count() + 1 - count).to(theta.dtype) / span.to(theta.dtype)
        grid += places.trailing(rank - axis) * columns.take(rank - 1 - axis, -1)
    return grid.value
