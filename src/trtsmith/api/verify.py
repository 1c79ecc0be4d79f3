"""`verify`. An engine that is checked by itself needs neither onnx nor ONNX Runtime."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trtsmith.artifact.planfile import PlanFile, is_plan, samples_path
from trtsmith.core.files import PathLike, existing_file, listed_models, sha256
from trtsmith.errors import InputError
from trtsmith.runtime.isolated import IsolatedEngine
from trtsmith.spec.commands import VerifySpec
from trtsmith.spec.options import takes
from trtsmith.verification.recorded import criteria_for, record_pass
from trtsmith.verification.results import CandidateResult, VerifyResult
from trtsmith.verification.stored import read_samples

log = logging.getLogger(__name__)

_WITHOUT_A_SOURCE = {"tolerance", "metrics", "plugins", "locate"}


@takes(VerifySpec)
def verify(source: Any, *candidates: PathLike | Sequence[PathLike], **options: Any) -> VerifyResult:
    """Compare engines or ONNX files with a source, all on the same inputs.

    An engine that is given alone is held to the samples that its build stored. A miss is reported
    in the result, not raised. An engine brings its own ranges and tolerance. One that was built
    with no GPU has a pass recorded in its manifest.
    """
    spec = VerifySpec(**options)
    alone = isinstance(source, str | Path) and not any(candidates)
    if alone and is_plan(path := existing_file(source, "model")):
        results = [_by_itself(path, spec)]
    else:
        paths = [
            existing_file(each, "candidate") for each in listed_models(candidates, "candidate")
        ]
        from trtsmith.api.verify_against_source import compare

        results = compare(source, paths, spec)
    missed = [result for result in results if not result.verification.passed]
    return VerifyResult(not missed, missed[0].first_divergence if missed else None, tuple(results))


def _by_itself(path: Path, spec: VerifySpec) -> CandidateResult:
    plan, with_source = PlanFile.read(path), f"trtsmith verify SOURCE {path}"
    given, manifest, file = spec.given(), plan.manifest, samples_path(plan.path)
    if flags := [o.flag for o in spec.declared() if o.name in given.keys() - _WITHOUT_A_SOURCE]:
        raise InputError(f"{flags[0]} needs the source. Leave it out, or run `{with_source}`.")
    if not manifest or not manifest.samples_sha256:
        why = "Its build stored no samples" if manifest else "It has no manifest"
        raise InputError(f"'{path}' cannot be verified by itself. {why}. Run `{with_source}`.")
    if not file.is_file() or sha256([file]) != manifest.samples_sha256:
        raise InputError(
            f"'{file}' is missing, or belongs to another build. Copy it with the engine, or run "
            f"`{with_source}`."
        )
    reference = read_samples(file, manifest.profiles)
    log.info("Checking %s", path.name)
    with IsolatedEngine(path, spec.plugins) as runner:
        criteria, tolerance = criteria_for(runner, spec.criteria)
        found = reference.judged_by(criteria).check(runner, tolerance)
        notes = list(record_pass(runner, plan.path, spec.criteria, found, reference.spans_range))
    if not reference.spans_range:
        notes.append("The stored samples do not reach both ends of the range.")
    if not found.passed:
        notes.append(f"To find the node that diverges, run `{with_source}`.")
    return CandidateResult(path, manifest.precision, found, None, tuple(notes))
