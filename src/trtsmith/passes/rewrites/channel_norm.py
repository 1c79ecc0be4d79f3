"""A LayerNorm whose result becomes a feature map is spelled out along that map's channels.

TensorRT-RTX then makes one kernel of it. A Transpose behind the norm costs a second, slower one.
"""

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import activation_steps, is_a
from trtsmith.passes.rewrites.normalisation import mean_along
from trtsmith.passes.rewrites.row_norms import layer_norm
from trtsmith.passes.rewrites.summing import SUMMED, in_fp32


@rewrite(order=155, by_layer=False)
def channel_norm(node: ir.Node, add: Form) -> ir.Value | None:
    order, result = list(node.attributes.get_ints("perm", [])), node.outputs[0]
    if node.op_type != "Transpose" or order != [0, len(order) - 1, *range(1, len(order) - 1)]:
        return None
    readers = [node, *activation_steps(result)][-1].successors()
    if result.dtype not in SUMMED or not any(is_a(each, "Conv") for each in readers):
        return None
    maker, reshape, shared = _only_read_once(node.inputs[0]), None, None
    if maker and maker.op_type in ("Reshape", "Unsqueeze"):
        reshape, shared = maker, _residual_too(maker)
        maker = shared or _only_read_once(maker.inputs[0])
    if not ((norm := layer_norm(maker)) and result.shape and result.shape[1] == len(norm.gain)):
        return None
    data, add = norm.data, add.at(shared or node)
    if reshape:
        data = add(reshape.op_type, data, reshape.inputs[1], **reshape.attributes)
    wide = in_fp32(add, _transposed(add, data, order))
    centred = add("Sub", wide, mean_along(node, add, wide, 1, keepdims=1))
    variance = mean_along(node, add, add("Mul", centred, centred), 1, keepdims=1)
    normed = add("Div", centred, add("Sqrt", add("Add", variance, np.float32(norm.epsilon))))
    normed = add("Cast", normed, to=int(result.dtype))
    for operator, array in (("Mul", norm.gain), ("Add", norm.shift)):
        if array is not None:
            column = array.reshape(-1, *[1] * (len(order) - 2))
            normed = add(operator, normed, column.astype(result.dtype.numpy()))
    if shared and reshape:
        rows = add("Transpose", normed, perm=np.argsort(order).tolist())
        add.editor.replace(shared, add("Squeeze", rows, reshape.inputs[1]))
    return normed


def _residual_too(reader: ir.Node) -> ir.Node | None:
    """Return the maker of what it reads, if sums read that too, as in BERT."""
    if reader.op_type != "Unsqueeze" or constant(reader.inputs[1]) is None or not reader.inputs[0]:
        return None
    others = {each.op_type for each in reader.inputs[0].consumers() if each is not reader}
    return reader.inputs[0].producer() if others - {"Shape"} == {"Add"} else None


def _only_read_once(value: ir.Value | None) -> ir.Node | None:
    is_inner = value and len(value.uses()) == 1 and not value.is_graph_output()
    return value.producer() if value and is_inner else None


def _transposed(add: Form, value: ir.Value, order: list[int]) -> ir.Value:
    if is_a(maker := value.producer(), "Transpose") and (before := maker.inputs[0]):
        undone = np.argsort(order).tolist()
        if [*maker.attributes.get_ints("perm", [])] == undone:
            return before
    return add("Transpose", value, perm=order)
