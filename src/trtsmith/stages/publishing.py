"""Writing down what was made: the result object, its notes, and the manifest."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtsmith import __version__
from trtsmith.artifact.manifest import FORMAT_VERSION, manifest_path
from trtsmith.compile.builder import Builder
from trtsmith.compile.capability import can_refit
from trtsmith.compile.settings import Plan, Toolchain
from trtsmith.core.files import sha256
from trtsmith.core.shapes import spell
from trtsmith.core.tensors import as_names
from trtsmith.core.units import size_in_words
from trtsmith.graph.describe import input_specs, output_specs, precision_of
from trtsmith.graph.io import weight_bytes
from trtsmith.precision.calibration import LEAST_FOR_HOLDING_OUT
from trtsmith.precision.kinds import CALIBRATED
from trtsmith.runtime.refit import weights_hash
from trtsmith.size.accounting import Size, account
from trtsmith.size.anatomy import dissect
from trtsmith.stages.command import command_line
from trtsmith.stages.compiling import Forged
from trtsmith.stages.fitting import Candidate
from trtsmith.stages.results import BuildResult, ExportResult, Trial
from trtsmith.stages.task import Task
from trtsmith.tensorrt.plugins import plugin_files

_KERNEL_ALLOWANCE = 8 << 20  # What any engine may have beyond its weights without a remark.


def export_result(
    task: Task, chosen: Candidate, path: Path, size: int, notes: Sequence[str] = ()
) -> ExportResult:
    graph = chosen.result.graph
    return ExportResult(
        path=path,
        size_bytes=size,
        precision=chosen.lowering.recipe.precision,
        reference=task.suite.reference,
        exporter=task.exported.exporter,
        inputs=input_specs(graph),
        outputs=output_specs(graph),
        profiles=task.profiles,
        repairs=task.repairs,
        mix=chosen.lowering.mix(),
        verification=chosen.result.verification,
        notes=(*_notes(task, chosen), *notes),
    )


def _notes(task: Task, chosen: Candidate) -> Iterator[str]:
    precision, calibration = chosen.lowering.recipe.precision, task.calibration
    yield from (*task.source.notes, *task.exported.notes)
    if (own := precision_of(task.model)) not in ("fp32", precision):
        yield f"The source already has parts in {own}, and they are kept."
    if precision != "fp32" and chosen.lowering.mix().narrow_share == 0:
        yield f"None of the arithmetic could be in {precision}: this is an FP32 graph."
    if calibration and precision in CALIBRATED:
        if calibration.on_noise:
            yield "Calibrated on noise, so the ranges may be far from those of real inputs."
        elif calibration.held_out:
            yield f"Calibrated on {calibration.count} samples, and judged on others."
        else:
            yield (
                f"Calibrated and judged on the same {calibration.count} samples, which flatters "
                f"the error. With {LEAST_FOR_HOLDING_OUT} or more, some are held out."
            )


def build_result(
    task: Task, chosen: Candidate[Forged], path: Path, builder: Builder, trials: list[Trial]
) -> BuildResult:
    forged, toolchain = chosen.result, builder.toolchain
    anatomy = dissect(forged.plan.path.read_bytes())
    size = account(forged.plan.size, anatomy, task.model, chosen.lowering.recipe.precision)
    shared = export_result(task, chosen, path, forged.plan.size)
    bound = {spec.name: spec for spec in forged.plan.inputs + forged.plan.outputs}
    narrowed = [
        f"TensorRT binds {spec.name!r} as {bound[spec.name].dtype}, not {spec.dtype}."
        for spec in shared.inputs + shared.outputs
        if bound[spec.name].dtype != spec.dtype
    ]
    ranged = [
        f"The values of {name!r} are a shape, and must lie in {spell(elements)}. See --values."
        for name, elements in forged.plan.values.items()
    ]
    shared = dataclasses.replace(
        shared,
        inputs=forged.plan.inputs,
        outputs=forged.plan.outputs,
        notes=(*shared.notes, *forged.notes, *narrowed, *ranged, *_bloat(size, chosen, builder)),
    )
    return BuildResult(
        **vars(shared),
        manifest_path=manifest_path(path),
        size=size,
        tensorrt=toolchain.title,
        targets=toolchain.targets,
        exact_profiles=forged.plan.profiles[len(task.profiles) :],
        exact_profile_bytes=forged.exact_bytes,
        rewrites=forged.rewrites,
        trials=tuple(trials),
    )


def _bloat(size: Size, chosen: Candidate[Forged], builder: Builder) -> Iterator[str]:
    weights = weight_bytes(chosen.result.graph)
    if size.total_bytes > max(1.5 * weights, weights + _KERNEL_ALLOWANCE):
        causes: collections.Counter[str] = collections.Counter()
        for part in (part for part in size.parts if part.cause != "weights"):
            causes[part.cause.partition(" of profile")[0]] += part.bytes
        ((cause, most),) = causes.most_common(1)
        stripping = "--strip-weights keeps the weights outside it"
        if not can_refit(builder):
            stripping = f"{builder.toolchain.title} cannot strip weights here"
        yield (
            f"The engine ({size_in_words(size.total_bytes)}) is much larger than its weights "
            f"({size_in_words(weights)}), above all for {cause} ({size_in_words(most)}). "
            f"`trtsmith inspect` shows the remedies; {stripping}."
        )


def _values(task: Task, plan: Plan) -> dict[str, Any]:
    """As `--values` takes them: what was frozen, and the ranges that the engine has."""
    given = (task.request.values or {}).items()
    return {name: v if isinstance(v, str) else np.asarray(v).tolist() for name, v in given} | {
        name: ",".join(":".join(map(str, axis)) for axis in elements)
        for name, elements in plan.values.items()
    }


def manifest(
    task: Task,
    chosen: Candidate[Forged],
    toolchain: Toolchain,
    result: BuildResult,
    weights: Path | None,
) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "trtsmith": __version__,
        "source": {
            "path": task.source.name,
            "sha256": task.source.sha256,
            "framework": task.source.framework,
            "exporter": result.exporter,
        },
        "command": command_line(task.source.name, task.request, result),
        "plan": {"bytes": result.size_bytes, "sha256": sha256([chosen.result.plan.path])},
        "stripped_weights": weights and weights_hash(weights),
        "tensorrt": {"flavour": toolchain.flavour, "version": toolchain.version},
        "targets": result.targets,
        "inputs": result.inputs,
        "outputs": result.outputs,
        "profiles": result.profiles,
        "exact_profiles": result.exact_profiles,
        "uint8_images": task.request.images,
        "preprocessing": task.request.preprocessing.over(
            task.calibration.preprocessing if task.calibration else None
        ),
        "structure": task.source.structure(),
        "independent_samples": task.independent_samples,
        "precision": result.precision,
        "narrow_share": result.mix.narrow_share,
        "recipe": chosen.lowering.recipe,
        "repairs": result.repairs,
        "cut_at": as_names(task.request.cut_at),
        "values": _values(task, chosen.result.plan),
        "plugins": [{"path": p, "sha256": sha256([p])} for p in plugin_files(task.request.plugins)],
        "rewrites": result.rewrites,
        "trials": result.trials,
        "notes": result.notes,
        "verification": result.verification,
    }
