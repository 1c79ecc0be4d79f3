"""Writes what a conversion made: the graph or the plan, the manifest, and the files beside them."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtsmith import __version__
from trtsmith.core.files import PathLike, sha256, writing
from trtsmith.core.records import plain
from trtsmith.core.shapes import Profile, corner
from trtsmith.core.staging import Staging
from trtsmith.core.tensors import defaults_of, is_mask, state_of
from trtsmith.errors import InputError
from trtsmith.formats import records
from trtsmith.formats.carried import STRUCTURE, as_metadata
from trtsmith.formats.kernels_file import kernels_path, write_kernels
from trtsmith.formats.manifest import FORMAT_VERSION, Manifest, manifest_path, relative_paths
from trtsmith.formats.options.commands import BuildSpec, ExportSpec
from trtsmith.formats.options.criteria import EVERY_OUTPUT, named_metrics
from trtsmith.formats.options.groups import Preprocessing, Pretrained
from trtsmith.formats.options.named_sizes import resolve_sizes
from trtsmith.formats.options.precisions import CALIBRATED, TOLERANCES
from trtsmith.formats.padding import Padding
from trtsmith.formats.planfile import (
    SUFFIXES,
    bounded_path,
    metadata_header,
    samples_path,
    time_saving_files,
    weights_hash,
    weights_path,
)
from trtsmith.formats.privacy import remember_names, without_training_data
from trtsmith.formats.processor_file import METADATA_KEY, as_json, processor_path
from trtsmith.frontends.sources.equivalents import operator_records
from trtsmith.frontends.sources.pixel_inputs import pixel_inputs
from trtsmith.frontends.sources.source import Source
from trtsmith.frontends.sources.with_steps import WithSteps
from trtsmith.graph.describe import input_specs
from trtsmith.graph.io import without_remarks, write_model
from trtsmith.optimize.bounded import Bounded
from trtsmith.optimize.compiler import Compiler
from trtsmith.optimize.kept_kernels import KeptKernels
from trtsmith.optimize.outcome import Fitted
from trtsmith.optimize.speed.roofline import work_of
from trtsmith.passes.precision.calibration import Calibration, save_calibration
from trtsmith.prepare.repair import PreparedModel
from trtsmith.prepare.steps import recorded_steps
from trtsmith.publish.results import BuildResult, ExportResult, build_result, export_result
from trtsmith.publish.samples import store_samples


@dataclass(frozen=True)
class Outputs:
    """Where each file is written until all are published."""

    target: Path  # The main file's final path.
    main: Path
    calibration: Path | None
    graph: Path | None = None
    weights: Path | None = None
    page: Path | None = None
    samples: Path | None = None
    processor: Path | None = None


def reserve_outputs(staging: Staging, target: PathLike, spec: ExportSpec) -> Outputs:
    """Claim every path before the work starts, so that a bad one costs no time."""
    suffixes = SUFFIXES if isinstance(spec, BuildSpec) else (".onnx",)
    main = staging.path(target := Path(target), *suffixes)
    outputs = Outputs(target, main, staging.if_asked(spec.save_calibration))
    if not isinstance(spec, BuildSpec):
        return outputs
    staging.path(manifest_path(target))
    weights = staging.path(weights_path(target)) if spec.strip_weights else None
    graph, page = staging.if_asked(spec.save_onnx), staging.if_asked(spec.report)
    samples = staging.path(samples_path(target))
    staging.drop_unless_written(samples_path(target))  # It may hold data from an earlier build.
    processor = staging.path(processor_path(target)) if _stored_processor(spec) else None
    staging.drop_unless_written(processor_path(target))
    for optional in time_saving_files(target):
        staging.path(optional)
        staging.drop_unless_written(optional)
    return replace(
        outputs, graph=graph, weights=weights, page=page, samples=samples, processor=processor
    )


def _stored_processor(spec: ExportSpec) -> bytes:
    """Return the model's processor, if `run` has a use for it."""
    processor = spec.processor
    return (
        as_json(processor)
        if processor and (processor.task or processor.reads or processor.picture_fault)
        else b""
    )


