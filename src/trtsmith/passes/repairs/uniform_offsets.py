"""One number that is added to a 1-D convolution becomes one for each channel.

TensorRT-RTX takes that number for the convolution's bias, and then fails to build.
"""

import numpy as np
import onnx_ir as ir

from trtsmith.core.tensors import some_names
from trtsmith.graph.describe import constant, fill_of
from trtsmith.graph.edit import Editor
from trtsmith.graph.passes import Context
from trtsmith.passes.repairs import repair


@repair(order=40)
def uniform_offsets(model: ir.Model, _: Context) -> str | None:
    editor, changed = Editor(model), []
    for node in [each for each in model.graph.all_nodes() if each.op_type in ("Add", "Sub")]:
        for index, (offset, other) in enumerate(zip(node.inputs, node.inputs[::-1], strict=True)):
            if (channels := _channels(other)) < 2 or not (found := _uniform(offset)):
                continue
            number, shape = found
            spread = np.full((*number.shape[:-2], channels, 1), number.item(), number.dtype)
            node.replace_input_with(index, editor.constant(node, spread))
            if shape is not None:
                result = editor.before(node, node.op_type, *node.inputs)
                editor.replace(node, editor.before(node, "Expand", result, shape))
            changed.append(node.name)
    words = "the one number that is added to a 1-D convolution is stated for each channel."
    return f"{some_names(changed)}: {words}" if changed else None


def _channels(value: ir.Value | None) -> int:
    """Count the channels that a 1-D convolution gives. Anything else has none."""
    node = value.producer() if value else None
    weight = node.inputs[1] if node and node.op_type == "Conv" and not node.domain else None
    shape = weight.shape if weight else None
    return shape[0] if shape is not None and len(shape) == 3 and isinstance(shape[0], int) else 0


def _uniform(value: ir.Value | None) -> tuple[np.ndarray, ir.Value | None] | None:
    """Return the one number that a tensor holds, and the shape that it is expanded to."""
    node, shape = value.producer() if value else None, None
    if node and node.op_type == "ConstantOfShape":
        return fill_of(node), node.inputs[0]
    if node and node.op_type == "Expand":
        value, shape = node.inputs
    number = constant(value)
    return (number, shape) if number is not None and number.size == 1 else None
