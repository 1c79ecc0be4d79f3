"""Lowers the nodes that this TensorRT cannot take, until none is left that can be."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from trtsmith.artifact.records import Repair
from trtsmith.compile.blockers import Blocker, find_blockers
from trtsmith.compile.builder import Builder
from trtsmith.core.shapes import Profile
from trtsmith.core.tensors import some_names
from trtsmith.lowerings import Lowered, lower
from trtsmith.lowerings.costs import cost_notes

log = logging.getLogger(__name__)

NAME = "lowering"
_ROUNDS = 12  # A form may hold further nodes that TensorRT lacks, or bring some to light.


@dataclass(frozen=True)
class Lowering:
    graph: ir.Model
    rounds: tuple[tuple[str, ...], ...]  # The nodes that each round was given.
    repairs: tuple[Repair, ...]
    blockers: tuple[Blocker, ...]  # What is left.


def lower_blockers(builder: Builder, source: ir.Model, profiles: Sequence[Profile]) -> Lowering:
    model, rounds, done = source, list[tuple[str, ...]](), list[Lowered]()
    while (blockers := find_blockers(builder, model)) and len(rounds) < _ROUNDS:
        names = tuple(blocker.node for blocker in blockers)
        model, lowered = lower(model, set(names), profiles)
        if not lowered:
            break
        log.info("Wrote %s in other operators", some_names(each.operator for each in lowered))
        rounds.append(names)
        done += lowered
    costs = cost_notes(source, model, profiles) if done else {}
    repairs = _in_words(done, source, costs, builder.toolchain.title)
    return Lowering(model, tuple(rounds), repairs, tuple(blockers))


def _in_words(
    done: Sequence[Lowered], source: ir.Model, costs: dict[str, str], title: str
) -> tuple[Repair, ...]:
    """Give one repair for each operator. The steps within a form show only if they have notes."""
    own, alike = {node.name for node in source.graph.all_nodes()}, dict[str, list[Lowered]]()
    for each in done:
        if each.node in own or each.notes:
            alike.setdefault(each.operator, []).append(each)
    repairs = []
    for operator, nodes in alike.items():
        notes = dict.fromkeys(note for each in nodes for note in each.notes)
        costly = [costs[each.node] for each in nodes if each.node in costs]
        words = (
            f"{title} cannot take {operator} in {some_names(each.node for each in nodes)}, "
            "so it is written in other operators."
        )
        repairs.append(Repair(NAME, " ".join([words, *notes, *costly])))
    return tuple(repairs)
