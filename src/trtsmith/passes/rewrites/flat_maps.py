"""A feature map that enters a residual stream gets a height of 1 before its channels go last.

TensorRT-RTX would else scatter the transposed map in memory, for the reason that `flat_rows` gives.
"""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.convolution import fixed_sizes

_MOVING = ("Pad", "Reshape", "Transpose", "Unsqueeze")
_MOST_STEPS = 8


@rewrite(order=187, by_layer=False)
def flat_maps(node: ir.Node, add: Form) -> ir.Value | None:
    if node.op_type != "Transpose" or [*node.attributes.get_ints("perm", [])] != [0, 2, 3, 1]:
        return None
    if not (sizes := fixed_sizes(node.inputs[0])) or sizes[1] == 1:
        return None
    if not (_is_convolved(node) and _is_summed_or_normed(node)):
        return None
    channels, height, width = sizes
    flat = add("Reshape", node.inputs[0], [0, channels, 1, height * width])
    return add("Reshape", add("Transpose", flat, perm=[0, 2, 3, 1]), [0, height, width, channels])


def _is_convolved(node: ir.Node, steps: int = _MOST_STEPS) -> bool:
    return steps > 0 and any(
        maker.op_type == "Conv"
        or (maker.op_type not in ("MatMul", "Transpose") and _is_convolved(maker, steps - 1))
        for maker in node.predecessors()
    )


def _is_summed_or_normed(node: ir.Node, steps: int = _MOST_STEPS) -> bool:
    return steps > 0 and any(
        reader.op_type in ("Add", "LayerNormalization")
        or (reader.op_type in _MOVING and _is_summed_or_normed(reader, steps - 1))
        for reader in node.successors()
    )