def header_for(source: Source, profiles: Sequence[Profile], spec: BuildSpec) -> bytes:
    """Return what goes ahead of the plan: nothing, unless Ultralytics' loader is to read it."""
    if not spec.ultralytics_header:
        return b""
    metadata = without_training_data(source.metadata)
    if not {"names", "task"} <= metadata.keys():
        raise InputError(
            "--ultralytics-header needs the class names and the task, which this model does not "
            "state. Build from Ultralytics' own model, or the ONNX file that it exports."
        )
    if spec.frames or spec.decode:
        raise InputError("Ultralytics' loader prepares and decodes by itself. Drop its header.")
    if len(axes := next(iter(profiles[0].values()), ())) == 4:  # The source's may be others.
        metadata |= {"batch": str(axes[0].max), "imgsz": str([axes[2].opt, axes[3].opt])}
    return metadata_header(metadata)


def _steps(
    model: PreparedModel, calibration: Calibration | None, spec: ExportSpec
) -> records.Steps | None:
    how = spec.for_files.over(Preprocessing(**calibration.preprocessing) if calibration else None)
    return recorded_steps(model.export.source, model.reference.profiles, spec, how)


def _verified(model: PreparedModel, fitted: Fitted) -> records.Verified:
    reference = model.reference
    return records.Verified(
        tuple(reference.profiles),
        reference.independent_samples,
        fitted.mix.narrow_share,
        reference.non_finite_outputs(),
    )


def _for_shipping(
    model: PreparedModel, fitted: Fitted, calibration: Calibration | None, spec: ExportSpec
) -> ir.Model:
    """Return the graph with what `run` needs in its metadata."""
    graph = without_remarks(fitted.outcome.graph)
    graph.metadata_props.pop(STRUCTURE, None)  # The source's may no longer hold.
    steps, structure = _steps(model, calibration, spec), model.export.graph.structure
    graph.metadata_props.update(as_metadata(steps, _verified(model, fitted), structure))
    if processor := _stored_processor(spec):
        graph.metadata_props[METADATA_KEY] = processor.decode()
    return graph


def publish_graph(
    model: PreparedModel,
    fitted: Fitted,
    calibration: Calibration | None,
    outputs: Outputs,
    spec: ExportSpec,
) -> ExportResult:
    if calibration and outputs.calibration:
        save_calibration(calibration, outputs.calibration)
    size = write_model(_for_shipping(model, fitted, calibration, spec), outputs.main)
    model.export.source.require_unchanged()
    return export_result(model, fitted, calibration, outputs.target, size)


def publish_engine(
    compiler: Compiler,
    fitted: Fitted,
    calibration: Calibration | None,
    outputs: Outputs,
    header: bytes = b"",
    kernels: KeptKernels | None = None,
    bounded: Bounded | None = None,
) -> BuildResult:
    if calibration and outputs.calibration:
        save_calibration(calibration, outputs.calibration)
    if outputs.processor:
        with writing(processor_path(outputs.target)):
            outputs.processor.write_bytes(_stored_processor(compiler.spec))
    if kernels:
        with writing(kernels_path(outputs.target)):
            write_kernels(kernels_path(outputs.main), *kernels)
    if bounded:
        with writing(bounded_path(outputs.target)):
            shutil.copyfile(bounded.plan.path, file := bounded_path(outputs.main))
            if bounded.kernels:
                write_kernels(kernels_path(file), *bounded.kernels)
    for path in filter(None, (outputs.graph, outputs.weights)):
        write_model(_for_shipping(compiler.model, fitted, calibration, compiler.spec), path)
    with writing(outputs.target), outputs.main.open("wb") as main:
        main.write(header)
        with fitted.outcome.plan.path.open("rb") as plan:
            shutil.copyfileobj(plan, main)
    result = build_result(compiler, fitted, calibration, outputs.target)
    if outputs.samples and compiler.spec.store_samples != "none":
        notes = store_samples(compiler, fitted, outputs.samples)
        stored = samples_path(outputs.target) if outputs.samples.exists() else None
        result = replace(result, notes=(*result.notes, *notes), samples_path=stored)
    compiler.model.export.source.require_unchanged()
    manifest = _manifest(compiler, fitted, calibration, result, outputs)
    manifest.write_for_shipping(outputs.main)
    remember_names(manifest.document)
    return result


