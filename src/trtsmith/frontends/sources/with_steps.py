"""A source with steps around it: frames in, and answers out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from trtsmith.core.arrays import Arrays
from trtsmith.core.shapes import Profile, Range, fixed_axes
from trtsmith.core.tensors import TensorSpec
from trtsmith.errors import InputError
from trtsmith.formats.carried import carried_steps
from trtsmith.formats.records import Steps
from trtsmith.frontends.sources.source import Source, SourceGraph
from trtsmith.frontends.sources.views import View
from trtsmith.graph.passes import Context
from trtsmith.graph.tidy import with_outputs
from trtsmith.runtime.onnxruntime.runner import OnnxRunner
from trtsmith.runtime.runner import Runner
from trtsmith.tasks.steps import frames, grafting
from trtsmith.tasks.steps.placement import place


def with_steps(source: Source, steps: Steps | None) -> Source:
    """Put the steps around the source, unless its graph was exported with its own."""
    if (carried := carried_steps(source.metadata)) and carried.change_the_graph:
        return HoldingSteps(source, carried)
    return (
        WithSteps(source, steps)
        if steps and (steps.change_the_graph or steps.labelling)
        else source
    )


class WithSteps(View):
    """Its runner stops before the decoding, so that the scores behind each answer are known."""

    around: Steps

    def __init__(self, inner: Source, steps: Steps) -> None:
        specs = {spec.name: spec for spec in inner.inputs}
        if steps.picture and steps.picture.name not in specs:
            raise InputError(f"The model has no input {steps.picture.name!r}. Check the source.")
        if steps.frames and (picture := steps.picture):
            own = specs[picture.name]
            channels = steps.profiles[0][own.name][3 if picture.channels_last else 1].opt
            shape = own.shape[0], "frame_height", "frame_width", channels
            specs[own.name], self._dtype = TensorSpec(own.name, "uint8", shape), own.dtype
        super().__init__(inner, list(specs.values()), steps)
        self.around, self.model = steps, None

    def inner_inputs(self, inputs: Arrays) -> Arrays:
        if not (self.around.frames and (picture := self.around.picture)):
            return inputs
        return inputs | {
            picture.name: frames.reference(inputs[picture.name], self.around, self._dtype)
        }

    def export(self, profiles: Sequence[Profile], exporter: str | None) -> SourceGraph:
        steps = self.around
        graph = self.inner.export(self._seen_by_the_model(profiles), exporter)
        model = grafting.Grafting(steps=steps)(graph.model, Context(profiles=profiles)).model
        doubtful = graph.doubtful
        if steps.frames and steps.picture:  # A frame of the model's size comes nearest.
            name, order = (
                steps.picture.name,
                range(4) if steps.picture.channels_last else (0, 2, 3, 1),
            )
            doubtful = [each | {name: tuple(each[name][i] for i in order)} for each in doubtful]
        return replace(graph, model=model, doubtful=doubtful, structure=None)

    def _seen_by_the_model(self, profiles: Sequence[Profile]) -> Sequence[Profile]:
        if not (self.around.frames and (picture := self.around.picture)):
            return profiles
        sides = canvas_ranges(self.around, fixed_axes(profiles)[picture.name][1:3])

        def axes(batch: Range, *rest: Range) -> tuple[Range, ...]:
            return (batch, *sides, rest[2]) if picture.channels_last else (batch, rest[2], *sides)

        return [each | {picture.name: axes(*each[picture.name])} for each in profiles]


def canvas_ranges(steps: Steps, frame: Sequence[int | None]) -> Sequence[Range]:
    """Return the sizes that the model sees, for frames whose sides are these, or None for any."""
    how, sides = steps.preprocessing, steps.sides
    if None not in frame:
        return list(map(Range.fixed, place(frame, sides, how).canvas))
    varies = how.fit in (None, "aspect") or (how.fit == "letterbox" and how.multiple)
    return sides if varies else [Range.fixed(side.opt) for side in sides]


class HoldingSteps(View):
    """An exported graph that has its steps in it. Its runner stops before the decoding too."""

    around: Steps

    def __init__(self, inner: Source, steps: Steps) -> None:
        super().__init__(inner, inner.inputs, None)
        self.around = steps

    def inner_inputs(self, inputs: Arrays) -> Arrays:
        return inputs

    def export(self, profiles: Sequence[Profile], exporter: str | None) -> SourceGraph:
        return self.inner.export(profiles, exporter)

    def runner(self) -> Runner:
        if not (self.around.decoding and self.model):
            return self.inner.runner()
        model, names = self.model.clone(), self.around.decoding.outputs
        if len(own := grafting.undecoded_outputs(model)) != len(names):
            raise InputError("The graph was changed after its export. Build from its source.")
        return _Renaming(OnnxRunner(with_outputs(model, own), literal=True), names)


class _Renaming(Runner):
    def __init__(self, inner: Runner, names: Sequence[str]) -> None:
        self._inner, self._names = inner, names
        self.inputs, self.outputs, self.profiles = inner.inputs, (), inner.profiles
        self.precision, self.device = inner.precision, inner.device

    def __call__(self, inputs: Mapping[str, object]) -> Arrays:
        return dict(zip(self._names, self._inner(inputs).values(), strict=True))

    def close(self) -> None:
        self._inner.close()
