"""A LayerNorm that an older opset spells out becomes the operator, which other rules start from."""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.row_norms import spelled_layer_norm
from trtsmith.passes.rewrites.summing import SUMMED


@rewrite(order=13, by_layer=False, opset=17)
def layer_norm(node: ir.Node, add: Form) -> ir.Value | None:
    norm, dtype = spelled_layer_norm(node), node.outputs[0].dtype
    if not norm or norm.shift is None or dtype not in SUMMED or norm.data.dtype != dtype:
        return None
    gain, shift = (each.astype(dtype.numpy()) for each in (norm.gain, norm.shift))
    return add("LayerNormalization", norm.data, gain, shift, epsilon=norm.epsilon)
