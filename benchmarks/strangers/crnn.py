"""The CRNN of `pip install --no-deps ddddocr==1.6.1`, reading words that are drawn on grain."""

import itertools
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from strangers.stranger import Arrays, Run, Samples, Stranger, from_wheel, only, prose, share_equal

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
    return calls[: _WORDS // 2], calls[_WORDS // 2 :]


def _letters(run: Run, inputs: Arrays, _: Path) -> np.ndarray:
    steps = only(run(inputs)).argmax(-1).ravel().tolist()
    return np.array([str([letter for letter, _ in itertools.groupby(steps) if letter])])


CRNN = Stranger(
    fetch=from_wheel("ddddocr", "ddddocr/common.onnx"),
    shapes={"input1": f"1,1,{_HEIGHT},64:160:256"},
    samples=_samples,
    answer=_letters,
    agreement=share_equal,
    wording="same text for {:.0%} of words",
    listed=False,
    batched=False,
)
