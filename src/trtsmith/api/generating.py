"""`build`, `export` and `verify` for a bundle that generates."""

import contextlib
import functools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from trtsmith.api.bundle_parts import Result, converted, with_samples
from trtsmith.api.load import load
from trtsmith.core.files import scratch_folder, writing
from trtsmith.errors import InputError, ToleranceError
from trtsmith.formats.bundle import INDEX, require_room, write_bundle
from trtsmith.formats.generation import FILE, STEP, TASK, Generation
from trtsmith.formats.options.commands import ExportSpec, VerifySpec
from trtsmith.formats.options.criteria import EVERY_OUTPUT
from trtsmith.formats.options.groups import Judging
from trtsmith.formats.options.precisions import TOLERANCES, engine_tolerance
from trtsmith.frontends.frameworks.adapter import require
from trtsmith.frontends.hub.opening import whole_model
from trtsmith.prepare.trials import as_run, trials_of
from trtsmith.publish.results import COPIES_ITS_CACHE, BuildResult, ExportResult
from trtsmith.runtime.generator import TextGenerator
from trtsmith.runtime.token_loop import TokenLoop
from trtsmith.tasks.generating.texts import text_of
from trtsmith.verification.generated import Trial, judge
from trtsmith.verification.results import CandidateResult, Verification

if TYPE_CHECKING:
    from trtsmith.frontends.generating.source import GeneratingModel

log = logging.getLogger(__name__)

_USUAL_BATCH = 4
_FOR_JUDGING = {"data", "columns", "max_samples", "tolerance", "trust_remote_code"}
_FOR_THE_WHOLE = _FOR_JUDGING | {"batch", "max_tokens", "max_input_tokens"}
_FOR_EACH_PART = {
    "precision", "tolerance", "search_trials", "search_seconds", "cache", "workspace", "jobs",
    "optimization_level", "targets", "tensorrt", "tf32", "aux_streams", "hardware_compatible",
    "device", "timing_cache", "layer_seconds",
}  # fmt: skip


def make_bundle(
    source: Any, folder: Path, spec: ExportSpec, convert: Callable[..., Result]
) -> Result:
    """Have `convert`, which is `build` or `export`, make each part, and judge them together."""
    _refuse_others(spec, _FOR_THE_WHOLE | _FOR_EACH_PART)
    if spec.precision not in ("fp32", "fp16", "bf16"):
        raise InputError(f"A bundle cannot be in {spec.precision}. Use fp16, bf16 or fp32.")
    if spec.batch and spec.batch.min != spec.batch.max:
        raise InputError("A bundle's batch has one size. Give one number, such as --batch 4.")
    require_room(folder)
    batch = spec.batch.max if spec.batch else _USUAL_BATCH
    model = _open(source, spec, batch, spec.max_tokens, spec.max_input_tokens)
    tolerance = (spec.tolerance or {}).get(EVERY_OUTPUT)
    own = replace(model.generation, precision=spec.precision, tolerance=tolerance)
    trials = trials_of(own, spec)
    model.logits(trials[0].item, [own.pad])  # It refuses weights that the files lack.
    with scratch_folder() as scratch:
        made, found, notes = _first_that_passes(model, own, trials, scratch, spec, convert)
        with writing(scratch / FILE):
            (scratch / FILE).write_bytes(msgspec.json.encode(own))
        write_bundle(folder, {n: each.path for n, each in made.items()}, TASK, [scratch / FILE])
    first, _, step = made.values()
    notes += [each for each in step.notes if each == COPIES_ITS_CACHE]
    whole: dict[str, Any] = {
        "path": folder,
        "size_bytes": sum(each.size_bytes for each in made.values()),
        "reference": model.title,
        "inputs": first.inputs,
        "outputs": (),
        "profiles": first.profiles,
        "verification": found,
        "notes": (own.limits_in_words, *notes, *own.notes),
        "parts": {name: _moved(each, folder) for name, each in made.items()},
    }
    if step.precision == "fp32":  # The bundle is as narrow as its narrowest part.
        whole |= {"precision": first.precision, "mix": first.mix}
    if isinstance(step, BuildResult):
        whole |= {"manifest_path": folder / INDEX, "samples_path": None, "speed": None}
    return replace(step, **whole)


