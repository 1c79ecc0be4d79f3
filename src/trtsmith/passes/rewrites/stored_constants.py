"""What depends on no input is computed now, and stored as it is read.

TensorRT-RTX computes such tensors again in every call, and does not fuse an attention whose bias
is a transposed constant. Relative positions and the masks of shifted windows are like that.
"""

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import PRODUCTS
from trtsmith.passes.rewrites.folding import (
    ELEMENTWISE,
    MOST_ELEMENTS,
    elements,
    evaluated,
    fixed_shape,
    is_stored,
    results,
)

_MOST_WIDENED = 1 << 14
_MOST_RESIZED = 1 << 15  # The evaluator resizes element by element.
_PICKING = ("Gather", "Slice")
_FOLDED = ELEMENTWISE | {
    "Concat", "CumSum", "Flatten", "Gather", "GatherND", "Gemm", "LayerNormalization", "MatMul",
    "Pad", "Range", "ReduceSum", "Reshape", "Resize", "ScatterND", "Slice", "Split", "Squeeze",
    "Tile", "Transpose", "Trilu", "Unsqueeze",
}  # fmt: skip


@rewrite(order=10, by_layer=False)
def stored_constants(node: ir.Node, add: Form) -> bool:
    if any(old.dtype is None or old.is_graph_output() for old in node.outputs):
        return False
    try:
        with np.errstate(all="ignore"):
            found = _folded(node) if (sizes := _fixed_sizes(node)) is None else [sizes]
    except Exception:  # The evaluator lacks some forms, and its errors share no base class.
        return False
    for old, result in zip(node.outputs, found, strict=False):
        old.replace_all_uses_with(add.editor.constant(node, result))
    return bool(found)


def _fixed_sizes(node: ir.Node) -> np.ndarray | None:
    """Return the sizes that a node reads, if all are fixed. A traced model asks for each anew."""
    reader = node.inputs[0].producer() if node.op_type in _PICKING and node.inputs[0] else node
    if reader is None or reader.op_type != "Shape" or reader.domain or not reader.inputs[0]:
        return None
    shape = fixed_shape(reader.inputs[0]) or reader.inputs[0].shape
    picks = {str(each.name): constant(each) for each in filter(None, node.inputs[1:])}
    if shape is None or any(each is None for each in picks.values()):
        return None
    read = slice(*(reader.attributes.get_int(each) for each in ("start", "end")))
    sizes = np.array([size if isinstance(size, int) else -1 for size in shape][read], np.int64)
    if reader is not node:
        sizes = np.asarray(evaluated(node, {str(reader.outputs[0].name): sizes} | picks)[0])
    return sizes if (sizes >= 0).all() else None


def _folded(node: ir.Node) -> list[np.ndarray]:
    old = node.outputs[0]
    if node.op_type not in _FOLDED or not all(map(is_stored, node.inputs)):
        return []
    limited = (old,) if node.op_type in PRODUCTS else (*node.inputs, old)  # Weights may be large.
    if _widens_weights(node) or any(elements(each) > MOST_ELEMENTS for each in limited if each):
        return []
    if node.op_type == "Resize" and elements(old) > _MOST_RESIZED:
        return []
    found = results(node)
    # The evaluator reads a few odd settings otherwise than ONNX Runtime.
    return found if [*map(fixed_shape, node.outputs)] == [r.shape for r in found] else []


def _widens_weights(node: ir.Node) -> bool:
    before, after = node.inputs[0], node.outputs[0]
    if node.op_type != "Cast" or not (before and before.dtype and after.dtype):
        return False
    wider = before.dtype != ir.DataType.BOOL and after.dtype.bitwidth > before.dtype.bitwidth
    return wider and elements(after) > _MOST_WIDENED
