"""`--recipe`: makes an engine with the choices that a manifest records, and with no search."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtsmith.core.files import existing_file
from trtsmith.core.tensors import some_names
from trtsmith.errors import InputError, ToleranceError
from trtsmith.formats import versioned
from trtsmith.formats.manifest import Manifest, manifest_path
from trtsmith.formats.options.commands import BuildSpec
from trtsmith.formats.options.precisions import CALIBRATED
from trtsmith.formats.options.recorded import keywords_in
from trtsmith.formats.planfile import SUFFIXES
from trtsmith.optimize.compiler import CompiledEngine, Compiler
from trtsmith.optimize.precision import Fitted
from trtsmith.optimize.variants import Variant, edited
from trtsmith.passes.precision.fitting import PrecisionSearch
from trtsmith.passes.precision.recipe import Recipe

_ADVICE = "Leave out --recipe to search again."
_SEARCHING = ("tune", "layer_seconds", "save_calibration")
_SETTLED = ("precision", "fp16_io", "keep_wide")
# No manifest's word is enough to run code, to ship data, or to choose a GPU.
_NOT_TAKEN = {
    "allow_pickle", "trust_remote_code", "store_samples", "record_paths", "device", "recipe",
    "calibrator", "search_trials", "search_seconds", "tune_seconds", *_SEARCHING,
}  # fmt: skip


def with_recipe(options: Mapping[str, Any]) -> tuple[BuildSpec, Manifest | None]:
    """Read the caller's options. Those of a recipe fill in what the caller left out."""
    given = {name: value for name, value in options.items() if value is not None}
    if not given.get("recipe"):
        return BuildSpec.of(options), None
    path = Path(BuildSpec(recipe=given["recipe"]).recipe or "")
    if path.suffix.lower() in SUFFIXES:
        raise InputError(f"--recipe takes the engine's manifest. Give '{manifest_path(path)}'.")
    manifest = Manifest.from_file(existing_file(path, "recipe"), _ADVICE)
    with versioned.reading(f"The recipe '{path}'", _ADVICE):
        recorded = _recorded_keywords(manifest)
    declared = {each.name: each for each in BuildSpec.declared()}
    files = [name for name in recorded if declared[name].kind.files]
    if lacking := [declared[name].flag for name in files if name not in given]:
        raise InputError(
            f"The engine of '{path}' was built with {', '.join(lacking)}. No file is opened on a "
            "manifest's word, so give that again."
        )
    spec = BuildSpec.of(recorded | given)
    settled: dict[str, Any] = {name: recorded.get(name) for name in _SETTLED}
    before = replace(spec, **settled)
    idle = [name for name in _SEARCHING if getattr(spec, name)]
    if idle := idle + [n for n in _SETTLED if getattr(spec, n) != getattr(before, n)]:
        flag = declared[idle[0]].flag
        raise InputError(f"A recipe settles what {flag} would change. Leave out one of the two.")
    return spec, manifest


def _recorded_keywords(manifest: Manifest) -> dict[str, Any]:
    if not manifest.command:
        raise ValueError("it records no command")
    words = manifest.command[3:]  # They follow the source.
    recorded = keywords_in(words[2:] if words[:1] == ("-o",) else words)
    if tuned := manifest.builder:
        recorded |= {name: getattr(tuned, name) for name in ("optimization_level", "aux_streams")}
    return {name: value for name, value in recorded.items() if name not in _NOT_TAKEN}


def replay(compiler: Compiler, manifest: Manifest) -> Fitted[CompiledEngine]:
    """Build and verify one engine. If it misses, nothing else is tried."""
    model, spec, recipe = compiler.model, compiler.spec, Recipe(**vars(manifest.recipe))
    prepared = recipe.prepare(model.graph)
    names = {str(node.name) for node in prepared.graph.all_nodes()}
    _require_fit([name for name in recipe.wide | recipe.unquantised if name not in names])
    typed, same_ranges = recipe.apply(prepared), manifest.profiles == (*model.reference.profiles,)
    idle = (p for p in compiler.exact_profiles if same_ranges and p not in manifest.exact_profiles)
    variant = Variant(
        manifest.rewrites,
        compiler.builder.settings,
        workarounds=manifest.workarounds,
        idle=tuple(idle),
    )
    _, rewritten, applied = edited(typed, variant)
    _require_fit(
        [rule for rule, nodes in manifest.rewrites.items() if rewritten.get(rule) != nodes]
    )
    _require_fit(
        [each.fault_at for each in manifest.workarounds if each not in applied.workarounds]
    )
    engine = compiler.build_and_check(typed, variant)
    if not (found := engine.verification).passed:
        raise ToleranceError(f"{found.first_miss()} {_ADVICE}", found)
    account = PrecisionSearch(
        model.graph, recipe.precision, model.reference, spec, None, model.runnable, {}
    )
    account.recipe = recipe
    notes = ["Built from a recipe, with no search."]
    if recipe.precision in CALIBRATED:
        notes.append("The ranges of the activations are the recipe's. Nothing was calibrated.")
    if manifest.source.sha256 != model.export.source.sha256:
        notes.append("The recipe was made for other weights, or for another model.")
    return Fitted(recipe, account.mix(), engine, tuple(notes))


def _require_fit(misfits: list[str]) -> None:
    if misfits:
        raise InputError(
            f"The recipe does not fit this model's graph, at {some_names(misfits)}. {_ADVICE}"
        )
