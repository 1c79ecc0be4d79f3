"""Other ways to spell a convolution."""

import itertools
import math

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.graph.passes import Replacement
from trtsmith.passes.workarounds import workaround
from trtsmith.passes.workarounds.fences import negated_twice

_MOST_TAPS = 49  # Unfolding takes so many times the input's memory.
_END = np.iinfo(np.int64).max


def padded_apart(node: ir.Node, add: Form) -> bool:
    """Pad in a node of its own."""
    if not any(node.attributes.get_ints("pads", ())):
        return False
    node.replace_input_with(0, _padded(node, add))
    del node.attributes["pads"]
    return True


@workaround("the windows of {} are unfolded into channels", order=40, costly=True)
def unfold(node: ir.Node, add: Form) -> Replacement:
    """Turn each place in the window into channels, which a kernel of size 1 then sums."""
    if node.op_type != "Conv" or (weight := node.inputs[1]) is None or weight.shape is None:
        return False
    explicit = node.attributes.get_string("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    if not explicit or not weight.shape.is_static():
        return False
    filters, _, *kernel = weight.shape.numpy()
    if not 1 < math.prod(kernel) <= _MOST_TAPS:
        return False
    ones, axes = [1] * len(kernel), list(range(3, 3 + len(kernel)))
    strides = list(node.attributes.get_ints("strides", ones))
    dilations = np.array(node.attributes.get_ints("dilations", ones), np.int64)
    data, taps = add("Unsqueeze", _padded(node, add), [2]), []
    for place in itertools.product(*map(range, kernel)):
        beyond = (np.array(kernel) - 1 - place) * dilations
        ends = np.where(beyond > 0, -beyond, _END)
        taps.append(add("Slice", data, place * dilations, ends, axes, strides))
    stacked = add("Concat", *taps, axis=2)
    sizes = add("Gather", add("Shape", stacked), axes)
    shape = add("Concat", [0, -1], sizes, axis=0)
    return add(
        "Conv",
        add("Reshape", stacked, shape),
        add("Reshape", weight, [filters, -1, *ones]),
        *node.inputs[2:],
        group=node.attributes.get_int("group", 1),
    )


def _padded(node: ir.Node, add: Form) -> ir.Value:
    data, pads = node.inputs[0], list(node.attributes.get_ints("pads", ()))
    assert data is not None
    if not any(pads):
        return data
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    padded = add("Pad", data, [0, 0, *before, 0, 0, *after])
    return negated_twice(padded, add)  # Or TensorRT folds it back into the convolution.
