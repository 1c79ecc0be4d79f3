"""How the rules recognise, and repeat, the steps in which an exporter has spelled a layer out."""

from collections.abc import Collection
from typing import Any, TypeGuard

import numpy as np
import onnx_ir as ir

from trtsmith.graph.describe import constant
from trtsmith.graph.form import Form

PRODUCTS = ("Gemm", "MatMul")
_ACTIVATING = (
    "Add", "Clip", "Div", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish",
    "Mul", "Pow", "Relu", "Sigmoid", "Softplus", "Tanh",
)  # fmt: skip


def factors(value: ir.Value, depth: int = 2) -> tuple[list[ir.Value], float]:
    """Split a product into its tensors and the number that scales them."""
    if (scalar := number(value)) is not None:
        return [], scalar
    node = value.producer()
    if depth and is_a(node, "Div") and (divisor := number(node.inputs[1])):
        tensors, scale = factors(node.inputs[0], depth - 1)
        return tensors, scale / divisor
    if depth and is_a(node, "Mul"):
        (left, a), (right, b) = (factors(each, depth - 1) for each in node.inputs)
        return left + right, a * b
    return [value], 1.0


def number(value: ir.Value | None) -> float | None:
    array = constant(value)
    return float(array.item()) if array is not None and array.size == 1 and array.ndim < 2 else None


def is_a(node: ir.Node | None, operator: str) -> TypeGuard[Any]:
    return node is not None and node.op_type == operator


def is_product(value: ir.Value) -> bool:
    """It may have a bias."""
    node = value.producer()
    makers = node.predecessors() if is_a(node, "Add") else [node]
    return any(each and each.op_type in PRODUCTS for each in makers)


def with_bias(product: ir.Value, width: int) -> tuple[ir.Value, list[np.ndarray]]:
    if len(product.uses()) == 1 and not product.is_graph_output():
        ((reader, index),) = product.uses()
        bias = constant(reader.inputs[1 - index]) if is_a(reader, "Add") else None
        if bias is not None and bias.shape == (width,):
            return reader.outputs[0], [bias]
    return product, []


def activation_steps(value: ir.Value, operators: Collection[str] = _ACTIVATING) -> list[ir.Node]:
    """List the steps from it to the next layer, if they are one function of each of its values."""
    values, steps = [value], list[ir.Node]()
    for each in values:
        for node in each.consumers():
            is_own = not node.domain and all(
                v is None or v in values or number(v) is not None for v in node.inputs
            )
            if node.op_type in operators and is_own and node not in steps:
                steps.append(node)
                values.append(node.outputs[0])
    is_closed = all(not v.is_graph_output() and {*v.consumers()} <= {*steps} for v in values[:-1])
    return steps if is_closed and all(each.graph is value.graph for each in steps) else []


def gelu_steps(value: ir.Value) -> list[ir.Node]:
    """List them if they have a tanh, and gate nothing."""
    steps = activation_steps(value, ("Add", "Gelu", "Mul", "Pow", "Tanh"))
    forms = {each.attributes.get_string("approximate") for each in steps if is_a(each, "Gelu")}
    if forms != {"tanh"} and (forms or not {"Add", "Mul", "Tanh"} <= {s.op_type for s in steps}):
        return []
    return [] if any(is_a(each, "Mul") for each in steps[-1].successors()) else steps


def repeated(add: Form, steps: list[ir.Node], instead: dict[ir.Value, ir.Value]) -> ir.Value:
    """Insert the steps again, on other tensors, and return the last one's result."""
    made = dict(instead)
    for step in steps:
        inputs = (each and made.get(each, each) for each in step.inputs)
        made[step.outputs[0]] = add(step.op_type, *inputs, **step.attributes)
    return made[steps[-1].outputs[0]]


def sole_reader(value: ir.Value, operator: str) -> ir.Node | None:
    """Those that only ask for its shape do not count."""
    readers = [each for each in value.consumers() if each.op_type != "Shape"]
    is_sole = len(readers) == 1 and not value.is_graph_output()
    return readers[0] if is_sole and is_a(readers[0], operator) else None
