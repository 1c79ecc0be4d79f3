"""Edits that keep a graph's function, and steer TensorRT round a miscompilation."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from trtsmith.errors import InputError
from trtsmith.formats.records import Workaround
from trtsmith.graph.describe import bodies
from trtsmith.graph.passes import Context, NodePass, NodeRule, name_of, passes_in
from trtsmith.graph.tidy import infer_types


@dataclass(frozen=True, kw_only=True)
class WorkaroundPass(NodePass):
    """The cheapest has the lowest `order`."""

    phase = "workaround"
    words: str  # What was done, formatted with the nodes.
    costly: bool = False  # It is tried only where no other helps.
    for_faults: bool = True  # If not, it is for rounding, and that search leaves it out.


def workaround(words: str, **traits: Any) -> Callable[[NodeRule], WorkaroundPass]:
    return lambda rule: WorkaroundPass(name=name_of(rule), rule=rule, words=words, **traits)


@functools.cache
def workaround_passes() -> dict[str, WorkaroundPass]:
    return passes_in(__name__, WorkaroundPass)


def apply_workarounds(
    model: ir.Model, workarounds: Iterable[Workaround]
) -> tuple[ir.Model, tuple[Workaround, ...]]:
    """Return the edited graph, and the workarounds with just the nodes that they changed."""
    applied = []
    for each in workarounds:
        if each.way not in workaround_passes():
            raise InputError(
                f"The engine was built with the workaround {each.way!r}, which this "
                "trtsmith does not know. Upgrade trtsmith."
            )
        if (edit := workaround_passes()[each.way](model, Context({*each.nodes}))).changes:
            applied.append(replace(each, nodes=edit.nodes))
            infer_types(model := edit.model)
    return model, tuple(applied)


def with_like_nodes(made: Workaround, model: ir.Model) -> Workaround:
    """Extend a workaround to the nodes that do the same work between the same neighbours."""
    kinds = {_kind(node) for node in model.graph if node.name in made.nodes}
    like = (str(node.name) for node in model.graph if _kind(node) in kinds)
    return replace(made, nodes=tuple(like))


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


def in_words(made: Workaround, title: str) -> str:
    first, *others = made.nodes
    nodes = f"{first!r} and {len(others)} more" if others else repr(first)
    done = workaround_passes()[made.way].words.format(nodes)
    if not made.fault_at:
        return f"The engine rounded worse than its graph, so {done}."
    return f"{title} computes node {made.fault_at!r} wrongly. To avoid that, {done}."
