"""Facts about a graph."""

import re
from typing import Any, Literal

import msgspec
import numpy as np
import onnx_ir as ir

from trtsmith.core.state import with_state
from trtsmith.core.tensors import Carry, Default, TensorSpec, with_defaults
from trtsmith.errors import InputError
from trtsmith.graph.io import weights

OPTIONAL_INPUTS = "trtsmith.optional_inputs"  # A key of the metadata, for `StoredDefaults`.
STATE = "trtsmith.state"  # Likewise, for `StoredState`.
# Operators that only move or pick values, and so never round them.
MOVERS = frozenset({
    "Concat", "DepthToSpace", "Dropout", "Expand", "Flatten", "Gather", "GatherElements",
    "GatherND", "Identity", "Pad", "Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile",
    "Transpose", "Trilu", "Unsqueeze", "Where",
})  # fmt: skip
QUANTISING = frozenset({
    "ConvInteger", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv",
    "QLinearMatMul", "QuantizeLinear",
})  # fmt: skip


class StoredDefaults(msgspec.Struct):
    format_version: Literal[1]
    inputs: dict[str, Default]


class StoredState(msgspec.Struct):
    format_version: Literal[1]
    inputs: dict[str, Carry]


def input_specs(model: ir.Model) -> tuple[TensorSpec, ...]:
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    for value in inputs:
        if value.shape is None:
            raise InputError(
                f"Input {value.name!r} does not state its number of axes. "
                "Export the model with input shapes."
            )
    specs = with_defaults(map(_spec, inputs), _stored(model, OPTIONAL_INPUTS, StoredDefaults))
    return with_state(specs, map(loose_spec, model.graph.outputs), stored_state(model))


def stored_state(model: ir.Model) -> dict[str, Carry]:
    return _stored(model, STATE, StoredState)


def _stored(model: ir.Model, key: str, kind: Any) -> dict[str, Any]:
    try:
        stored = model.metadata_props.get(key)
        return msgspec.json.decode(stored, type=kind).inputs if stored else {}
    except msgspec.DecodeError as error:
        raise InputError(
            f"The model's metadata {key!r} cannot be read: {error}. "
            "Upgrade trtsmith, or export the model again."
        ) from error


def output_specs(model: ir.Model) -> tuple[TensorSpec, ...]:
    return tuple(map(_spec, model.graph.outputs))


def loose_spec(value: ir.Value) -> TensorSpec:
    """Describe any input or output, even a sequence or text."""
    return _spec(value) if _is_numeric(value) else TensorSpec(str(value.name), str(value.type), ())


def is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def _is_numeric(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.STRING


def _spec(value: ir.Value) -> TensorSpec:
    if value.dtype is None or not _is_numeric(value):
        raise InputError(
            f"{value.name!r} is not a tensor of numbers, and TensorRT binds nothing else. "
            "Export the model with tensor inputs and outputs."
        )
    shape = tuple(map(_axis, value.shape or ()))
    return TensorSpec(str(value.name), value.dtype.numpy().name, shape)


def _axis(size: int | ir.SymbolicDim) -> int | str | None:
    # Exporters write -1, `?` or `None` for "unknown"; such axes are not tied to each other.
    if isinstance(size, int):
        return size if size >= 0 else None
    return None if re.fullmatch(r"None|[-?*\d]*", str(size.value)) else str(size.value)


def constant(value: ir.Value | None) -> np.ndarray | None:
    """Return the value's array, if it is an initializer."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def fill_of(node: ir.Node) -> np.ndarray:
    """Return the one value of a ConstantOfShape."""
    fill = node.attributes.get_tensor("value")
    return np.zeros(1, np.float32) if fill is None else fill.numpy()


def is_collection(value: ir.Value | None) -> bool:
    """Tell whether it is a sequence or an optional value."""
    return value is not None and isinstance(value.type, ir.SequenceType | ir.OptionalType)


def every_node(model: ir.Model) -> list[ir.Node]:
    """List those of the graph, its subgraphs and the model's functions."""
    return [*model.graph.all_nodes(), *(node for f in model.functions.values() for node in f)]


def types_used(model: ir.Model) -> set[int | None]:
    """Return the types that the graph takes, stores, or casts to."""
    casts = {node.attributes["to"].value for node in every_node(model) if node.op_type == "Cast"}
    return casts | {t.dtype for t in weights(model)} | {value.dtype for value in model.graph.inputs}


def precision_of(model: ir.Model) -> str:
    """Name the narrowest precision that the graph uses."""
    operators = {node.op_type for node in model.graph.all_nodes()}
    types = types_used(model)
    if "QuantizeLinear" in operators:
        return "fp8" if ir.DataType.FLOAT8E4M3FN in types else "int8"
    if "DequantizeLinear" in operators:
        return "int8-weights"
    if ir.DataType.BFLOAT16 in types:
        return "bf16"
    return "fp16" if ir.DataType.FLOAT16 in types else "fp32"


def bodies(node: ir.Node) -> list[ir.Graph]:
    return [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def values_read(node: ir.Node) -> list[ir.Value]:
    """List its inputs, and what its subgraphs take from outside."""
    read = [value for value in node.inputs if value is not None]
    for body in bodies(node):
        inner = (value for each in body for value in values_read(each))
        read += [value for value in (*inner, *body.outputs) if value.graph is not body]
    return list(dict.fromkeys(read))


def ancestry(value: ir.Value) -> set[ir.Value]:
    """Collect the value, and all that it is computed from."""
    found, pending = {value}, [value]
    while pending:
        if node := pending.pop().producer():
            fresh = set(values_read(node)) - found
            found |= fresh
            pending += fresh
    return found


def sizes_of(value: ir.Value | None) -> list[Any]:
    """List its sizes, which may be symbols. Where even the rank is unknown, there are none."""
    return list(value.shape or ()) if value else []


def data_behind(value: ir.Value) -> set[ir.Value]:
    """Collect the inputs whose values, and not merely whose shapes, it is computed from."""
    found, pending = {value}, [value]
    while pending:
        if (node := pending.pop().producer()) and node.op_type not in ("Shape", "Size"):
            pending += (fresh := set(values_read(node)) - found)
            found |= fresh
    return {each for each in found if each.is_graph_input()}


def values_of_data(model: ir.Model) -> set[ir.Value]:
    """Collect all that depends on the inputs' values, and not merely on their shapes."""
    found = set(model.graph.inputs)
    for node in model.graph:
        if node.op_type not in ("Shape", "Size") and not found.isdisjoint(values_read(node)):
            found.update(node.outputs)
    return found


def random_outputs(model: ir.Model) -> dict[str, ir.Node]:
    """Find the outputs that depend on random numbers, each with a node that draws them."""
    drawn = random_values(model)
    return {str(value.name): drawn[value] for value in model.graph.outputs if value in drawn}


def random_values(model: ir.Model) -> dict[ir.Value, ir.Node]:
    drawn: dict[ir.Value, ir.Node] = {}
    for node in model.graph:
        nested = (inner for body in bodies(node) for inner in body.all_nodes())
        causes = [each for each in (node, *nested) if _draws(each)]
        if causes := causes or [drawn[value] for value in values_read(node) if value in drawn]:
            drawn.update(dict.fromkeys(node.outputs, causes[0]))
    return drawn


def _draws(node: ir.Node) -> bool:
    if node.op_type == "Dropout" and len(node.inputs) > 2 and node.inputs[2] is not None:
        return all((array := constant(value)) is None or array.any() for value in node.inputs[1:])
    return node.op_type.startswith(("Random", "Bernoulli", "Multinomial"))
