"""Inputs that take UINT8 NHWC images, with the scaling and normalising inside the graph."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from trtsmith.core.arrays import Arrays
from trtsmith.core.tensors import TensorSpec
from trtsmith.errors import InputError
from trtsmith.formats.options.commands import ExportSpec
from trtsmith.formats.records import PixelInputs
from trtsmith.graph.edit import Editor
from trtsmith.tasks.steps.images import normalised

T = TypeVar("T")


def pixel_inputs(spec: ExportSpec) -> PixelInputs:
    """Describe the pixel inputs, with their mean and deviation on the scale from 0 to 1."""
    if not spec.uint8_images:
        return PixelInputs()
    given = spec.mean or PixelInputs.mean, spec.std or PixelInputs.std
    return PixelInputs(spec.uint8_images, *(tuple(x / spec.white for x in xs) for xs in given))


def channels_first(axes: Sequence[T]) -> tuple[T, ...]:
    return (axes[0], axes[3], axes[1], axes[2]) if len(axes) == 4 else tuple(axes)


def as_pixels(name: str, specs: Mapping[str, TensorSpec], images: PixelInputs) -> TensorSpec:
    if name not in specs or specs[name].dtype != "float32" or len(specs[name].shape) != 4:
        raise InputError(f"--uint8-image {name!r} must name a float32 NCHW input of the model.")
    batch, channels, height, width = specs[name].shape
    if not {len(images.mean), len(images.std)} <= {1, channels}:
        raise InputError(
            f"Input {name!r} has {channels} channels. Give --mean and --std one number each, "
            "or one for each channel."
        )
    return TensorSpec(name, "uint8", (batch, height, width, channels))


def as_floats(inputs: Arrays, images: PixelInputs) -> Arrays:
    """Compute in NumPy what `with_pixel_inputs` adds to the graph."""
    mean, std = images.mean, images.std
    return inputs | {
        n: normalised(inputs[n], mean, std).transpose(0, 3, 1, 2) for n in images.names
    }


def with_pixel_inputs(source: ir.Model, images: PixelInputs) -> ir.Model:
    model = source.clone()
    graph, editor = model.graph, Editor(model)
    for name in images.names:
        old = next(value for value in graph.inputs if value.name == name)
        batch, channels, height, width = list(old.shape or ())
        new = ir.val(name, ir.DataType.UINT8, ir.Shape([batch, height, width, channels]))
        graph.insert_before(graph[0], anchor := ir.node("Identity", [new], name=name))
        mean, std = (
            np.array(each, np.float32).reshape(-1, 1, 1) for each in (images.mean, images.std)
        )
        value = editor.before(anchor, "Cast", new, to=int(ir.DataType.FLOAT))  # It must be first.
        value = editor.before(anchor, "Transpose", value, perm=[0, 3, 1, 2])
        value = editor.before(anchor, "Sub", value, 255 * mean)
        value = editor.before(anchor, "Div", value, 255 * std)
        graph.remove(anchor, safe=True)
        old.replace_all_uses_with(value)
        graph.inputs[graph.inputs.index(old)] = new
    model.ir_version = max(model.ir_version, 4)
    return model
