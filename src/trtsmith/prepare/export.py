"""Exports a source's graph, and proves that it computes what the source does."""

import itertools
import logging
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from trtsmith.core.shapes import Profile, admits, corner, fixed_axes
from trtsmith.errors import BuildError, InputError, ToleranceError, TrtsmithError
from trtsmith.formats.options.commands import ExportSpec
from trtsmith.formats.options.criteria import EVERY_OUTPUT, Criteria
from trtsmith.formats.options.precisions import TOLERANCES
from trtsmith.frontends.frameworks.adapter import FREE_SIZES
from trtsmith.frontends.sources.framework import DECOMPOSITION
from trtsmith.frontends.sources.source import Source, SourceGraph
from trtsmith.graph.branches import branch_shapes
from trtsmith.graph.describe import output_specs
from trtsmith.graph.limits import check_tensors
from trtsmith.graph.tidy import inferred_shapes, tidy
from trtsmith.prepare.blame import blame
from trtsmith.prepare.cache import exported
from trtsmith.prepare.reference import record_reference
from trtsmith.prepare.samples import Samples
from trtsmith.runtime.onnxruntime.runner import OnnxRunner, can_run
from trtsmith.runtime.onnxruntime.sessions import unknown_operator
from trtsmith.verification.cases import ORDERS
from trtsmith.verification.reference import Reference
from trtsmith.verification.results import CaseResult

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

    The reference is recorded when the first graph is at hand, and again for one that was traced at
    another size or with free sizes, as that may have other doubtful shapes.
    """
    reference, failures = None, list[TrtsmithError]()
    for exporter, traced in _attempts(source, profiles, failures):
        reference = reference if traced is profiles and exporter != FREE_SIZES else None
        try:
            graph = _tidy_export(source, traced, exporter, spec)
            _refuse_idle_functions(source, graph)
            reference = reference or record_reference(
                source,
                profiles,
                samples,
                spec,
                graph.model,
                output_specs(graph.model),
                [*graph.doubtful, *branch_shapes(graph.model, profiles)],
                cache=spec.cache,
            )
            if exporter or ((graph.replaced or source.around) and can_run(graph.model)):
                reference = _checked(source, exporter, graph, reference)
        except (BuildError, ToleranceError) as failure:
            if not exporter:
                raise
            failures += [failure] if traced is profiles and exporter != FREE_SIZES else []
        else:
            notes = [f"{exporter} was used, because {_briefly(failure)}" for failure in failures]
            if traced is not profiles:
                notes = [
                    "The model branches on a size, so it was traced at another than the optimum."
                ]
            of_data = samples.data.inputs.notes if samples.data.inputs else ()
            chosen = spec.pretrained.notes if spec.pretrained else ()
            told_once = dict.fromkeys([*chosen, *source.notes, *notes, *spec.notes, *of_data])
            return Export(source, graph, exporter, reference, tuple(told_once))
    told = "\n".join(map(str, failures))
    if wrong := next((f for f in failures if isinstance(f, ToleranceError)), None):
        advice = (
            "The exporter is at fault, not TensorRT. Write that part of the model with other "
            f"operations, or try another --opset.{_own_operator_advice(source, told)}"
        )
        raise ToleranceError(told if source.operators else f"{told}\n{advice}", wrong.verification)
    advice = "Change that part of the model, or try another --opset."
    raise BuildError(f"{told}\n{advice}{_own_operator_advice(source, told)}") from failures[0]


def _attempts(
    source: Source, profiles: Sequence[Profile], failures: Sequence[TrtsmithError]
) -> Iterator[tuple[str | None, Sequence[Profile]]]:
    """Yield each exporter with the ranges to trace in. `failures` grows meanwhile.

    The last attempt is at a size that missed: code that pads only where it must is right there
    for every size.
    """
    varies = any(None in axes for axes in fixed_axes(profiles).values())
    yield from ((each, profiles) for each in source.exporters if varies or each != FREE_SIZES)
    cases = getattr(getattr(failures[0], "verification", None), "cases", ())
    missed = [c.shapes for c in cases if not c.passed and admits(profiles[0], c.shapes)]
    if missed and any(case.passed for case in cases):
        shapes = max(
            missed, key=lambda each: sum(n % 2 for s in each.values() for n in s[1:] if n > 1)
        )
        moved = {
            name: tuple(
                axis._replace(opt=n) if n > 1 else axis
                for axis, n in zip(axes, shapes[name], strict=True)
            )
            for name, axes in profiles[0].items()
        }
        yield source.exporters[0], (moved, *profiles[1:])


def _briefly(failure: TrtsmithError) -> str:
    """An exporter's error may end in a traceback, which is of no use once another has worked."""
    log.debug("%s", failure)
    return textwrap.shorten(re.split(r"\n| While executing| Traceback", str(failure))[0], 300)


