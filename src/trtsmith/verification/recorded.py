"""What a manifest says that its engine must meet, and recording there that it did."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from trtsmith.errors import InputError
from trtsmith.formats.manifest import Manifest
from trtsmith.formats.options.criteria import EVERY_OUTPUT, Criteria, parse_metrics
from trtsmith.formats.options.precisions import (
    TF32_NOTE,
    TF32_TOLERANCE,
    TOLERANCES,
    engine_tolerance,
)
from trtsmith.runtime.runner import Runner
from trtsmith.verification.results import Verification


def criteria_for(runner: Runner, given: Criteria) -> tuple[Criteria, float]:
    """Return what a candidate must meet, and its default tolerance. An engine brings both."""
    manifest = runner._manifest
    precision = manifest.recipe.precision if manifest else runner.precision  # As it was asked for.
    usual = TOLERANCES.get(precision, TOLERANCES["fp16"])
    tolerances, metrics = dict(given.tolerances), dict(given.metrics)
    if manifest:
        recorded = manifest.verification["tolerance"]
        stored = (
            {EVERY_OUTPUT: recorded} if manifest.tolerances is None and recorded != usual else {}
        )
        if EVERY_OUTPUT not in tolerances:
            tolerances = (manifest.tolerances or stored) | tolerances
        metrics = (parse_metrics(manifest.metrics) or {}) | metrics
        tf32 = bool(manifest.builder and manifest.builder.tf32)
        usual = engine_tolerance(precision, manifest.tensorrt.flavour, tf32) or recorded
    return Criteria(tolerances, metrics, precision), tolerances.get(EVERY_OUTPUT, usual)


def record_pass(
    runner: Runner, path: Path, given: Criteria, verification: Verification, complete: bool
) -> Iterator[str]:
    """Finish the verification that a build without a GPU left open. Yields notes.

    A pass counts if the check was `complete`, and as strict as the build's.
    """
    manifest: Manifest | None = runner._manifest
    (criteria, tolerance), (built, own) = (criteria_for(runner, c) for c in (given, Criteria()))
    if tolerance == TF32_TOLERANCE == own and EVERY_OUTPUT not in criteria.tolerances:
        yield TF32_NOTE
    as_strict = criteria == built or (
        criteria == Criteria({EVERY_OUTPUT: tolerance}, {}, built.precision)
        and tolerance <= own
        and not built.metrics
    )
    counts = verification.passed and complete and as_strict
    before = manifest.verification if manifest else None
    proves_more = before and (
        not before["engine_executed"] or before.get("partial", False) > verification.partial
    )
    if manifest and counts and proves_more:
        try:
            manifest.write(path, verification=replace(verification, notes=(), changed=()))
            yield "The manifest now records that the engine was executed and passed."
        except InputError as error:
            yield f"The pass was not recorded in the manifest. {error}"
