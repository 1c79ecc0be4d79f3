"""Builds a plan with as many exact profiles as a budget of bytes allows."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from trtsmith.compile.builder import Builder
from trtsmith.compile.capability import refusal_of
from trtsmith.compile.plan import Plan
from trtsmith.core.shapes import Profile
from trtsmith.core.side_by_side import room_for, side_by_side
from trtsmith.core.values import ValueRanges
from trtsmith.errors import BuildError
from trtsmith.graph.describe import precision_of
from trtsmith.graph.io import weight_bytes
from trtsmith.spec.groups import BuilderSettings

log = logging.getLogger(__name__)

_COPIES = 6  # Of the weights, in and around a builder.


class BudgetedPlan(NamedTuple):
    plan: Plan
    exact_bytes: int  # What the exact profiles add.
    notes: tuple[str, ...]


def build_within_budget(
    builder: Builder,
    graph: ir.Model,
    settings: BuilderSettings,
    ranges: Sequence[Profile],
    exact: Sequence[Profile],
    values: ValueRanges,
    budget: int,
) -> BudgetedPlan:
    """Build with the exact profiles and without, and drop the last until the rest fit."""

    def build(count: int) -> Plan | BuildError:
        profiles = (*ranges, *exact[:count])  # Other programs default to the first.
        try:
            return builder.build(graph, profiles, values, **vars(settings))
        except BuildError as error:
            return error

    # A builder that times its kernels must have the GPU to itself.
    together = (
        builder.toolchain.compiles_at_run_time and room_for(_COPIES * weight_bytes(graph)) > 1
    )
    counts = [0, len(exact)] if exact and together else [0]
    log.info("Building with %s", builder.toolchain.title)
    built = dict(zip(counts, side_by_side(build, counts, len(counts)), strict=True))
    if isinstance(general := built[0], BuildError):
        if refusal := refusal_of(builder, graph, precision_of(graph)):
            raise refusal from general
        raise general
    notes: tuple[str, ...] = ()
    for count in range(len(exact), 0, -1):
        if count not in built:
            log.info("Building with %d exact profiles", count)
            built[count] = build(count)
        if isinstance(plan := built[count], BuildError):
            return BudgetedPlan(general, 0, (f"The engine has no exact profiles, because {plan}",))
        if plan.size - general.size <= budget:
            general.delete()
            return BudgetedPlan(plan, plan.size - general.size, notes)
        notes = (
            f"Only {count - 1} of {len(exact)} exact profiles fit: one more would make them "
            f"add {(plan.size - general.size) / 2**20:.3g} MiB. See --exact-budget.",
        )
        plan.delete()
    return BudgetedPlan(general, 0, notes)
