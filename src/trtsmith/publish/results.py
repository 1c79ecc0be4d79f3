"""What `build` and `export` return, with the notes that explain it."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from trtsmith.compile.cache_writes import cache_writes
from trtsmith.core.shapes import Profile, spell
from trtsmith.core.tensors import TensorSpec, quoted
from trtsmith.core.units import size_in_words
from trtsmith.formats.manifest import manifest_path
from trtsmith.formats.options.precisions import CALIBRATED
from trtsmith.formats.padding import Padding
from trtsmith.formats.records import Repair, Trial
from trtsmith.graph.describe import input_specs, output_specs, precision_of
from trtsmith.graph.io import weight_bytes
from trtsmith.optimize.compiler import Compiler
from trtsmith.optimize.outcome import Fitted
from trtsmith.optimize.speed.beside_source import Speed
from trtsmith.passes.precision.arithmetic import Mix
from trtsmith.passes.precision.calibration import Calibration
from trtsmith.passes.workarounds import in_words
from trtsmith.prepare.repair import PreparedModel
from trtsmith.report.size.accounting import Size, account
from trtsmith.report.size.anatomy import dissect
from trtsmith.tasks.data.dataset import LEAST_FOR_HOLDING_OUT
from trtsmith.verification.results import Verification

COPIES_ITS_CACHE = (
    "This TensorRT cannot update a cache in place, so each step copies all of it. "
    "TensorRT-RTX 1.6 can."
)

_KERNEL_ALLOWANCE = 8 << 20  # What any engine may have beyond its weights without a remark.


@dataclass(frozen=True)
class ExportResult:
    path: Path
    size_bytes: int
    precision: str
    reference: str  # What ran the source.
    exporter: str | None
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    profiles: tuple[Profile, ...]
    repairs: tuple[Repair, ...]
    mix: Mix
    verification: Verification
    notes: tuple[str, ...]
    # Of a bundle, by name. Its own `mix`, `repairs` and `size` are those of its step.
    parts: dict[str, "ExportResult"] = field(default_factory=dict, kw_only=True)


@dataclass(frozen=True)
class BuildResult(ExportResult):
    manifest_path: Path
    size: Size
    tensorrt: str
    targets: tuple[str, ...]
    exact_profiles: tuple[Profile, ...]
    exact_profile_bytes: int  # What they add to the plan. On TensorRT proper, at most that.
    rewrites: dict[str, list[str]]  # The nodes that each rule replaced.
    trials: tuple[Trial, ...]
    samples_path: Path | None = None  # The file with which `verify` needs no source.
    speed: Speed | None = None  # If the engine could run here, and `layer_seconds` is not 0.


def export_result(
    model: PreparedModel, fitted: Fitted, calibration: Calibration | None, path: Path, size: int
) -> ExportResult:
    return ExportResult(
        path=path,
        size_bytes=size,
        precision=fitted.outcome.recipe.types.precision if fitted.mix.narrow_share else "fp32",
        reference=model.reference.ran_on,
        exporter=model.export.exporter,
        inputs=input_specs(fitted.outcome.graph),
        outputs=output_specs(fitted.outcome.graph),
        profiles=tuple(model.reference.profiles),
        repairs=model.repairs,
        mix=fitted.mix,
        verification=fitted.verification,
        notes=(*model.export.notes, *_notes(model, fitted, calibration), *fitted.notes),
    )


def _notes(model: PreparedModel, fitted: Fitted, calibration: Calibration | None) -> Iterator[str]:
    precision = fitted.outcome.recipe.types.precision
    if (own := precision_of(model.graph)) not in ("fp32", precision):
        yield f"The source already has parts in {own}, and they are kept."
    if precision != "fp32" and fitted.mix.narrow_share == 0:
        yield f"None of the arithmetic could be in {precision}: this is an FP32 graph."
    if not calibration or precision not in CALIBRATED:
        return
    if calibration.on_noise:
        yield "Calibrated on noise, so the ranges may be far from those of real inputs."
    elif not model.reference.spans_range:
        yield (
            f"Calibrated on {calibration.count} samples. The saved outputs are for samples that "
            "were not held out, which flatters the error."
        )
    elif model.reference.whole_calls:
        yield (
            f"Calibrated on {calibration.count} rows. Rows may affect each other, so whole calls "
            "judged the result. Those were not held out, which flatters the error."
        )
    elif calibration.held_out:
        yield f"Calibrated on {calibration.count} samples, and judged on others."
    else:
        yield (
            f"Calibrated and judged on the same {calibration.count} samples, which flatters "
            f"the error. With {LEAST_FOR_HOLDING_OUT} or more, some are held out."
        )


def build_result(
    compiler: Compiler, fitted: Fitted, calibration: Calibration | None, path: Path
) -> BuildResult:
    engine, plan, model = fitted.outcome, fitted.outcome.plan, compiler.model
    size = account(
        plan.size,
        dissect(plan.path.read_bytes()),
        model.graph,
        fitted.outcome.recipe.types.precision,
    )
    shared = export_result(model, fitted, calibration, path, plan.size)
    bound = {spec.name: spec for spec in plan.inputs + plan.outputs}
    recipe, title = engine.recipe, compiler.builder.toolchain.title
    assert engine.built is not None
    asked = [w for w in recipe.workarounds if compiler.spec.fp32_sums and not w.fault_at][:1]
    unasked = (w for w in recipe.workarounds if w not in asked)
    notes = [*shared.notes, *engine.built.notes, *(in_words(w, title) for w in unasked)]
    if (padding := Padding(plan.outputs)).axes:
        notes.append(
            "A size depends on the data, so the plan is padded, and has these further outputs: "
            f"{quoted(sorted(padding.counts))}. trtsmith reads them and gives the true shapes; "
            "any other runtime must do the same."
        )
    elif padding.counts:
        notes.append(
            "The plan has limited room for what depends on the data, and has these further "
            f"outputs: {quoted(sorted(padding.counts))}. trtsmith checks them, and any other "
            "runtime must do the same."
        )
    for spec in shared.inputs + shared.outputs:
        if (dtype := bound[spec.name].dtype) != spec.dtype:
            notes.append(f"TensorRT binds {spec.name!r} as {dtype}, not {spec.dtype}.")
    for name, elements in plan.values.items():
        notes.append(
            f"The values of {name!r} are a shape, and must lie in {spell(elements)}. See --values."
        )
    if not compiler.builder.toolchain.updates_in_place and any(cache_writes(engine.graph)):
        notes.append(COPIES_ITS_CACHE)
    if compiler.spec.configure:
        notes.append(
            "Your `configure` changed the builder. The recorded command cannot repeat that."
        )
    notes += _bloat(size, engine.graph)
    return BuildResult(
        **vars(replace(shared, inputs=plan.inputs, outputs=padding.outputs, notes=tuple(notes))),
        manifest_path=manifest_path(path),
        size=size,
        tensorrt=title,
        targets=compiler.builder.toolchain.targets,
        exact_profiles=recipe.exact_profiles,
        exact_profile_bytes=engine.built.exact_bytes,
        rewrites={name: list(nodes or ()) for name, nodes in recipe.rewrites.items()},
        trials=fitted.trials,
    )


def _bloat(size: Size, graph: ir.Model) -> Iterator[str]:
    weights = weight_bytes(graph)
    if size.total_bytes > max(1.5 * weights, weights + _KERNEL_ALLOWANCE):
        causes: collections.Counter[str] = collections.Counter()
        for part in (part for part in size.parts if part.cause != "weights"):
            causes[part.cause.partition(" of profile")[0]] += part.bytes
        ((cause, most),) = causes.most_common(1)
        yield (
            f"The engine ({size_in_words(size.total_bytes)}) is much larger than its weights "
            f"({size_in_words(weights)}), above all for {cause} ({size_in_words(most)}). "
            "`trtsmith inspect` shows its parts, and any remedies."
        )
