"""TensorRT-RTX sums an FP16 product in FP16, unless its operands are cast to FP32."""

import numpy as np
import onnx_ir as ir

from trtsmith.formats.recipe import Recipe
from trtsmith.graph.form import Form
from trtsmith.graph.passes import Replacement
from trtsmith.graph.rounding import NARROW
from trtsmith.passes.rewrites import rewrites
from trtsmith.passes.rewrites.activations import PRODUCTS
from trtsmith.passes.workarounds import workaround
from trtsmith.passes.workarounds.spellings import widen


def with_every_product(recipe: Recipe) -> Recipe:
    return recipe.without([name for name, each in rewrites().items() if each.hides_products])


def layers_in(model: ir.Model) -> tuple[str, ...]:
    """Name the FP16 products that have weights. Tied ones may come through a Transpose."""

    def is_weight(value: ir.Value | None) -> bool:
        if value and (maker := value.producer()) and maker.op_type == "Transpose":
            value = maker.inputs[0]
        return value is not None and value.const_value is not None

    return tuple(
        str(node.name)
        for node in model.graph
        if node.op_type in PRODUCTS and node.outputs[0].dtype == ir.DataType.FLOAT16
        if any(map(is_weight, node.inputs))
    )


@workaround("the sums of {} are in FP32", order=25, for_faults=False)
def sum_in_fp32(node: ir.Node, add: Form) -> Replacement:
    """TensorRT knows these casts around a MatMul, and keeps its multiplications in 16 bits.

    Around a Gemm it does not. If that one's result is cast to FP32 again, as a model's output is,
    RTX 1.6.1 even writes FP16 numbers into the FP32 tensor.
    """
    if node.op_type != "Gemm":
        return node.op_type == "MatMul" and widen.at(add) is not None
    if (dtype := node.outputs[0].dtype) is None or dtype not in NARROW:
        return False

    def operand(index: int, flag: str) -> ir.Value:
        matrix = node.inputs[index]
        matrix = add("Transpose", matrix) if node.attributes.get_int(flag, 0) else matrix
        return add("Cast", matrix, to=ir.DataType.FLOAT)

    def scaled(value: ir.Value, name: str, kind: ir.DataType) -> ir.Value:
        factor = node.attributes.get_float(name, 1)
        return value if factor == 1 else add("Mul", value, np.array(factor, kind.numpy()))

    product = add("MatMul", operand(0, "transA"), operand(1, "transB"))
    result = add("Cast", scaled(product, "alpha", ir.DataType.FLOAT), to=dtype)
    bias = (*node.inputs, None)[2]
    return result if bias is None else add("Add", result, scaled(bias, "beta", dtype))
