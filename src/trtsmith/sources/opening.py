"""Whatever the user gave as a model, opened as a source."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtsmith.artifact.planfile import is_plan
from trtsmith.core.files import PathLike
from trtsmith.core.progress import GRAPH_LIBRARIES, logging_at
from trtsmith.core.shapes import Range
from trtsmith.core.tensors import as_names
from trtsmith.core.values import parse_values
from trtsmith.errors import InputError
from trtsmith.frameworks.opening import Origin, framework_of
from trtsmith.sources.detect import detect
from trtsmith.sources.framework import FrameworkSource
from trtsmith.sources.frozen import Frozen
from trtsmith.sources.onnx_file import OnnxFile
from trtsmith.sources.pixels import Pixels
from trtsmith.sources.rebatched import Rebatched, fixed_batch
from trtsmith.sources.signature import Clues
from trtsmith.sources.source import Source
from trtsmith.steps.pixel_inputs import ImageInputs


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The options that say how a model is opened. They are described at `export`."""

    weights: PathLike | None = None
    example_inputs: Any = None
    dtypes: Mapping[str, str] | None = None
    opset: int | None = None
    python: PathLike | None = None
    allow_pickle: bool = False
    cut_at: str | Sequence[str] = ()
    values: Mapping[str, Any] | None = None


def recognise(model: Any, reading: Reading) -> Any:
    """The Path of an ONNX file or an engine, or else an `Origin` or a live model."""
    if isinstance(model, str | os.PathLike):
        return detect(model, reading.weights, reading.allow_pickle) or Path(model)
    if not framework_of(model):
        raise InputError(
            f"A {type(model).__name__} is not a model. Give a path, a PyTorch module, a Paddle "
            "layer or a Keras model."
        )
    return model


def check_weights_are_used(models: Sequence[Any], reading: Reading) -> None:
    if reading.weights and not any(isinstance(m, Origin) and m.weights for m in models):
        raise InputError(
            "--weights goes with a factory, such as models.py:make_model, and this model has its "
            "own. Leave it out."
        )


def open_framework(model: Any, reading: Reading, clues: Clues) -> FrameworkSource:
    if reading.opset is not None and reading.opset not in range(7, 100):
        raise InputError(f"There is no opset {reading.opset!r}. Try 17 or 18.")
    python = None if reading.python is None else os.fspath(reading.python)
    return FrameworkSource(model, clues, reading.example_inputs, reading.opset, python)


@contextlib.contextmanager
def open_source(
    model: Any, reading: Reading, clues: Clues, images: ImageInputs, batch: Range | None
) -> Iterator[Source]:
    """`model` has been through `recognise`."""
    source: Source
    check_weights_are_used([model], reading)
    if not isinstance(model, Path):
        if reading.cut_at:
            raise InputError(
                "--cut-at names tensors of an ONNX file. Export the model, and cut that."
            )
        source = open_framework(model, reading, clues)
    elif is_plan(model):
        raise InputError(f"'{model}' is an engine. Give the model that it was built from.")
    elif reading.opset or reading.dtypes or reading.example_inputs is not None:
        raise InputError(
            f"'{model}' is an ONNX file, which has its own opset and types. Drop those options."
        )
    else:
        source = OnnxFile(model, as_names(reading.cut_at))
    # Importing Paddle sets the root logger to INFO, at which these log a line for each node.
    with contextlib.closing(source), logging_at(logging.ERROR, *GRAPH_LIBRARIES):
        if frozen := parse_values(reading.values, source.inputs)[0]:
            source = Frozen(source, frozen)
        if batch and (fixed := fixed_batch(source)) and batch != Range.fixed(fixed[0]):
            source = Rebatched(source, *fixed)
        yield Pixels(source, images) if images.names else source
