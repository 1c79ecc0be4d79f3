"""Gives each refused node the first lowering that applies, or else its definition in ONNX."""

import contextlib
from collections.abc import Iterator

import onnx_ir as ir

from trtsmith.errors import InputError
from trtsmith.graph.describe import bodies
from trtsmith.graph.edit import Editor
from trtsmith.graph.form import Form, infer
from trtsmith.graph.passes import Change, Context, Edit
from trtsmith.graph.tidy import raise_opset, tidy
from trtsmith.passes.lowerings import OPSET, lowerings_for
from trtsmith.passes.lowerings.costs import LargestShapes
from trtsmith.passes.lowerings.definitions import definitions
from trtsmith.passes.lowerings.padding import without_data_sizes
from trtsmith.passes.lowerings.padding.lengths import Unpaddable
from trtsmith.passes.repairs import repaired


def lower(source: ir.Model, context: Context) -> Edit:
    """Lower those of the context's nodes that can be. The result is tidy and repaired."""
    names, profiles = {*(context.nodes or ())}, context.profiles
    model = source.clone()
    wanted = (each for n in model.graph.all_nodes() if n.name in names for each in lowerings_for(n))
    opset = max((each.opset for each in wanted), default=OPSET)
    model.opset_imports.setdefault("", opset)
    with contextlib.suppress(InputError):  # Then no rule applies, and the nodes stay unsupported.
        raise_opset(raised := model.clone(), opset, "Lowering")
        model = raised
    edit = Edit(model)
    if model.opset_imports[""] >= OPSET:
        with contextlib.suppress(Unpaddable):  # The node in its way may be one of those named.
            edit = without_data_sizes(model, context)
    if not edit.changes:
        edit = Edit(model, _by_rules(model, names, LargestShapes(source, profiles)))
    if not edit.changes:
        return Edit(source)
    return Edit(repaired(tidy(edit.model, profiles), profiles)[0], edit.changes)


def _by_rules(model: ir.Model, names: set[str], largest: LargestShapes) -> tuple[Change, ...]:
    editor, opset, changes = Editor(model), model.opset_imports[""], list[Change]()
    for node in list(_inner_first(model.graph)):
        if node.name in names and node.graph is not None:
            add = Form(node, editor, opset, largest)
            tried = (each.at(add) for each in (*lowerings_for(node), definitions))
            if change := next(filter(None, tried), None):
                changes.append(change)
        elif changes:  # What follows an unknown operator has had no types so far.
            infer(node, opset)
    return tuple(changes)


def _inner_first(graph: ir.Graph) -> Iterator[ir.Node]:
    for node in graph:
        for body in bodies(node):
            yield from _inner_first(body)
        yield node
