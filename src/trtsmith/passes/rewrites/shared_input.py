"""Two layers of a dense block, as in ESRGAN, read what they have in common in one convolution.

The second then needs no concatenation, and twice the filters suit the fast kernels.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import is_a
from trtsmith.passes.rewrites.convolution import Convolution, any_convolution

_MOST_FILTERS = 32


@rewrite(order=25, by_layer=False)
def shared_input(node: ir.Node, add: Form) -> ir.Value | None:
    if not (second := _narrow(node)):
        return None
    for other in _earlier_readers(_pieces(second.data)[:-1], node):
        first = _narrow(other)
        if not first or first.kernel != second.kernel or first.window != second.window:
            continue
        (filters, channels), early = first.weight.shape[:2], add.at(other)
        weight = np.concatenate([first.weight, second.weight[:, :channels]])
        bias = np.concatenate([_bias(first), _bias(second)])
        both = early("Conv", first.data, weight, bias, **first.window)
        add.editor.replace(other, early("Slice", both, [0], [filters], [1]))
        rest = add("Conv", _pieces(second.data)[-1], second.weight[:, channels:], **second.window)
        return add("Add", rest, add("Slice", both, [filters], [len(weight)], [1]))
    return None


def _narrow(node: ir.Node) -> Convolution | None:
    conv = any_convolution(node) if not node.domain and node.outputs[0].uses() else None
    return conv if conv and conv.groups == 1 and len(conv.weight) <= _MOST_FILTERS else None


def _bias(conv: Convolution) -> np.ndarray:
    return np.zeros(len(conv.weight), conv.weight.dtype) if conv.bias is None else conv.bias


def _pieces(value: ir.Value) -> list[ir.Value]:
    node = value.producer()
    is_joined = is_a(node, "Concat") and node.attributes.get_int("axis") == 1
    return list(filter(None, node.inputs)) if node and is_joined else [value]


def _earlier_readers(pieces: list[ir.Value], last: ir.Node) -> Iterator[ir.Node]:
    """Yield the nodes ahead of `last` that read just these, side by side."""
    if pieces and (graph := last.graph):
        wholes = [pieces[0], *(each.outputs[0] for each in pieces[0].consumers())]
        for node in (n for each in wholes if _pieces(each) == pieces for n in each.consumers()):
            if next(each for each in graph if each in (last, node)) is not last:
                yield node
