"""Lists the files that a source is made of, without loading it."""

import json
import os
from pathlib import Path
from typing import Any

from trtsmith.core.cache import CacheEntry
from trtsmith.core.contents import content_hash
from trtsmith.formats.hub_names import is_hub_name
from trtsmith.formats.options.groups import ModelOptions
from trtsmith.formats.planfile import PlanFile, engine_files, is_plan
from trtsmith.frontends.hub.folders import is_saved_model, saved_model
from trtsmith.frontends.sources.detect import detect, files_of


def source_files(source: Any, spec: ModelOptions) -> list[Path]:
    """A live model has none, and nor has a hub's name. Of a factory, only its own is known."""
    if not isinstance(source, str | os.PathLike) or is_hub_name(source):
        return []
    if is_saved_model(path := Path(source)):
        root, choice = saved_model(path, spec.trust_remote_code)
        weights = [] if choice.library else _external_weights(root / choice.path)
        return [*(root / file for file in choice.files), *weights]
    if origin := detect(source, spec.weights, spec.allow_pickle):
        return files_of(origin)
    if not is_plan(path):
        return [path, *_external_weights(path)]
    plan, files = PlanFile.read(path), engine_files(path)
    if manifest := plan.manifest:  # What it was built from is read again to explain it.
        named = *manifest.source.files, *(each.function for each in manifest.operators)
        files += (manifest.locate(each, plan.path) for each in named)
    return files


def _external_weights(graph: Path) -> list[Path]:
    entry = CacheEntry("hashes", "external weights", content_hash([graph]))
    if (listed := entry.read()) is None:
        from trtsmith.graph.io import weight_locations  # Importing onnx takes a while.

        entry.write(listed := json.dumps(weight_locations(graph)).encode())
    folders = dict.fromkeys([graph.parent.resolve(), graph.resolve().parent])
    return [file for name in json.loads(listed) for f in folders if (file := f / name).is_file()]
