"""Attention loses a mask that hides nothing.

transformers exports one for an encoder that is given none. TensorRT-RTX would fill it in every
call, and read it in every layer.
"""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import is_a
from trtsmith.passes.rewrites.masking import covers, uniform


@rewrite(order=12, by_layer=False)
def idle_mask(softmax: ir.Node, add: Form) -> bool:
    if softmax.op_type != "Softmax" or not softmax.inputs[0]:
        return False
    reader = softmax.inputs[0].producer()
    reader = reader if is_a(reader, "Cast") else softmax
    if not (reader.inputs[0] and is_a(masked := reader.inputs[0].producer(), "Add")):
        return False
    for scores, mask in (masked.inputs, masked.inputs[::-1]):
        if uniform(mask) == 0 and covers(scores, mask):
            reader.replace_input_with(0, scores)
            return True
    return False
