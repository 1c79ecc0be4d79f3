"""TensorRT-RTX sums an FP16 product in FP16, unless its operands are cast to FP32."""

import onnx_ir as ir

from trtsmith.graph.form import Form
from trtsmith.passes.workarounds import workaround
from trtsmith.passes.workarounds.spellings import widen

PRODUCTS = ("Gemm", "MatMul")


@workaround("the sums of {} are in FP32", order=25, for_faults=False)
def sum_in_fp32(node: ir.Node, add: Form) -> bool:
    """TensorRT knows these casts, and keeps the weights and the multiplications in 16 bits."""
    return node.op_type in PRODUCTS and widen.at(add) is not None
