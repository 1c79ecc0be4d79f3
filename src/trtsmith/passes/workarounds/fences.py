"""Copies of a tensor that TensorRT does not see through, and so cannot fuse or reorder across.

It drops an Identity, and a pair of casts. Each of these keeps every value, NaN included.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import is_float
from trtsmith.graph.edit import Editor

Fence = Callable[[ir.Value, ir.Node, Editor], ir.Value]


def negated_twice(value: ir.Value, user: ir.Node, editor: Editor) -> ir.Value:
    """Make the cheapest copy, which often joins a neighbour's kernel."""
    return editor.before(user, "Neg", editor.before(user, "Neg", value))


def scattered(value: ir.Value, user: ir.Node, editor: Editor) -> ir.Value:
    """Make a copy in memory of its own, by writing the first element over itself."""
    flat = editor.before(user, "Reshape", value, [-1])
    first = editor.before(user, "Slice", flat, [0], [1])
    copy = editor.before(user, "ScatterElements", flat, np.zeros(1, np.int64), first)
    return editor.before(user, "Reshape", copy, editor.before(user, "Shape", value))


def on_inputs(fence: Fence, node: ir.Node, editor: Editor) -> bool:
    """Fence the computed floats that a node reads. Return whether it has any."""
    read = {value for value in node.inputs if value and value.const_value is None}
    copies: dict[ir.Value, ir.Value] = {}
    for index, value in enumerate(node.inputs if node.op_type not in ("Shape", "Size") else ()):
        if value is not None and value in read and is_float(value):
            if value not in copies:
                copies[value] = fence(value, node, editor)
                copies[value].type, copies[value].shape = value.type, value.shape
            node.replace_input_with(index, copies[value])
    return bool(copies)


def on_outputs(fence: Fence, node: ir.Node, editor: Editor) -> bool:
    """Fence the floats that a node gives. Return whether it has any."""
    given = [value for value in node.outputs if value.name and is_float(value)]
    for value in given:
        assert value.dtype is not None
        same = editor.produce_as(value, value.dtype).producer()
        assert same is not None
        on_inputs(fence, same, editor)
    return bool(given)
