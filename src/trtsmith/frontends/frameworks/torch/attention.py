"""Mends exported attention for a query whose keys are all masked, as by padding on the left.

PyTorch gives zeros there. The exporter gives the mean of the values for a boolean mask, and NaN for
a float one. Under minus infinity the softmax is NaN, which a guard behind it turns into zeros.
TensorRT fuses that guard, whereas zeroing the result costs a kernel.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

_OPERATOR = "scaled_dot_product_attention"
_OF_MASKS = frozenset({
    "Add", "Cast", "Concat", "ConstantOfShape", "Expand", "Gather", "Identity", "Mul", "Pad",
    "Reshape", "Slice", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where",
})  # fmt: skip


def zero_hidden_rows(graph: ir.Graph) -> None:
    """Change a graph whose nodes still say which of PyTorch's operators they came from."""
    for softmax in [node for node in graph.all_nodes() if _is_attentions(node, "Softmax")]:
        scores: Any = softmax.inputs[0]
        if not _is_attentions(masked := scores.producer(), "Add"):
            continue
        if not any(reader.op_type == "IsNaN" for reader in softmax.successors()):
            if any(map(_may_hide, masked.inputs)):
                _guard(softmax)
        elif choice := next((n for n in masked.predecessors() if _is_attentions(n, "Where")), None):
            choice.replace_input_with(2, _number(choice, -np.inf))


def _is_attentions(node: ir.Node | None, operator: str) -> bool:
    made_by = node.metadata_props.get("pkg.torch.onnx.name_scopes", "") if node else ""
    return bool(node and node.op_type == operator and _OPERATOR in made_by.rpartition(",")[2])


def _may_hide(mask: Any) -> bool:
    """Tell whether minus infinity may be in it: from a constant, or from the caller."""
    pending, seen = [mask], {mask}
    for value in pending:
        if value.dtype is not None and not value.dtype.is_floating_point():
            continue
        node = value.producer()
        held = [value.const_value, node.attributes.get_tensor("value") if node else None]
        if any(each is not None and np.isneginf(each.numpy()).any() for each in held):
            return True
        if value.is_graph_input():
            return True
        if node and node.op_type in _OF_MASKS:
            pending += (fresh := set(filter(None, node.inputs)) - seen)
            seen |= fresh
    return False


def _guard(softmax: ir.Node) -> None:
    shares = softmax.outputs[0]
    readers, test = shares.uses(), ir.node("IsNaN", [shares], name=f"{softmax.name}_is_nan")
    choice = ir.node("Where", [test.outputs[0], None, shares], name=f"{softmax.name}_guard")
    softmax.append([test, choice])
    choice.replace_input_with(1, _number(choice, 0))
    for node in (test, choice):
        node.outputs[0].name = f"{shares.name}_{node.op_type}"
    for reader, index in readers:
        reader.replace_input_with(index, choice.outputs[0])


def _number(choice: Any, number: float) -> ir.Value:
    """Make a constant ahead of a Where, in the type of its values."""
    dtype = choice.inputs[2].dtype or ir.DataType.FLOAT
    value = ir.tensor(np.array(number, dtype.numpy()))
    choice.prepend(node := ir.node("Constant", [], {"value": value}, name=f"{choice.name}_number"))
    node.outputs[0].name = f"{choice.name}_{choice.inputs[2].name}_number"
    return node.outputs[0]
