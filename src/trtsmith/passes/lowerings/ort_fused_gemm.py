"""A Gemm with the activation that follows it."""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import fused, lowering
from trtsmith.passes.lowerings.operands import settings


@lowering("com.microsoft::FusedGemm")
def ort_fused_gemm(node: ir.Node, add: Form) -> ir.Value | None:
    result = add("Gemm", *node.inputs, **settings(node, "alpha", "beta", "transA", "transB"))
    given = settings(node, "activation_alpha", "activation_beta", "activation_gamma").values()
    name = node.attributes.get_string("activation", "")
    return fused.activated(add, result, name, [each.as_float() for each in given])
