"""What depends on no input is computed now, and stored as it is read.

TensorRT-RTX computes such tensors again in every call, and does not fuse an attention whose bias
is a transposed constant. Relative positions and the masks of shifted windows are like that.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import defs, helper, shape_inference
from onnx.reference import ReferenceEvaluator

from trtsmith.graph.describe import constant
from trtsmith.graph.form import Form
from trtsmith.passes.rewrites import rewrite
from trtsmith.passes.rewrites.activations import PRODUCTS

_MOST_ELEMENTS = 1 << 19  # Of any tensor, as each adds to the plan.
_MOST_WIDENED = 1 << 14
_MOST_RESIZED = 1 << 15  # The evaluator resizes element by element.
_MOST_AXES = 16
_PICKING = ("Gather", "Slice")
_NARROW = ("float16", "bfloat16")
_BROADCASTS = ("ConstantOfShape", "Expand")  # Alone they cost nothing, so they stay.
_FOLDED = {
    "Abs", "Add", "And", "Cast", "Ceil", "Clip", "Concat", "Cos", "CumSum", "Div", "Equal", "Exp",
    "Flatten", "Floor", "Gather", "GatherND", "Gemm", "Greater", "GreaterOrEqual", "Identity",
    "LayerNormalization", "Less", "LessOrEqual", "Log", "MatMul", "Max", "Min", "Mod", "Mul", "Neg",
    "Not", "Or", "Pad", "Pow", "Range", "Reciprocal", "ReduceSum", "Relu", "Reshape", "Resize",
    "ScatterND", "Sigmoid", "Sign", "Sin", "Slice", "Split", "Sqrt", "Squeeze", "Sub", "Tile",
    "Transpose", "Trilu", "Unsqueeze", "Where",
}  # fmt: skip


@rewrite(order=10, by_layer=False)
def stored_constants(node: ir.Node, add: Form) -> bool:
    if any(old.dtype is None or old.is_graph_output() for old in node.outputs):
        return False
    try:
        with np.errstate(all="ignore"):
            results = _folded(node) if (sizes := _fixed_sizes(node)) is None else [sizes]
    except Exception:  # The evaluator lacks some forms, and its errors share no base class.
        return False
    for old, result in zip(node.outputs, results, strict=False):
        old.replace_all_uses_with(add.editor.constant(node, result))
    return bool(results)


def _fixed_sizes(node: ir.Node) -> np.ndarray | None:
    """Return the sizes that a node reads, if all are fixed. A traced model asks for each anew."""
    reader = node.inputs[0].producer() if node.op_type in _PICKING and node.inputs[0] else node
    if reader is None or reader.op_type != "Shape" or reader.domain or not reader.inputs[0]:
        return None
    shape = _shape(reader.inputs[0]) or reader.inputs[0].shape
    picks = {str(each.name): constant(each) for each in filter(None, node.inputs[1:])}
    if shape is None or any(each is None for each in picks.values()):
        return None
    read = slice(*(reader.attributes.get_int(each) for each in ("start", "end")))
    sizes = np.array([size if isinstance(size, int) else -1 for size in shape][read], np.int64)
    if reader is not node:
        sizes = np.asarray(_evaluated(node, {str(reader.outputs[0].name): sizes} | picks)[0])
    return sizes if (sizes >= 0).all() else None


def _folded(node: ir.Node) -> list[np.ndarray]:
    old = node.outputs[0]
    if node.op_type not in _FOLDED or not all(map(_is_stored, node.inputs)):
        return []
    limited = (old,) if node.op_type in PRODUCTS else (*node.inputs, old)  # Weights may be large.
    if _widens_weights(node) or any(_elements(each) > _MOST_ELEMENTS for each in limited if each):
        return []
    if node.op_type == "Resize" and _elements(old) > _MOST_RESIZED:
        return []
    results = _results(node)
    # The evaluator reads a few odd settings otherwise than ONNX Runtime.
    return results if [*map(_shape, node.outputs)] == [r.shape for r in results] else []


def _is_stored(value: ir.Value | None) -> bool:
    """Tell whether it is absent, a constant, or a broadcast of one."""
    if value is None or (node := value.producer()) is None:
        return value is None or value.const_value is not None
    return not node.domain and node.op_type in _BROADCASTS and all(map(_is_stored, node.inputs))


def _shape(value: ir.Value) -> tuple[int, ...] | None:
    """Return a fixed shape. What has just been folded may have settled one that was open."""
    if value.shape is not None and value.shape.is_static():
        return tuple(value.shape.numpy())
    node = value.producer()
    if node is None or node.domain or node.graph is None or not all(map(_is_stored, node.inputs)):
        return None
    given = {str(each.name): each for each in filter(None, node.inputs)}
    types = {
        n: helper.make_tensor_type_proto(int(v.dtype or 0), _shape(v)) for n, v in given.items()
    }
    small = {n: _computed(v) for n, v in given.items() if _elements(v) <= _MOST_AXES}
    schema = defs.get_schema(node.op_type, node.graph.opset_imports[""])
    data = {name: ir.to_proto(ir.tensor(array)) for name, array in small.items()}
    found = shape_inference.infer_node_outputs(schema, ir.to_proto(node), types, data)
    shape = ir.serde.deserialize_type_proto_for_shape(found[str(value.name)])
    return tuple(shape.numpy()) if shape is not None and shape.is_static() else None


def _elements(value: ir.Value) -> float:
    return math.inf if (shape := _shape(value)) is None else math.prod(shape)


def _widens_weights(node: ir.Node) -> bool:
    before, after = node.inputs[0], node.outputs[0]
    if node.op_type != "Cast" or not (before and before.dtype and after.dtype):
        return False
    wider = before.dtype != ir.DataType.BOOL and after.dtype.bitwidth > before.dtype.bitwidth
    return wider and _elements(after) > _MOST_WIDENED


def _computed(value: ir.Value) -> Any:
    node = value.producer()
    return constant(value) if node is None else _results(node)[node.outputs.index(value)]


def _results(node: Any) -> list[np.ndarray]:
    """Compute 16-bit floats in 32 bits, and round each result, as a kernel does."""
    feeds: dict[str, Any] = {str(each.name): _computed(each) for each in filter(None, node.inputs)}
    feeds |= {n: a.astype(np.float32) for n, a in feeds.items() if a.dtype.name in _NARROW}
    if node.op_type == "Cast":
        results = list(feeds.values())
    elif node.op_type == "ConstantOfShape":
        fill = node.attributes.get_tensor("value")
        results = [np.full(next(iter(feeds.values())), 0 if fill is None else fill.numpy().item())]
    else:
        results = _evaluated(node, feeds)
    typed = zip(results, node.outputs, strict=True)
    return [np.asarray(each).astype(value.dtype.numpy(), order="C") for each, value in typed]


def _evaluated(node: ir.Node, feeds: dict[str, Any]) -> Any:
    assert node.graph is not None
    evaluator: Any = ReferenceEvaluator(ir.to_proto(node), opsets=node.graph.opset_imports)
    return evaluator.run(None, feeds)
