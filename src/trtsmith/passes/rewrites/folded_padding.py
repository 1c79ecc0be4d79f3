"""Zeros that a Pad puts around a convolution's input become its own padding, with no copy."""

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import is_a
from trtsmith.passes.rewrites.convolution import any_convolution


@rewrite(order=12, by_layer=False)
def folded_padding(node: ir.Node, add: Form) -> bool:
    """The convolution is changed in place, so that it keeps its name and its forms."""
    conv = any_convolution(node)
    if conv is None or not is_a(pad := conv.data.producer(), "Pad") or pad.domain:
        return False
    data, widths, filling, axes = (*pad.inputs, None, None)[:4]
    if pad.attributes.get_string("mode", "constant") != "constant" or axes is not None:
        return False
    if (widths := constant(widths)) is None or (filling and not np.all(constant(filling) == 0)):
        return False
    if widths.min() < 0 or (sides := widths.reshape(2, -1))[:, :2].any():
        return False
    node.replace_input_with(0, data)
    node.attributes.pop("auto_pad", None)
    node.attributes.add(ir.AttrInt64s("pads", (sides[:, 2:].ravel() + conv.pads).tolist()))
    return True
