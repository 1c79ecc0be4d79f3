"""Ends a graph at tensors that the user names."""

import difflib
from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from trtsmith.errors import InputError
from trtsmith.graph.tidy import infer_types, tidy, with_outputs


def end_at(source: ir.Model, names: Sequence[str]) -> ir.Model:
    """Keep the part that computes these tensors. Inputs that it does not read are dropped."""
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
    with_outputs(model, [tensors[name] for name in dict.fromkeys(names)])
    for value in [value for value in model.graph.inputs if not value.uses()]:
        model.graph.inputs.remove(value)
    return tidy(model)
