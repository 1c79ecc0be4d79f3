"""`make`. Nothing heavy is imported unless a model has to be built."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import trtsmith
from trtsmith.artifact.manifest import Manifest
from trtsmith.artifact.planfile import PlanFile, samples_path, weights_hash, weights_path
from trtsmith.artifact.processor_file import processor_path
from trtsmith.core.contents import content_hash
from trtsmith.core.cuda import find_gpu
from trtsmith.core.files import PathLike, sha256
from trtsmith.core.hub_names import HubName, is_hub_name
from trtsmith.core.records import to_json
from trtsmith.core.tensors import quoted
from trtsmith.errors import InputError, TrtsmithError
from trtsmith.hub.repository import Repository
from trtsmith.machine.survey import installed_packages
from trtsmith.spec.commands import BuildSpec, MakeSpec
from trtsmith.spec.options import takes
from trtsmith.spec.project import Model, names_a_module, read_project

log = logging.getLogger(__name__)

_SIDE_OUTPUTS = "report", "save_onnx", "save_calibration"
_CHANGES = {
    "source": "its source changed",
    "data": "its data changed",
    "tensorrt": "TensorRT changed",
    "gpu": "the GPU changed",
    "trtsmith": "trtsmith changed",
}


@dataclass(frozen=True)
class MadeModel:
    name: str
    path: Path
    built: bool
    reason: str  # Why it had to be built, or that it is up to date.
    error: str | None = None
    engine_executed: bool | None = None  # None if its build failed.
    notes: tuple[str, ...] = ()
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
    spec, models = MakeSpec(**options), read_project(project)
    if unknown := set(spec.only) - (names := {model.name for model in models}):
        raise InputError(
            f"There is no model {min(unknown)!r}. Choose from {quoted(sorted(names))}."
        )
    made = tuple(_make(m, spec.force) for m in models if m.name in (spec.only or names))
    return MakeResult(not any(each.error for each in made), made)


def _make(model: Model, force: bool) -> MadeModel:
    reason = "it was never built"
    try:
        spec, before = BuildSpec(**model.keywords), _manifest(model.output)
        stamp = _stamp(model, spec)  # Taken first, so that a change during the build is seen.
        if not (
            reason := "it was forced" if force else ", and ".join(_stale(model, before, stamp))
        ):
            executed = bool(before and before.verification["engine_executed"])
            return MadeModel(model.name, model.output, False, "it is up to date", None, executed)
        log.info("Building %s, as %s", model.name, reason)
        result = trtsmith.build(model.source, model.output, **model.keywords)
        if built := _manifest(model.output):
            built.write(model.output, made_from=stamp | {"files": _files_hash(built, model.output)})
    except Exception as error:
        log.debug("%s failed", model.name, exc_info=True)
        ours = isinstance(error, TrtsmithError)
        words = str(error) if ours else f"{type(error).__name__}: {error}. Run it with --debug."
        status = getattr(error, "exit_status", InputError.exit_status)
        return MadeModel(model.name, model.output, False, reason, words, _status=status)
    found = result.verification
    notes = *found.notes, *result.notes
    return MadeModel(model.name, model.output, True, reason, None, found.engine_executed, notes)


def _manifest(path: Path) -> Manifest | None:
    try:
        return PlanFile.read(path).manifest
    except (OSError, InputError):
        return None


def _stamp(model: Model, spec: BuildSpec) -> dict[str, Any]:
    """Describe all that decides the engine, in a way that holds in every checkout."""
    sources = _paths(model.source, spec.weights, spec.plugins, *(spec.operators or {}).values())
    labels = None if isinstance(spec.labels, tuple) else spec.labels
    gpu, packages = find_gpu(spec.device), installed_packages()
    if is_hub_name(model.source):
        source = [content_hash(sources[1:]), str(Repository(HubName.parse(model.source)).name)]
    else:
        source = [content_hash(sources), _link_target(sources[0])]
    return {
        "source": source,
        "data": content_hash(_paths(spec.data, spec.reference, spec.calibration, labels)),
        "options": {key: " ".join(to_json(value).split()) for key, value in model.table.items()},
        "tensorrt": {name: packages[name] for name in sorted(packages) if "tensorrt" in name},
        "gpu": gpu and gpu.name,
        "trtsmith": trtsmith.__version__,
    }


def _paths(*given: Any) -> list[Path]:
    """List the files in these values. `FILE:NAME` stands for its file."""
    lists = (each if isinstance(each, list | tuple) else [each] for each in given if each)
    texts = (os.fspath(each) for listed in lists for each in listed)
    return [Path(t if os.path.exists(t) else t.rpartition(":")[0] or t) for t in texts]


def _link_target(path: Path) -> str:
    """Say where the links on a path lead, as other weights may lie beside the same graph there."""
    whole, real = path.absolute(), os.path.realpath(path)
    links = (each for each in (whole, *whole.parents) if each.is_symlink())
    return real if any(links) else ""


def _files_hash(manifest: Manifest, plan: Path) -> str:
    """Hash the files that only the build could name, such as a graph's external weights."""
    return content_hash(manifest.locate(file, plan) for file in manifest.source.files)


def _stale(model: Model, manifest: Manifest | None, stamp: dict[str, Any]) -> Iterator[str]:
    if manifest is None:
        yield "its engine is damaged" if model.output.exists() else "it was never built"
        return
    if not (before := manifest.made_from):
        yield "its engine was not built by make"
        return
    named = model.source, *model.keywords.get("operators", {}).values()
    if any(names_a_module(each) and not is_hub_name(each) for each in named):
        yield "it comes from a module, in which no change can be seen"
    changed = [key for key in _CHANGES if before.get(key) != stamp[key]]
    if "source" not in changed and before.get("files") != _files_hash(manifest, model.output):
        changed.append("source")
    yield from map(_CHANGES.__getitem__, changed)
    old, new = dict(before.get("options", {})), stamp["options"]
    if keys := sorted(key for key in old | new if old.get(key) != new.get(key)):
        yield f"its options changed: {', '.join(keys)}"
    files = [Path(model.keywords[key]) for key in _SIDE_OUTPUTS if key in model.keywords]
    yield from (f"'{file.name}' is missing" for file in files if not file.exists())
    samples, weights = samples_path(model.output), weights_path(model.output)
    processor = processor_path(model.output)
    for file, recorded, found in (
        (samples, manifest.samples_sha256, sha256([samples]) if samples.is_file() else None),
        (processor, manifest.processor_sha256, processor.is_file() and sha256([processor])),
        (weights, manifest.stripped_weights, weights_hash(weights)),
    ):
        if recorded and recorded != found:
            yield f"'{file.name}' is missing or damaged"
