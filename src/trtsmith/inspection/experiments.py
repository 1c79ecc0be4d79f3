"""Builds that change one thing, to measure what it costs in the plan."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir

from trtsmith.artifact.manifest import Manifest
from trtsmith.compile.builder import Builder
from trtsmith.core.shapes import Profile
from trtsmith.core.values import ValueRanges
from trtsmith.errors import BuildError
from trtsmith.graph.describe import precision_of
from trtsmith.graph.rewrites import apply_rewrites
from trtsmith.precision.recipe import Recipe
from trtsmith.size.accounting import MEASURED, Remedy
from trtsmith.stages.rebuilding import as_built

log = logging.getLogger(__name__)


def measure_remedies(
    builder: Builder,
    model: ir.Model,
    manifest: Manifest | None,
    profiles: Sequence[Profile],
    values: ValueRanges,
) -> tuple[int, list[Remedy]]:
    """Build the engine again as it is. Return its size, and what each change saves from that."""
    given = as_built(model, manifest) if manifest else model
    base, remedies = builder.build(given, profiles, values).size, []
    for action, graph, ranges, settings in _changes(builder, model, given, manifest, profiles):
        log.info("Building once more: %s", action)
        try:
            plan = builder.build(graph, ranges, values, **settings)
        except BuildError:
            remedies.append(
                Remedy(f"{action}: {builder.toolchain.title} cannot here", None, MEASURED)
            )
        else:
            plan.path.unlink()
            remedies.append(Remedy(action, base - plan.size, MEASURED))
    return base, sorted(remedies, key=lambda remedy: -(remedy.saves_bytes or 0))


def _changes(
    builder: Builder,
    model: ir.Model,
    given: ir.Model,
    manifest: Manifest | None,
    profiles: Sequence[Profile],
) -> Iterator[tuple[str, ir.Model, Sequence[Profile], dict[str, Any]]]:
    for index in range(1, len(profiles)):
        yield f"Drop profile {index}", given, [*profiles[:index], *profiles[index + 1 :]], {}
    padded, changed = apply_rewrites(given, ["channel-padding"])
    if changed:
        yield "Pad the first convolution's channels in the graph", padded, profiles, {}
    if manifest and manifest.rewrites:
        yield "Leave out the speed rewrites", as_built(model, manifest, ()), profiles, {}
    if precision_of(given) == "fp32":
        yield "Use --precision fp16", Recipe("fp16").apply(given), profiles, {}
    if builder.toolchain.flavour != "rtx":
        yield "Build without edge-mask tactics", given, profiles, {"edge_masks": False}
    yield "Keep the weights outside (--strip-weights)", given, profiles, {"strip_weights": True}
