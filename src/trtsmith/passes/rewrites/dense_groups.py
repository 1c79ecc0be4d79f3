"""A grouped convolution becomes a dense one, whose weights are zero outside the groups.

Small groups run on a kernel without tensor cores. Those can be faster even at many times the work.
"""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.convolution import any_convolution, with_merged_groups

_MOST_CHANNELS = 512


@rewrite(order=200, timed_only=True)
def dense_groups(node: ir.Node, add: Form) -> ir.Value | None:
    conv = any_convolution(node)
    if conv is None or conv.groups == 1 or conv.groups * conv.weight.shape[1] > _MOST_CHANNELS:
        return None
    return with_merged_groups(add, conv, conv.groups)
