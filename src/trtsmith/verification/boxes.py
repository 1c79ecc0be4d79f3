"""The metric `boxes`: matches the boxes in a detector's own outputs with the reference's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trtsmith.errors import InputError
from trtsmith.formats.records import Decoding
from trtsmith.tasks.comparing import Tally
from trtsmith.tasks.kinds.boxes.decoding import as_corners, has_label_column, overlaps, read_rows
from trtsmith.tasks.kinds.boxes.layouts import Ambiguous, Clues, box_decoding, read_apart

CONFIDENT, LEAST_OVERLAP, SCORE_SLACK = 0.25, 0.8, 0.15
_MOST_BOXES = 300  # Of one picture, the best are matched.

Outputs = Mapping[str, np.ndarray]  # Of one sample, with a batch axis of 1.


@dataclass(frozen=True)
class BoxMetric:
    decoding: Decoding
    centred: bool  # Whether the reference's coordinates are out of order, as corners never are.

    @classmethod
    def find(cls, name: str, samples: Sequence[Outputs]) -> "BoxMetric | None":
        """Read this output and those beside it as `--decode boxes` would, but without asking."""
        largest = max(samples, key=lambda each: each[name].size)
        shapes = {n: a.shape for n, a in largest.items() if a.shape[:2] == largest[name].shape[:2]}
        like = [s for s in samples if all(s[n].shape == shapes[n] for n in shapes)][:8]
        if not largest[name].size or largest[name].ndim < 2:
            return None
        outputs = {n: np.concatenate([each[n] for each in like]) for n in shapes}
        outputs = {
            n: a if a.dtype.kind in "biu" else a.astype(np.float32) for n, a in outputs.items()
        }
        if not (decoding := read_apart(outputs, name) or _as_one_table(name, outputs[name])):
            return None
        first, axis = decoding.outputs[0], decoding.class_axis
        if len({each[first].shape[axis] for each in samples[:8]}) > 1:  # Such as a text's logits.
            return None
        boxes, _ = read_rows([outputs[n] for n in decoding.outputs], decoding)
        return cls(decoding, bool(np.mean((boxes[..., 2:] < boxes[..., :2]).any(2)) > 0.05))

    def read(self, outputs: Outputs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the corners, scores and labels of every row."""
        own = [outputs[name] for name in self.decoding.outputs]
        boxes, (scores, labels, *_) = read_rows(own, self.decoding)
        return (as_corners(boxes) if self.centred else boxes)[0], scores[0], labels[0]

    def tally(self, output: Outputs, reference: Outputs) -> Tally:
        """Count the confident boxes of either side that the other lacks."""
        sides, misses, total = (self.read(output), self.read(reference)), 0, 0
        for (boxes, scores, labels), (others, their_scores, their_labels) in (sides, sides[::-1]):
            best = np.argsort(-scores)[:_MOST_BOXES]
            for row in best[scores[best] >= CONFIDENT]:
                near = (their_labels == labels[row]) & (
                    abs(their_scores - scores[row]) <= SCORE_SLACK
                )
                misses += not _is_among(boxes[row], others[near])
                total += 1
        return {"": (misses, total)}


def _as_one_table(name: str, table: np.ndarray) -> Decoding | None:
    try:
        try:
            decoding = box_decoding({name: table}, Clues())
        except Ambiguous as doubt:
            decoding = box_decoding({name: table}, Clues(doubt.likeliest))
    except InputError:
        return None
    scores = np.moveaxis(table, decoding.class_axis, 2)[..., 4:]
    return (
        decoding if has_label_column(decoding) or 0 <= scores.min() <= scores.max() <= 1 else None
    )


def _is_among(box: np.ndarray, others: np.ndarray) -> bool:
    """Two boxes with no area have no IoU, and count as alike."""
    finite = np.isfinite(box).all() & np.isfinite(others).all(1)
    return bool((finite & ~(overlaps(box[None], others)[0] < LEAST_OVERLAP)).any())
