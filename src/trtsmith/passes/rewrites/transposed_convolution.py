"""A transposed convolution whose kernel equals its stride becomes a 1x1 one and a shuffle.

Its windows do not overlap, so it is one matrix product for each place. TensorRT runs it as a
backward convolution, which is several times slower.
"""

import math

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.convolution import any_convolution, by_phase, interleaved


@rewrite(order=70)
def transposed_convolution(node: ir.Node, add: Form) -> ir.Value | None:
    conv = any_convolution(node, "ConvTranspose")
    if conv is None or not conv.is_dense or conv.kernel != conv.strides:
        return None
    phases = math.prod(conv.strides)
    if phases == 1 or any(conv.pads) or any(node.attributes.get_ints("output_padding", [])):
        return None
    packed = add("Conv", conv.data, by_phase(conv), *conv.tiled_bias(phases))
    return interleaved(add, packed, conv.strides, conv.weight.shape[1])
