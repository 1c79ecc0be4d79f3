"""Sizes that depend on the data, for a TensorRT whose sizes cannot.

Such an axis is padded to a bound that follows from shapes alone. Its true entries come first, and
a count says how many they are. `makers` start this, and the rules of `moving` and `computing` carry
it through each node that follows. A node without a rule is refused.
"""

import collections
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from trtsmith.formats.padding import need_name, size_name
from trtsmith.graph.describe import bodies, constant, values_read
from trtsmith.graph.edit import Editor
from trtsmith.graph.form import Form, infer
from trtsmith.graph.names import MARK
from trtsmith.graph.passes import ANYWHERE, Change, Context, Edit, Pass
from trtsmith.graph.tidy import drop_unused, tidy
from trtsmith.passes.lowerings.padding import computing, moving
from trtsmith.passes.lowerings.padding.lengths import Unpaddable
from trtsmith.passes.lowerings.padding.makers import MAKERS, SIZED_BY_DATA, ranges_of_data
from trtsmith.passes.lowerings.padding.masks import as_where
from trtsmith.passes.lowerings.padding.walk import MOST_TERMS, Walk

_RULES: dict[str, Any] = {**moving.RULES, **computing.RULES}
# By operator, the inputs that decide a size.
_SIZE_INPUTS = {
    "ConstantOfShape": (0,), "Expand": (1,), "OneHot": (1,), "Pad": (1,), "Range": (0, 1, 2),
    "Reshape": (1,), "Resize": (2, 3), "Slice": (1, 2), "Split": (1,), "Tile": (1,), "TopK": (1,),
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class _Padding(Pass):
    """Removes the named nodes whose size depends on the data, or raises `Unpaddable`."""

    phase = "lowering"

    def __call__(self, source: ir.Model, context: Context = ANYWHERE) -> Edit:
        if not _makers(source, names := context.nodes or ()):
            return Edit(source)
        if not (before := _makers(model := _with_settings_folded(source), names)):
            return Edit(source)
        notes = _remove(model, before, context.bounds).items()
        return Edit(model, tuple(Change(self.name, (w,), str(n.name), n.op_type) for n, w in notes))


without_data_sizes = _Padding(name="padding")


def _remove(
    model: ir.Model, before: Sequence[ir.Node], bounds: Mapping[str, int]
) -> dict[ir.Node, str]:
    """Return a sentence on what became of each node."""
    form = Form(before[0], Editor(model), model.opset_imports[""])
    for node in list(model.graph.all_nodes()):
        if result := as_where(node, form.at(node)):
            form.at(node).replace(result)
    drop_unused(model)
    notes = dict.fromkeys(before, "It only selects elements to change, so it became a Where.")
    if makers := [node for node in before if node.graph]:
        notes |= dict.fromkeys(makers, "Its result is padded to the most that it can hold.")
        needs = _pad(form, model.graph, set(makers), bounds)
        for node in (each for each in makers if each.name in needs):
            notes[node] = (
                f"Its result is padded to {needs[str(node.name)]} entries, and a call that needs "
                "more is an error. --bound sets that number."
            )
    return notes


def _with_settings_folded(source: ir.Model) -> ir.Model:
    """Fold short runs of integers too, from which exporters compute the margins of a Pad."""
    model = source.clone()
    editor = Editor(model)
    for node in [each for each in model.graph.all_nodes() if each.op_type == "ConstantOfShape"]:
        shape, fill = constant(node.inputs[0]), node.attributes.get_tensor("value")
        if shape is not None and fill and fill.dtype.is_integer() and shape.prod() <= MOST_TERMS:
            array = np.full(shape, fill.numpy().item(), fill.dtype.numpy())
            editor.replace(node, editor.before(node, "Identity", array))
    return tidy(model)


def _makers(model: ir.Model, names: Collection[str]) -> list[ir.Node]:
    """Find the named nodes whose size depends on the data. With one, every such Range is taken."""
    named = [node for node in model.graph.all_nodes() if node.name in names and not node.domain]
    found = [node for node in named if node.op_type in SIZED_BY_DATA]
    ranges = ranges_of_data(model) if found or any(n.op_type == "Range" for n in named) else []
    return [*found, *ranges] if found or not set(ranges).isdisjoint(named) else []


def _pad(
    form: Form, graph: ir.Graph, makers: set[ir.Node], bounds: Mapping[str, int]
) -> dict[str, int]:
    """Pad the graph in place. Return the bounds that a call could pass."""
    walk, pending = Walk(form, bounds), collections.deque(graph)
    while pending:
        node = pending.popleft()
        walk.add.form = replace(form, node=node)
        inner = (each for body in bodies(node) for each in body.all_nodes())
        try:
            if node.op_type == "If" and (_touched(node, walk) or not makers.isdisjoint(inner)):
                pending.extendleft(reversed(_hoisted(node, walk)))
            elif bodies(node) and not makers.isdisjoint(inner):
                raise Unpaddable("a size within it depends on the data")
            else:
                _visit(node, walk, node in makers)
        except Unpaddable as error:
            error.node = node
            raise
    _finish(graph, walk)
    return {name: bound for name, (bound, _) in walk.needs.items()}


def _touched(node: ir.Node, walk: Walk) -> bool:
    return any(value in walk.padded or value in walk.sizes for value in values_read(node))


def _visit(node: ir.Node, walk: Walk, makes: bool) -> None:
    form, op = walk.add.form, node.op_type
    infer(node, form.opset)
    if (marked := walk.marked_count(node)) is not None:
        return walk.remember(node.outputs[0], [marked])
    if not (makes or node in walk.choices or _touched(node, walk)):
        return None
    if node in walk.choices:
        return _replace(node, walk, moving.choose(node, walk))
    if not makes and (terms := walk.followed(node)) is not None:
        result = walk.stand_in(node.outputs[0], terms)
        return walk.remember(_take_over(node.outputs[0], result, walk), terms)
    given = dict(enumerate(node.inputs))
    sized = any(given.get(index) in walk.sizes for index in _SIZE_INPUTS.get(op, ()))
    if not (makes or sized or any(value in walk.padded for value in values_read(node))):
        return None
    rule = None if node.domain else MAKERS.get(op) or _RULES.get(op)
    if rule is None:
        raise Unpaddable("there is no rule for that operator")
    if not isinstance(found := rule(node, walk), dict):
        return _replace(node, walk, found)
    for value in node.outputs:
        walk.pad(value, found)
    return None


def _replace(node: ir.Node, walk: Walk, results: ir.Value | Sequence[ir.Value]) -> None:
    listed = [results] if isinstance(results, ir.Value) else results
    for old, result in zip(node.outputs, listed, strict=False):
        walk.pad(_take_over(old, result, walk), walk.lengths(result))


def _take_over(old: ir.Value, result: ir.Value, walk: Walk) -> ir.Value:
    """Give a result the readers, the name and the stated shape of a value."""
    if result.const_value is not None and not old.is_graph_output():  # Rules may need its numbers.
        old.replace_all_uses_with(result)
        return result
    new = walk.add.form("Identity", result)
    new.type, new.shape = old.type or new.type, new.shape if old.shape is None else old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    old.name, new.name = new.name, old.name
    return new


def _hoisted(branching: ir.Node, walk: Walk) -> list[ir.Node]:
    """Move both branches of an If out of it, with a node for each result that chooses one."""
    graph, moved, sides, editor = branching.graph, list[ir.Node](), [], walk.add.form.editor
    assert graph is not None
    for name in ("then_branch", "else_branch"):
        body = branching.attributes[name].as_graph()
        sides.append(list(body.outputs))
        body.outputs.clear()
        for key in list(body.initializers):
            graph.register_initializer(body.initializers.pop(key))
        moved += (nodes := list(body))
        body.remove(nodes)
    for old, *results in zip(branching.outputs, *sides, strict=True):
        name = editor.name(f"{branching.name}{MARK}If")
        moved.append(choice := ir.node("Where", [branching.inputs[0], *results], name=name))
        new = choice.outputs[0]
        new.type, new.shape, new.name, old.name = old.type, old.shape, old.name, editor.name(name)
        new.shape = new.shape or (results[0].shape and ir.Shape([None] * len(results[0].shape)))
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        walk.choices.add(choice)
    graph.insert_before(branching, moved)
    graph.remove(branching, safe=True)
    return moved


def _finish(graph: ir.Graph, walk: Walk) -> None:
    """Clear the outputs' padding, and add the outputs that hold the sizes."""
    add, counts = walk.add, {need_name(name, n): v for name, (n, v) in walk.needs.items()}
    graph.append(
        end := ir.node("Identity", [graph.outputs[0]], name=add.form.editor.name("padding"))
    )
    add.form = replace(add.form, node=end)
    for index, value in enumerate(graph.outputs):
        lengths = walk.lengths(value)
        counts |= {size_name(str(value.name), a): add.count(n) for a, n in lengths.items()}
        if lengths:
            graph.outputs[index] = result = add.form("Identity", walk.cleared(value))
            value.name, result.name = result.name, value.name
    for value in walk.padded:  # They no longer equal the source's tensors of those names.
        if value.producer():
            value.name = add.form.editor.name(f"{value.name}{MARK}padded")
    for name, count in counts.items():
        graph.outputs.append(output := add.form("Identity", count))
        output.name, output.type, output.shape = (
            name,
            ir.TensorType(ir.DataType.INT64),
            ir.Shape([1]),
        )
    graph.remove(end, safe=True)
