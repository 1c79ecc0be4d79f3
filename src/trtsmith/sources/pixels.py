"""A source seen through inputs that take UINT8 NHWC pixels."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import onnx_ir as ir

from trtsmith.core.arrays import Arrays
from trtsmith.core.shapes import Profile, Shapes
from trtsmith.core.tensors import TensorSpec
from trtsmith.data.images import normalised
from trtsmith.errors import InputError
from trtsmith.sources.source import Source, View
from trtsmith.steps.pixel_inputs import ImageInputs, with_image_inputs

T = TypeVar("T")


def channels_first(axes: Sequence[T]) -> tuple[T, ...]:
    return (axes[0], axes[3], axes[1], axes[2]) if len(axes) == 4 else tuple(axes)


class Pixels(View):
    def __init__(self, inner: Source, images: ImageInputs) -> None:
        specs = {spec.name: spec for spec in inner.inputs}
        for name in images.names:
            specs[name] = _as_pixels(name, specs, images)
        super().__init__(inner, list(specs.values()), images)
        self._images = images

    def inner_inputs(self, inputs: Arrays) -> Arrays:
        mean, std = self._images.mean, self._images.std
        return inputs | {
            name: normalised(inputs[name], mean, std).transpose(0, 3, 1, 2)
            for name in self._images.names
        }

    def outer_shapes(self, shapes: Shapes) -> Shapes:
        return shapes | {
            name: tuple(shapes[name][i] for i in (0, 2, 3, 1)) for name in self._images.names
        }

    def graph(self, profiles: Sequence[Profile], exporter: str | None) -> ir.Model:
        inner = [
            p | {name: channels_first(p[name]) for name in self._images.names} for p in profiles
        ]
        return with_image_inputs(self.inner_graph(inner, exporter), self._images)


def _as_pixels(name: str, specs: Mapping[str, TensorSpec], images: ImageInputs) -> TensorSpec:
    if name not in specs or specs[name].dtype != "float32" or len(specs[name].shape) != 4:
        raise InputError(f"--uint8-image {name!r} must name a float32 NCHW input of the model.")
    batch, channels, height, width = specs[name].shape
    if not {len(images.mean), len(images.std)} <= {1, channels}:
        raise InputError(
            f"Input {name!r} has {channels} channels. Give --mean and --std one number each, "
            "or one for each channel."
        )
    return TensorSpec(name, "uint8", (batch, height, width, channels))
