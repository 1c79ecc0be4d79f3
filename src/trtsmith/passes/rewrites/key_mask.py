"""A mask that hides the same keys from every query is added as the logarithm of its 0 and 1.

From a choice between 0 and minus infinity, TensorRT-RTX works out the length of each text, in six
kernels of their own. transformers 5 exports that for every encoder with a padding mask.
"""

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import sizes_of
from trtsmith.graph.form import Form
from trtsmith.graph.rounding import NARROW
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import is_a
from trtsmith.passes.rewrites.masking import covers, uniform


@rewrite(order=14, by_layer=False)
def key_mask(choice: ir.Node, add: Form) -> bool:
    mask = choice.outputs[0]
    if choice.op_type != "Where" or mask.dtype not in NARROW or mask.is_graph_output():
        return False
    if [*map(uniform, choice.inputs[1:])] != [0, -np.inf] or not choice.inputs[0]:
        return False
    keys = _deciding_part(choice.inputs[0])
    if keys.shape is None or len(keys.shape) < 2 or keys.shape[-2] != 1:
        return False
    if not all(_masks_scores(each, mask, keys) for each in mask.consumers()):
        return False
    mask.replace_all_uses_with(add("Log", add("Cast", keys, to=int(mask.dtype))))
    return True


def _deciding_part(condition: ir.Value) -> ir.Value:
    """Leave out what only repeats it: an Expand, or an And with what is true throughout."""
    node = condition.producer()
    if is_a(node, "Expand") and node.inputs[0]:
        return _deciding_part(node.inputs[0])
    for part, other in (node.inputs, node.inputs[::-1]) if is_a(node, "And") else ():
        if part and uniform(other):
            return _deciding_part(part)
    return condition


def _masks_scores(node: ir.Node, mask: ir.Value, keys: ir.Value) -> bool:
    """Only in self-attention must the mask have as many queries as the scores have."""
    scores = next((each for each in node.inputs if each is not mask), None)
    if not (is_a(node, "Add") and all(is_a(each, "Softmax") for each in node.successors())):
        return False
    square = sizes_of(scores)[-2:]
    is_own = len(square) == 2 and square[0] == square[1] != ir.SymbolicDim(None)
    return scores is not None and is_own and covers(scores, mask, keys)
