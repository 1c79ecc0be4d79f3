"""The main job."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtsmith.api.bench import time_files
from trtsmith.api.generating import make_bundle
from trtsmith.compile.builder import Builder
from trtsmith.compile.capability import require_abilities
from trtsmith.compile.configuring import Extras
from trtsmith.core.files import PathLike
from trtsmith.core.resources import limited_to
from trtsmith.core.staging import Staging, identity
from trtsmith.formats.bundle import names_a_bundle
from trtsmith.formats.manifest import manifest_path
from trtsmith.formats.options.commands import BuildSpec
from trtsmith.formats.options.groups import BuilderSettings, BundleOptions, refuse_without_bundle
from trtsmith.formats.options.options import takes
from trtsmith.formats.recipe_options import with_recipe
from trtsmith.frontends.hub.opening import resolve
from trtsmith.frontends.sources.opening import open_source
from trtsmith.frontends.sources.pixel_inputs import pixel_inputs
from trtsmith.optimize.bounded import build_bounded
from trtsmith.optimize.calibration import calibrate
from trtsmith.optimize.compiler import Compiler
from trtsmith.optimize.driver import Driver
from trtsmith.optimize.kept_kernels import keep_kernels
from trtsmith.optimize.outcome import Outcome
from trtsmith.optimize.replay import replay
from trtsmith.optimize.search import EngineSearch
from trtsmith.optimize.speed.beside_source import beside_source
from trtsmith.optimize.speed.clock import Clock
from trtsmith.prepare.export import first_faithful_export
from trtsmith.prepare.repair import blockers_first, make_buildable, repair
from trtsmith.prepare.samples import choose_samples, open_data
from trtsmith.prepare.steps import surround
from trtsmith.publish.files import header_for, publish_engine, reserve_outputs
from trtsmith.publish.results import BuildResult
from trtsmith.report.measures import along_layers
from trtsmith.report.page import CheckedModel, Page, write_page
from trtsmith.runtime.cuda import find_gpu


@takes(BuildSpec)
def build(source: Any, output: PathLike, **options: Any) -> BuildResult:
    """Build a TensorRT engine, verify it, and write it with its manifest.

    `source` is a model's file or folder, a name such as "hf://microsoft/resnet-50", a factory such
    as "models.py:make_unet", or a live PyTorch, Paddle or Keras model, which is left unchanged.
    Nothing is written unless all succeeds. A result that misses its tolerance raises
    `ToleranceError`. An `output` that ends in .bundle gets all parts of a model that generates.
    """
    if names_a_bundle(output):
        return make_bundle(source, Path(output), BuildSpec.of(options), build)
    spec, recipe = with_recipe(options)
    refuse_without_bundle(spec, BundleOptions)
    source, spec = resolve(source, spec)
    in_place = spec.recipe and identity(Path(spec.recipe)) == identity(manifest_path(Path(output)))
    read = (replace(spec, recipe=None) if in_place else spec).files("read")
    data, extras = open_data(spec, spec.for_files), Extras.of(spec.timing_cache, spec.configure)
    with (
        limited_to(spec.jobs),
        open_source(
            source, spec, None if spec.frames else data.inputs, pixel_inputs(spec)
        ) as source,
        Builder(spec.part(BuilderSettings), find_gpu(spec.device), spec.plugins, extras) as builder,
        contextlib.ExitStack() as unpublished,
    ):
        staging = unpublished.enter_context(Staging(protect=[*source.files, *data.files, *read]))
        outputs = reserve_outputs(staging, output, spec)
        require_abilities(builder, spec)
        source, profiles, data = surround(source, data, spec)
        header = header_for(source, profiles, spec)
        samples = choose_samples(data, source, profiles, spec)
        with blockers_first(builder, source, profiles):
            export = first_faithful_export(source, profiles, samples, spec)
        model = repair(export, spec)
        if builder.shares_memory:
            source.unload()
        model = make_buildable(builder, model, spec.bound, recipe.lowered if recipe else ())
        calibration = samples.calibration if recipe else calibrate(model, samples, spec)
        driver = Driver(model, spec, compiler := Compiler(builder, model, spec))
        if recipe:
            fitted = replay(driver, recipe, samples)
        else:
            clock = Clock() if builder.toolchain.runs_here else None
            fitted = EngineSearch(driver, outputs.target).fastest(calibration, clock)
        kernels = keep_kernels(compiler, fitted.outcome.plan)
        bounded = build_bounded(compiler, fitted.outcome)
        result = publish_engine(compiler, fitted, calibration, outputs, header, kernels, bounded)
        if outputs.page:
            write_page(outputs.page, _page(compiler, fitted.outcome, result, outputs.main))
        unpublished.close()  # Whatever befalls the timing, the engine is kept.
        if builder.toolchain.runs_here and spec.layer_seconds != 0:
            speed = beside_source(compiler, fitted.outcome.plan, bounded.plan if bounded else None)
            if isinstance(speed, str):
                return replace(result, notes=(*result.notes, speed))
            result = replace(result, speed=speed)
    return result


def _page(compiler: Compiler, engine: Outcome, result: BuildResult, plan: Path) -> Page:
    model, spec, timed = compiler.model, compiler.spec, None
    # Timing loads the plan in this process, and that of a version-compatible one holds code.
    if result.verification.engine_executed and not spec.version_compatible:
        timed = time_files([plan], [result.path], model.reference, spec.plugins, spec.device)
    errors = along_layers(model.graph, engine.graph, model.reference) if model.runnable else []
    found = result.verification, errors, None, result.notes, model.export.source.around
    checked = CheckedModel(str(result.path), *found)
    title = (
        f"build {Path(spec.pretrained.name if spec.pretrained else model.export.source.name).name}"
    )
    return Page(title, [checked], result, timed, size=result.size)
