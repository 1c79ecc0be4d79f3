"""What depends on no input is computed now, and stored as it is read.

TensorRT-RTX computes such tensors again in every call, and does not fuse an attention whose bias
is a transposed constant. Relative positions and the masks of shifted windows are like that.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from trtsmith.graph.describe import constant
from trtsmith.graph.edit import Editor

_MOST_ELEMENTS = 1 << 19  # Of any tensor, as each adds to the plan.
_MOST_WIDENED = 1 << 14
_NARROW = ("float16", "bfloat16")
_BROADCASTS = ("ConstantOfShape", "Expand")  # Alone they cost nothing, so they stay.
_FOLDED = {
    "Abs", "Add", "And", "Cast", "Ceil", "Clip", "Concat", "Cos", "Div", "Equal", "Exp", "Flatten",
    "Floor", "Gather", "GatherND", "Gemm", "Greater", "GreaterOrEqual", "Identity", "Less",
    "LessOrEqual", "Log", "MatMul", "Max", "Min", "Mul", "Neg", "Not", "Or", "Pad", "Pow", "Relu",
    "Reshape", "ScatterND", "Sigmoid", "Sign", "Sin", "Slice", "Sqrt", "Squeeze", "Sub", "Tile",
    "Transpose", "Trilu", "Unsqueeze", "Where",
}  # fmt: skip


def rewrite(node: ir.Node, editor: Editor) -> bool:
    old = node.outputs[0]
    if node.op_type not in _FOLDED or old.dtype is None or old.is_graph_output():
        return False
    stored = [each for value in filter(None, node.inputs) for each in _stored(value)]
    if any(each.const_value is None for each in stored) or _widens_weights(node):
        return False
    if any(_elements(value) > _MOST_ELEMENTS for value in (*node.inputs, old) if value):
        return False
    try:
        with np.errstate(all="ignore"):
            result = _computed(old)
    except Exception:  # The evaluator lacks some forms, and its errors share no base class.
        return False
    if old.shape != result.shape:  # It reads a few odd settings otherwise than ONNX Runtime.
        return False
    old.replace_all_uses_with(editor.constant(node, result))
    return True


def _stored(value: ir.Value) -> list[ir.Value]:
    """Return the value, or what it is a broadcast of."""
    node = value.producer()
    if node is None or node.domain or node.op_type not in _BROADCASTS:
        return [value]
    return [each for part in filter(None, node.inputs) for each in _stored(part)]


def _elements(value: ir.Value) -> float:
    known = value.shape is not None and value.shape.is_static()
    return math.prod(value.shape.numpy()) if value.shape is not None and known else math.inf


def _widens_weights(node: ir.Node) -> bool:
    before, after = node.inputs[0], node.outputs[0]
    if node.op_type != "Cast" or not (before and before.dtype and after.dtype):
        return False
    wider = before.dtype != ir.DataType.BOOL and after.dtype.bitwidth > before.dtype.bitwidth
    return wider and _elements(after) > _MOST_WIDENED


def _computed(value: ir.Value) -> Any:
    """Compute 16-bit floats in 32 bits, and round each node's result, as a kernel does."""
    if (node := value.producer()) is None:
        return constant(value)
    assert node.graph is not None and value.dtype is not None
    feeds: dict[str, Any] = {str(each.name): _computed(each) for each in filter(None, node.inputs)}
    feeds |= {n: a.astype(np.float32) for n, a in feeds.items() if a.dtype.name in _NARROW}
    if node.op_type == "Cast":
        (result,) = feeds.values()
    elif node.op_type == "ConstantOfShape":
        fill = node.attributes.get_tensor("value")
        result = np.full(next(iter(feeds.values())), 0 if fill is None else fill.numpy().item())
    else:
        evaluator: Any = ReferenceEvaluator(ir.to_proto(node), opsets=node.graph.opset_imports)
        (result,) = evaluator.run(None, feeds)
    return np.asarray(result).astype(value.dtype.numpy(), order="C")
