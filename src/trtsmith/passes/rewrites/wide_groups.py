"""Small groups of a convolution, depthwise ones too, are merged until each fills a tensor core.

It adds less arithmetic than `dense_groups` where there are many channels.
"""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.convolution import any_convolution, with_merged_groups

_WIDTH = 32  # Channels.


@rewrite(order=210, timed_only=True)
def wide_groups(node: ir.Node, add: Form) -> ir.Value | None:
    conv = any_convolution(node)
    if conv is None or (width := conv.weight.shape[1]) >= _WIDTH:
        return None
    counts = (n for n in range(2, conv.groups) if not conv.groups % n and not n * width % 8)
    count = next((n for n in counts if n * width >= _WIDTH), None)
    return with_merged_groups(add, conv, count) if count else None
