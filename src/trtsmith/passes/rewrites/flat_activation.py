"""An activation runs ahead of the Reshape that makes a pixel of a product's rows.

Squeeze and excitation has two. TensorRT-RTX then has each in the product's kernel.
"""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import activation_steps, is_a, repeated


@rewrite(order=121, by_layer=False)
def flat_activation(node: ir.Node, add: Form) -> bool:
    if node.op_type != "Reshape" or not (
        (rows := node.inputs[0]) and is_a(rows.producer(), "Gemm")
    ):
        return False
    if not (steps := activation_steps(node.outputs[0])):
        return False
    add = add.at(steps[-1])
    activated = repeated(add, steps, {node.outputs[0]: rows})
    add.editor.replace(steps[-1], repeated(add, [node], {rows: activated}))
    return True
