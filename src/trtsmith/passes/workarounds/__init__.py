"""The ways round a fault of TensorRT. Manifests hold their names, so none may change its edit."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from trtsmith.errors import InputError
from trtsmith.formats.records import Workaround
from trtsmith.graph.describe import bodies
from trtsmith.graph.edit import Editor
from trtsmith.graph.tidy import drop_unused, infer_types
from trtsmith.passes.workarounds import convolutions, fences, forms


class Way(NamedTuple):
    edit: Callable[[ir.Node, Editor], bool]
    words: str  # What was done, formatted with the nodes.


# The cheapest comes first.
WAYS = {
    "negate-inputs": Way(
        partial(fences.on_inputs, fences.negated_twice), "the fusion is broken ahead of {}"
    ),
    "spell-out": Way(forms.spell_out, "simpler operators stand in for {}"),
    "widen": Way(forms.widen, "32 bits are used for {}"),
    "unfold": Way(convolutions.unfolded, "the windows of {} are unfolded into channels"),
    "copy-inputs": Way(partial(fences.on_inputs, fences.scattered), "a copy is made ahead of {}"),
    "copy-outputs": Way(partial(fences.on_outputs, fences.scattered), "a copy is made after {}"),
}


def apply_workarounds(
    source: ir.Model, workarounds: Iterable[Workaround]
) -> tuple[ir.Model, tuple[Workaround, ...]]:
    """Return the edited graph, and the workarounds with just the nodes that they changed."""
    model, applied = source, []
    for workaround in workarounds:
        if workaround.way not in WAYS:
            raise InputError(
                f"The engine was built with the workaround {workaround.way!r}, which this "
                "trtsmith does not know. Upgrade trtsmith."
            )
        model = model.clone()
        editor, edit = Editor(model), WAYS[workaround.way].edit
        chosen = [node for node in model.graph if node.name in workaround.nodes and not node.domain]
        if changed := tuple(str(node.name) for node in chosen if edit(node, editor)):
            applied.append(replace(workaround, nodes=changed))
            drop_unused(model)
            infer_types(model)
    return model, tuple(applied)


def with_like_nodes(workaround: Workaround, model: ir.Model) -> Workaround:
    """Extend a workaround to the nodes that do the same work between the same neighbours."""
    kinds = {_kind(node) for node in model.graph if node.name in workaround.nodes}
    like = (str(node.name) for node in model.graph if _kind(node) in kinds)
    return replace(workaround, nodes=tuple(like))


def _kind(node: ir.Node) -> tuple:
    feeders = (value.producer() for value in node.inputs if value is not None)
    settings = (each for each in node.attributes.values() if each.name != "group")
    return (
        node.op_type,
        "" if bodies(node) else str(sorted(map(str, settings))),
        node.attributes.get_int("group", 1) > 1,  # Their number grows with a stage's width.
        tuple(feeder.op_type for feeder in feeders if feeder and feeder.op_type != "Cast"),
        frozenset(reader.op_type for reader in node.successors()) - {"Cast", "Shape"},
    )


def in_words(workaround: Workaround, title: str) -> str:
    first, *others = workaround.nodes
    nodes = f"{first!r} and {len(others)} more" if others else repr(first)
    done = WAYS[workaround.way].words.format(nodes)
    return f"{title} computes node {workaround.fault_at!r} wrongly. To avoid that, {done}."
