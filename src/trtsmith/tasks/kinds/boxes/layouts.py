"""Tells how a detector gives its boxes: from the user, from its metadata, or by proof of values."""

from collections.abc import Iterator, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from trtsmith.core.arrays import Arrays, describe_arrays
from trtsmith.errors import InputError
from trtsmith.formats.records import Decoding
from trtsmith.tasks.steps.metadata import CLASSES, Metadata, is_rt_detr, is_ultralytics, stated

APART = "apart"  # Boxes, scores and perhaps labels in outputs of their own. It cannot be decoded.
_BESIDE_SCORES = {"yolov8": 4, "yolov5": 5, "yolox": 5, "rt-detr": 4, "end-to-end": 5}  # Columns.
_LEAST_CONDITIONAL = 0.5  # YOLOv5's class scores hold given an object, so they sum to about 1.
_LARGEST_SHARE = 2
_STRIDES = (8, 16, 32), (8, 16, 32, 64)


class Clues(NamedTuple):
    """What is known beside the values."""

    named: str | None = None  # By the user.
    classes: int = 0  # 0 if unknown.
    metadata: Metadata = MappingProxyType({})
    sides: Sequence[int] = ()  # The height and the width of the model's pictures, if it takes any.
    extras: int | None = 0  # How many columns follow the scores. None if that is unknown.


class Ambiguous(InputError):
    """The values do not prove a layout. That of `likeliest` reads the scores right."""

    def __init__(self, shape: tuple[int, ...], layouts: Sequence[str], likeliest: str) -> None:
        super().__init__(
            f"An output of shape {shape} may hold boxes as {' or '.join(layouts)} gives them, and "
            "its values do not prove it. Name the right layout with --box-layout. Real pictures in "
            "--data, or the class names in --labels, may settle it too."
        )
        self.likeliest = likeliest


def box_decoding(outputs: Arrays, clues: Clues) -> Decoding:
    tables = {name: a for name, a in outputs.items() if a.ndim == 3 and a.dtype.kind == "f"}
    pair = _boxes_beside_scores(tables)
    if pair and (clues.named or not _are_shares(tables[pair[1]])):
        return _set_of_queries(pair, tables[pair[1]], clues)
    if not (clues.named and len(tables) == 1) and (apart := read_apart(outputs)):
        return apart
    if len(tables) != 1:
        raise InputError(
            f"--decode needs one table of boxes with scores, or DETR's two, and the model "
            f"gives {describe_arrays(outputs)}. Choose with --decode-output, or leave it out."
        )
    ((name, table),) = tables.items()
    layout, classes = clues.named or _stated(table, clues) or _proven(table, clues), clues.classes
    if layout not in _BESIDE_SCORES:
        raise InputError(
            f"{layout} gives boxes and scores apart, and this model does not. Try rt-detr."
        )
    axis = _axis_of_columns(table, clues) if layout == "yolov8" else 2
    rows = np.moveaxis(table, axis, 2)
    labelled = layout == "end-to-end" or (layout == "rt-detr" and _has_labels(rows, clues))
    room = rows.shape[2] - _BESIDE_SCORES[layout] - (clues.extras or 0)
    may_have_more = clues.extras is None and classes < room
    if room < 1 or not (labelled or classes in (0, room) or may_have_more):
        raise InputError(
            f"Output {name!r} has the shape {table.shape}, which is not that of {layout}"
            + (f" with {classes} classes. Check the labels, and" if classes else ". Check")
            + " --box-layout."
        )
    strides = _strides(table, clues.sides) if layout == "yolox" else ()
    if layout == "yolox" and not strides:
        raise InputError(
            f"Output {name!r} has {len(rows[0])} rows, which are not YOLOX's grids for the model's "
            "pictures. If it was exported with its boxes decoded, use --box-layout yolov5."
        )
    count = 0 if labelled else classes or room
    return Decoding("boxes", (name,), count, axis, layout=layout, strides=strides)


def _stated(table: np.ndarray, clues: Clues) -> str | None:
    """Take the layout that the metadata states, if the shape bears it out."""
    metadata, options = clues.metadata, stated(clues.metadata, "args")
    if stated(metadata, "end2end") or (isinstance(options, dict) and options.get("nms")):
        return "rt-detr" if is_rt_detr(metadata) else "end-to-end"
    if is_rt_detr(metadata):
        return "rt-detr"
    if not (is_ultralytics(metadata) and clues.classes):
        return None
    if "task" in metadata:
        return "yolov8" if _fits(table.shape[1], "yolov8", clues) and table.shape[2] != 6 else None
    return "yolov5" if _fits(table.shape[2], "yolov5", clues) else None


def _fits(columns: int, layout: str, clues: Clues) -> bool:
    room = columns - _BESIDE_SCORES[layout] - (clues.extras or 0)
    return (
        room >= max(clues.classes, 1)
        if clues.extras is None or not clues.classes
        else room == clues.classes
    )


def _axis_of_columns(table: np.ndarray, clues: Clues) -> int:
    fitting = [
        axis for axis in (1, 2) if clues.classes and _fits(table.shape[axis], "yolov8", clues)
    ]
    return fitting[0] if len(fitting) == 1 else 1 if table.shape[1] <= table.shape[2] else 2


