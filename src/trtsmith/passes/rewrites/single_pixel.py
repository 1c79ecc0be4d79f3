"""A 1x1 convolution of a single pixel, as in squeeze and excitation, is a matrix product.

As a convolution it takes up to five times as long.
"""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.convolution import any_convolution, fixed_sizes


@rewrite(order=120, by_layer=False)
def single_pixel(node: ir.Node, add: Form) -> ir.Value | None:
    conv = any_convolution(node)
    if conv is None or conv.groups > 1 or any(conv.pads) or set(conv.kernel) != {1}:
        return None
    if (sizes := fixed_sizes(conv.data)) is None or set(sizes[1:]) != {1}:
        return None
    filters, channels = conv.weight.shape[:2]
    rows = add("Reshape", conv.data, [0, channels])
    product = add("Gemm", rows, conv.weight.reshape(filters, channels).T, *conv.tiled_bias(1))
    return add("Reshape", product, [0, filters, *sizes[1:]])
