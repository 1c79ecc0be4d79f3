"""Repairs the exported graph, and refuses one that cannot be built."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from trtsmith.compile import blockers, hazards
from trtsmith.compile.advice import WaysRound
from trtsmith.compile.builder import Builder
from trtsmith.core.shapes import Profile
from trtsmith.core.values import ValueRanges, ranges_seen, value_ranges
from trtsmith.formats.options.commands import ExportSpec
from trtsmith.formats.records import Repair
from trtsmith.frontends.sources.source import Source
from trtsmith.passes.repairs.checking import check_repair, repair_checked
from trtsmith.prepare.bounds import choose_bounds
from trtsmith.prepare.export import Export
from trtsmith.prepare.lowering import lower_blockers
from trtsmith.prepare.replay import float_graph
from trtsmith.runtime.onnxruntime.runner import can_run
from trtsmith.runtime.onnxruntime.sessions import Unrunnable
from trtsmith.verification.reference import Reference


@dataclass(frozen=True)
class PreparedModel:
    """The float graph that every precision starts from."""

    export: Export
    graph: ir.Model
    repairs: tuple[Repair, ...]
    runnable: bool  # Whether anything but TensorRT can run it.
    values: ValueRanges  # Of the inputs that may be shapes.
    lowered: tuple[tuple[str, ...], ...] = ()
    bounds: dict[str, int] = field(default_factory=dict)

    @property
    def reference(self) -> Reference:
        return self.export.reference

    def in_precision(self, precision: str) -> "PreparedModel":
        reference = self.reference.in_precision(precision)
        return replace(self, export=replace(self.export, reference=reference))


def repair(export: Export, spec: ExportSpec) -> PreparedModel:
    reference, inputs = export.reference, export.source.inputs
    runnable = spec.reference is None or can_run(export.graph.model)
    graph, repairs = repair_checked(export.graph.model, reference, runnable)
    if runnable:
        hazards.check_reflections(graph, reference)
    values = value_ranges(spec.values, inputs)
    if spec.data is not None:
        values = ranges_seen(inputs, (case.inputs for case in reference.cases)) | values
    return PreparedModel(export, graph, (*export.graph.repairs, *repairs), runnable, values)


def make_buildable(
    builder: Builder,
    model: PreparedModel,
    bound: int | None = None,
    known: Sequence[Sequence[str]] = (),
) -> PreparedModel:
    """Lower what this TensorRT cannot take, and refuse what is left.

    The nodes of a recipe's `known` rounds are lowered whether this TensorRT takes them or not.
    """
    bounds = choose_bounds(model.graph, model.reference if model.runnable else None, bound)
    found = lower_blockers(builder, model.graph, model.reference.profiles, bounds, known)
    ways = WaysRound(model.export.graph.model, model.export.source.model)
    blockers.refuse_blockers(builder, found.blockers, ways)
    if found.rounds:
        if model.runnable:
            check_repair(model.graph, found.graph, found.repairs, model.reference)
        model = replace(
            model,
            graph=found.graph,
            repairs=(*model.repairs, *found.repairs),
            runnable=model.runnable or can_run(found.graph),
            lowered=found.rounds,
            bounds=bounds,
        )
    if model.runnable:
        hazards.check_loops(model.graph, model.reference)
    return model


@contextlib.contextmanager
def blockers_first(builder: Builder, source: Source, profiles: Sequence[Profile]) -> Iterator[None]:
    """If nothing can run the source, say first what TensorRT lacks, as that is of more use."""
    try:
        yield
    except Unrunnable:
        found = lower_blockers(builder, graph := float_graph(source, profiles), profiles)
        blockers.refuse_blockers(builder, found.blockers, WaysRound(graph, source.model))
        raise