def _own_operator_advice(source: Source, failures: str) -> str:
    if not str(source.framework).startswith("PyTorch"):
        return ""
    named = re.findall(
        r"(?:operator '|namespace |wrote |op=')(?!prim)(\w+)(?:::|\.)(\w+)", failures
    )
    if not named:
        return " An operator or autograd.Function of your own needs --operator."
    # The last exporter names it as the model calls it.
    return f" Or give an equivalent with --operator {'::'.join(named[-1])}=FILE.py:FUNCTION."


def _refuse_idle_functions(source: Source, graph: SourceGraph) -> None:
    if idle := [name for name in source.operators if name not in graph.replaced]:
        nodes = graph.model.graph.all_nodes()
        own = sorted({f"{node.domain}::{node.op_type}" for node in nodes if node.domain})
        raise InputError(
            f"--operator names {idle[0]}, which the model does not use. "
            + (f"Its own are {', '.join(own)}." if own else "Check the name, or leave it out.")
        )


def _tidy_export(
    source: Source, profiles: Sequence[Profile], exporter: str | None, spec: ExportSpec
) -> SourceGraph:
    graph = (
        exported(source, profiles, exporter, spec.opset)
        if spec.cache
        else source.export(profiles, exporter)
    )
    try:
        model = tidy(graph.model, profiles)
    except InputError as error:
        if not exporter:
            raise
        raise _invalid(exporter, error) from error.__cause__
    for profile in profiles:
        check_tensors(inferred_shapes(model, corner(profile, "max")))
    return replace(graph, model=model)


def _invalid(exporter: str, error: InputError) -> BuildError:
    if operator := unknown_operator(error.__cause__):
        return BuildError(f"{exporter} wrote {operator}, which is no standard operator.")
    return BuildError(f"{exporter} wrote an invalid graph: {error.__cause__ or error}")


def _checked(
    source: Source, exporter: str | None, graph: SourceGraph, whole: Reference
) -> Reference:
    """Refuse a graph that differs from the source. Return the cases that hold for it."""
    model, original = graph.model, source.framework or "the source"
    log.info("Checking the export against %s", original)
    criteria = _of_an_export(whole.outputs.criteria)
    reference = whole.judged_by(criteria).one_of_each_shape()
    tolerance = criteria.tolerances.get(EVERY_OUTPUT, EXPORT_TOLERANCE)
    try:
        verification = reference.check(OnnxRunner(model, literal=True), tolerance)
    except InputError as error:
        raise _invalid(exporter or "--operator", error) from error
    if verification.passed:
        return whole
    missed_cases = [each for each in verification.cases if not each.passed]
    if all(pairs := [_masked_amiss(each, source, whole.profiles) for each in missed_cases]):
        tied, cases = list(filter(None, pairs)), list(whole.cases)
        for a, b in tied:
            _tie(model, a, b)
            cases = [c for c in cases if c.label != ORDERS or c.shapes[a] == c.shapes[b]]
        named = " and ".join(map(repr, tied[0]))
        note = f"Give {named} the same shape: the graph cannot take all that the source can."
        return replace(whole, cases=tuple(cases), notes=(*whole.notes, note))
    case, missed = reference.smallest_miss(verification)
    where = ""
    if any(other.passed for other in verification.cases):
        where = " It is right at other shapes, so a size or a branch may have been traced in."
        where += " If one size will do, fix it with --shape."
    if exporter and not any(output.unrunnable for output in missed):
        found = blame(source.steps(case.inputs), model, case.inputs, tolerance)
        where += f" {found.in_words()}"
    where += "".join(f" {each.description}" for each in graph.repairs if each.name == DECOMPOSITION)
    if graph.replaced:
        where += f" Check first that your function for {', '.join(graph.replaced)} is equivalent."
    changed = "With your functions" if graph.replaced else "With the steps around it"
    subject = f"{exporter} wrote a graph that" if exporter else f"{changed}, the graph"
    raise ToleranceError(
        f"{subject} differs from {original}. {verification.first_miss()}{where}", verification
    )


def _of_an_export(criteria: Criteria) -> Criteria:
    """Only a tolerance above the precision's own default loosens this check."""
    usual = TOLERANCES.get(criteria.precision or "", 0)
    tolerances = criteria.tolerances.items()
    return Criteria({n: x if x > usual else min(x, EXPORT_TOLERANCE) for n, x in tolerances})


def _masked_amiss(
    result: CaseResult, source: Source, profiles: Sequence[Profile]
) -> tuple[str, str] | None:
    """Name two inputs with one range, such as ids and their mask, whose shapes the graph ties.

    A framework may pad a short mask. That the graph refuses one is no wrong result.
    """
    if result.label != ORDERS or not all(output.unrunnable for output in result.outputs):
        return None
    for a, b in itertools.combinations(source.inputs, 2):
        alike = all(profile[a.name] == profile[b.name] for profile in profiles)
        if alike and result.shapes[a.name] != result.shapes[b.name]:
            return a.name, b.name
    return None


def _tie(model: ir.Model, first: str, second: str) -> None:
    """Give two inputs' axes the same names. An engine then refuses a call in which they differ."""
    inputs = {value.name: value for value in model.graph.inputs}
    if (shape := inputs[first].shape) is not None:
        inputs[second].shape = shape.copy()
