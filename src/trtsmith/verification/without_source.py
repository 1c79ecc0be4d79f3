"""Checks an engine on the samples that its build stored. It needs neither onnx nor the source."""

import logging
from dataclasses import replace
from pathlib import Path

from trtsmith.core.cache import CacheEntry
from trtsmith.core.files import sha256
from trtsmith.core.progress import logging_at
from trtsmith.errors import InputError, ToleranceError
from trtsmith.formats.manifest import Manifest
from trtsmith.formats.options.criteria import EVERY_OUTPUT, Criteria
from trtsmith.formats.planfile import samples_path
from trtsmith.runtime import stalls
from trtsmith.runtime.engine import Engine
from trtsmith.runtime.runner import Runner
from trtsmith.verification.both_plans import check_with_bounded
from trtsmith.verification.recorded import criteria_for, record_pass
from trtsmith.verification.results import Verification
from trtsmith.verification.stored import StoredSamples, read_samples

log = logging.getLogger(__name__)


def samples_of(plan: Path, manifest: Manifest | None) -> StoredSamples:
    file, with_source = samples_path(plan), f"`trtsmith verify SOURCE {plan}`"
    if not manifest or not manifest.samples_sha256:
        why = "Its build stored no samples" if manifest else "It has no manifest"
        raise InputError(f"'{plan}' cannot be verified by itself. {why}. Run {with_source}.")
    if not file.is_file() or sha256([file]) != manifest.samples_sha256:
        raise InputError(
            f"'{file}' is missing, or belongs to another build. Copy it with the engine, or run "
            f"{with_source}."
        )
    return read_samples(file, manifest.profiles)


def check(
    runner: Runner, plan: Path, samples: StoredSamples, given: Criteria
) -> tuple[Verification, list[str]]:
    """Run the samples, and record a first pass in the manifest. Return it with notes."""
    reference, notes = samples.reference, list[str]()
    criteria, tolerance = criteria_for(runner, given)
    if samples.tolerance and EVERY_OUTPUT not in given.tolerances:
        if own := dict.fromkeys(samples.excused, samples.tolerance):
            criteria = replace(criteria, tolerances=own | dict(criteria.tolerances))
        else:
            tolerance = samples.tolerance
            criteria = replace(given, tolerances={EVERY_OUTPUT: tolerance, **given.tolerances})
        notes.append("The stored samples have a tolerance of their own, which the build measured.")
    found = check_with_bounded(reference.judged_by(criteria), runner, tolerance)
    notes += record_pass(runner, plan, given, found, reference.spans_range)
    if reference.partial and reference.spans_range:
        notes.append(
            "This is a partial check: the stored samples are only a few, or noise. A fault that "
            f"needs others is found by `trtsmith verify SOURCE {plan}`."
        )
    if not reference.spans_range:
        notes.append(
            "This is a partial check: the stored samples do not reach both ends of the range, or "
            "the model finds nothing in them."
        )
    return found, notes


def needs_first_check(engine: Engine) -> bool:
    """Tell whether an engine has never been executed, and has samples to prove it."""
    manifest, plan = engine._manifest, engine._path
    if not manifest or manifest.verification["engine_executed"] or _passed(engine).read():
        return False
    if manifest.samples_sha256 and samples_path(plan).exists():
        return True
    log.warning(
        "'%s' has never been executed, and has no stored samples to prove it. Check it with "
        "`trtsmith verify SOURCE ENGINE`.",
        plan,
    )
    return False


def first_check(engine: Engine) -> None:
    """Refuse the engine if it misses on its stored samples."""
    plan = engine._path
    log.info("Checking %s on its stored samples, as it has never been executed", plan.name)
    samples = samples_of(plan, engine._manifest)
    with logging_at(logging.ERROR, stalls.log.name):
        for case in samples.reference.cases:  # The check then replays CUDA graphs, as calls will.
            engine(case.inputs)
        found, _ = check(engine, plan, samples, Criteria())
    if not found.passed:
        raise ToleranceError(
            f"'{plan}' was built without this GPU, and is wrong on it. {found.first_miss()} Build "
            "it again on this machine, where the engine itself steers the choice of precision.",
            found,
        )
    _passed(engine).write(b"passed")


def _passed(engine: Engine) -> CacheEntry:
    """The manifest cannot record a pass if it is read-only, nor a partial check."""
    assert engine._manifest is not None
    hashes = engine._manifest.plan.sha256, engine._manifest.samples_sha256
    return CacheEntry("passes", *hashes, engine.device)