def _proven(table: np.ndarray, clues: Clues) -> str:
    """Return the one layout whose every mark the values have."""
    if len(found := list(_suited(table, clues))) == 1:
        return found[0]
    axis = _axis_of_columns(table, clues)
    if found:
        raise Ambiguous(table.shape, found, "rt-detr")
    labelled = _has_labels(table, clues)
    rows = np.moveaxis(table, 2 if labelled else axis, 2)
    if rows.shape[2] < 5 or not _are_shares(rows[..., 4 : 5 if labelled else _end(clues)]):
        raise InputError(
            f"The model's output {table.shape} has no scores from 0 to 1 where a detector has "
            "them. Export it with its head, or insist with --box-layout."
        )
    if _strides(table, clues.sides) and axis == 2:
        raise Ambiguous(table.shape, ("yolox", "yolov8", "rt-detr"), "yolov5")
    likeliest = "yolov8" if axis == 1 else "yolov5" if _are_conditional(table) else "rt-detr"
    likeliest = "end-to-end" if labelled else likeliest
    others = ("yolov5", "yolov8", "rt-detr") if axis == 2 else ("yolov8", "rt-detr")
    raise Ambiguous(table.shape, list(dict.fromkeys([*others, likeliest])), likeliest)


def _end(clues: Clues, beside: int = 4) -> int | None:
    """Where the scores end."""
    return beside + clues.classes if clues.classes else -(clues.extras or 0) or None


def _suited(table: np.ndarray, clues: Clues) -> Iterator[str]:
    if _has_labels(table, clues):
        used = table[table[..., 4] > 0]
        in_pixels = used.size and used[:, :4].max() > _LARGEST_SHARE
        if in_pixels and _are_shares(table[..., 4]) and _share_in_order(used) > 0.95:
            yield "end-to-end"
            return
    found = []
    for layout, axis in ("yolov5", 2), ("yolov8", _axis_of_columns(table, clues)):
        rows = np.moveaxis(table, axis, 2)
        is_table = clues.classes or rows.shape[1] >= rows.shape[2]
        scores = rows[..., 4 : _end(clues, _BESIDE_SCORES[layout])]
        if is_table and _fits(rows.shape[2], layout, clues) and _are_shares(scores):
            found += [layout] if _are_centres(rows, clues.sides) else []
    yield from ["yolov5"] if len(found) == 2 and _are_conditional(table) else found


def _are_centres(rows: np.ndarray, sides: Sequence[int]) -> bool:
    """Those lie across the picture, with sizes that are not negative, and unlike far corners."""
    reach = rows[..., :2].max((0, 1)) / np.array(sides[::-1] or [2 * _LARGEST_SHARE] * 2)
    across = reach.max() > 0.5 and (not sides or reach.max() < 2)
    return bool(across and rows[..., 2:4].min() >= 0 and _share_in_order(rows) < 0.95)


def _share_in_order(rows: np.ndarray) -> float:
    return float((rows[..., 2:4] >= rows[..., :2]).all(-1).mean())


def _are_conditional(table: np.ndarray) -> bool:
    return bool(np.median(table[..., 5:].sum(2)) > _LEAST_CONDITIONAL)


def _has_labels(rows: np.ndarray, clues: Clues) -> bool:
    """Tell whether the sixth column holds whole numbers in the range of the classes."""
    if rows.shape[2] < 6 or (clues.extras is not None and rows.shape[2] != 6 + clues.extras):
        return False
    labels = rows[..., 5]
    return bool(
        ((labels == labels.round()) & (labels >= 0) & (labels < (clues.classes or np.inf))).all()
    )


def _strides(table: np.ndarray, sides: Sequence[int]) -> tuple[int, ...]:
    for strides in _STRIDES if sides else ():
        if sum((sides[0] // each) * (sides[1] // each) for each in strides) == table.shape[1]:
            return strides
    return ()


def _boxes_beside_scores(tables: Arrays) -> tuple[str, str] | None:
    """Find DETR's pair. With four classes, the boxes are the one whose values are shares."""
    boxes = [n for n, a in tables.items() if a.shape[2] == 4 and _are_shares(a, 0.5)]
    boxes = [n for n in boxes if _are_shares(tables[n])] or boxes  # RF-DETR's may stray a little.
    if len(boxes) != 1:
        return None
    rows = tables[boxes[0]].shape[:2]
    scores = [n for n, a in tables.items() if n != boxes[0] and a.shape[:2] == rows]
    scores = ["logits"] if "logits" in scores else scores  # Its hidden states may be there too.
    return (boxes[0], scores[0]) if len(scores) == 1 else None


def _are_shares(array: np.ndarray, beyond: float = 0) -> bool:
    return bool(array.size and array.min() >= -beyond and array.max() <= 1 + beyond)


def _has_empty_rows(logits: np.ndarray, least: float = 0.3) -> bool:
    """DETR's last class is "no object", and wins many rows."""
    return logits.shape[2] > 1 and bool((logits.argmax(2) == logits.shape[2] - 1).mean() > least)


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


def _set_of_queries(names: tuple[str, str], logits: np.ndarray, clues: Clues) -> Decoding:
    width, layout = logits.shape[2], clues.named
    if not layout and (count := stated(clues.metadata, CLASSES)):
        layout = {width: "rt-detr", width - 1: "detr"}.get(count)
    if not layout:  # Scores that each stand alone are all low in an idle row.
        apart, shared = bool((logits.max(2) < -1).mean() > 0.5), _has_empty_rows(logits)
        if width == 1 or (clues.classes == width and (apart or not _has_empty_rows(logits, 0.6))):
            layout = "rt-detr"
        elif apart == shared or clues.classes == width:
            raise Ambiguous(logits.shape, ("detr", "rt-detr", "rf-detr"), "rt-detr")
        else:
            layout = "detr" if shared else "rf-detr" if clues.classes else "rt-detr"
    if layout == "detr":
        return Decoding("boxes", names, width - 1, 2, "softmax", layout)
    if layout not in ("rt-detr", "rf-detr"):
        raise InputError(f"The model gives boxes and scores apart, as {layout} does not. Use detr.")
    has_spare = layout == "rf-detr" and clues.classes == width - 1
    return Decoding("boxes", names, width - has_spare, 2, "sigmoid", layout)
