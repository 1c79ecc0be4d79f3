"""Convolutional networks of timm, classifying crops of photographs."""

from dataclasses import replace

import numpy as np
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
DENSENET = replace(
    CONVNEXT, fetch=from_hub("timm/densenet121.ra_in1k", "92007b6200e0b4a4fe68cb4e3947022a928aaaae")
)
MOBILENET = replace(
    CONVNEXT,
    fetch=from_hub(
        "timm/mobilenetv3_small_100.lamb_in1k", "76b303ec28c466e9df37f4745dfb7aef20ab87ae"
    ),
)
INCEPTION = replace(
    CONVNEXT,
    fetch=from_hub("timm/inception_v3.tv_in1k", "393d84cc85c467d8fbc0dc81a65c04e87a32572c"),
    feed=lambda stored: {"x": stored["pixels"].astype(np.float32) / 127.5 - 1},
)
EDGENEXT = replace(
    CONVNEXT,
    fetch=from_hub("timm/edgenext_xx_small.in1k", "e10d04b6e70f33cfb54ebd4bce2ede078f4c9ba2"),
    shapes={"x": "1:4:8,3,256,256"},
    samples=lambda _: halves({"pixels": trained.pixels(128, 256, 256)}, 8),
)
