"""Records the reference: what the source gives, or what the user saved."""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from trtsmith.core.arrays import Arrays
from trtsmith.core.shapes import Profile, Shapes, corner
from trtsmith.core.state import refuse_state
from trtsmith.core.tensors import TensorSpec
from trtsmith.core.values import value_ranges
from trtsmith.errors import InputError
from trtsmith.formats.options.groups import Judging
from trtsmith.formats.options.named_sizes import resolve_sizes
from trtsmith.frontends.sources.source import Source
from trtsmith.graph.describe import ancestry, random_outputs, random_values
from trtsmith.passes.lowerings.padding.makers import SIZED_BY_DATA, ranges_of_data
from trtsmith.prepare.cache import RememberingRunner
from trtsmith.prepare.decoded_reference import decoded, silence_in
from trtsmith.prepare.rounding_noise import with_rounding_noise
from trtsmith.prepare.samples import Samples
from trtsmith.prepare.stated_task import stated_metrics
from trtsmith.runtime.runner import Runner
from trtsmith.tasks.data.noise import SEED, Noise
from trtsmith.tasks.data.samples import with_real_caches
from trtsmith.tasks.data.saved import SavedOutputs, read_saved
from trtsmith.verification.cases import Call, Case
from trtsmith.verification.deciding_scores import ties_of
from trtsmith.verification.decoded import DecodedJudge
from trtsmith.verification.independence import axes_by_size
from trtsmith.verification.judge import Judge
from trtsmith.verification.kinds import VALUES
from trtsmith.verification.least_confident import close_calls
from trtsmith.verification.masks import with_other_masks
from trtsmith.verification.output_facts import emptiness_notes, output_facts
from trtsmith.verification.output_kinds import OutputKind, output_kinds, selected_outputs
from trtsmith.verification.recorder import Recorder, Recording
from trtsmith.verification.reference import Reference
from trtsmith.verification.roundings import rounded_runs

_TELLING = 64  # An output with so many distinct values does not repeat itself by chance.


def record_reference(
    source: Source,
    profiles: Sequence[Profile],
    samples: Samples,
    spec: Judging,
    graph: ir.Model | None,
    outputs: Sequence[TensorSpec],
    doubtful: Sequence[Shapes] = (),
    *,
    own_graph: bool = True,
    cache: bool = False,
    to_store: Noise | None = None,
) -> Reference:
    """Record it. A tidy `graph` bounds the noise's indices, and shows what the outputs are.

    Only the source's `own_graph` is believed about that, and never a candidate's. Noise that is
    `to_store` in place of the data gets no extra cases, and may show nothing.
    """
    random, data = random_outputs(graph) if graph else {}, samples.data
    if random and not spec.allow_random:
        name, node = next(iter(random.items()))
        raise InputError(
            f"Output {name!r} depends on random numbers from node {node.name!r} "
            f"({node.op_type}), so it cannot be verified. Make them an input of the model, "
            "or accept a check of its shape alone with --allow-random."
        )
    sizes = resolve_sizes(spec.sizes, profiles)
    judge: Judge
    with contextlib.ExitStack() as stack:
        if data.outputs:
            refuse_state(source.inputs, "--reference", "Leave it out, so that the source runs.")
            specs = source.inputs, outputs
            saved = read_saved(data.inputs, data.outputs, specs, profiles, spec.sample_limit.usual)
            recording, count = _as_recording(saved, profiles), saved.samples
            ran_on = "saved outputs"
        else:
            varies = samples.judging or random or source.operators
            repeats = cache and source.is_self_contained and not varies
            runner = RememberingRunner(source, source.runner()) if repeats else source.runner()
            runner = stack.enter_context(runner)

            def ready(drawn: Sequence[Arrays]) -> Sequence[Arrays]:
                return with_real_caches(drawn, source.inputs, profiles, runner)

            inputs = ready(samples.judging) or to_store or Noise(source.inputs, graph)
            values = value_ranges(spec.values, source.inputs)
            recorder = Recorder(
                runner, profiles, inputs, values, lambda: ready(samples.whole_calls())
            )
            recording, ran_on = recorder.record(spec.batches, doubtful, sizes), runner.device
            count = len(recording.names)
            random = _still_random(random, runner, recording.cases) if random else random
            if not to_store:
                masked = with_other_masks(runner, recording.cases)
                recording = replace(recording, cases=(*recording.cases, *masked))
        silence = None
        if source.around and source.around.decoding:
            (recording, judge), empty = decoded(recording, source.around, spec.criteria), []
            if (silence := silence_in(judge.calls, source.around)) and not to_store:
                raise InputError(silence)
        else:
            judge = _judge(recording, graph, own_graph, random, spec)
            judge = replace(judge, stated=stated_metrics(source, spec.processor, [*judge.facts]))
            judged = {name: each for name, each in judge.facts.items() if name not in random}
            empty = list(emptiness_notes(judged, refuse=not data.outputs))
    repeats = recording.joins and not (to_store or isinstance(judge, DecodedJudge))
    extras = close_calls(recording.cases, judge.facts) if repeats else ()
    names = [name for each in recording.names for name in each]
    # Each row of a whole call is a sample. So is each of a fixed batch, if the outputs have them.
    if names and (recording.whole_calls or None not in recording.axes.values()):
        count = len(names)
    unchecked = [
        f"{name} did not run, so the function that you gave for it is unchecked: the reference "
        f"uses it too. {why}"
        for name, why in source.unchecked_operators().items()
    ]
    if unchecked:
        ran_on += f", with your function for {', '.join(source.unchecked_operators())}"
    if data.outputs and (
        unsaved := [s for s in sizes if all(c.shapes != s for c in recording.cases)]
    ):
        unchecked.append(f"{len(unsaved)} named sizes have no saved outputs, and are unchecked.")
    reference = Reference(
        (*recording.cases, *extras),
        judge,
        profiles,
        ran_on,
        _in_words(count, recording.resized),
        count,
        (*recording.notes, *unchecked, *empty),
        spans_range=not (data.outputs or silence),
        independent_samples=recording.independent and not any(recording.axes.values()),
        names=names,
        whole_calls=recording.whole_calls,
    )
    return with_rounding_noise(reference, graph) if graph and own_graph else reference


