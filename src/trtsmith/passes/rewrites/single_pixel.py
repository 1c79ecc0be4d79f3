"""A 1x1 convolution of a single pixel, as in squeeze and excitation, is a matrix product.

As a convolution it takes up to five times as long. Its activation stays next to the product, so
that the two are one kernel.
"""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import activation_steps, repeated
from trtsmith.passes.rewrites.convolution import any_convolution, fixed_sizes

_ACTIVATIONS = ("Add", "Clip", "Div", "HardSigmoid", "HardSwish", "Mul", "Relu", "Sigmoid")


@rewrite(order=120, by_layer=False)
def single_pixel(node: ir.Node, add: Form) -> bool:
    conv = any_convolution(node)
    if conv is None or conv.groups > 1 or any(conv.pads) or set(conv.kernel) != {1}:
        return False
    if (sizes := fixed_sizes(conv.data)) is None or set(sizes[1:]) != {1}:
        return False
    filters, channels = conv.weight.shape[:2]
    rows = add("Reshape", conv.data, [0, channels])
    product = add("Gemm", rows, conv.weight.reshape(filters, channels).T, *conv.tiled_bias(1))
    if steps := activation_steps(node.outputs[0], _ACTIVATIONS):
        add = add.at(steps[-1])  # Behind the constants that the steps read.
        product = repeated(add, steps, {node.outputs[0]: product})
    add.editor.replace(add.node, add("Reshape", product, [0, filters, *sizes[1:]]))
    return True
