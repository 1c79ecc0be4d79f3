"""Draws a model's answer on the picture that it is for."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from trtsmith.tasks.contract import Answer, DecodedTask

# They can be told apart with any common kind of colour blindness.
COLOURS = np.frombuffer(bytes.fromhex("e69f0056b4e9009e73f0e4420072b2d55e00cc79a7"), "3u1")
_LEAST_FONT, _LINES = 12, 48  # A label is as high as one of so many lines on the longer side.


def drawn(picture: Image.Image, task: DecodedTask, answer: Answer) -> Image.Image:
    """Return a copy with the answer on it."""
    task.draw(canvas := Canvas(picture), answer)
    return canvas.picture


class Canvas:
    """What a task draws with. Each label has its colour."""

    def __init__(self, picture: Image.Image) -> None:
        self.picture = picture.convert("RGB")
        self._pen, self._size = (
            ImageDraw.Draw(self.picture),
            max(_LEAST_FONT, max(picture.size) // _LINES),
        )

    def box(self, corners: Sequence[float], label: int, caption: str) -> None:
        x1, y1, x2, y2 = np.nan_to_num(corners).clip(-1, max(self.picture.size)).tolist()
        ordered = min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
        self._pen.rectangle(ordered, outline=_colour(label), width=max(2, self._size // 6))
        self.write(caption, ordered[:2], label)

    def outline(self, corners: Sequence[Sequence[float]], label: int, caption: str) -> None:
        far = 2 * max(self.picture.size)
        points = list(map(tuple, np.nan_to_num(corners).clip(-far, far).tolist()))
        self._pen.line([*points, points[0]], _colour(label), max(2, self._size // 6))
        self.write(
            caption, np.clip(min(points, key=lambda point: point[1]), 0, None).tolist(), label
        )

    def dot(self, x: float, y: float, label: int) -> None:
        self._pen.circle(np.nan_to_num([x, y]).tolist(), max(2, self._size // 5), _colour(label))

    def tint(self, mask: np.ndarray) -> None:
        """Colour every label but 0, which is taken for the background."""
        colours = Image.fromarray(COLOURS[(mask.astype(np.int64) - 1) % len(COLOURS)])
        self.picture.paste(colours, mask=Image.fromarray((mask != 0) * np.uint8(128)))

    def write(self, text: str, corner: Sequence[float] = (0, 0), label: int = 0) -> None:
        """Write a line above this corner, or below it where the picture ends."""
        text, font, height = " ".join(text.split()), _font(self._size), round(1.25 * self._size)
        width = self._pen.textlength(text, font) + 4
        left, top = max(0, min(corner[0], self.picture.width - width)), corner[1]
        top = top - height if top >= height else top
        self._pen.rectangle((left, top, left + width, top + height), _colour(label))
        self._pen.text((left + 2, top), text, "black", font)


def _colour(label: int) -> tuple[int, ...]:
    return tuple(COLOURS[label % len(COLOURS)].tolist())


@functools.cache
def _font(size: int) -> Any:
    return ImageFont.load_default(size)
