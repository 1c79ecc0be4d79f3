"""Groups of 2 to 15 channels are merged into ones of up to 128, with zeros between their weights.

TensorRT-RTX runs such groups without tensor cores, which loses more than the zeros cost.
"""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.convolution import any_convolution, with_merged_groups

_ON_TENSOR_CORES, _WIDEST = 16, 128  # Channels in a group.
_MOST_WEIGHTS = 1 << 19  # With the zeros.


@rewrite(order=110)
def small_groups(node: ir.Node, add: Form) -> ir.Value | None:
    conv = any_convolution(node)
    if conv is None or not 1 < (width := conv.weight.shape[1]) < _ON_TENSOR_CORES:
        return None
    counts = [
        n
        for n in range(2, min(conv.groups, _MOST_WEIGHTS // conv.weight.size) + 1)
        if not conv.groups % n and n * width >= _ON_TENSOR_CORES and not n * width % 8
    ]
    if not counts or counts[0] * width > 2 * _WIDEST:  # A prime count of groups may need that.
        return None
    count = max((n for n in counts if n * width <= _WIDEST), default=counts[0])
    return with_merged_groups(add, conv, count)
