"""Works out where a picture lies in a model's input, for each way to fit it."""

from collections.abc import Sequence
from typing import NamedTuple

from trtsmith.core.shapes import Range
from trtsmith.errors import InputError
from trtsmith.formats.options.groups import Preprocessing
from trtsmith.tasks.steps.whole_numbers import (
    Whole,
    clipped,
    either,
    exceeds,
    is_known,
    least,
    most,
    rounded,
    rounded_up,
)

Scale = tuple[Whole, Whole]  # A fraction.


class Span(NamedTuple):
    """One axis. The picture is scaled, and then laid on the canvas that the model sees."""

    own: Whole
    scaled: Whole
    start: Whole  # Negative where the picture is cropped.
    canvas: Whole


class Placement(NamedTuple):
    rows: Span
    columns: Span

    @property
    def size(self) -> tuple[Whole, Whole]:
        return self.rows.own, self.columns.own

    @property
    def canvas(self) -> tuple[Whole, Whole]:
        return self.rows.canvas, self.columns.canvas

    @classmethod
    def whole(cls, size: Sequence[Whole]) -> "Placement":
        """Place a picture that goes in as it is."""
        return cls(*(Span(own, own, 0, own) for own in size))


def place(size: Sequence[Whole], sides: Sequence[Range], how: Preprocessing) -> Placement:
    """Place a picture of this height and width in an input whose sides have these ranges.

    A range from 0 stands for a model that takes any size.
    """
    if how.fit not in (None, "aspect") and not all(side.min for side in sides):
        raise InputError("The model takes any size, so --fit has none to aim for. Leave it out.")
    fit = {"crop": _crop, "letterbox": _letterbox, "aspect": _aspect}.get(str(how.fit), _resize)
    spans = fit(size, sides, how)
    return Placement(*(Span(*(int(n) if is_known(n) else n for n in span)) for span in spans))


def _is_fixed(side: Range) -> bool:
    return side.min == side.max


def _to_multiple(size: Whole, side: Range, multiple: int | None) -> Whole:
    if not multiple or _is_fixed(side):
        return size
    return clipped(rounded(size, multiple), 1, max(side.max // multiple, 1)) * multiple


def _smaller(a: Scale, b: Scale) -> Scale:
    flag = exceeds(a[0] * b[1], b[0] * a[1])
    return either(flag, b[0], a[0]), either(flag, b[1], a[1])


def _resize(size: Sequence[Whole], sides: Sequence[Range], how: Preprocessing) -> list[Span]:
    """Stretch it. With no fit named, a dynamic axis keeps the picture's own size."""
    wanted = (
        side.opt if how.fit or _is_fixed(side) else _to_multiple(own, side, how.multiple)
        for own, side in zip(size, sides, strict=True)
    )
    return [Span(own, new, 0, new) for own, new in zip(size, wanted, strict=True)]


def _crop(size: Sequence[Whole], sides: Sequence[Range], how: Preprocessing) -> list[Span]:
    """Scale it and keep the centre, as torchvision's Resize and CenterCrop do."""
    if how.short_side:
        scale = how.short_side, least(*size)
    else:
        scale = _smaller((size[0], sides[0].opt), (size[1], sides[1].opt))[::-1]
    scaled = (
        most(own * scale[0] // scale[1], side.opt) for own, side in zip(size, sides, strict=True)
    )

    def margin(spare: Whole) -> Whole:
        return spare // 2 if how.floor_crop else rounded(spare, 2)

    return [
        Span(own, new, 0 - margin(new - side.opt), side.opt)
        for own, new, side in zip(size, scaled, sides, strict=True)
    ]


def _letterbox(size: Sequence[Whole], sides: Sequence[Range], how: Preprocessing) -> list[Span]:
    """Scale it to fit, between bars. With a multiple, a dynamic axis has the thinnest bars."""
    scale, spans = _smaller((sides[0].opt, size[0]), (sides[1].opt, size[1])), []
    for own, side in zip(size, sides, strict=True):
        new = own * scale[0] // scale[1] if how.top_left else rounded(own * scale[0], scale[1])
        new, canvas = clipped(new, 1, side.opt), side.opt
        if how.multiple and not _is_fixed(side):
            canvas = clipped(rounded_up(new, how.multiple) * how.multiple, side.min, side.opt)
        spans.append(Span(own, new, 0 if how.top_left else (canvas - new) // 2, canvas))
    return spans


def _aspect(size: Sequence[Whole], sides: Sequence[Range], how: Preprocessing) -> list[Span]:
    """Keep the proportions. Past the range it is squeezed, and short of it padded at its end."""
    if (lead := next((i for i, side in enumerate(sides) if _is_fixed(side)), None)) is not None:
        wanted = [rounded_up(own * sides[lead].opt, size[lead]) for own in size]  # As PaddleOCR.
        wanted[lead] = sides[lead].opt
    else:
        scale = (how.short_side, least(*size)) if how.short_side else (1, 1)
        for own, side in zip(size, sides, strict=True):
            scale = _smaller(scale, (side.max, own))
        # transformers rounds the short side, and cuts the long one off.
        wanted = [
            either(
                exceeds(own, other), own * scale[0] // scale[1], rounded(own * scale[0], scale[1])
            )
            for own, other in zip(size, size[::-1], strict=True)
        ]
    spans = []
    for index, (own, new, side) in enumerate(zip(size, wanted, sides, strict=True)):
        new = new if index == lead else clipped(_to_multiple(new, side, how.multiple), 1, side.max)
        spans.append(Span(own, new, 0, side.opt if _is_fixed(side) else most(new, side.min)))
    return spans


def in_floats(placement: Placement, sides: Sequence[Range], how: Preprocessing) -> Placement:
    """Give a long side that fills the range the length that transformers' floats come to."""
    spans, axis = list(placement), int(placement.columns.own >= placement.rows.own)
    long, short = spans[axis].own, spans[1 - axis].own
    is_limited = how.short_side and long / short * how.short_side > sides[axis].max
    if how.fit == "aspect" and is_limited and not any(map(_is_fixed, sides)):
        length = int(sides[axis].max * short / long * long / short)
        if spans[1 - axis].scaled == short:  # It then scales nothing.
            length = min(long, sides[axis].max)
        spans[axis] = Span(long, length, 0, length)
    return Placement(*spans)


def distortion(placement: Placement, sides: Sequence[Range], how: Preprocessing) -> str | None:
    """Warn of a picture that loses its proportions, though the user did not ask for that."""
    (height, new_height, *_), (width, new_width, *_) = placement
    if abs(new_width * height - new_height * width) <= (how.multiple or 1) * max(height, width):
        return None
    if how.fit == "aspect":
        return "Images that are too long for the model's range are squeezed into it."
    if how.fit is None and _is_fixed(sides[0]) != _is_fixed(sides[1]):
        return (
            "The model fixes only one side, so images are stretched along it. "
            "--fit aspect keeps their proportions."
        )
    return None


def on_the_canvas(span: Span, places: Whole) -> Whole:
    """Return the canvas's nearest pixel for each of these pixels of the picture."""
    return clipped(
        (2 * places + 1) * span.scaled // (2 * span.own) + span.start, 0, span.canvas - 1
    )
