"""Picks a detector's boxes from its candidates in a graph, as `decoding` does in NumPy."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from trtsmith.core.shapes import LARGEST_SIZE
from trtsmith.formats.padding import CANDIDATES, need_name
from trtsmith.formats.records import Decoding
from trtsmith.tasks import scores as scoring
from trtsmith.tasks.kinds.boxes import rotated
from trtsmith.tasks.kinds.boxes.decoding import (
    ORIENTED,
    RELATIVE,
    SUPPRESSED,
    WITH_OBJECTNESS,
    extra_columns,
    grids_of,
    has_label_column,
    is_centred,
)
from trtsmith.tasks.steps.placement import Placement, Span
from trtsmith.tasks.steps.whole_numbers import Whole, is_known

if TYPE_CHECKING:
    from trtsmith.graph.terms import Term


class Chosen(NamedTuple):
    """The decoded outputs, with what else is known of each row of theirs."""

    outputs: dict[str, "Term"]
    edges: list["Term"]  # In the pixels of the model's input.
    extras: "Term | None"

    def or_zero(self, values: "Term", axes: int) -> "Term":
        """Empty the rows beyond the count. `values` has so many axes after that of the boxes."""
        return values.where((self.outputs["scores"] > 0).trailing(axes), 0)


def chosen_in_graph(
    own: Sequence["Term"], decoding: Decoding, placement: Placement | None
) -> Chosen:
    from trtsmith.tasks.kinds.boxes import suppression  # It needs onnx.

    edges, scores, labels = _candidates_in_graph(own, decoding, placement)
    most, bound, needs = decoding.max_boxes, decoding.max_candidates, {}
    room = np.array([0, 0, 0, max(most, bound or suppression.AT_ONCE)])  # As many as TopK takes.
    *edges, scores, labels = (each.op("Pad", room) for each in (*edges, scores, labels))
    kept, origins = scores.where(scores > decoding.min_score, 0), None
    extras = _extras_in_graph(own[0], decoding)
    if bound:
        candidates, (ranked, origins) = _count(kept), kept.largest(bound)
        columns = [each.pick(origins) for each in (*edges, labels)]
        if extras is not None and decoding.kind == ORIENTED:
            angles = extras.take(0, 2).op("Pad", room).pick(origins)
            kept, sure = (
                rotated.free_in_graph([*columns, angles], ranked, decoding.iou, bound),
                None,
            )
        else:
            kept, sure = suppression.suppressed_in_rounds(columns, ranked, decoding.iou, bound)
        needed = candidates.where(_count(kept) < most, 0)
        needed = needed if sure is None else needed.where(sure, bound + 1)
        needs[need_name(CANDIDATES, bound)] = needed.reduce("Max", 0)
        kept, origins = (each.op("Pad", np.array([0, 0, 0, most])) for each in (kept, origins))
    elif decoding.layout in SUPPRESSED:
        kept = suppression.suppressed(edges, kept, labels, decoding.iou, most)

    def corners_at(places: "Term") -> "Term":
        picked = [edge.pick(places) for edge in edges]
        for index, span in enumerate(placement[::-1] * 2 if placement else ()):
            picked[index] = in_picture(picked[index], span, decoding.kind != ORIENTED)
        return picked[0].trailing(1).op("Concat", *(e.trailing(1) for e in picked[1:]), axis=2)

    (found, places), (highest, place) = kept.largest(most), scores.largest(1)
    places = places if origins is None else origins.pick(places)
    outputs = {
        "boxes": corners_at(places).where((found > 0).trailing(1), 0),
        "scores": found,
        "labels": labels.pick(places).where(found > 0, 0).astype(np.int32),
        "count": _count(found),
        "best": corners_at(place).take(0, 1).op("Concat", highest, axis=1),
        **needs,
    }
    if extras is not None:  # A row beyond the count may point into the padding.
        rows = places.where(found > 0, 0).trailing(1).op("Expand", [1, 1, extra_columns(decoding)])
        extras = extras.pick(rows)
    return Chosen(outputs, [edge.pick(places) for edge in edges], extras)


def in_picture(values: "Term", span: Span, clips: bool = True) -> "Term":
    size, scaled, start = (_as_float(values, each) for each in span[:3])
    moved = (values - start) * (size / scaled)
    return moved.clip(0, size) if clips else moved


def _extras_in_graph(table: "Term", decoding: Decoding) -> "Term | None":
    """Return them with the columns last."""
    if not (width := extra_columns(decoding)):
        return None
    axis = decoding.class_axis
    extras = table.astype(np.float32).op("Slice", [-width], [LARGEST_SIZE], [axis])
    return extras.transpose(0, 2, 1) if axis == 1 else extras


def _count(scores: "Term") -> "Term":
    return (scores > 0).astype(np.int32).reduce("Sum", 1)


def _as_float(beside: "Term", size: Whole) -> "Term":
    return beside.like(size) if is_known(size) else size.astype(np.float32)


def _candidates_in_graph(
    own: Sequence["Term"], decoding: Decoding, placement: Placement | None
) -> tuple[list["Term"], "Term", "Term"]:
    rows, axis = own[0].astype(np.float32), decoding.class_axis
    edges = [rows.take(index, axis) for index in range(4)]
    if decoding.strides and placement:
        cells, strides = grids_of(placement, decoding)
        centres = [(edges[i] + cells[:, i]) * strides for i in (0, 1)]
        edges = [*centres, *(edge.op("Exp") * strides for edge in edges[2:])]
    if is_centred(decoding):
        edges = [edges[i] + edges[i + 2] * half for half in (-0.5, 0.5) for i in (0, 1)]
    if decoding.layout in RELATIVE and placement:
        sizes = placement.canvas[::-1] * 2
        edges = [edge * _as_float(rows, size) for edge, size in zip(edges, sizes, strict=True)]
    if has_label_column(decoding):
        return edges, rows.take(4, axis), rows.take(5, axis).op("Round")
    start = 0 if len(own) > 1 else 5 if decoding.layout in WITH_OBJECTNESS else 4
    scores = scoring.probabilities_in_graph(own[-1], decoding.activation)
    scores = scores.op("Slice", [start], [start + decoding.classes], [axis])
    best, labels = scoring.best_in_graph(scores, axis)
    best = best * rows.take(4, axis) if decoding.layout in WITH_OBJECTNESS else best
    return edges, best, labels.astype(np.float32)
