"""timm's smallest ConvNeXt and RegNetY, classifying crops of photographs."""

from dataclasses import replace

import trained

from strangers.resnet import RESNET
from strangers.stranger import from_hub, halves

CONVNEXT = replace(
    RESNET,
    fetch=from_hub("timm/convnext_atto.d2_in1k", "435c0a8d02d5b872e90c8cde36887465982cb399"),
    source=lambda folder: RESNET.source(folder).timm_model,
    shapes={"x": "1:4:8,3,224,224"},
    feed=lambda stored: {"x": trained.as_imagenet(stored["pixels"])},
    samples=lambda _: halves({"pixels": trained.pixels(128, 224, 224)}, 8),
    states_its_task=True,
)
REGNET = replace(
    CONVNEXT,
    fetch=from_hub("timm/regnety_002.pycls_in1k", "3c4d5882de76610654d238ecd8f265519505aa51"),
)
