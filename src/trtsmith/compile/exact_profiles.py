"""Builds a plan with as many exact profiles as a budget of bytes allows."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from trtsmith.compile.builder import Build, Builder
from trtsmith.compile.capability import refusal_of
from trtsmith.compile.plan import Plan
from trtsmith.core.shapes import Profile
from trtsmith.core.side_by_side import room_for, side_by_side
from trtsmith.errors import BuildError
from trtsmith.graph.io import weight_bytes

log = logging.getLogger(__name__)

_COPIES = 6  # Of the weights, in and around a builder.
_BYTES_A_NODE = 16 << 10  # About what its kernels add to each profile.


class BudgetedPlan(NamedTuple):
    plan: Plan
    exact_bytes: int  # What the exact profiles add, or a bound on that.
    notes: tuple[str, ...]


def room_for_builders(graph: ir.Model) -> int:
    return room_for(_COPIES * weight_bytes(graph))


def usual_budget(weights: int) -> int:
    """A small model needs room for kernels, and a large one for some weights in a second layout.

    RTX stores those of a product anew where it has one row, as a modulation has at batch 1.
    """
    return max(8 << 20, min(4 * weights, 64 << 20), min(weights // 2, 1 << 30))


def build_within_budget(
    builder: Builder,
    graph: ir.Model,
    build_for: Build,
    ranges: Sequence[Profile],
    exact: Sequence[Profile],
    budget: int | None,
) -> BudgetedPlan:
    """Build with the exact profiles and without, and drop the last until the rest fit.

    A builder that times its kernels is slow. It builds without them only if the budget is in doubt.
    """
    if budget is None:
        budget = usual_budget(weight_bytes(graph))

    def build(count: int) -> Plan | BuildError:
        profiles = (*ranges, *exact[:count])  # Other programs default to the first.
        try:
            return build_for(profiles)
        except BuildError as error:
            return error

    log.info("Building with %s", builder.toolchain.title)
    built: dict[int, Plan | BuildError] = {}
    room = room_for_builders(graph) if builder.toolchain.compiles_at_run_time else 1
    if exact and not builder.toolchain.compiles_at_run_time:
        built[len(exact)] = whole = build(len(exact))
        weights = 0 if builder.settings.strip_weights else weight_bytes(graph)
        if isinstance(whole, Plan) and 0 <= whole.size - weights <= budget:
            return BudgetedPlan(whole, whole.size - weights, ())
    counts = [0, len(exact)] if exact and room > 1 else [0]
    if room > len(exact) and len(exact) * len(graph.graph) * _BYTES_A_NODE > budget:
        counts = list(range(len(exact) + 1))  # Not all may fit, so none waits for a second round.
    built |= dict(zip(counts, side_by_side(build, counts, len(counts)), strict=True))
    if isinstance(general := built[0], BuildError):
        if refusal := refusal_of(builder, graph):
            raise refusal from general
        raise general
    notes: tuple[str, ...] = ()
    count = len(exact)
    while count:
        if count not in built:
            log.info("Building with %d exact profiles", count)
            built[count] = build(count)
        if isinstance(plan := built[count], BuildError):
            return BudgetedPlan(general, 0, (f"The engine has no exact profiles, because {plan}",))
        if (added := plan.size - general.size) <= budget:
            for other in built.values():
                if isinstance(other, Plan) and other is not plan:
                    other.delete()
            return BudgetedPlan(plan, added, notes)
        tried, count = count, count * budget // added  # Each adds about as much as the others.
        notes = (
            f"Only {count} of {len(exact)} exact profiles fit: {tried} would add "
            f"{added / 2**20:.3g} MiB. See --exact-budget.",
        )
        plan.delete()
    return BudgetedPlan(general, 0, notes)
