"""A convolution with the residual and the activation that follow it."""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import fused, lowering
from trtsmith.passes.lowerings.operands import plus, settings


@lowering("com.microsoft::FusedConv")
def ort_fused_conv(node: ir.Node, add: Form) -> ir.Value | None:
    result = add("Conv", *node.inputs[:3], **settings(node, *fused.CONVOLVING))
    return fused.activated(
        add,
        plus(add, result, *node.inputs[3:]),
        node.attributes.get_string("activation", ""),
        node.attributes.get_floats("activation_params", ()),
    )