def _manifest(
    compiler: Compiler,
    fitted: Fitted,
    calibration: Calibration | None,
    result: BuildResult,
    outputs: Outputs,
) -> Manifest:
    spec, export, toolchain = compiler.spec, compiler.model.export, compiler.builder.toolchain
    source, steps = export.source, _steps(compiler.model, calibration, spec)
    values = {
        n: v if isinstance(v, str) else np.asarray(v).tolist()
        for n, v in (spec.values or {}).items()
    }
    for name, elements in fitted.outcome.plan.values.items():
        values[name] = ",".join(":".join(map(str, axis)) for axis in elements)
    options = _repeatable(compiler, result).words()
    named = spec.pretrained or Pretrained(source.name)
    command = "trtsmith", "build", named.name, "-o", os.path.abspath(result.path), *options
    files = () if named.revision else tuple(map(os.path.abspath, source.files))
    stored_samples = outputs.samples if result.samples_path else None
    bounded = bounded_path(outputs.main)
    return Manifest(
        format_version=FORMAT_VERSION,
        trtsmith=__version__,
        source=records.SourceRecord(
            named.name, source.sha256, source.framework, result.exporter, files, named.revision
        ),
        command=command,
        relative_paths=relative_paths([*command, *files], result.path),
        samples_sha256=sha256([stored_samples]) if stored_samples else None,
        processor_sha256=sha256([outputs.processor]) if outputs.processor else None,
        bounded_sha256=sha256([bounded]) if bounded.exists() else None,
        plan=records.PlanRecord(result.size_bytes, sha256([fitted.outcome.plan.path])),
        stripped_weights=weights_hash(outputs.weights) if outputs.weights else None,
        tensorrt=records.TensorrtRecord(toolchain.flavour, toolchain.version),
        targets=result.targets,
        inputs=result.inputs,
        outputs=result.outputs,
        optional_inputs=defaults_of(source.inputs),
        state=state_of(input_specs(fitted.outcome.graph)),
        sizes=tuple(resolve_sizes(spec.sizes, result.profiles)),
        uint8_images=pixel_inputs(spec),
        preprocessing=steps.for_files if steps else Preprocessing(),
        steps=steps,
        structure=export.graph.structure,
        independent_samples=export.reference.independent_samples,
        precision=result.precision,
        narrow_share=result.mix.narrow_share,
        non_finite_outputs=export.reference.non_finite_outputs(),
        repairs=result.repairs,
        padded=Padding(fitted.outcome.plan.outputs).axes,
        cut_at=spec.cut_at,
        values=values,
        plugins=tuple(records.PluginRecord(str(path), sha256([path])) for path in spec.plugins),
        operators=operator_records(spec.operators or {}),
        work=work_of(compiler.model.graph, corner(result.profiles[0], "opt")),
        trials=result.trials,
        notes=result.notes,
        tolerances=dict(spec.tolerance or {}),
        metrics=named_metrics(spec.metrics),
        output_kinds=export.reference.outputs.kinds,
        verification=plain(result.verification),
        **fitted.outcome.recipe.as_manifest_keys(),
    )


def _repeatable(compiler: Compiler, result: BuildResult) -> BuildSpec:
    """Return the spec with what a command could not find out again: its choice, and its inputs."""
    spec, source = compiler.spec, compiler.model.export.source
    tolerances, outputs = dict(spec.tolerance or {}), result.verification.by_output()
    if TOLERANCES[result.precision] != spec.allowed_error:
        tolerances.setdefault(EVERY_OUTPUT, spec.allowed_error)
    # The choice is named only where that leaves the samples and each output's limit as they were.
    alike = (result.precision in CALIBRATED or not spec.calibrates) and (
        tolerances == (spec.tolerance or {})
        or all(o.tolerance == spec.allowed_error for o in outputs)
    )
    if spec.precision == "auto" and alike:
        method = result.mix.calibrator
        spec = replace(spec, precision=result.precision, tolerance=tolerances, calibrator=method)
    in_memory = spec.data is not None and not isinstance(spec.data, str | os.PathLike)
    if source.framework and (in_memory or spec.example_inputs is not None):
        own = source.inner.inputs if isinstance(source, WithSteps) else source.inputs
        dtypes = {each.name: each.dtype for each in own if each.name not in spec.uint8_images}
        shapes = source.around.profiles if source.around else result.profiles
        spec = replace(spec, shapes=tuple(shapes), dtypes={**(spec.dtypes or {}), **dtypes})
        left_out = (compiler.model.export.graph.structure or {}).get("left_out", ())
        spec = replace(spec, leave_out=tuple(filter(is_mask, left_out)))
    return spec
