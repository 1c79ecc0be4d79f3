"""Computes nodes at build time, for the rules that store their results."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import defs, helper, shape_inference
from onnx.reference import ReferenceEvaluator

from trtsmith.graph.describe import constant, fill_of

MOST_ELEMENTS = 1 << 19  # Of any tensor, as each adds to the plan.
BROADCASTS = ("ConstantOfShape", "Expand")  # Alone they cost nothing, so they stay.
ELEMENTWISE = {
    "Abs", "Add", "And", "Cast", "Ceil", "Clip", "Cos", "Div", "Equal", "Exp", "Floor", "Greater",
    "GreaterOrEqual", "Identity", "Less", "LessOrEqual", "Log", "Max", "Min", "Mod", "Mul", "Neg",
    "Not", "Or", "Pow", "Reciprocal", "Relu", "Sigmoid", "Sign", "Sin", "Sqrt", "Sub", "Where",
}  # fmt: skip
_MOST_AXES = 16
_NARROW = ("float16", "bfloat16")


def is_stored(value: ir.Value | None) -> bool:
    """Tell whether it is absent, a constant, or a broadcast of one."""
    if value is None or (node := value.producer()) is None:
        return value is None or value.const_value is not None
    return not node.domain and node.op_type in BROADCASTS and all(map(is_stored, node.inputs))


def fixed_shape(value: ir.Value) -> tuple[int, ...] | None:
    """What has just been folded may have settled a shape that was open."""
    if value.shape is not None and value.shape.is_static():
        return tuple(value.shape.numpy())
    node = value.producer()
    if node is None or node.domain or node.graph is None or not all(map(is_stored, node.inputs)):
        return None
    given = {str(each.name): each for each in filter(None, node.inputs)}
    types = {
        n: helper.make_tensor_type_proto(int(v.dtype or 0), fixed_shape(v))
        for n, v in given.items()
    }
    small = {n: computed(v) for n, v in given.items() if elements(v) <= _MOST_AXES}
    schema = defs.get_schema(node.op_type, node.graph.opset_imports[""])
    data = {name: ir.to_proto(ir.tensor(array)) for name, array in small.items()}
    found = shape_inference.infer_node_outputs(schema, ir.to_proto(node), types, data)
    shape = ir.serde.deserialize_type_proto_for_shape(found[str(value.name)])
    return tuple(shape.numpy()) if shape is not None and shape.is_static() else None


def elements(value: ir.Value) -> float:
    return math.inf if (shape := fixed_shape(value)) is None else math.prod(shape)


def computed(value: ir.Value) -> Any:
    """Return a stored value's array."""
    node = value.producer()
    return constant(value) if node is None else results(node)[node.outputs.index(value)]


def results(node: Any, operands: Sequence[np.ndarray] = ()) -> list[np.ndarray]:
    """Compute 16-bit floats in 32 bits, and round each result, as a kernel does.

    With no `operands`, the node's inputs must be stored.
    """
    inputs = list(filter(None, node.inputs))
    given = zip(inputs, operands or map(computed, inputs), strict=True)
    feeds = {str(v.name): a.astype(np.float32) if a.dtype.name in _NARROW else a for v, a in given}
    if node.op_type == "Cast":
        found = list(feeds.values())
    elif node.op_type == "ConstantOfShape":
        found = [np.full(next(iter(feeds.values())).tolist(), fill_of(node).item())]
    else:
        found = evaluated(node, feeds)
    typed = zip(found, node.outputs, strict=True)
    return [np.asarray(each).astype(value.dtype.numpy(), order="C") for each, value in typed]


def evaluated(node: ir.Node, feeds: dict[str, Any]) -> Any:
    assert node.graph is not None
    evaluator: Any = ReferenceEvaluator(ir.to_proto(node), opsets=node.graph.opset_imports)
    return evaluator.run(None, feeds)
