"""Lowers the nodes that this TensorRT cannot take, until none is left that can be."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import onnx_ir as ir

from trtsmith.compile.advice import make_constant
from trtsmith.compile.blockers import Blocker, find_blockers
from trtsmith.compile.builder import Builder
from trtsmith.core.shapes import Profile
from trtsmith.core.tensors import some_names
from trtsmith.errors import InputError
from trtsmith.formats.records import Repair
from trtsmith.graph.describe import bodies
from trtsmith.graph.passes import Change, Context
from trtsmith.graph.terms import is_typed
from trtsmith.graph.tidy import raise_opset
from trtsmith.passes.lowerings import OPSET, lowerings_for
from trtsmith.passes.lowerings.applying import lower
from trtsmith.passes.lowerings.costs import cost_notes, owner_of
from trtsmith.passes.lowerings.padding import without_data_sizes
from trtsmith.passes.lowerings.padding.lengths import Unpaddable
from trtsmith.passes.lowerings.padding.makers import MAKERS

log = logging.getLogger(__name__)

NAME = "lowering"
ROUNDS = 12  # A form may hold further nodes that TensorRT lacks, or bring some to light.


@dataclass(frozen=True)
class Lowered:
    graph: ir.Model
    rounds: tuple[tuple[str, ...], ...]  # The nodes that each round was given.
    repairs: tuple[Repair, ...]
    blockers: tuple[Blocker, ...]  # What is left.


def lower_blockers(
    builder: Builder,
    source: ir.Model,
    profiles: Sequence[Profile],
    bounds: Mapping[str, int] | None = None,
    known: Sequence[Sequence[str]] = (),
) -> Lowered:
    """Lower what can be. A node whose form TensorRT refuses too is left as the user knows it."""
    own, spared = {node.name for node in source.graph.all_nodes()}, set[str]()
    first = find_blockers(builder, source)
    while True:
        model, blockers, rounds, done = source, first, list[tuple[str, ...]](), list[Change]()
        while (blockers or known[len(rounds) :]) and len(rounds) < ROUNDS:
            named = chain(*known[len(rounds) :][:1], _named(builder, model, blockers))
            names = tuple(dict.fromkeys(name for name in named if name not in spared))
            edit = lower(model, Context(names, profiles, bounds or {}))
            model, lowered = edit.model, edit.changes
            if not lowered:
                break
            log.info("Wrote %s in other operators", some_names(each.operator for each in lowered))
            rounds.append(names)
            done += lowered
            blockers = find_blockers(builder, model)
        in_vain = {owner_of(each.node, own) for each in blockers if each.node not in own}
        if not (in_vain := in_vain & {each.node for each in done}):
            break
        log.debug("TensorRT refuses these lowerings too: %s", blockers)
        spared |= in_vain
    blockers = _with_settings_asked_for(blockers, model)
    costs = cost_notes(source, model, profiles) if done else {}
    repairs = _in_words(done, own, costs, builder.toolchain.title)
    return Lowered(model, tuple(rounds), repairs, (*blockers, *_against_padding(model, blockers)))


def _with_settings_asked_for(blockers: Sequence[Blocker], model: ir.Model) -> list[Blocker]:
    """Advise freezing an input where only that keeps a rule from applying."""
    advice = {
        node.name: make_constant(node, model)
        for node in (model.graph.all_nodes() if blockers else ())
        if any(each.lacks_settings(node) for each in lowerings_for(node))
    }
    return [replace(each, advice=advice.get(each.node, each.advice)) for each in blockers]


def _against_padding(model: ir.Model, blockers: Sequence[Blocker]) -> Iterator[Blocker]:
    """Yield the node that keeps a size which depends on the data from being padded."""
    if not any(each.operator in MAKERS for each in blockers):
        return
    try:
        raise_opset(raised := model.clone(), OPSET, "Padding")
        without_data_sizes(raised, Context({each.node for each in blockers}))
    except InputError as error:
        log.debug("Nothing can be padded: %s", error)
    except Unpaddable as error:
        if error.node:
            why = f"It keeps a size that depends on the data from being padded, as {error}."
            yield Blocker(
                str(error.node.name), error.node.op_type, why, "Run it outside the engine."
            )


def _named(builder: Builder, model: ir.Model, blockers: Sequence[Blocker]) -> list[str]:
    """Name the nodes. If the parser did not, it is given each kind that has a rule by itself."""
    names, refused = [each.node for each in blockers if each.node], dict[tuple, bool]()
    for node in model.graph.all_nodes() if len(names) < len(blockers) else ():
        if lowerings_for(node) and is_typed(node) and not bodies(node):
            taken = ((v.dtype, len(v.shape or ()), v.is_initializer()) for v in node.inputs if v)
            if (kind := (node.op_type, str(node.attributes), *taken)) not in refused:
                refused[kind] = bool(builder.parse(_alone(node, model)))
            if refused[kind] and node.name not in names:
                names.append(str(node.name))
    return names


def _alone(node: ir.Node, model: ir.Model) -> ir.Model:
    copies = {
        value: ir.val(value.name, type=value.type, shape=value.shape, const_value=value.const_value)
        for value in node.inputs
        if value is not None
    }
    outputs = [ir.val(value.name, type=value.type) for value in node.outputs]
    inputs = [value and copies[value] for value in node.inputs]
    graph = ir.Graph(
        [copy for copy in copies.values() if copy.const_value is None],
        [value for value in outputs if value.name],
        nodes=[ir.node(node.op_type, inputs, node.attributes, domain=node.domain, outputs=outputs)],
        initializers=[copy for copy in copies.values() if copy.const_value is not None],
        opset_imports=dict(model.opset_imports),
        name="alone",
    )
    return ir.Model(graph, ir_version=model.ir_version)


def _in_words(
    done: Sequence[Change], own: Collection[str | None], costs: dict[str, str], title: str
) -> tuple[Repair, ...]:
    """Give one repair for each operator. The steps within a form show only if they have notes."""
    alike: dict[str, list[Change]] = {}
    for each in done:
        if each.node in own or each.notes:
            alike.setdefault(each.operator, []).append(each)
    repairs = []
    for operator, nodes in alike.items():
        notes = dict.fromkeys(note for each in nodes for note in each.notes)
        names = {each.node for each in nodes}
        costly = [words for name, words in costs.items() if name in names]
        if len(costly) > 1:
            costly[1:] = [f"It is the largest of {len(costly)} such lowerings."]
        words = (
            f"{title} cannot take {operator} in {some_names(each.node for each in nodes)}, "
            "so it is written in other operators."
        )
        repairs.append(Repair(NAME, " ".join([words, *notes, *costly])))
    return tuple(repairs)
