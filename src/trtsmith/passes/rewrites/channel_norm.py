"""A LayerNorm whose result becomes a feature map is spelled out along that map's channels.

TensorRT-RTX then makes one kernel of it. A Transpose behind the norm costs a second, slower one.
"""

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import is_a
from trtsmith.passes.rewrites.normalisation import mean_along
from trtsmith.passes.rewrites.summing import SUMMED, in_fp32


@rewrite(order=155, by_layer=False)
def channel_norm(node: ir.Node, add: Form) -> ir.Value | None:
    order, result = list(node.attributes.get_ints("perm", [])), node.outputs[0]
    if node.op_type != "Transpose" or order != [0, len(order) - 1, *range(1, len(order) - 1)]:
        return None
    if result.dtype not in SUMMED or not any(is_a(each, "Conv") for each in result.consumers()):
        return None
    norm, reshape = _only_read_once(node.inputs[0]), None
    if norm and norm.op_type in ("Reshape", "Unsqueeze"):
        norm, reshape = _only_read_once(norm.inputs[0]), norm
    if not (norm and result.shape and (arrays := _gain_and_shift(norm, result.shape[1]))):
        return None
    data = norm.inputs[0]
    assert data is not None
    if reshape:
        data = add(reshape.op_type, data, reshape.inputs[1], **reshape.attributes)
    wide = in_fp32(add, _transposed(add, data, order))
    centred = add("Sub", wide, mean_along(node, add, wide, 1, keepdims=1))
    variance = mean_along(node, add, add("Mul", centred, centred), 1, keepdims=1)
    epsilon = np.float32(norm.attributes.get_float("epsilon", 1e-5))
    normed = add("Div", centred, add("Sqrt", add("Add", variance, epsilon)))
    normed = add("Cast", normed, to=int(result.dtype))
    for operator, array in zip(("Mul", "Add"), arrays, strict=False):
        normed = add(operator, normed, array.reshape(-1, *[1] * (len(order) - 2)))
    return normed


def _gain_and_shift(norm: ir.Node, channels: object) -> list[np.ndarray]:
    """Return those that it has, if it is a LayerNorm of just a last axis with so many values."""
    if norm.op_type != "LayerNormalization" or norm.domain or len(norm.outputs) > 1:
        return []
    data, *settings = filter(None, norm.inputs)
    if not data.shape or data.shape[-1] != channels:
        return []
    if norm.attributes.get_int("axis", -1) not in (-1, len(data.shape) - 1):
        return []
    arrays = [a for a in map(constant, settings) if a is not None and a.shape == (channels,)]
    return arrays if len(arrays) == len(settings) else []


def _only_read_once(value: ir.Value | None) -> ir.Node | None:
    is_inner = value and len(value.uses()) == 1 and not value.is_graph_output()
    return value.producer() if value and is_inner else None


def _transposed(add: Form, value: ir.Value, order: list[int]) -> ir.Value:
    if is_a(maker := value.producer(), "Transpose") and (before := maker.inputs[0]):
        undone = np.argsort(order).tolist()
        if [*maker.attributes.get_ints("perm", [])] == undone:
            return before
    return add("Transpose", value, perm=order)
