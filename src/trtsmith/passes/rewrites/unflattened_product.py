"""A product of rows that are flattened for it, and restored behind it, works on them as they are.

TensorFlow's Dense and GPT-2's layers are exported so. The rules for transformers start from a plain
MatMul.
"""

import onnx_ir as ir

from trtsmith.graph.describe import constant, sizes_of
from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import is_a, sole_reader

_PLAIN = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0}


@rewrite(order=11, by_layer=False)
def unflattened_product(node: ir.Node, add: Form) -> ir.Value | None:
    flat = node.inputs[0] if node.op_type == "Reshape" else None
    if not (flat and sole_reader(flat, "Reshape") and _is_plain(product := flat.producer())):
        return None
    assert product is not None
    rows, weight, *bias = filter(None, product.inputs)
    if not is_a(flatten := rows.producer(), "Reshape") or constant(weight) is None:
        return None
    *leading, width = sizes_of(data := flatten.inputs[0]) or [None]
    if len(leading) < 2 or set(leading[1:]) == {1} or ir.SymbolicDim(None) in leading:
        return None
    *restored, filters = sizes_of(node.outputs[0]) or [None]
    if restored != leading or sizes_of(weight) != [width, filters] or sizes_of(rows)[1:] != [width]:
        return None
    if any(sizes_of(each) != [filters] for each in bias):
        return None
    result = (add := add.at(product))("MatMul", data, weight)
    return add("Add", result, *bias) if bias else result


def _is_plain(node: ir.Node | None) -> bool:
    if is_a(node, "Gemm"):
        return all(each.value == _PLAIN[name] for name, each in node.attributes.items())
    return is_a(node, "MatMul")
