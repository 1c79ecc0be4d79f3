"""timm's EfficientNet-B0, classifying crops of photographs."""

from dataclasses import replace

import trained

from strangers.resnet import RESNET
from strangers.stranger import from_hub, halves

EFFICIENTNET = replace(
    RESNET,
    fetch=from_hub("timm/efficientnet_b0.ra_in1k", "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a"),
    shapes={"pixel_values": "1:4:8,3,160,160"},
    samples=lambda _: halves({"pixels": trained.pixels(48, 160, 160)}, 8),
)
