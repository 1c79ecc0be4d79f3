"""Tells how a detector gives its boxes, from its metadata, its shapes and one call's values."""

from collections.abc import Sequence

import numpy as np

from trtsmith.core.arrays import Arrays, describe_arrays
from trtsmith.errors import InputError
from trtsmith.formats.records import Decoding
from trtsmith.tasks.steps.metadata import Metadata, is_rt_detr, is_ultralytics, stated

APART = "apart"  # Boxes, scores and perhaps labels in outputs of their own. It cannot be decoded.
_BESIDE_SCORES = {"yolov8": 4, "yolov5": 5, "rt-detr": 4}  # Columns.
_LEAST_CONDITIONAL = 0.5  # YOLOv5's class scores hold given an object, so they sum to about 1.
_LARGEST_SHARE = 2


class Ambiguous(InputError):
    """The values do not prove a layout. That of `likeliest` reads the scores right."""

    def __init__(self, shape: tuple[int, ...], layouts: Sequence[str], likeliest: str) -> None:
        super().__init__(
            f"An output of shape {shape} may hold boxes as {' or '.join(layouts)} gives them. "
            "Name the right one with --box-layout, or give the class names with --labels."
        )
        self.likeliest = likeliest


def box_decoding(outputs: Arrays, named: str | None, classes: int, metadata: Metadata) -> Decoding:
    """Decode the layout that is `named`, or the only one that fits. `classes` is 0 if unknown."""
    if metadata.get("task") == "obb":
        raise InputError("The model finds rotated boxes, which --decode cannot give. Leave it out.")
    tables = {name: a for name, a in outputs.items() if a.ndim == 3 and a.dtype.kind == "f"}
    pair = _boxes_beside_scores(tables)
    if pair and (named or not _are_shares(tables[pair[1]])):
        return _set_of_queries(pair, tables[pair[1]], named, classes)
    if not (named and len(tables) == 1) and (apart := read_apart(outputs)):
        return apart
    if len(tables) != 1:
        raise InputError(
            f"--decode boxes needs one table of boxes with scores, or DETR's two, and the model "
            f"gives {describe_arrays(outputs)}. Choose with --decode-output, or leave it out."
        )
    ((name, table),) = tables.items()
    layout, axis = _layout(table, named, classes, metadata)
    columns = np.moveaxis(table, axis, 2)
    labelled = layout == "end-to-end" or (layout == "rt-detr" and _ends_in_labels(columns))
    room = columns.shape[2] - _BESIDE_SCORES.get(layout, 5)
    further = metadata.get("task") in ("segment", "pose")  # Masks or key points follow the scores.
    if room < 1 or not (labelled or classes in (0, room) or (further and classes < room)):
        raise InputError(
            f"Output {name!r} has the shape {table.shape}, which is not that of {layout}"
            + (f" with {classes} classes. Check the labels, and" if classes else ". Check")
            + " --box-layout."
        )
    return Decoding("boxes", (name,), 0 if labelled else classes or room, axis, layout=layout)


def _boxes_beside_scores(tables: Arrays) -> tuple[str, str] | None:
    """Find DETR's pair. With four classes, the boxes are the one whose values are shares."""
    boxes = [n for n, a in tables.items() if a.shape[2] == 4 and _are_shares(a)]
    if len(boxes) != 1:
        return None
    rows = tables[boxes[0]].shape[:2]
    scores = [n for n, a in tables.items() if n != boxes[0] and a.shape[:2] == rows]
    scores = ["logits"] if "logits" in scores else scores  # Its hidden states may be there too.
    return (boxes[0], scores[0]) if len(scores) == 1 else None


def _are_shares(array: np.ndarray) -> bool:
    return bool(array.min() >= 0 and array.max() <= 1)


def _has_empty_rows(logits: np.ndarray) -> bool:
    """DETR's last class is "no object", and wins many rows."""
    return logits.shape[2] > 1 and bool((logits.argmax(2) == logits.shape[2] - 1).mean() > 0.3)


