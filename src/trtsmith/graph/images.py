"""Inputs that take UINT8 NHWC images, with the scaling and normalising inside the graph."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from trtsmith.errors import InputError
from trtsmith.graph.edit import Editor
from trtsmith.tensors import as_names


@dataclass(frozen=True)
class ImageInputs:
    """Each named input gets `(pixel / 255 - mean) / std`, by channel."""

    names: tuple[str, ...] = ()
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    @classmethod
    def parse(cls, names: str | Sequence[str], mean: Any, std: Any) -> "ImageInputs":
        listed = as_names(names)
        if not listed and (mean is not None or std is not None):
            raise InputError("--mean and --std apply to --uint8-image. Name that input too.")
        parsed = cls(listed, _numbers(mean, 0.0), _numbers(std, 1.0))
        if 0 in parsed.std:
            raise InputError("--std cannot be zero. Give each channel's deviation, from 0 to 1.")
        return parsed

    @classmethod
    def of(cls, manifest: dict[str, Any] | None) -> "ImageInputs":
        stored = manifest["uint8_images"] if manifest else {"names": ()}
        return (
            cls.parse(stored["names"], stored["mean"], stored["std"]) if stored["names"] else cls()
        )


def _numbers(value: Any, default: float) -> tuple[float, ...]:
    items = [default] if value is None else value.split(",") if isinstance(value, str) else value
    try:
        numbers = tuple(float(item) for item in np.atleast_1d(items))
    except (TypeError, ValueError):
        numbers = ()
    if not numbers or not all(map(math.isfinite, numbers)):
        raise InputError(f"{value!r} is not a list of numbers. Write it like 0.485,0.456,0.406.")
    return numbers


def with_image_inputs(source: ir.Model, images: ImageInputs) -> ir.Model:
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
