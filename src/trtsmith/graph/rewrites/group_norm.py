"""A GroupNorm with 3, 5, 6 or 7 channels a group has rows folded into its channels.

TensorRT-RTX has a fused kernel for the other sizes, and is ten times slower without it. Folding
makes the groups wider and the image smaller, and leaves the same values in each group.
"""

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.edit import Editor
from trtsmith.graph.rewrites.convolution import fixed_sizes

_FOLDS = {3: 4, 5: 2, 6: 2, 7: 2}
_SPELLING = ("Add", "Mul", "Reshape", "InstanceNormalization", "Reshape")  # From the last node.


def rewrite(node: ir.Node, editor: Editor) -> ir.Value | None:
    chain, value = [], node.outputs[0]
    for op in _SPELLING:
        producer = value.producer()
        if producer is None or producer.op_type != op or producer.inputs[0] is None:
            return None
        chain.append(producer)
        value = producer.inputs[0]
    add, mul, restore, norm, _ = chain
    sizes, grouped = fixed_sizes(value), constant(chain[-1].inputs[1])
    scale, shift = constant(mul.inputs[1]), constant(add.inputs[1])
    if sizes is None or len(sizes) != 3 or grouped is None or scale is None or shift is None:
        return None
    channels, height, width = sizes
    if not _restores(restore, value) or any(len(n.outputs[0].uses()) > 1 for n in chain[1:]):
        return None
    if not {scale.shape, shift.shape} <= {(channels, 1, 1), (1, channels, 1, 1)}:
        return None
    if len(grouped) != 3 or grouped[0] != 0 or grouped[1] < 1 or channels % grouped[1]:
        return None
    fold = _FOLDS.get(channels // int(grouped[1]))
    if fold is None or height % fold:
        return None
    folded_shape = [0, channels * fold, height // fold, width]
    value = editor.before(node, "Reshape", value, [0, channels, height // fold, fold, width])
    value = editor.before(node, "Transpose", value, perm=[0, 1, 3, 2, 4])
    value = editor.before(node, "Reshape", value, folded_shape)
    value = editor.before(node, "Reshape", value, grouped)
    epsilon = norm.attributes.get_float("epsilon", 1e-5)
    value = editor.before(node, norm.op_type, value, *norm.inputs[1:], epsilon=epsilon)
    value = editor.before(node, "Reshape", value, folded_shape)
    value = editor.before(node, "Mul", value, np.repeat(scale, fold, axis=-3))
    value = editor.before(node, "Add", value, np.repeat(shift, fold, axis=-3))
    value = editor.before(node, "Reshape", value, [0, channels, fold, height // fold, width])
    value = editor.before(node, "Transpose", value, perm=[0, 1, 3, 2, 4])
    return editor.before(node, "Reshape", value, [0, *sizes])


def _restores(reshape: ir.Node, original: ir.Value) -> bool:
    """Whether it gives back the original's shape, as a constant or by reading it."""
    target = reshape.inputs[1]
    if target is not None and (reader := target.producer()) is not None:
        whole = not reader.attributes.get_int("start", 0) and "end" not in reader.attributes
        return reader.op_type == "Shape" and reader.inputs[0] is original and whole
    return fixed_sizes(reshape.outputs[0]) == fixed_sizes(original)
