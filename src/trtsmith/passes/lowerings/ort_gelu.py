"""ONNX Runtime's forms of GELU, with the bias or the product that they take in."""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import fused, lowering
from trtsmith.passes.lowerings.operands import number, operands, plus


@lowering(
    *(
        f"com.microsoft::{name}"
        for name in ("BiasGelu", "BiasSplitGelu", "FastGelu", "Gelu", "GemmFastGelu", "QuickGelu")
    )
)
def ort_gelu(node: ir.Node, add: Form) -> ir.Value:
    x, second, third = operands(node, 3)
    if node.op_type == "QuickGelu":
        return add("Mul", x, add("Sigmoid", add("Mul", x, number(node, "alpha", 1.702))))
    if node.op_type == "GemmFastGelu":
        return fused.fast_gelu(add, plus(add, add("MatMul", x, second), third))
    x = plus(add, x, second)
    if node.op_type == "BiasSplitGelu":
        left, right = add.several(2, "Split", x, axis=-1, num_outputs=2)
        return add("Mul", left, fused.gelu(add, right))
    return fused.fast_gelu(add, x) if node.op_type == "FastGelu" else fused.gelu(add, x)