def verify_bundle(source: Any, folder: Path, spec: VerifySpec) -> CandidateResult:
    _refuse_others(spec, _FOR_JUDGING)
    with load(folder) as bundle:
        if not isinstance(bundle, TextGenerator):
            raise InputError(f"'{folder}' generates no text. Verify each of its parts by itself.")
        own = bundle._generation
        model = _open(source, spec, own.batch, own.max_tokens, own.max_input_tokens)
        if model.generation.reads != own.reads:
            raise InputError(f"'{folder}' reads {own.reads}, unlike that source. Give its own.")
        tolerance = (spec.tolerance or {}).get(EVERY_OUTPUT, own.tolerance)
        found = _judge(bundle._loop, model, trials_of(own, spec), tolerance)
        return CandidateResult(folder, bundle.precision, found, None, own.notes)


def _refuse_others(spec: Judging, taken: Collection[str]) -> None:
    given = spec.given()
    if flags := [each.flag for each in spec.declared() if each.name in given.keys() - taken]:
        raise InputError(f"{flags[0]} does not go with a bundle that generates. Leave it out.")
    if set(spec.tolerance or ()) - {EVERY_OUTPUT}:
        raise InputError("A bundle has one tolerance, for its logits. Give just the number.")


def _open(source: Any, spec: Judging, *limits: Any) -> "GeneratingModel":
    saved = whole_model(source, spec)
    log.info("Loading the model")
    require("torch"), require("transformers")
    from trtsmith.frontends.generating.source import GeneratingModel

    return GeneratingModel(saved, *limits)


def _first_that_passes(
    model: "GeneratingModel",
    own: Generation,
    trials: Sequence[Trial],
    scratch: Path,
    spec: ExportSpec,
    convert: Callable[..., Result],
) -> tuple[dict[str, Result], Verification, list[str]]:
    """The parts' errors add up over a sequence, the step's most. If that misses, they get FP32."""
    made, notes = dict[str, Result](), list[str]()
    given = {key: value for key, value in spec.given().items() if key in _FOR_EACH_PART}
    ways: dict[str, tuple[Sequence[str], str, dict[str, Any]]] = {
        "": (own.parts, spec.precision, {"precision": spec.precision})
    }
    if spec.precision != "fp32":
        wide: dict[str, Any] = {"precision": "fp32"}
        as_before = wide | {"tolerance": spec.allowed_error}  # Its cache is still narrow.
        ways["the step computes in FP32"] = [STEP], spec.precision, as_before
        ways["the parts are in FP32"] = [own.parts[0], STEP], "fp32", wide
    sampled = functools.lru_cache(1)(functools.partial(with_samples, model, trials))
    for number, (way, (names, of_the_cache, changed)) in enumerate(ways.items()):
        parts = {name: sampled(of_the_cache)[name] for name in names}
        made |= converted(parts, scratch / str(number), given | changed, spec, convert)
        found = _judged_together(made, model, own, trials, spec)
        if found.passed:
            return made, found, [f"{notes[0]}, so {way}."] if notes else []
        if all(case.outputs[0].passed for case in found.cases):  # Rounding is not at fault.
            break
        notes.append(f"In {spec.precision} whole sequences were off by {found.error:.1e}")
        log.info("Whole sequences are off by %.1e", found.error)
    raise ToleranceError(found.first_miss(), found)


def _judged_together(
    made: Mapping[str, ExportResult],
    model: "GeneratingModel",
    own: Generation,
    trials: Sequence[Trial],
    spec: ExportSpec,
) -> Verification:
    """Where engines cannot run, their graphs stand in for them."""
    files, device = [each.path for each in made.values()], getattr(spec, "device", None)
    if not all(each.verification.engine_executed for each in made.values()):
        files, device = [each.with_suffix(".onnx") for each in files], "cpu"
    log.info("Loading the parts")
    with contextlib.ExitStack() as stack:
        parts = [stack.enter_context(load(each, device=device)) for each in files]
        return _judge(TokenLoop(own, *parts), model, trials, own.tolerance)


def _judge(
    loop: TokenLoop, model: "GeneratingModel", trials: Sequence[Trial], tolerance: float | None
) -> Verification:
    log.info("Comparing whole sequences")
    own, manifest = loop.generation, loop.step._manifest
    if tolerance is None and manifest:
        tolerance = engine_tolerance(own.precision, manifest.tensorrt.flavour, False)
    limit = TOLERANCES[own.precision] if tolerance is None else tolerance
    return judge(loop, model, as_run(trials, loop), lambda tokens: text_of(own, tokens), limit)


def _moved(part: ExportResult, folder: Path) -> ExportResult:
    paths: Any = {n: folder / p.name for n, p in vars(part).items() if isinstance(p, Path)}
    return replace(part, **paths)
