"""The group norm of diffusion models, with its residual and its SiLU."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import lowering
from trtsmith.passes.lowerings.operands import channels_first, channels_last, number, operands, plus


@lowering("com.microsoft::GroupNorm", "com.microsoft::SkipGroupNorm")
def ort_group_norm(node: ir.Node, add: Form) -> Sequence[ir.Value] | None:
    x, gamma, beta, skip, bias = operands(node, 5)
    last, groups = node.attributes.get_int("channels_last", 1), node.attributes["groups"].as_int()
    if skip is not None:
        if skip.shape is None or not last:
            return None
        x = plus(add, x, add("Unsqueeze", skip, [1, 2]) if len(skip.shape) == 2 else skip, bias)
    planes = channels_first(add, x, 4) if last else x
    normal = add(
        "InstanceNormalization",
        add("Reshape", planes, [0, groups, -1]),
        np.ones(groups, np.float32),
        np.zeros(groups, np.float32),
        epsilon=float(number(node, "epsilon", 1e-5)),
    )
    gain, offset = (add("Reshape", each, [-1, 1, 1]) for each in (gamma, beta))
    result = add("Add", add("Mul", add("Reshape", normal, add("Shape", planes)), gain), offset)
    if node.attributes.get_int("activation", 0):
        result = add("Mul", result, add("Sigmoid", result))
    return channels_last(add, result, 4) if last else result, x
