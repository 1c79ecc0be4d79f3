"""`make`. Nothing heavy is imported unless a model has to be built."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import trtsmith
from trtsmith.api.project.clashes import require_apart
from trtsmith.api.project.file import Model, read_project
from trtsmith.api.project.staleness import Ingredients, why_stale
from trtsmith.core.files import PathLike
from trtsmith.core.tensors import quoted
from trtsmith.errors import InputError, TrtsmithError
from trtsmith.formats.bundle import names_a_bundle, read_bundle
from trtsmith.formats.manifest import Manifest
from trtsmith.formats.options.commands import MakeSpec
from trtsmith.formats.options.options import takes
from trtsmith.formats.planfile import PlanFile

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MadeModel:
    name: str
    path: Path
    built: bool
    reason: str  # Why it had to be built, or that it is up to date.
    error: str | None = None
    engine_executed: bool | None = None  # None if its build failed.
    notes: tuple[str, ...] = ()
    precision: str | None = None
    narrow_share: float | None = None  # Of the arithmetic, in that precision.
    _status: int = field(default=0, metadata={"json": False})


@dataclass(frozen=True)
class MakeResult:
    passed: bool
    models: tuple[MadeModel, ...]


@takes(MakeSpec)
def make(project: PathLike = "trtsmith.toml", **options: Any) -> MakeResult:
    """Build those models of a project file that have changed.

    A build that fails is reported in the result, not raised, and the others go on.
    """
    spec, models = MakeSpec.of(options), read_project(project)
    if unknown := set(spec.only) - (names := {model.name for model in models}):
        raise InputError(
            f"There is no model {min(unknown)!r}. Choose from {quoted(sorted(names))}."
        )
    require_apart(models, Path(project))
    made = tuple(_make(m, spec.force) for m in models if m.name in (spec.only or names))
    return MakeResult(not any(each.error for each in made), made)


def _make(model: Model, force: bool) -> MadeModel:
    reason = "it was never built"
    try:
        before, inputs = _manifest(model), Ingredients(model)
        reason = "it was forced" if force else ", and ".join(why_stale(inputs, before))
        if before and not reason:
            return _made(model, before, False, "it is up to date", inputs.notes)
        log.info("Building %s, as %s", model.name, reason)
        result = trtsmith.build(inputs.source, model.output, **model.keywords)
        notes = *inputs.notes, *result.verification.notes, *result.notes
        built = PlanFile.read(model.plan).manifest
        assert built is not None
        if changed := inputs.snapshot.changed():
            notes += (f"'{changed}' changed during the build, so the next `make` builds again.",)
        built.write(model.plan, made_from=inputs.stamp | {"is_whole": not changed})
    except Exception as error:
        log.debug("%s failed", model.name, exc_info=True)
        ours = isinstance(error, TrtsmithError)
        words = str(error) if ours else f"{type(error).__name__}: {error}. Run it with --debug."
        status = getattr(error, "exit_status", InputError.exit_status)
        return MadeModel(model.name, model.output, False, reason, words, _status=status)
    return _made(model, built, True, reason, notes)


def _made(
    model: Model, manifest: Manifest, built: bool, reason: str, notes: tuple[str, ...]
) -> MadeModel:
    executed, mix = manifest.verification["engine_executed"], manifest.narrow_share
    return MadeModel(
        model.name, model.output, built, reason, None, executed, notes, manifest.precision, mix
    )


def _manifest(model: Model) -> Manifest | None:
    try:
        if names_a_bundle(model.output):
            read_bundle(model.output)
        return PlanFile.read(model.plan).manifest
    except (OSError, InputError):
        return None
