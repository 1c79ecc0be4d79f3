"""One product for queries, keys and values behind a LayerNorm, as timm has it, becomes three.

TensorRT-RTX joins them again. After `tokens-first`, it would copy what is cut from the one.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant, sizes_of
from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import sole_reader
from trtsmith.passes.rewrites.row_norms import layer_norm

_PARTS_FIRST = 2, 0, 3, 1, 4  # From [N, tokens, 3, heads, width].


@rewrite(order=182, by_layer=False)
def three_projections(node: ir.Node, add: Form) -> bool:
    if node.op_type != "MatMul" or (weight := constant(node.inputs[1])) is None or weight.ndim != 2:
        return False
    rows, cut = node.inputs[0], sole_reader(node.outputs[0], "Reshape")
    if not (rows and layer_norm(rows.producer()) and len(sizes_of(rows)) == 3 and cut):
        return False
    turn, within = sole_reader(cut.outputs[0], "Transpose"), sizes_of(cut.outputs[0])[2:]
    if not turn or tuple(turn.attributes.get_ints("perm", ())) != _PARTS_FIRST or within[:1] != [3]:
        return False
    if not all(isinstance(size, int) for size in within) or np.prod(within) != weight.shape[1]:
        return False
    parts = {picked: _part(picked, turn) for each in turn.successors() for picked in _picking(each)}
    if set(parts.values()) != {0, 1, 2} or len(parts) != 3:
        return False
    if any(each.op_type in ("Slice", "Split") for part in parts for each in part.successors()):
        return False  # Rotary positions take one kernel for one product, and two for three.
    add = add.at(turn)
    sizes = add("Concat", add("Slice", cut.inputs[1], [0], [2]), within[1:], axis=0)
    for picked, index in parts.items():
        product = add("MatMul", rows, np.split(weight, 3, 1)[index])
        heads = add("Reshape", product, sizes, **cut.attributes)
        heads.shape = ir.Shape([*sizes_of(cut.outputs[0])[:2], *within[1:]])
        add.editor.replace(picked, add("Transpose", heads, perm=[0, 2, 1, 3]))
    return True


def _picking(reader: ir.Node) -> list[ir.Node]:
    """List the nodes that give its parts without their axis."""
    if reader.op_type in ("Slice", "Split"):
        return list(reader.successors())
    return [] if reader.op_type == "Shape" else [reader]


def _part(node: Any, turn: ir.Node) -> int:
    """Tell which of the three a Gather picks, or a Squeeze of one that was cut out. Else -1."""
    if node.graph is not turn.graph:
        return -1
    if node.inputs[0] is turn.outputs[0]:
        if node.op_type != "Gather" or node.attributes.get_int("axis", 0):
            return -1
        return next((index for index in range(3) if _settings(node) == [index]), -1)
    if node.op_type != "Squeeze" or _settings(node) != [[0]]:
        return -1
    cutting = (part := node.inputs[0]).producer()
    if cutting.op_type == "Split":
        is_in_thirds = len(cutting.outputs) == 3 and not cutting.attributes.get_int("axis", 0)
        return part.index() if is_in_thirds else -1
    return next((n for n in range(3) if _settings(cutting) == [[n], [n + 1], [0]]), -1)


def _settings(node: ir.Node) -> list[Any]:
    return [array if array is None else array.tolist() for array in map(constant, node.inputs[1:])]