def read_apart(outputs: Arrays, preferred: str = "") -> Decoding | None:
    """Find boxes beside scores. Of several that may be the scores, take the `preferred`."""
    floats = {name: array for name, array in outputs.items() if array.dtype.kind == "f"}
    if not (boxes := next((n for n, a in floats.items() if a.shape[2:] == (4,)), None)):
        return None
    alike = {n: a for n, a in outputs.items() if a.shape[:2] == floats[boxes].shape[:2]}
    if not (others := [n for n in floats if n != boxes and n in alike and alike[n].ndim < 4]):
        return None
    scores = np.atleast_3d(
        floats[name := min(others, key=lambda n: (n != preferred, floats[n].size))]
    )
    labels = [n for n, a in alike.items() if a.ndim == 2 and n not in floats]
    names, width = (boxes, name, *labels[: scores.shape[2] == 1]), scores.shape[2]
    if _are_shares(scores):
        return Decoding("boxes", names, width, 2, layout=APART)
    if _has_empty_rows(scores):
        return Decoding("boxes", names, width - 1, 2, "softmax", APART)
    return Decoding("boxes", names, width, 2, "sigmoid", APART)


def _set_of_queries(
    names: tuple[str, str], logits: np.ndarray, named: str | None, classes: int
) -> Decoding:
    width = logits.shape[2]
    layout = named or {width: "rt-detr", width - 1: "detr"}.get(
        classes or (1 if width == 1 else -1)
    )
    # Scores that each stand alone are mostly negative.
    if not (layout or _has_empty_rows(logits)) and (logits.max(2) < 0).mean() > 0.5:
        raise Ambiguous(logits.shape, ("detr", "rt-detr"), "rt-detr")
    if layout not in (None, "detr", "rt-detr"):
        raise InputError(f"The model gives boxes and scores apart, as {layout} does not. Use detr.")
    if layout == "rt-detr":
        return Decoding("boxes", names, width, 2, "sigmoid", layout)
    return Decoding("boxes", names, width - 1, 2, "softmax", "detr")


def _ends_in_labels(rows: np.ndarray) -> bool:
    return rows.shape[2] == 6 and bool((rows[..., 5] == rows[..., 5].round()).all())


def _layout(
    table: np.ndarray, named: str | None, classes: int, metadata: Metadata
) -> tuple[str, int]:
    """Return the layout, and the axis of a box's columns."""
    if named == "detr":
        raise InputError("DETR gives boxes and scores apart, and this model does not. Try rt-detr.")
    axes = [i for i in (1, 2) if classes and table.shape[i] in (classes + 4, classes + 5)]
    axis = axes[0] if len(axes) == 1 else 1 if table.shape[1] <= table.shape[2] else 2
    said = "end-to-end" if stated(metadata, "end2end") else None
    if layout := named or ("rt-detr" if is_rt_detr(metadata) else said):
        return layout, axis if layout == "yolov8" else 2
    if _ends_in_labels(table):
        layout, axis = "end-to-end", 2
    elif axis == 1 or table.shape[2] == classes + 4:
        layout = "yolov8"
    elif classes or np.median(table[..., 5:].sum(2)) > _LEAST_CONDITIONAL:
        layout = "yolov5"
    else:
        raise Ambiguous(table.shape, ("yolov5", "yolov8", "rt-detr"), "rt-detr")
    rows = np.moveaxis(table, axis, 2)
    if not is_ultralytics(metadata) and rows.shape[2] > 4:
        if np.abs(rows[..., :4]).max() <= _LARGEST_SHARE:  # They do not look like pixels.
            raise Ambiguous(table.shape, (layout, "rt-detr"), layout)
        scores = rows[..., 4 : 5 if layout == "end-to-end" else None]
        if scores.min() < 0 or scores.max() > 1:
            raise InputError(
                f"The model's output {table.shape} has no scores from 0 to 1 where {layout} has "
                "them. Export the detector with its head, or insist with --box-layout."
            )
    return layout, axis
