"""A source's graph, proven to compute what the source does."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from trtsmith.core.shapes import Profile
from trtsmith.errors import BuildError, InputError, ToleranceError, TrtsmithError
from trtsmith.graph.tidy import tidy
from trtsmith.onnx_runtime.runner import OnnxRunner
from trtsmith.sources.source import Source
from trtsmith.verification.blame import blame
from trtsmith.verification.reference import Suite

log = logging.getLogger(__name__)

EXPORT_TOLERANCE = 1e-3  # Both sides compute in FP32, so this is far above their rounding.


@dataclass(frozen=True)
class Exported:
    model: ir.Model  # Tidy.
    suite: Suite
    exporter: str | None
    notes: tuple[str, ...]


def faithful_graph(
    source: Source,
    profiles: Sequence[Profile],
    make_suite: Callable[[ir.Model], Suite],
    tolerance: float | None,
) -> Exported:
    """From the first exporter whose graph is right. `make_suite` is called once."""
    suite, failures = None, list[TrtsmithError]()
    for exporter in source.exporters:
        try:
            model = _tidy_graph(source, profiles, exporter)
            suite = suite or make_suite(model)
            if exporter:
                suite.add_shapes(source.runner(), source.doubtful)
                limit = EXPORT_TOLERANCE if tolerance is None else tolerance
                _check(source, exporter, model, suite, limit)
        except (BuildError, ToleranceError) as failure:
            if not exporter:
                raise
            failures.append(failure)
        else:
            notes = tuple(f"{exporter} was used, because {failure}" for failure in failures)
            return Exported(model, suite, exporter, notes)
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


def _tidy_graph(source: Source, profiles: Sequence[Profile], exporter: str | None) -> ir.Model:
    graph = source.graph(profiles, exporter)
    try:
        return tidy(graph, profiles)
    except InputError as error:
        if not exporter:
            raise
        raise _invalid(exporter, error) from error.__cause__


def _invalid(exporter: str, error: InputError) -> BuildError:
    return BuildError(f"{exporter} wrote an invalid graph: {error.__cause__ or error}")


def _check(source: Source, exporter: str, model: ir.Model, suite: Suite, tolerance: float) -> None:
    log.info("Checking the export against %s", source.framework)
    try:
        verification = suite.check(OnnxRunner(model, literal=True), tolerance)
    except InputError as error:
        raise _invalid(exporter, error) from error
    if verification.passed:
        return
    case, missed = suite.smallest_miss(verification)
    where = ""
    if any(other.passed for other in verification.cases):
        where = " It is right at other shapes, so a size or a branch may have been traced in."
    if not any("cannot be computed" in str(output.fault) for output in missed):
        found = blame(source.steps(case.inputs), model, case.inputs, tolerance)
        where += f" {found.in_words()}"
    raise ToleranceError(
        f"{exporter} wrote a graph that differs from {source.framework}. "
        f"{verification.first_miss()}{where}",
        verification,
    )
