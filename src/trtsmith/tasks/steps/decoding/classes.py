"""The best classes: `labels` and `scores`, best first along the last axis."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.formats.records import Decoding
from trtsmith.tasks.steps.decoding.scores import EVIDENCE, probabilities, probabilities_in_graph
from trtsmith.tasks.steps.placement import Placement

if TYPE_CHECKING:
    from trtsmith.graph.terms import Term

MOST = 5
FLAT = "flat"  # The layout of (N, C, 1, 1), as a network that ends in a convolution gives it.


def reference(own: Sequence[np.ndarray], decoding: Decoding, _: Placement | None) -> Arrays:
    scores = own[0].reshape(len(own[0]), -1) if decoding.layout == FLAT else own[0]
    chances = probabilities(scores, decoding.activation)
    labels = np.argsort(-chances, kind="stable")[..., :MOST]
    best = np.take_along_axis(chances, labels, -1)
    return {"labels": labels.astype(np.int32), "scores": best, EVIDENCE: chances}


def graph(own: Sequence["Term"], decoding: Decoding, _: Placement | None) -> dict[str, "Term"]:
    scores = own[0].op("Flatten") if decoding.layout == FLAT else own[0]
    chances = probabilities_in_graph(scores, decoding.activation)
    best, labels = chances.largest(min(MOST, decoding.classes))
    return {"labels": labels.astype(np.int32), "scores": best}
