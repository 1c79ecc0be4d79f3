"""Pooling between quantised tensors, whose channels may come last."""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.lowerings import fused, lowering, quantised
from trtsmith.passes.lowerings.operands import channels_first, channels_last, operands, settings


@lowering(
    *(
        f"com.microsoft::{name}"
        for name in ("NhwcMaxPool", "QLinearAveragePool", "QLinearGlobalAveragePool")
    )
)
def ort_qlinear_pool(node: ir.Node, add: Form) -> ir.Value | None:
    x, x_scale, x_zero, scale, zero = operands(node, 5)
    largest, add = node.op_type == "NhwcMaxPool", add.wide
    last = largest or node.attributes.get_int("channels_last")
    if x.dtype is None or (last and x.shape is None):
        return None
    op = node.op_type.removeprefix("QLinear").removeprefix("Nhwc")
    data = add("Identity", quantised.steps(add, x)) if largest else None
    data = data or quantised.real(add, x, x_scale, x_zero)
    data = channels_first(add, data, len(x.shape)) if last else data
    pooled = add(op, data, **settings(node, *fused.CONVOLVING, "ceil_mode", "count_include_pad"))
    pooled = channels_last(add, pooled, len(x.shape)) if last else pooled
    if largest:
        return quantised.stored(add, pooled, x.dtype)
    return quantised.requantised(add, pooled, scale, zero, x.dtype)
