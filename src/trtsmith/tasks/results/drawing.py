"""Draws a model's answer on the picture that it is for."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

# They can be told apart with any common kind of colour blindness.
COLOURS = np.frombuffer(bytes.fromhex("e69f0056b4e9009e73f0e4420072b2d55e00cc79a7"), "3u1")
_LEAST_FONT, _LINES = 12, 48  # A label is as high as one of so many lines on the longer side.


def drawn(picture: Image.Image, answer: Mapping[str, Any]) -> Image.Image:
    """Return a copy with the answer's boxes or mask, or else with its text or its best class."""
    canvas = picture.convert("RGB")
    if "mask" in answer:
        return _tinted(canvas, np.asarray(answer["mask"]))
    pen, size = ImageDraw.Draw(canvas), max(_LEAST_FONT, max(canvas.size) // _LINES)
    if "text" in answer:
        _write(pen, answer["text"], (0, 0), 0, size)
        return canvas
    labels, scores = (np.ravel(answer[key]).tolist() for key in ("labels", "scores"))
    names = np.ravel(answer.get("names", labels)).tolist()
    captions = [f"{name} {score:.2f}" for name, score in zip(names, scores, strict=True)]
    if "boxes" not in answer:  # Characters with no names come with a count, and classes without.
        words = map(str, labels) if "count" in answer else captions[:1]
        _write(pen, " ".join(words), (0, 0), 0, size)
        return canvas
    found = zip(
        np.nan_to_num(answer["boxes"]).clip(-1, max(canvas.size)).tolist(),
        labels,
        captions,
        strict=True,
    )
    for (x1, y1, x2, y2), label, caption in reversed(list(found)):  # The best ends up on top.
        corners = min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
        pen.rectangle(corners, outline=_colour(label), width=max(2, size // 6))
        _write(pen, caption, corners[:2], label, size)
    return canvas


def _tinted(canvas: Image.Image, mask: np.ndarray) -> Image.Image:
    """Colour every label but 0, which is taken for the background."""
    colours = Image.fromarray(COLOURS[(mask.astype(np.int64) - 1) % len(COLOURS)])
    canvas.paste(colours, mask=Image.fromarray((mask != 0) * np.uint8(128)))
    return canvas


def _write(
    pen: ImageDraw.ImageDraw, text: str, corner: tuple[float, float], label: int, size: int
) -> None:
    """Write a line above this corner, or below it where the picture ends."""
    text, font, height = " ".join(text.split()), _font(size), round(1.25 * size)
    width = pen.textlength(text, font) + 4
    left, top = max(0, min(corner[0], pen.im.size[0] - width)), corner[1]
    top = top - height if top >= height else top
    pen.rectangle((left, top, left + width, top + height), _colour(label))
    pen.text((left + 2, top), text, "black", font)


def _colour(label: int) -> tuple[int, ...]:
    return tuple(COLOURS[label % len(COLOURS)].tolist())


@functools.cache
def _font(size: int) -> Any:
    return ImageFont.load_default(size)
