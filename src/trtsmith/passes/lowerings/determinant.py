"""The determinant of a small matrix is a signed sum of products."""

import itertools

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.graph.terms import is_typed, operands
from trtsmith.passes.lowerings import lowering

_LARGEST = 4  # Past this, the products grow many and cancel badly.


@lowering("Det")
def determinant(node: ir.Node, add: Form) -> ir.Value | None:
    (x,) = operands(node, add.wide, 1)
    if not is_typed(node) or (size := x.value.shape[-1]) not in range(1, _LARGEST + 1):
        return None
    orders = np.array(list(itertools.permutations(range(size))), np.int64)
    signs = np.linalg.det(np.eye(size)[orders]).round()
    factors = x.reshape(x.sizes(0, -2), size * size).take(orders + np.arange(size) * size, -1)
    return (factors.reduce("Prod", -1) * signs).reduce("Sum", -1).value
