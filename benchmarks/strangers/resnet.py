"""timm's ResNet-18, classifying crops of photographs."""

from pathlib import Path
from typing import Any

import trained

from strangers.stranger import Stranger, from_hub, halves, only, share_equal


def _source(folder: Path) -> Any:
    from transformers import TimmWrapperForImageClassification

    return TimmWrapperForImageClassification.from_pretrained(folder)


RESNET = Stranger(
    fetch=from_hub("timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf"),
    source=_source,
    shapes={"pixel_values": "1:4:8,3,224,224"},
    samples=lambda _: halves({"pixels": trained.pixels(64, 224, 224)}, 8),
    feed=lambda stored: {"pixel_values": trained.as_imagenet(stored["pixels"])},
    answer=lambda run, inputs, _: only(run(inputs)).argmax(-1),
    agreement=share_equal,
    wording="same class for {:.0%} of pictures",
    listed=False,
)
