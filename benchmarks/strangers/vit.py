"""A vision transformer, classifying crops of photographs."""

from pathlib import Path
from typing import Any

import numpy as np
import trained

from strangers.stranger import Stranger, from_hub, halves, share_equal


def _source(folder: Path) -> Any:
    from transformers import AutoModelForImageClassification

    return AutoModelForImageClassification.from_pretrained(folder)


VIT = Stranger(
    fetch=from_hub("google/vit-base-patch16-224", "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3"),
    source=_source,
    shapes={"pixel_values": "1:4:8,3,224,224"},
    samples=lambda _: halves({"pixels": trained.pixels(64, 224, 224)}, 8),
    feed=lambda stored: {"pixel_values": stored["pixels"].astype(np.float32) / 127.5 - 1},
    answer=lambda run, inputs, _: run(inputs)["logits"].argmax(-1),
    agreement=share_equal,
    wording="same class for {:.0%} of pictures",
)
