"""Run nodes in a 16-bit type. Unless asked, the graph's inputs and outputs keep theirs.

Each operator's schema says which of its tensors may change type. A tensor is cast at most once to
each type, weights are converted outright, and values that are only moved between wide nodes stay
wide.
"""

import functools
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from trtsmith.graph.describe import MOVERS, fill_of, stored_state
from trtsmith.graph.edit import Editor
from trtsmith.graph.tidy import drop_unused

FLOAT = ir.DataType.FLOAT
_ANY_TYPE = {"Shape", "Size", "Cast"}  # These read a tensor in whichever type it has.
# Bodies of control flow are narrowed inside; their interfaces stay. Random values would change.
_NEVER = {"If", "Loop", "Scan", "CastLike", "RandomNormalLike", "RandomUniformLike", "Bernoulli"}
_MAKERS = {"Cast", "ConstantOfShape"}  # An attribute sets the type that they give.


Converted = dict[int, tuple[ir.TensorProtocol, np.ndarray]]  # By id, a weight and its narrow form.


class Slots(NamedTuple):
    """The positions of a node's inputs and outputs that change type together."""

    inputs: frozenset[int]
    outputs: frozenset[int]


def narrowable(model: ir.Model, dtype: ir.DataType) -> dict[ir.Node, Slots]:
    """The FP32 nodes that ONNX allows in `dtype`, in the order of the graph."""
    opset = model.opset_imports.get("", 1)
    found = ((node, _slots(node, opset, dtype)) for node in model.graph.all_nodes())
    return {node: slots for node, slots in found if slots}


def _slots(node: ir.Node, opset: int, dtype: ir.DataType) -> Slots | None:
    tensors = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]
    if node.domain or node.op_type in _NEVER or node.op_type in ("Shape", "Size"):
        return None
    if not all(isinstance(value.type, ir.TensorType) for value in tensors):
        return None
    if node.op_type in _MAKERS:
        return Slots(frozenset(), frozenset({0})) if node.outputs[0].dtype == FLOAT else None
    takes, gives, variables = _schema(node.op_type, opset, dtype)

    def positions(values: Collection[ir.Value | None], types: list[str]) -> dict[int, str]:
        return {
            index: types[min(index, len(types) - 1)]
            for index, value in enumerate(values)
            if types and value is not None and value.dtype == FLOAT
        }

    inputs = {i: kind for i, kind in positions(node.inputs, takes).items() if kind in variables}
    if node.op_type in ("Resize", "Dropout"):  # Their other inputs are settings, not data.
        inputs = {index: kind for index, kind in inputs.items() if index == 0}
    outputs = positions(node.outputs, gives)
    if node.op_type == "DequantizeLinear" and inputs:  # It gives the type of its scale.
        return Slots(frozenset(inputs), frozenset(outputs))
    tied = frozenset(index for index, kind in outputs.items() if kind in inputs.values())
    return Slots(frozenset(inputs), tied) if inputs and (0 in tied or not outputs) else None


@functools.cache
def _schema(op: str, opset: int, dtype: ir.DataType) -> tuple[list[str], list[str], set[str]]:
    """The type variables of the inputs and of the outputs, and those that admit `dtype`."""
    try:
        schema = onnx.defs.get_schema(op, opset)
    except onnx.defs.SchemaError:
        return [], [], set()
    wanted = f"tensor({dtype.name.lower()})"
    variables = {c.type_param_str for c in schema.type_constraints if wanted in c.allowed_type_strs}
    return [p.type_str for p in schema.inputs], [p.type_str for p in schema.outputs], variables


