"""A matrix product with the transposes and the factor around it."""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import lowering
from trtsmith.passes.lowerings.operands import number, operands


@lowering("com.microsoft::FusedMatMul", "com.microsoft::TransposeMatMul")
def ort_fused_matmul(node: ir.Node, add: Form) -> ir.Value | None:
    sides = operands(node, 2)
    for index, side in enumerate("AB"):
        swaps, rolls = (node.attributes.get_int(name + side, 0) for name in ("trans", "transBatch"))
        if not (swaps or rolls):
            continue
        if sides[index].shape is None:
            return None
        order = list(range(len(sides[index].shape)))
        if rolls:
            order = [*order[1:-1], 0, order[-1]]
        if swaps:
            order[-2:] = order[:-3:-1]
        sides[index] = add("Transpose", sides[index], perm=order)
    product, alpha = add("MatMul", *sides), number(node, "alpha", 1)
    return product if alpha == 1 else add("Mul", product, alpha)
