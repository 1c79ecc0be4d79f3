"""What a model's metadata says of its classes and of the pictures that it was trained on."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtsmith.core.files import PathLike, existing_file, read_text
from trtsmith.core.shapes import Range, any_size
from trtsmith.core.tensors import TensorSpec
from trtsmith.errors import InputError
from trtsmith.formats.options.groups import Preprocessing
from trtsmith.formats.records import Steps

Metadata = Mapping[str, str]

CLASSES = "trtsmith.classes"  # Their number, where a pretrained model's settings state it.


def stated(metadata: Metadata, key: str) -> Any:
    """Read a value that Ultralytics wrote as Python does. None if there is none."""
    try:
        return ast.literal_eval(metadata.get(key, "None"))
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return None


def is_ultralytics(metadata: Metadata) -> bool:
    return {"stride", "names"} <= metadata.keys() or {"task", "names"} <= metadata.keys()


def is_rt_detr(metadata: Metadata) -> bool:
    words = f"{metadata.get('head')} {metadata.get('description')}".lower()
    return "rtdetr" in words.replace("-", "")


def trained_with(metadata: Metadata, box_layout: str | None = None) -> Preprocessing:
    """Return how the model's makers prepare a picture, as far as these name them."""
    if box_layout == "yolox":
        return Preprocessing(fit="letterbox", top_left=True, bgr=True, pixel_scale=255)
    if box_layout == "rf-detr":
        return Preprocessing(fit="resize", mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    if "character" in metadata:  # PaddleOCR's recogniser.
        return Preprocessing(fit="aspect", bgr=True, mean=(0.5,), std=(0.5,))
    if not is_ultralytics(metadata):
        return Preprocessing()
    if metadata.get("task") == "classify":
        return Preprocessing(fit="crop")
    if is_rt_detr(metadata):
        return Preprocessing(fit="resize", resample="opencv")
    stride = stated(metadata, "stride")
    return Preprocessing(fit="letterbox", multiple=stride if isinstance(stride, int) else None)


def without_colours(known: Preprocessing, given: Preprocessing) -> Preprocessing:
    """Leave all of the colours to a user who has them in hand."""
    if given.bgr or given.mean or given.std or given.pixel_scale:
        return replace(known, bgr=False, mean=None, std=None, pixel_scale=None)
    return known


def implied_steps(metadata: Metadata, inputs: Sequence[TensorSpec]) -> Steps | None:
    """Return how pictures are prepared for a file just as its makers exported it."""
    if not (
        (how := trained_with(metadata)).given() and [len(each.shape) for each in inputs] == [4]
    ):
        return None
    if inputs[0].dtype == "uint8":
        how = replace(how, mean=None, std=None)
    ((name, axes),) = any_size(inputs).items()
    if size := trained_size(metadata):
        sides = (own if own.min else Range(1, n, n) for own, n in zip(axes[2:], size, strict=True))
        axes = (*axes[:2], *sides)
    return Steps(({name: axes},), how)


def trained_size(metadata: Metadata) -> tuple[int, int] | None:
    size = stated(metadata, "imgsz")
    sides = tuple(size) if isinstance(size, list | tuple) else (size, size)
    fits = len(sides) == 2 and all(isinstance(side, int) and side > 0 for side in sides)
    return (sides[0], sides[1]) if fits else None


def labels_of(given: PathLike | tuple[str, ...] | None, metadata: Metadata) -> tuple[str, ...]:
    """Return the names that the user gave, or else the model's own."""
    if isinstance(given, tuple):
        return given
    if given is not None:
        return _read(existing_file(given, "file of labels"))
    if "character" in metadata:
        return _lines(metadata["character"])
    names = stated(metadata, "names")
    if isinstance(names, dict):
        names = [names.get(index, names.get(str(index), index)) for index in range(len(names))]
    return tuple(map(str, names)) if isinstance(names, list) else ()


def _read(path: Path) -> tuple[str, ...]:
    labels = _lines(read_text(path))
    if not labels:
        raise InputError(f"'{path}' holds no labels. Write one on each line.")
    return labels


def _lines(text: str) -> tuple[str, ...]:
    """Split at line ends alone: among characters, a space or a separator is a label too."""
    lines = text.replace("\r\n", "\n").rstrip("\n").split("\n")
    return tuple(line.strip(" \t") or line for line in lines) if any(lines) else ()
