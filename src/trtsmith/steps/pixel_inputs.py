"""Inputs that take UINT8 NHWC images, with the scaling and normalising inside the graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from trtsmith.core.tensors import as_names
from trtsmith.graph.edit import Editor
from trtsmith.steps.preprocessing import Preprocessing


@dataclass(frozen=True)
class ImageInputs:
    """Each named input gets `(pixel / 255 - mean) / std`, by channel."""

    names: tuple[str, ...] = ()
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    @classmethod
    def of(cls, manifest: dict[str, Any] | None) -> "ImageInputs":
        if manifest is None:
            return cls()
        stored = manifest["uint8_images"]
        how = Preprocessing.parse({"mean": stored["mean"], "std": stored["std"]})
        return cls.parse(stored["names"], how)

    @classmethod
    def parse(cls, names: str | Sequence[str], how: Preprocessing) -> "ImageInputs":
        return cls(as_names(names), how.mean or cls.mean, how.std or cls.std) if names else cls()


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
