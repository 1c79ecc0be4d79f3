"""A grouped 1-D convolution with a long kernel becomes a gather and a batched matrix product.

Speech models embed positions so. TensorRT runs that convolution without tensor cores.
"""

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.convolution import any_convolution

_LEAST_KERNEL, _LEAST_WIDTH = 16, 8


@rewrite(order=220, timed_only=True)
def grouped_product(node: ir.Node, add: Form) -> ir.Value | None:
    conv = any_convolution(node)
    if conv is None or conv.groups == 1 or len(conv.kernel) != 1:
        return None
    filters, width, taps = conv.weight.shape
    if taps < _LEAST_KERNEL or width < _LEAST_WIDTH:
        return None
    offsets = np.arange(taps) * conv.dilations[0]
    padded = add("Pad", conv.data, [0, 0, conv.pads[0], 0, 0, conv.pads[1]])
    end = add("Sub", add("Gather", add("Shape", padded), 2), int(offsets[-1]))
    starts = add("Unsqueeze", add("Range", 0, end, conv.strides[0]), [1])
    steps = add("Transpose", add("Reshape", padded, [0, conv.groups, width, -1]), perm=[0, 1, 3, 2])
    windows = add("Gather", steps, add("Add", starts, offsets), axis=2)
    weight = conv.weight.reshape(conv.groups, -1, width, taps).transpose(0, 3, 2, 1)
    rows = add("Reshape", windows, [0, 0, 0, taps * width])
    product = add("MatMul", rows, weight.reshape(conv.groups, taps * width, -1))
    result = add("Reshape", add("Transpose", product, perm=[0, 1, 3, 2]), [0, filters, -1])
    return result if conv.bias is None else add("Add", result, conv.bias[:, None])
