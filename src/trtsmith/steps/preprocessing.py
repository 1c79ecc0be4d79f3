"""How images and volumes become a model's inputs. The manifest keeps it, so `run` can repeat it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np

from trtsmith.errors import InputError

FITS = ("resize", "crop", "letterbox")


class PreprocessingOptions(TypedDict, total=False):
    fit: str | None
    bgr: bool
    mean: Any
    std: Any
    modalities: str | Sequence[str] | None
    clip: Any
    standardise: bool
    background: float | None


@dataclass(frozen=True)
class Preprocessing:
    """The fields are described at `read_data`. Each one's default means that it was not given."""

    fit: str | None = None
    bgr: bool = False
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    modalities: tuple[str, ...] | None = None
    clip: tuple[float, ...] | None = None
    standardise: bool = False
    background: float | None = None

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> "Preprocessing":
        given = {k: v for k, v in options.items() if v is not None and v is not False}
        for name in given.keys() & {"mean", "std", "clip"}:
            given[name] = _numbers(name, given[name])
        if "background" in given:
            given["background"] = _numbers("background", given["background"])[0]
        if "modalities" in given:
            names = given["modalities"]
            names = names if isinstance(names, list | tuple) else str(names).split(",")
            given["modalities"] = tuple(str(name).strip(" _-").lower() for name in names)
        parsed = cls(**given)
        if parsed.fit not in (None, *FITS):
            raise InputError(f"{parsed.fit!r} is no way to fit an image. Use {', '.join(FITS)}.")
        if 0 in (parsed.std or ()):
            raise InputError("--std cannot be zero. Give each channel's deviation, from 0 to 1.")
        if parsed.clip and not (
            len(parsed.clip) == 2 and 0 <= parsed.clip[0] < parsed.clip[1] <= 100
        ):
            raise InputError("--clip takes two rising percentiles. Write it like 1,99.")
        return parsed

    def given(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if v is not None and v is not False}

    def over(self, stored: Mapping[str, Any] | None) -> "Preprocessing":
        """What was recorded, but for what is given here."""
        return self.parse({k: v for k, v in (stored or {}).items() if k in FIELDS} | self.given())


FIELDS = tuple(field.name for field in dataclasses.fields(Preprocessing))
FOR_IMAGES, FOR_VOLUMES = FIELDS[:4], FIELDS[4:]


def _numbers(name: str, value: Any) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, np.ravel(value.split(",") if isinstance(value, str) else value)))
    except (TypeError, ValueError, OverflowError):
        numbers = ()
    if not numbers or not all(map(math.isfinite, numbers)):
        raise InputError(f"--{name} takes numbers, with commas between them; not {value!r}.")
    return numbers
