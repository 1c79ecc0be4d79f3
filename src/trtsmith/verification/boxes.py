"""Reads a detector's outputs as boxes, and matches those of a result with the reference's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trtsmith.verification.metrics import Tally

CONFIDENT, LEAST_OVERLAP, SCORE_SLACK = 0.25, 0.8, 0.15
_MOST_BOXES = 300  # Of one picture, the best are matched.

Outputs = Mapping[str, np.ndarray]  # Of one sample, with a batch axis of 1.


@dataclass(frozen=True)
class BoxLayout:
    """Where a model's boxes and scores are. It is told from the reference alone."""

    boxes: str
    scores: str | None = None  # None if they follow the coordinates, in the same output.
    labels: str | None = None
    transposed: bool = False  # Whether the boxes lie along the last axis.
    centred: bool = False  # Centre and size, in place of two corners.
    reading: str = "classes"  # Or: labelled, objectness, softmax, sigmoid.

    @property
    def names(self) -> list[str]:
        return [name for name in (self.boxes, self.scores, self.labels) if name]

    @classmethod
    def find(cls, name: str, samples: Sequence[Outputs]) -> "BoxLayout | None":
        """Find the layout that includes this output."""
        first = samples[0]
        alike = {
            n: a for n, a in first.items() if a.ndim > 1 and a.shape[:2] == first[name].shape[:2]
        }
        floats = [n for n, a in alike.items() if a.dtype.kind not in "biu"]
        boxes = next((n for n in floats if alike[n].shape[2:] == (4,)), None)
        others = sorted((n for n in floats if n != boxes), key=lambda n: (n != name, alike[n].size))
        layout = cls(boxes, others[0]) if boxes and others else cls(name)
        if not layout.scores:
            if name not in floats or first[name].ndim != 3 or min(first[name].shape[1:]) < 5:
                return None
            layout = cls(name, transposed=6 != first[name].shape[2] > first[name].shape[1])
        parts = [layout._rows(each) for each in samples[:8]]
        if len({part.shape[1:] for part in parts}) > 1:  # Such as the logits of a text's tokens.
            return None
        rows = np.concatenate(parts)
        scores = rows[:, 4:]
        labels = next((n for n, a in alike.items() if a.ndim == 2 and n not in floats), None)
        reading = "classes"
        if not layout.scores and scores.shape[1] == 2 and (scores[:, 1] % 1 == 0).all():
            reading = "labelled"
        elif not rows.size or scores.min() < 0 or scores.max() > 1:
            if not layout.scores:
                return None
            # DETR's last class is "no object", and wins most rows.
            empty = np.mean(scores.argmax(1) == scores.shape[1] - 1) > 0.3 if rows.size else False
            reading = "softmax" if empty and scores.shape[1] > 1 else "sigmoid"
        elif not layout.scores and np.median(scores[:, 1:].sum(1)) > 0.5 and not layout.transposed:
            reading = "objectness"
        centred = np.mean((rows[:, 2:4] < rows[:, :2]).any(1)) > 0.05 if rows.size else False
        labels = labels if layout.scores and scores.shape[1] == 1 else None
        return cls(layout.boxes, layout.scores, labels, layout.transposed, bool(centred), reading)

    def _rows(self, outputs: Outputs) -> np.ndarray:
        rows = outputs[self.boxes][0].astype(np.float64)
        if self.scores:
            scores = outputs[self.scores][0]
            return np.hstack([rows, scores.reshape(len(scores), int(np.prod(scores.shape[1:])))])
        return rows.T if self.transposed else rows

    def read(self, outputs: Outputs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the corners, scores and labels of every row."""
        rows = self._rows(outputs)
        boxes, scores = rows[:, :4], rows[:, 4:]
        if self.centred:
            boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
        if self.reading == "labelled":
            return boxes, scores[:, 0], scores[:, 1].round()
        if self.reading == "objectness":
            scores = scores[:, :1] * scores[:, 1:]
        elif self.reading == "softmax":
            odds = np.exp(scores - scores.max(1, keepdims=True))
            scores = (odds / odds.sum(1, keepdims=True))[:, :-1]
        elif self.reading == "sigmoid":
            scores = (1 + np.tanh(scores / 2)) / 2
        return boxes, scores.max(1), outputs[self.labels][0] if self.labels else scores.argmax(1)

    def tally(self, output: Outputs, reference: Outputs) -> Tally:
        """Count the confident boxes of either side that the other lacks."""
        sides, misses, total = (self.read(output), self.read(reference)), 0, 0
        for (boxes, scores, labels), (others, their_scores, their_labels) in (sides, sides[::-1]):
            best = np.argsort(-scores)[:_MOST_BOXES]
            for row in best[scores[best] >= CONFIDENT]:
                near = (their_labels == labels[row]) & (
                    abs(their_scores - scores[row]) <= SCORE_SLACK
                )
                misses += not _overlaps(boxes[row], others[near]).any()
                total += 1
        return {"": (misses, total)}


def _overlaps(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = sides.clip(0).prod(1)
    union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1) - shared
    return shared >= LEAST_OVERLAP * union
