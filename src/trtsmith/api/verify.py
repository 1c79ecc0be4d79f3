"""`verify`. An engine that is checked by itself needs neither onnx nor ONNX Runtime."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trtsmith.core.files import PathLike, existing_file, listed_models
from trtsmith.errors import InputError
from trtsmith.formats.bundle import is_bundle, refuse_bundles
from trtsmith.formats.options.commands import VerifySpec
from trtsmith.formats.options.options import takes
from trtsmith.formats.planfile import PlanFile, is_plan
from trtsmith.runtime.isolated import IsolatedEngine
from trtsmith.verification import without_source
from trtsmith.verification.results import CandidateResult, VerifyResult

log = logging.getLogger(__name__)

_WITHOUT_A_SOURCE = {"tolerance", "metrics", "plugins", "locate"}


@takes(VerifySpec)
def verify(source: Any, *candidates: PathLike | Sequence[PathLike], **options: Any) -> VerifyResult:
    """Compare engines or ONNX files with a source, all on the same inputs.

    An engine that is given alone is verified on the samples that its build stored. A miss is
    reported in the result, not raised. An engine brings its own ranges and tolerance. One that was
    built with no GPU has a pass recorded in its manifest.
    """
    spec = VerifySpec.of(options)
    alone = isinstance(source, str | Path) and not any(candidates)
    if alone:
        refuse_bundles(
            [source],
            "With no source, `verify`",
            "Name its source first: trtsmith verify SOURCE X.bundle",
        )
    if alone and is_plan(path := existing_file(source, "model")):
        results = [_by_itself(path, spec)]
    elif any(map(is_bundle, listed := listed_models(candidates, "candidate"))):
        if not all(map(is_bundle, listed)):
            raise InputError("A bundle is judged by its text. Verify the other candidates apart.")
        from trtsmith.api.generating import verify_bundle

        results = [verify_bundle(source, Path(each), spec) for each in listed]
    else:
        paths = [existing_file(each, "candidate") for each in listed]
        from trtsmith.api.verify_against_source import compare

        results = compare(source, paths, spec)
    missed = [result for result in results if not result.verification.passed]
    return VerifyResult(not missed, missed[0].first_divergence if missed else None, tuple(results))


def _by_itself(path: Path, spec: VerifySpec) -> CandidateResult:
    plan, with_source, given = PlanFile.read(path), f"trtsmith verify SOURCE {path}", spec.given()
    if flags := [o.flag for o in spec.declared() if o.name in given.keys() - _WITHOUT_A_SOURCE]:
        raise InputError(f"{flags[0]} needs the source. Leave it out, or run `{with_source}`.")
    samples = without_source.samples_of(plan.path, plan.manifest)
    log.info("Checking %s", path.name)
    with IsolatedEngine(path, spec.plugins) as runner:
        found, notes = without_source.check(runner, plan.path, samples, spec.criteria)
    if not found.passed:
        notes.append(f"To find the node that diverges, run `{with_source}`.")
    return CandidateResult(path, runner.precision, found, None, tuple(notes), runner.narrow_share)
