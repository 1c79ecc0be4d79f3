"""DINOv2, as a search among crops of photographs."""

from pathlib import Path
from typing import Any

import numpy as np
import trained

from strangers.stranger import Answers, Stranger, from_hub, halves


def _source(folder: Path) -> Any:
    from transformers import AutoModel

    return AutoModel.from_pretrained(folder)


def same_neighbour(expected: Answers, found: Answers) -> float:
    """Return the share of pictures whose nearest other picture, by cosine, is the same."""

    def neighbours(answers: Answers) -> np.ndarray:
        vectors = np.concatenate(answers)
        vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        cosines = vectors @ vectors.T
        np.fill_diagonal(cosines, -np.inf)
        return cosines.argmax(1)

    return float(np.mean(neighbours(expected) == neighbours(found)))


DINOV2 = Stranger(
    fetch=from_hub("facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056"),
    source=_source,
    shapes={"pixel_values": "1:4:8,3,224,224"},
    samples=lambda _: halves({"pixels": trained.pixels(64, 224, 224)}, 8),
    feed=lambda stored: {"pixel_values": trained.as_imagenet(stored["pixels"])},
    answer=lambda run, inputs, _: run(inputs)["pooler_output"],
    agreement=same_neighbour,
    wording="same nearest neighbour for {:.0%} of pictures",
)