def narrow(
    source: ir.Model,
    dtype: ir.DataType,
    wide: Collection[str] = (),
    edges: bool = False,
    converted: Converted | None = None,
) -> ir.Model:
    """A copy of the model in `dtype`, but for the nodes named in `wide`.

    With `edges`, its FP32 inputs and outputs take that type too, but for the model's own state.
    Calls for one model and type may share `converted`, and then convert each weight once.
    """
    model, known = source.clone(), {} if converted is None else converted
    chosen = {n: slots for n, slots in narrowable(model, dtype).items() if n.name not in wide}
    _leave_idle_movers(chosen, dtype)
    editor = Editor(model)
    state = {
        n for i, c in stored_state(model).items() if c.start is not None for n in (i, c.output)
    }
    narrowed, narrow_outputs = (
        {value for value in side if edges and value.dtype == FLOAT and value.name not in state}
        for side in (model.graph.inputs, model.graph.outputs)
    )
    for value in narrowed:
        value.type = ir.TensorType(dtype)
    versions: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}

    def other_version(value: ir.Value, user: ir.Node) -> ir.Value:
        if (value, user.graph) not in versions:
            if value in narrowed:
                version = editor.cast_before(user, value, FLOAT)
            elif (weight := value.const_value) is not None:
                if id(weight) not in known:
                    with np.errstate(over="ignore"):
                        known[id(weight)] = weight, weight.numpy().astype(dtype.numpy())
                version = editor.constant(
                    user, known[id(weight)][1], f"{value.name}/{dtype.name.lower()}"
                )
            else:
                version = editor.cast_before(user, value, dtype)
            versions[value, user.graph] = version
        return versions[value, user.graph]

    for node in list(model.graph.all_nodes()):
        slots = chosen.get(node, Slots(frozenset(), frozenset()))
        for index, read in enumerate(node.inputs if node.op_type not in _ANY_TYPE else ()):
            if read is not None and (index in slots.inputs) != (read in narrowed):
                node.replace_input_with(index, other_version(read, node))
        for index in slots.outputs:
            node.outputs[index].type = ir.TensorType(dtype)
            narrowed.add(node.outputs[index])
        if node in chosen:
            _retype_attributes(node, dtype)
    for graph in model.graphs():
        for index, value in enumerate(graph.outputs):
            if (value in narrowed) != (value in narrow_outputs):
                wanted = FLOAT if value in narrowed else dtype
                result = versions.get((value, graph)) or editor.cast_last(graph, value, wanted)
                result.name, value.name = value.name, result.name
                graph.outputs[index] = result
    _bypass_idle_casts(model, dtype)
    drop_unused(model)
    return model


def _casts_to(node: ir.Node, dtype: ir.DataType) -> bool:
    return node.op_type == "Cast" and node.attributes.get_int("to") == dtype


def _bypass_idle_casts(model: ir.Model, dtype: ir.DataType) -> None:
    """Skip the casts that change nothing, as those at the edges of a 16-bit source now are."""
    for node in model.graph.all_nodes():
        if not _casts_to(node, dtype) or (read := node.inputs[0]) is None or read.dtype != dtype:
            continue
        result = node.outputs[0]
        if not result.is_graph_output():
            result.replace_all_uses_with(read)
        elif read.producer() and read.graph is node.graph and not read.is_graph_output():
            result.replace_all_uses_with(read, replace_graph_outputs=True)
            read.name, result.name, read.shape = result.name, read.name, result.shape


def _retype_attributes(node: ir.Node, dtype: ir.DataType) -> None:
    if node.op_type == "Cast":
        node.attributes["to"] = ir.AttrInt64("to", int(dtype))
    elif node.op_type == "ConstantOfShape":
        fill = fill_of(node).astype(dtype.numpy())
        node.attributes["value"] = ir.AttrTensor("value", ir.tensor(fill))
    elif node.op_type == "DequantizeLinear":
        node.attributes.pop("output_dtype", None)


def _leave_idle_movers(chosen: dict[ir.Node, Slots], dtype: ir.DataType) -> None:
    """Drop the nodes that compute nothing and lead only to wide nodes from wide ones."""
    movers = [node for node in chosen if node.op_type in MOVERS | _MAKERS]
    fed_narrow: set[ir.Node] = set(chosen).difference(movers)
    for node in movers:
        values = (node.inputs[index] for index in chosen[node].inputs)
        if any(value is not None and value.producer() in fed_narrow for value in values):
            fed_narrow.add(node)
    for node in reversed(movers):
        uses = (use for value in node.outputs for use in value.uses())
        if node not in fed_narrow and not any(
            (user in chosen and index in chosen[user].inputs) or _casts_to(user, dtype)
            for user, index in uses
        ):
            del chosen[node]
