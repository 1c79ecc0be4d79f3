"""The smallest Swin transformer, classifying crops of photographs."""

from dataclasses import replace

import trained

from strangers.stranger import from_hub, halves
from strangers.vit import VIT

SWIN = replace(
    VIT,
    fetch=from_hub(
        "microsoft/swin-tiny-patch4-window7-224", "d00d478bfaf1f417d34a1186673ad4b4be264c51"
    ),
    samples=lambda _: halves({"pixels": trained.pixels(24, 224, 224)}, 4),
    feed=lambda stored: {"pixel_values": trained.as_imagenet(stored["pixels"])},
    listed=False,
)
