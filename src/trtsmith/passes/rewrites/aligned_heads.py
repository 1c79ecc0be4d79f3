"""Attention's heads are filled up to a multiple of 8 with zeros, in the weights around them.

TensorRT-RTX's attention kernel takes no other size, so it would fill and copy queries, keys and
values in every call, and cut the result down again.
"""

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant, sizes_of
from trtsmith.graph.edit import Editor
from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.heads import Heads, UnfitError

_MULTIPLE = 8
_MOST_STEPS = 16  # From the scores to the values.


@rewrite(order=160, by_layer=False)
def aligned_heads(node: ir.Node, add: Form) -> bool:
    if node.op_type != "MatMul" or any(constant(each) is not None for each in node.inputs):
        return False
    size = sizes_of(node.inputs[0])[-1:]
    if not size or not isinstance(size[0], int) or size[0] < 3 or not size[0] % _MULTIPLE:
        return False
    try:
        (heads := Heads(size[0])).follow(node.inputs[0], _values_of(node))
    except UnfitError:
        return False
    _fill(heads, add.editor)
    return True


def _fill(heads: Heads, editor: Editor) -> None:
    filled = heads.size + -heads.size % _MULTIPLE
    for (node, index), axis in heads.weights.items():
        array = np.moveaxis(np.asarray(constant(node.inputs[index])), axis, -1)
        split = array.reshape(*array.shape[:-1], -1, heads.size)
        zeros = [*[(0, 0)] * array.ndim, (0, filled - heads.size)]
        array = np.moveaxis(np.pad(split, zeros).reshape(*array.shape[:-1], -1), -1, axis)
        node.replace_input_with(index, editor.constant(node, array))
    lengths = {node: count * filled for node, count in heads.reshaped.items()}
    for node, length in (lengths | dict.fromkeys(heads.broadcasts, 1)).items():
        if (given := constant(shape := node.inputs[1])) is not None:
            shape = editor.constant(node, [*given[:-1], length])
        else:
            ahead = editor.before(node, "Slice", shape, [0], [-1])
            shape = editor.before(node, "Concat", ahead, [length], axis=0)
        node.replace_input_with(1, shape)
    sizes = {value: (axis, filled) for value, axis in heads.axes.items()}
    sizes |= {value: (-1, count * filled) for value, count in heads.joined.items()}
    sizes |= {node.outputs[0]: (-1, 1) for node in heads.broadcasts}
    for value, (axis, size) in sizes.items():
        axes = sizes_of(value)
        axes[axis] = size
        value.shape = ir.Shape(axes)


def _values_of(scores: ir.Node) -> ir.Value | None:
    """Return what the softmax of these scores mixes."""
    node, normalised = scores, False
    for _ in range(_MOST_STEPS):
        if not (readers := [each for each in node.successors() if each.op_type != "Shape"]):
            break
        node, normalised = readers[-1], normalised or node.op_type == "Softmax"
        if node.op_type == "MatMul":
            return node.inputs[1] if normalised else None
    return None
