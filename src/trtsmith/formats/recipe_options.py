"""`--recipe`: a manifest as the options of another build."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtsmith.core.files import existing_file
from trtsmith.core.shapes import with_batch
from trtsmith.errors import InputError
from trtsmith.formats import versioned
from trtsmith.formats.manifest import Manifest, manifest_path
from trtsmith.formats.options.commands import BuildSpec
from trtsmith.formats.options.groups import Ranges
from trtsmith.formats.options.recorded import keywords_in
from trtsmith.formats.planfile import SUFFIXES

Keywords = dict[str, Any]

SEARCH_AGAIN = "Leave out --recipe to search again."
_SEARCHING = ("tune", "layer_seconds", "calibrator", "save_calibration")
_SETTLED = ("precision", "fp16_io", "keep_wide", "fp32_sums")
# No manifest's word is enough to run code, to ship data, to verify less, or to choose a GPU.
_NOT_TAKEN = {
    "allow_pickle", "trust_remote_code", "store_samples", "record_paths", "allow_random", "device",
    "recipe", "search_trials", "search_seconds", "tune_seconds", *_SEARCHING,
}  # fmt: skip


def with_recipe(options: Mapping[str, Any]) -> tuple[BuildSpec, Manifest | None]:
    """Read the caller's options. Those of a recipe fill in what the caller left out."""
    given = {name: value for name, value in options.items() if value is not None}
    if not given.get("recipe"):
        return BuildSpec.of(options), None
    path = Path(BuildSpec(recipe=given["recipe"]).recipe or "")
    if path.suffix.lower() in SUFFIXES:
        raise InputError(f"--recipe takes the engine's manifest. Give '{manifest_path(path)}'.")
    manifest = Manifest.from_file(existing_file(path, "recipe"), SEARCH_AGAIN)
    with versioned.reading(f"The recipe '{path}'", SEARCH_AGAIN):
        recorded = recorded_keywords(manifest)
    recorded = _making_way_for(given, recorded, manifest)
    flags = {each.name: each.flag for each in BuildSpec.declared()}
    files = [each.name for each in BuildSpec.declared() if each.kind.files]
    if lacking := [flags[name] for name in files if name in recorded and name not in given]:
        raise InputError(
            f"The engine of '{path}' was built with {', '.join(lacking)}. No file is opened on a "
            "manifest's word, so give that again."
        )
    spec = BuildSpec.of(recorded | given)
    settled: Keywords = {name: recorded.get(name) for name in _SETTLED}
    before, idle = replace(spec, **settled), [name for name in _SEARCHING if getattr(spec, name)]
    if idle := idle + [n for n in _SETTLED if getattr(spec, n) != getattr(before, n)]:
        raise InputError(
            f"A recipe settles what {flags[idle[0]]} would change. Leave out one of the two."
        )
    return spec, manifest


def recorded_keywords(manifest: Manifest) -> Keywords:
    """Return the options that another build may take over."""
    if not manifest.command:
        raise ValueError("it records no command")
    words = manifest.command[3:]  # They follow the source.
    recorded = keywords_in(words[2:] if words[:1] == ("-o",) else words)
    if tuned := manifest.builder:
        recorded |= {name: getattr(tuned, name) for name in ("optimization_level", "aux_streams")}
    how = manifest.steps.preprocessing if manifest.steps else manifest.preprocessing
    if how and how.pixel_scale and recorded.keys() & {"mean", "std"}:  # A migration may say it.
        recorded["pixel_scale"] = how.pixel_scale
    return {name: value for name, value in recorded.items() if name not in _NOT_TAKEN}


def _making_way_for(given: Keywords, recorded: Keywords, manifest: Manifest) -> Keywords:
    """Drop or amend what the caller says in another way."""
    recorded = dict(recorded)
    if "shapes" in given:
        recorded.pop("batch", None)
    elif batch := Ranges(batch=given.get("batch")).batch:
        profiles = Ranges(shapes=recorded.get("shapes")).shapes or ()
        recorded["shapes"] = [with_batch(profile, batch) for profile in profiles] or None
    if "data" in given and "calibration" not in given and recorded.pop("calibration", None):
        how = manifest.preprocessing  # The calibration held it.
        recorded = (how.given() if how else {}) | recorded
    return recorded
