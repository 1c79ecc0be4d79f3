"""The CRNN of `pip install --no-deps ddddocr==1.6.1`, reading words that are drawn on grain."""

import itertools
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from strangers.stranger import (
    Samples,
    Stranger,
    from_wheel,
    halved,
    only,
    prose,
    share_equal,
    transcript,
)

_HEIGHT, _WIDTHS, _WORDS = 64, (128, 160, 192), 64


def _samples(_: Path) -> Samples:
    chance, calls = np.random.default_rng(0), []
    words = sorted({w for line in prose(128, 70) for w in line[:-1].split() if 3 < len(w) < 7})
    for word, width in zip(chance.permutation(words)[:_WORDS], itertools.cycle(_WIDTHS)):
        paper = Image.fromarray(np.uint8(chance.normal(200, 12, (_HEIGHT, width)).clip(0, 255)))
        font = ImageFont.load_default(width // 4)
        ImageDraw.Draw(paper).text((width / 2, _HEIGHT / 2), word, 40, font, "mm")
        turned = paper.rotate(chance.uniform(-6, 6), Image.Resampling.BILINEAR, fillcolor=200)
        calls.append({"input1": np.float32(turned)[None, None] / 255})
    return halved(calls)


CRNN = Stranger(
    fetch=from_wheel("ddddocr", "ddddocr/common.onnx"),
    shapes={"input1": f"1,1,{_HEIGHT},64:160:256"},
    samples=_samples,
    answer=lambda run, inputs, _: transcript(only(run(inputs))),
    agreement=share_equal,
    wording="same text for {:.0%} of words",
    listed=False,
    batched=False,
)
