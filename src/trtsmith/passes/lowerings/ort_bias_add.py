"""A bias and a residual, added in one node."""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import lowering
from trtsmith.passes.lowerings.operands import operands, plus


@lowering("com.microsoft::BiasAdd")
def ort_bias_add(node: ir.Node, add: Form) -> ir.Value:
    return plus(add, *operands(node, 3))
