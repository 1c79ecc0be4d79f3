"""Changes that let TensorRT take a graph, and keep its function. Each file holds one.

A rule gets a tidy model, and changes its subgraphs too. It is applied until it finds nothing to do.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from trtsmith.core.shapes import Profile
from trtsmith.formats.records import Repair
from trtsmith.graph.passes import Context, GraphPass, GraphRule, name_of, passes_in
from trtsmith.graph.tidy import tidy

_ROUNDS = 32  # A folded branch may bring another to light.


@dataclass(frozen=True, kw_only=True)
class RepairPass(GraphPass):
    phase = "repair"
    by_source: bool = (
        False  # The reference must follow it, so a source applies it, ahead of tidying.
    )


def repair(**traits: Any) -> Callable[[GraphRule], RepairPass]:
    return lambda rule: RepairPass(name=name_of(rule), rule=rule, **traits)


@functools.cache
def repair_passes() -> dict[str, RepairPass]:
    return passes_in(__name__, RepairPass)


def repairs(model: ir.Model, profiles: Sequence[Profile]) -> Iterator[tuple[Repair, ir.Model]]:
    """Each repair that applies, and the model after it."""
    copy, context = model.clone(), Context(profiles=profiles)
    for each in repair_passes().values():
        for _ in range(0 if each.by_source else _ROUNDS):
            if not (each.when(copy) and (description := each.rule(copy, context))):
                break
            model = tidy(copy)
            yield Repair(each.name, description), model
            copy = model.clone()


def repaired(model: ir.Model, profiles: Sequence[Profile]) -> tuple[ir.Model, Sequence[Repair]]:
    """For looking at a model. A build checks each repair on its way."""
    found = list(repairs(model, profiles))
    return found[-1][1] if found else model, [repair for repair, _ in found]