def _judge(
    recording: Recording,
    graph: ir.Model | None,
    own_graph: bool,
    random: Collection[str],
    spec: Judging,
) -> Judge:
    calls = list(dict.fromkeys(part for case in recording.cases for part in case.parts))
    kinds = output_kinds(graph) if graph and own_graph else {}
    selected = selected_outputs(graph, calls) if graph and own_graph and not random else []
    kinds |= {name: OutputKind(VALUES) for name in selected}
    unsized = _random_sizes(graph, random) if graph and random else []
    facts = output_facts(calls, recording.axes, kinds)
    ties = ties_of(graph, kinds) if graph else None
    judge = Judge(calls, facts, ties, tuple(random), spec.criteria, selected, unsized)
    runs = rounded_runs(lambda: graph) if graph and own_graph else None
    return replace(judge, rounded_runs=runs)


def _still_random(
    random: dict[str, ir.Node], source: Runner, cases: Sequence[Case]
) -> dict[str, ir.Node]:
    """Leave out the outputs that these inputs keep steady, as a noise level of 0 does."""
    steady = set(random)
    for call in dict.fromkeys(part for case in cases for part in case.parts):
        again = source(call.inputs) if steady else {}
        steady = {
            name
            for name in steady
            if len(np.unique(again[name])) >= _TELLING
            and np.array_equal(again[name], call.outputs[name])
        }
    return {name: node for name, node in random.items() if name not in steady}


def _random_sizes(graph: ir.Model, random: Collection[str]) -> list[str]:
    """Name those of the random outputs that follow a node whose size is random."""
    makers = [*ranges_of_data(graph), *(n for n in graph.graph if n.op_type in SIZED_BY_DATA)]
    drawn = random_values(graph)
    sizes = {value for node in makers for value in node.outputs if value in drawn}
    return [str(v.name) for v in graph.graph.outputs if v.name in random and sizes & ancestry(v)]


def _as_recording(saved: SavedOutputs, profiles: Sequence[Profile]) -> Recording:
    calls = [Call(*pair) for pair in saved.calls]
    ranged = any(corner(profile, "min") != corner(profile, "max") for profile in profiles)
    notes = ("Only the shapes of the saved outputs were checked.",) if ranged else ()
    cases = tuple(Case("saved", [call]) for call in calls)
    return Recording(cases, axes_by_size(calls, profiles), False, False, notes)


def _in_words(count: int, resized: bool) -> str:
    if not count:
        return f"seeded random inputs (seed {SEED}); real samples (--data) are a stronger check"
    words = "1 real sample" if count == 1 else f"{count} real samples"
    return f"{words}, also cropped or repeated to reach the range's shapes" if resized else words
