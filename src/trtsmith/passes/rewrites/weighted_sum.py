"""A 1x1 convolution from a softmax to one channel becomes a product and a sum.

Detectors read a box's sides off as expectations in this way. As a convolution, the softmax has to
be written out and read again; as a sum it joins the softmax's kernel.
"""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.convolution import plain_convolution


@rewrite(order=100)
def weighted_sum(node: ir.Node, add: Form) -> ir.Value | None:
    conv = plain_convolution(node)
    if conv is None or conv.bias is not None or any(conv.pads) or set(conv.strides) != {1}:
        return None
    producer = conv.data.producer()
    while producer is not None and producer.op_type == "Transpose":
        producer = next(iter(producer.predecessors()), None)
    filters, _, *kernel = conv.weight.shape
    if producer is None or producer.op_type != "Softmax" or [filters, *kernel] != [1, 1, 1]:
        return None
    terms = add("Mul", conv.data, node.inputs[1])
    return add("ReduceSum", terms, [1])
