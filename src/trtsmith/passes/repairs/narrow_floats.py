"""FP16 and BF16 inside a graph become FP32, so that it is judged and narrowed like any other."""

import onnx_ir as ir
from onnx_ir.passes import common

from trtsmith.graph.describe import every_node
from trtsmith.graph.edit import Editor
from trtsmith.graph.passes import Context
from trtsmith.graph.rounding import NARROW
from trtsmith.graph.tidy import infer_types
from trtsmith.passes.repairs import repair
from trtsmith.passes.repairs.retyping import retype, values_of

_KNOWN_DOMAINS = {"", "ai.onnx", "ai.onnx.ml", "com.microsoft"}
_TYPE_SETTINGS = {"dtype", "output_dtype", "precision", "softmax_precision", "stash_type", "to"}


def _narrow_settings(node: ir.Node) -> list[str]:
    return [n for n, a in node.attributes.items() if n in _TYPE_SETTINGS and a.value in NARROW]


def _mentions_narrow(model: ir.Model) -> bool:
    return any(any(values_of(model, dtype)) for dtype in NARROW) or any(
        _narrow_settings(node) or _holds_narrow(node) for node in every_node(model)
    )


def _holds_narrow(node: ir.Node) -> bool:
    held = (a.value for a in node.attributes.values() if a.type == ir.AttributeType.TENSOR)
    return any(tensor is not None and tensor.dtype in NARROW for tensor in held)


@repair(by_source=True, when=_mentions_narrow)
def narrow_floats(model: ir.Model, _: Context) -> str | None:
    """A graph with a plugin is left alone, as that may take only the types that it is given."""
    common.InlinePass()(model)
    graph = model.graph
    if any(n.domain not in _KNOWN_DOMAINS or n.op_type == "BitCast" for n in graph.all_nodes()):
        return None
    common.RemoveInitializersFromInputsPass()(model)
    common.TopologicalSortPass()(model)
    common.NameFixPass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.OutputFixPass()(model)
    model.ir_version = max(model.ir_version, 4)  # Before 4, initializers had to be inputs.
    infer_types(model)
    edges = [(value.name, value.dtype) for value in (*graph.inputs, *graph.outputs)]
    retype([value for dtype in NARROW for value in values_of(model, dtype)], ir.DataType.FLOAT)
    for node in graph.all_nodes():
        for name in _narrow_settings(node):
            node.attributes[name] = ir.AttrInt64(name, int(ir.DataType.FLOAT))
    editor = Editor(model)
    for dtype in NARROW:
        editor.bind_as(graph, {name for name, declared in edges if declared == dtype}, dtype)
    return (
        "The model's 16-bit floats become float32, for the reference too, and are then converted "
        "only where that is safe. Inputs and outputs keep their types."
    )
