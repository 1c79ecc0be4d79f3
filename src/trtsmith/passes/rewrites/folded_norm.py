"""A BatchNorm ahead of convolutions without padding becomes part of their weights.

Behind a residual sum or a concatenation, TensorRT-RTX gives it a kernel of its own.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.convolution import Convolution, any_convolution, batch_norm, rounded

_MOST_OFFSET = 2  # Of the mean, in standard deviations. Sums in FP16 grow with it.


@rewrite(order=16, by_layer=False)
def folded_norm(node: ir.Node, add: Form) -> bool:
    norm, result = batch_norm(node), node.outputs[0]
    if norm is None or result.is_graph_output() or result.dtype is None:
        return False
    if np.linalg.norm(norm.scale * norm.mean) > _MOST_OFFSET * np.linalg.norm(norm.gain):
        return False
    folded = {}
    for reader in result.consumers():
        conv = any_convolution(reader) if reader.graph is node.graph else None
        if conv is None or reader.domain or any(conv.pads):
            return False
        exact = replace(
            conv,
            weight=conv.weight * _by_filter(norm.scale, conv),
            bias=_response(conv, norm.bias) + (0 if conv.bias is None else conv.bias),
        )
        if (arrays := rounded(exact, result.dtype)) is None:
            return False
        folded[reader] = conv, arrays
    for reader, (conv, arrays) in folded.items():
        joined = add.at(reader)("Conv", node.inputs[0], *arrays, group=conv.groups, **conv.window)
        add.editor.replace(reader, joined)
    return bool(folded)


def _by_filter(by_channel: np.ndarray, conv: Convolution) -> np.ndarray:
    """Give each filter the values of the channels that it reads."""
    rows = np.repeat(by_channel.reshape(conv.groups, -1), len(conv.weight) // conv.groups, 0)
    return rows.reshape(*rows.shape, *[1] * len(conv.kernel))


def _response(conv: Convolution, by_channel: np.ndarray) -> np.ndarray:
    return (conv.weight * _by_filter(by_channel, conv)).reshape(len(conv.weight), -1).sum(1)
