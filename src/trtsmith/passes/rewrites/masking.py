"""What the rules for attention's masks ask of a graph."""

import contextlib

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import ancestry, constant, fill_of, sizes_of
from trtsmith.passes.rewrites.activations import is_a
from trtsmith.passes.rewrites.folding import ELEMENTWISE, results

_ARRANGING = ("Expand", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_MOST_STEPS = 10


def covers(scores: ir.Value, mask: ir.Value, *kept: ir.Value) -> bool:
    """Tell whether the mask adds no size to those of the scores, and of what is `kept` of it.

    An Expand would keep attention from fusing. Free sizes seldom keep their names that far, so two
    count as equal if they follow the same inputs.
    """
    if not (scores.shape and mask.shape) or len(mask.shape) > len(scores.shape):
        return False
    for own, other in zip(sizes_of(scores)[::-1], sizes_of(mask)[::-1], strict=False):
        if other != 1 and (own != other if isinstance(other, int) else own == 1):
            return False
    others = ancestry(mask).difference(*map(ancestry, (scores, *kept)))
    return not any(each.is_graph_input() for each in others)


def uniform(value: ir.Value | None, steps: int = _MOST_STEPS) -> np.ndarray | None:
    """Return the one number that a tensor holds throughout, whatever its size."""
    if (array := constant(value)) is not None:
        return np.asarray(array.flat[0]) if array.size and (array == array.flat[0]).all() else None
    if value is None or (node := value.producer()) is None or node.domain or not steps:
        return None
    if node.op_type in _ARRANGING:
        return uniform(node.inputs[0], steps - 1)
    if node.op_type == "ConstantOfShape":
        return fill_of(node).reshape(())
    if (
        node.op_type == "GreaterOrEqual"
        and _counts(node.inputs[0])
        and uniform(node.inputs[1]) == 0
    ):
        return np.array(True)
    fills = []
    for each in filter(None, node.inputs) if node.op_type in ELEMENTWISE else ():
        if (fill := uniform(each, steps - 1)) is None:
            return None
        fills.append(fill)
    with contextlib.suppress(Exception), np.errstate(all="ignore"):  # As in `sample_constants`.
        return results(node, fills)[0] if fills else None
    return None


def _counts(value: ir.Value | None) -> bool:
    """Tell whether it holds positions, from 0 upwards."""
    node = value.producer() if value else None
    if node and not node.domain and node.op_type in _ARRANGING:
        return _counts(node.inputs[0])
    return is_a(node, "Range") and (uniform(node.inputs[0]), uniform(node.inputs[2])) == (0, 1)
