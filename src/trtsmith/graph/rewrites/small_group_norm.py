"""A GroupNorm of a small tensor is spelled out: sums in FP32, then one scale and shift.

TensorRT-RTX's fused kernel has a fixed cost that small tensors do not repay.
"""

import math

import numpy as np
import onnx_ir as ir

from trtsmith.graph.edit import Add
from trtsmith.graph.rewrites.normalisation import group_norm_ending_at

_MOST_ELEMENTS = 1_500_000
_PARTS = 16  # Each group is summed in this many parts, to occupy more of the GPU.


def rewrite(node: ir.Node, add: Add) -> ir.Value | None:
    norm = group_norm_ending_at(node)
    if norm is None or norm.data.shape is None or norm.data.dtype is None:
        return None
    batch, elements = norm.data.shape[0], math.prod(norm.sizes)
    if not isinstance(batch, int) or batch * elements > _MOST_ELEMENTS:
        return None
    if elements % (norm.groups * _PARTS):
        return None

    def average(value: ir.Value, axis: int, keepdims: int) -> ir.Value:
        if node.graph is not None and node.graph.opset_imports[""] < 18:
            return add("ReduceMean", value, axes=[axis], keepdims=keepdims)
        return add("ReduceMean", value, [axis], keepdims=keepdims)

    def mean(parts: ir.Value) -> ir.Value:
        return average(average(parts, 3, keepdims=0), 2, keepdims=1)

    data = add("Cast", norm.data, to=int(ir.DataType.FLOAT))
    parts = add("Reshape", data, [batch, norm.groups, _PARTS, -1])
    centre, power = mean(parts), mean(add("Mul", parts, parts))
    variance = add("Relu", add("Sub", power, add("Mul", centre, centre)))
    deviation = add("Sqrt", add("Add", variance, np.float32(norm.epsilon)))
    scale, shift = (a.astype(np.float32).reshape(norm.groups, -1) for a in (norm.scale, norm.shift))
    gain = add("Div", scale, deviation)
    offset = add("Sub", shift, add("Mul", centre, gain))
    gain, offset = (add("Reshape", each, [batch, -1, 1, 1]) for each in (gain, offset))
    return add("Cast", add("Add", add("Mul", data, gain), offset), to=int(norm.data.dtype))
