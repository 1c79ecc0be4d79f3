"""A product of one row with weights, as in a step that generates, is written as sums.

TensorRT-RTX then sums in FP32, and makes one kernel of it with the norm ahead of it.
"""

import functools

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.row_norms import RowNorm, norm_ending_at
from trtsmith.passes.rewrites.summing import SUMMED, before_transpose, in_fp32, shaped_like

_FEW = 1 << 22  # Weights. Up to so many, each sum's own norm costs less than one more kernel.
_BY_WARP, _BY_BLOCK = 256, 1024  # Values that RTX's threads read in one pass.
_MOST_PIECES = 4


@rewrite(order=190, by_layer=False)
def single_row(node: ir.Node, add: Form) -> bool:
    """All products of the same row become one."""
    if _weights(node) is None or not (row := node.inputs[0]) or not (graph := node.graph):
        return False
    readers = (each for each in row.consumers() if each.graph is graph and each.inputs[0] is row)
    found = {each: w for each in readers if (w := _weights(each)) is not None}
    products, add = list(found), add.at(next(each for each in graph if each in found))
    weights = np.concatenate(list(found.values())) if len(found) > 1 else found[node]
    norm = norm_ending_at(row)
    can_choose = row.dtype != ir.DataType.BFLOAT16 or add.opset >= 16  # With a Where.
    if norm and can_choose and weights.size <= _FEW and not _is_looked_up(norm.data):
        sums = _normed_sums(add, norm, weights)
    else:
        # Weights that are tied to an embedding are read where they lie.
        tied = before_transpose(node.inputs[1]) if len(found) == 1 else None
        terms = add("Mul", add("Reshape", row, [1, weights.shape[1]]), tied or weights)
        sums = _summed(add, in_fp32(add, terms))
    start = 0
    for product in products:
        own, end = sums, start + len(found[product])
        if len(found) > 1:  # Of a column, RTX would sum each slice in a pass of its own.
            own = add("Slice", add("Reshape", sums, [1, -1]), [start], [end], [1])
        add.editor.replace(product, shaped_like(add, own, product))
        start = end
    return True


def _normed_sums(add: Form, norm: RowNorm, weights: np.ndarray) -> ir.Value:
    """The norm divides the sums. Ahead of them, its root would hold up the weights' loads."""
    row = add("Expand", add("Reshape", in_fp32(add, norm.data), [1, -1]), list(weights.shape))
    if norm.centres:
        row = add("Sub", row, add("Mul", _summed(add, row), np.float32(1 / weights.shape[1])))
    gained = weights.astype(np.float32) * norm.gain
    scale = _filling_fp16(gained) if weights.dtype == np.float16 else 1.0
    stored = (scale * gained).astype(weights.dtype)
    squares = add("Mul", _summed(add, add("Mul", row, row)), np.float32(scale**2 / len(norm.gain)))
    root = add("Sqrt", add("Add", squares, np.float32(scale**2 * norm.epsilon)))
    # The row may be too large for FP16. Behind a plain cast, RTX would store FP32 weights.
    chosen = add("Where", add("Less", row, np.float32(np.inf)), stored, np.zeros((), stored.dtype))
    sums = add("Div", _summed(add, add("Mul", row, in_fp32(add, chosen))), root)
    if norm.shift is None:
        return sums
    return add("Add", sums, weights.astype(np.float32) @ norm.shift[:, None])


def _filling_fp16(weights: np.ndarray) -> float:
    """Return the power of two that takes the largest near FP16's end, so the small keep most."""
    largest = np.abs(weights).max(initial=0, where=np.isfinite(weights))
    return 2.0 ** min(15 - int(np.frexp(largest)[1]), 20)


def _summed(add: Form, terms: ir.Value) -> ir.Value:
    """Pieces of the rows are added first, as each further pass would wait for memory again."""
    assert terms.shape
    rows, width = terms.shape.numpy()
    most = _BY_WARP if width <= 2 * _BY_WARP or rows * width > _FEW else _BY_BLOCK
    counts = range(-(-width // most), _MOST_PIECES + 1)
    if (size := width // next((n for n in counts if width % (8 * n) == 0), 1)) < width:
        pieces = (add("Slice", terms, [at], [at + size], [1]) for at in range(0, width, size))
        terms = functools.reduce(functools.partial(add, "Add"), pieces)
    return add("ReduceSum", terms, [1])


def _is_looked_up(value: ir.Value | None, steps: int = 4) -> bool:
    """Each sum would look an embedding up again, value by value."""
    if not (value and (node := value.producer())):
        return constant(value) is not None
    if steps and node.op_type in ("Add", "Cast", "Mul", "Reshape", "Unsqueeze"):
        return all(_is_looked_up(each, steps - 1) for each in node.inputs)
    return node.op_type in ("Gather", "GatherND")


def _weights(node: ir.Node) -> np.ndarray | None:
    """Return those of such a product, with a row for each of its results."""
    result = node.outputs[0]
    if node.op_type != "MatMul" or result.dtype not in SUMMED:
        return None
    (row, weights), is_read = node.inputs, result.uses() or result.is_graph_output()
    if not (is_read and row and row.shape and result.shape and result.shape.is_static()):
        return None
    turned, array = constant(before_transpose(weights)), constant(weights)
    array = turned if array is None else array.T
    is_matrix = array is not None and array.ndim == 2 and array.size
    return array if is_matrix and set(row.shape[:-1]) == {1} else None
