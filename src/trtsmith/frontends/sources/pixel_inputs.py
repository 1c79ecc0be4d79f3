"""`--uint8-image`: the last of the steps of `--frames`, on any inputs, at the model's own size."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from trtsmith.core.arrays import Arrays
from trtsmith.core.shapes import Profile
from trtsmith.core.tensors import TensorSpec
from trtsmith.errors import InputError
from trtsmith.formats.options.commands import ExportSpec
from trtsmith.formats.options.groups import Preprocessing
from trtsmith.formats.records import PixelInputs
from trtsmith.frontends.sources.source import Source, SourceGraph
from trtsmith.frontends.sources.views import View
from trtsmith.tasks.steps import frames
from trtsmith.tasks.steps.grafting import TakingPixels

T = TypeVar("T")


def pixel_inputs(spec: ExportSpec) -> PixelInputs:
    """Describe the pixel inputs, with their mean and deviation on the scale from 0 to 1."""
    if not spec.uint8_images:
        return PixelInputs()
    given = spec.mean or PixelInputs.mean, spec.std or PixelInputs.std
    return PixelInputs(spec.uint8_images, *(tuple(x / spec.white for x in xs) for xs in given))


def channels_first(axes: Sequence[T]) -> tuple[T, ...]:
    return (axes[0], axes[3], axes[1], axes[2]) if len(axes) == 4 else tuple(axes)


def channels_last(axes: Sequence[T]) -> tuple[T, ...]:
    return (axes[0], *axes[2:], axes[1])


class WithPixelInputs(View):
    def __init__(self, inner: Source, images: PixelInputs) -> None:
        specs = {spec.name: spec for spec in inner.inputs}
        specs |= {name: _as_pixels(name, specs, images) for name in images.names}
        super().__init__(inner, list(specs.values()), images)
        self._names = images.names
        self._how = Preprocessing(mean=images.mean, std=images.std, pixel_scale=1)

    def inner_inputs(self, inputs: Arrays) -> Arrays:
        return inputs | {
            n: frames.as_input(inputs[n], self._how, False, "float32") for n in self._names
        }

    def export(self, profiles: Sequence[Profile], exporter: str | None) -> SourceGraph:
        inner = [each | {n: channels_first(each[n]) for n in self._names} for each in profiles]
        graph = self.inner.export(inner, exporter)
        doubtful = [
            each | {n: channels_last(each[n]) for n in self._names} for each in graph.doubtful
        ]
        model = TakingPixels(inputs=self._names, how=self._how)(graph.model).model
        return replace(graph, model=model, doubtful=doubtful)


def _as_pixels(name: str, specs: Mapping[str, TensorSpec], images: PixelInputs) -> TensorSpec:
    if name not in specs or specs[name].dtype != "float32" or len(specs[name].shape) != 4:
        raise InputError(f"--uint8-image {name!r} must name a float32 NCHW input of the model.")
    channels = specs[name].shape[1]
    if not {len(images.mean), len(images.std)} <= {1, channels}:
        raise InputError(
            f"Input {name!r} has {channels} channels. Give --mean and --std one number each, "
            "or one for each channel."
        )
    return TensorSpec(name, "uint8", channels_last(specs[name].shape))
