"""Exports a source's graph, and proves that it computes what the source does."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from trtsmith.core.shapes import Profile, corner
from trtsmith.errors import BuildError, InputError, ToleranceError, TrtsmithError
from trtsmith.graph.describe import output_specs
from trtsmith.graph.limits import check_tensors
from trtsmith.graph.tidy import inferred_shapes, tidy
from trtsmith.onnx_runtime.runner import OnnxRunner
from trtsmith.sources.source import Source, SourceGraph
from trtsmith.spec.commands import ExportSpec
from trtsmith.spec.criteria import EVERY_OUTPUT
from trtsmith.stages.recording import record_reference
from trtsmith.stages.sampling import Samples
from trtsmith.verification.blame import blame
from trtsmith.verification.reference import Reference

log = logging.getLogger(__name__)

EXPORT_TOLERANCE = 1e-3  # Both sides compute in FP32, so this is far above their rounding.


@dataclass(frozen=True)
class Export:
    source: Source
    graph: SourceGraph  # Its model is tidy.
    exporter: str | None
    reference: Reference
    notes: tuple[str, ...]


def first_faithful_export(
    source: Source, profiles: Sequence[Profile], samples: Samples, spec: ExportSpec
) -> Export:
    """Try each exporter until a graph computes what the source does.

    The reference is recorded once, when the first graph is at hand.
    """
    reference, failures = None, list[TrtsmithError]()
    for exporter in source.exporters:
        try:
            graph = _tidy_export(source, profiles, exporter)
            reference = reference or record_reference(
                source,
                profiles,
                samples,
                spec,
                graph.model,
                output_specs(graph.model),
                graph.doubtful,
            )
            if exporter:
                _check(source, exporter, graph.model, reference)
        except (BuildError, ToleranceError) as failure:
            if not exporter:
                raise
            failures.append(failure)
        else:
            notes = (f"{exporter} was used, because {failure}" for failure in failures)
            of_data = samples.data.inputs.notes if samples.data.inputs else ()
            told_once = dict.fromkeys([*source.notes, *notes, *spec.notes, *of_data])
            return Export(source, graph, exporter, reference, tuple(told_once))
    told = "\n".join(map(str, failures))
    if wrong := next((f for f in failures if isinstance(f, ToleranceError)), None):
        raise ToleranceError(
            f"{told}\nThe exporter is at fault, not TensorRT. Write that part of the model with "
            "other operations, or try another --opset.",
            wrong.verification,
        )
    raise BuildError(
        f"{told}\nChange that part of the model, or try another --opset."
    ) from failures[0]


def _tidy_export(source: Source, profiles: Sequence[Profile], exporter: str | None) -> SourceGraph:
    graph = source.export(profiles, exporter)
    try:
        model = tidy(graph.model, profiles)
    except InputError as error:
        if not exporter:
            raise
        raise _invalid(exporter, error) from error.__cause__
    for profile in profiles:
        check_tensors(inferred_shapes(model, corner(profile, "max")))
    return graph.after(model)


def _invalid(exporter: str, error: InputError) -> BuildError:
    return BuildError(f"{exporter} wrote an invalid graph: {error.__cause__ or error}")


def _check(source: Source, exporter: str, model: ir.Model, whole: Reference) -> None:
    log.info("Checking the export against %s", source.framework)
    criteria = replace(whole.outputs.criteria, metrics={})
    reference = whole.judged_by(criteria).one_of_each_shape()
    tolerance = criteria.tolerances.get(EVERY_OUTPUT, EXPORT_TOLERANCE)
    try:
        verification = reference.check(OnnxRunner(model, literal=True), tolerance)
    except InputError as error:
        raise _invalid(exporter, error) from error
    if verification.passed:
        return
    case, missed = reference.smallest_miss(verification)
    where = ""
    if any(other.passed for other in verification.cases):
        where = " It is right at other shapes, so a size or a branch may have been traced in."
    if not any(output.unrunnable for output in missed):
        found = blame(source.steps(case.inputs), model, case.inputs, tolerance)
        where += f" {found.in_words()}"
    raise ToleranceError(
        f"{exporter} wrote a graph that differs from {source.framework}. "
        f"{verification.first_miss()}{where}",
        verification,
    )
