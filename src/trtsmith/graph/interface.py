"""Changing which tensors are a graph's inputs and outputs."""

import difflib
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from trtsmith.core.tensors import quoted
from trtsmith.errors import InputError
from trtsmith.graph.edit import Editor
from trtsmith.graph.tidy import drop_unused, infer_types, tidy
from trtsmith.repairs import Repair


def end_at(source: ir.Model, names: Sequence[str]) -> ir.Model:
    """The part that computes these tensors. Inputs that it does not read are dropped."""
    model = source.clone()
    common.InlinePass()(model)
    infer_types(model)
    tensors = {str(value.name): value for node in model.graph for value in node.outputs}
    for name in names:
        if name not in tensors:
            near = difflib.get_close_matches(name, tensors)
            raise InputError(
                f"No node of the main graph gives a tensor {name!r}. "
                + (f"Did you mean {' or '.join(map(repr, near))}?" if near else "Check the name.")
            )
        if tensors[name].dtype is None:
            raise InputError(f"The type of {name!r} cannot be inferred. Cut the graph earlier.")
    model.graph.outputs.clear()
    model.graph.outputs.extend(tensors[name] for name in dict.fromkeys(names))
    drop_unused(model)
    for value in [value for value in model.graph.inputs if not value.uses()]:
        model.graph.inputs.remove(value)
    return tidy(model)


def with_distinct_outputs(source: ir.Model) -> tuple[ir.Model, list[Repair]]:
    """TensorRT binds each name once, so an output that repeats one gets the suffix `_output`."""
    names = [value.name for value in (*source.graph.inputs, *source.graph.outputs)]
    if len(set(names)) == len(names):
        return source, []
    model, renamed = source.clone(), []
    graph, editor = model.graph, Editor(model)
    for index, value in enumerate(graph.outputs):
        if value.is_graph_input() or value in graph.outputs[:index]:
            copy = ir.val(name := editor.name(f"{value.name}_output"), value.dtype, value.shape)
            graph.append(ir.node("Identity", [value], outputs=[copy], name=editor.name(name)))
            graph.outputs[index] = copy
            renamed.append(name)
    words = f"TensorRT binds each name once, so a repeated one became {quoted(renamed)}."
    return model, [Repair("distinct-outputs", words)]


def with_frozen_inputs(source: ir.Model, values: Mapping[str, np.ndarray]) -> ir.Model:
    model = source.clone()
    for value in [value for value in model.graph.inputs if value.name in values]:
        model.graph.inputs.remove(value)
        value.const_value = ir.tensor(values[str(value.name)], name=value.name)
        value.shape = ir.Shape(values[str(value.name)].shape)
        model.graph.register_initializer(value)
    model.ir_version = max(model.ir_version, 4)
    return model
