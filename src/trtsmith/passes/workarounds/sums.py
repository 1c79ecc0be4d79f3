"""TensorRT-RTX sums an FP16 product in FP16, unless its operands are cast to FP32."""

from dataclasses import replace

import onnx_ir as ir

from trtsmith.formats.recipe import Recipe
from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrites
from trtsmith.passes.workarounds import workaround
from trtsmith.passes.workarounds.spellings import widen

PRODUCTS = ("Gemm", "MatMul")


def with_every_product(recipe: Recipe) -> Recipe:
    hiding = {name for name, each in rewrites().items() if each.hides_products}
    kept = {name: at for name, at in recipe.rewrites.items() if name not in hiding}
    return replace(recipe, rewrites=kept)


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
def sum_in_fp32(node: ir.Node, add: Form) -> bool:
    """TensorRT knows these casts, and keeps the weights and the multiplications in 16 bits."""
    return node.op_type in PRODUCTS and widen.at(add) is not None
