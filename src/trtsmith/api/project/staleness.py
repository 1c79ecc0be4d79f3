"""Tells whether all that went into an engine is known, and is still as it was."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import trtsmith
from trtsmith.api.project.file import Model
from trtsmith.core.contents import content_hash, files_under
from trtsmith.core.files import Snapshot, named_files, sha256
from trtsmith.core.records import to_json
from trtsmith.formats.hub_names import HubName, is_hub_name
from trtsmith.formats.manifest import Manifest
from trtsmith.formats.planfile import bounded_path, samples_path, weights_hash, weights_path
from trtsmith.formats.processor_file import processor_path
from trtsmith.formats.recipe_options import with_recipe
from trtsmith.frontends.hub.folders import Folder, files_in, is_saved_model
from trtsmith.frontends.hub.repository import Repository
from trtsmith.frontends.hub.source_files import source_files
from trtsmith.frontends.sources.detect import FACTORY
from trtsmith.runtime.cuda import find_gpu
from trtsmith.runtime.machine.survey import editable_packages, installed_packages

# Their code decides what a model's files compute.
_LIBRARIES = re.compile(
    "torch(vision)?|(sentence-)?transformers|timm|diffusers|peft|(tf-)?keras|tensorflow.*|paddle.*"
)
_CHANGES = {
    "source": "its source changed",
    "data": "its data changed",
    "libraries": "its framework changed",
    "tensorrt": "TensorRT changed",
    "gpu": "the GPU changed",
}


class Ingredients:
    """All that decides one engine, as it is now. The stamp holds in every checkout."""

    def __init__(self, model: Model) -> None:
        self.model, self.spec = model, (spec := with_recipe(model.keywords)[0])
        self.source, self.notes = model.source, tuple[str, ...]()
        if is_hub_name(model.source):
            repository = Repository(HubName.parse(model.source))
            self.source, self.notes = str(repository.name), repository.notes
            listed, within = repository.files, repository.name.path
        else:
            listed, within = files_in(Path(model.source)), ""
        self._is_adapter = Folder(self.source, Path(), listed, False).is_adapter(within)
        functions = (spec.operators or {}).values()
        graphs = [
            file for each in functions if not _is_code(each) for file in source_files(each, spec)
        ]
        sources = [*source_files(model.source, spec), *graphs, *spec.plugins]
        labels = None if isinstance(spec.labels, tuple) else spec.labels
        given = spec.data, spec.reference, spec.calibration, spec.recipe, labels
        data = [file for each in given for file in named_files(each)]
        self.snapshot = Snapshot(f for path in (*sources, *data) for f in files_under(path))
        gpu, packages = find_gpu(spec.device), installed_packages()
        libraries = filter(_LIBRARIES.fullmatch, () if self._is_onnx else packages)
        self.stamp: dict[str, Any] = {
            "source": [content_hash(sources), self.source if is_hub_name(self.source) else ""],
            "data": content_hash(data),
            "options": {key: _hashed(value) for key, value in model.table.items()},
            "libraries": {name: packages[name] for name in libraries},
            "tensorrt": {name: packages[name] for name in packages if "tensorrt" in name},
            "gpu": gpu and gpu.name,
            "trtsmith": trtsmith.__version__,
        }

    @property
    def _is_onnx(self) -> bool:
        return Path(self.source).suffix.lower() == ".onnx" and not is_hub_name(self.source)

    def unseen(self) -> str | None:
        """Name code that takes part in the build. It may import or read anything."""
        spec = self.spec
        is_pretrained = is_hub_name(self.source) or is_saved_model(Path(self.source))
        edited = self.stamp["libraries"].keys() & editable_packages() if is_pretrained else ()
        found = {
            "a factory": _is_code(self.source),
            "an operator's Python function": any(map(_is_code, (spec.operators or {}).values())),
            "a Python plugin": any(file.suffix.lower() == ".py" for file in spec.plugins),
            "an adapter's base model": self._is_adapter,
            "a pickle": spec.allow_pickle,
            "the model's own code": spec.trust_remote_code,
            "another interpreter's libraries": spec.python and not self._is_onnx,
            "a library that is installed as editable": edited,
        }
        return next(filter(found.get, found), None)


def why_stale(now: Ingredients, manifest: Manifest | None) -> Iterator[str]:
    output = now.model.output
    if manifest is None:
        yield "its engine is damaged" if output.exists() else "it was never built"
    elif not (before := manifest.made_from):
        yield "its engine was not built by make"
    elif before.get("trtsmith") != now.stamp["trtsmith"]:
        yield "trtsmith changed"
    elif code := now.unseen():
        yield f"it depends on {code}, in which no change can be seen"
    else:
        yield from _changes(before, now.stamp)
        yield from (f"'{f.name}' is missing" for f in now.spec.files("written") if not f.exists())
        yield from _damaged(manifest, now.model.plan)


def _changes(before: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    if not before.get("is_whole"):
        yield "its files changed during its last build"
    yield from (words for key, words in _CHANGES.items() if before.get(key) != now[key])
    old, new = dict(before.get("options", {})), now["options"]
    if keys := sorted(key for key in old | new if old.get(key) != new.get(key)):
        yield f"its options changed: {', '.join(keys)}"


def _damaged(manifest: Manifest, plan: Path) -> Iterator[str]:
    samples, weights, processor = samples_path(plan), weights_path(plan), processor_path(plan)
    bounded = bounded_path(plan)
    for file, recorded, found in (
        (samples, manifest.samples_sha256, samples.is_file() and sha256([samples])),
        (processor, manifest.processor_sha256, processor.is_file() and sha256([processor])),
        (
            bounded,
            bounded.exists() and manifest.bounded_sha256,
            bounded.is_file() and sha256([bounded]),
        ),
        (weights, manifest.stripped_weights, weights_hash(weights)),
    ):
        if recorded and recorded != found:
            yield f"'{file.name}' is missing or damaged"


def _is_code(source: str) -> bool:
    return bool(FACTORY.fullmatch(source)) and not os.path.exists(source)


def _hashed(value: Any) -> str:
    """Hide an option's value, which may be a path, from those who get the manifest."""
    return hashlib.sha256(to_json(value).encode()).hexdigest()[:16]
