"""What is the same for each sample of a batch is computed now, for one, and broadcast at the end.

A causal mask is like that, as transformers makes it from positions that it has repeated for the
batch. TensorRT-RTX would take eight kernels for it in every call.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import fill_of
from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import is_a
from trtsmith.passes.rewrites.convolution import fixed_sizes
from trtsmith.passes.rewrites.folding import (
    BROADCASTS,
    ELEMENTWISE,
    MOST_ELEMENTS,
    computed,
    elements,
    is_stored,
    results,
)

# If one of these keeps the length of axis 0, and gives two equal samples equal results, it gives
# that result for any number of them.
_BY_SAMPLE = ELEMENTWISE | {
    "Concat", "CumSum", "Gather", "GatherND", "Slice", "Squeeze", "Transpose", "Unsqueeze",
}  # fmt: skip


class _Operand(NamedTuple):
    array: np.ndarray  # With two samples, if it has a batch.
    sizes: ir.Value | None = None  # Those to which it is broadcast. The first is the batch.


@rewrite(order=11, by_layer=False)
def sample_constants(node: ir.Node, add: Form) -> ir.Value | None:
    if node.op_type not in _BY_SAMPLE or not (pair := _two_samples(old := node.outputs[0])):
        return None
    try:
        with np.errstate(all="ignore"):
            given = _picking(node) or [_operand(each, old) for each in filter(None, node.inputs)]
            operands = list(filter(None, given))
            sizes = next((each.sizes for each in operands if each.sizes), None)
            if len(operands) < len(given) or sizes is None:
                return None
            (both,) = results(node, [each.array for each in operands])
    except Exception:  # The evaluator lacks some forms, and its errors share no base class.
        return None
    if both.shape != pair or both[:1].tobytes() != both[1:].tobytes():
        return None
    batch = add("Slice", sizes, [0], [1])
    return add("Expand", both[:1], add("Concat", batch, list(pair[1:]), axis=0))


def _two_samples(value: ir.Value) -> tuple[int, ...] | None:
    """Return the shape of two, if only its first axis is free, and has a name."""
    if not (value.shape and value.dtype and getattr(value.shape[0], "value", None)):
        return None
    own = fixed_sizes(value)
    return (2, *own) if own is not None and math.prod(own) <= MOST_ELEMENTS else None


def _operand(value: ir.Value, like: ir.Value) -> _Operand | None:
    """Read a constant, or one that is broadcast to the same batch as `like`."""
    if is_stored(value):
        return _Operand(computed(value)) if elements(value) <= MOST_ELEMENTS else None
    node, pair = value.producer(), _two_samples(value)
    if not (node and pair and value.shape and like.shape) or value.shape[0] != like.shape[0]:
        return None
    if node.domain or node.op_type not in BROADCASTS:
        return None
    *held, sizes = filter(None, node.inputs)
    if not all(map(is_stored, held)) or sizes.shape != [len(pair)]:
        return None
    return _Operand(np.broadcast_to(computed(*held) if held else fill_of(node), pair), sizes)


def _picking(node: ir.Node) -> list[_Operand | None]:
    """Read a GatherND from equal samples, for which it is all one which sample an index names."""
    if node.op_type != "GatherND" or node.attributes.get_int("batch_dims"):
        return []
    data, indices = filter(None, node.inputs)
    rows, joining = _operand(data, data), indices.producer()
    if not (rows and rows.sizes and is_a(joining, "Concat") and len(joining.inputs) == 2):
        return []
    first, rest = _two_samples(joining.inputs[0]), _operand(joining.inputs[1], node.outputs[0])
    if not (first and rest) or joining.attributes.get_int("axis") not in (-1, len(first) - 1):
        return []
    if first[-1] != 1:
        return []
    places = np.concatenate([np.zeros(first, np.int64), rest.array], -1)
    return [_Operand(rows.array), _Operand(places, rest.sizes)]
