"""Picks the samples whose boxes a report shows."""

from collections.abc import Iterable
from typing import NamedTuple

from trtsmith.core.arrays import Arrays
from trtsmith.verification.cases import Case

_SHOWN, _KEPT = 3, ("boxes", "scores", "labels", "count")


class Sighting(NamedTuple):
    """One sample, with what each side finds in it. Each array has a batch axis of 1."""

    inputs: Arrays
    expected: Arrays
    found: Arrays


def sightings(results: Iterable[tuple[Case, Arrays]]) -> tuple[Sighting, ...]:
    """Prefer samples in which the sides count differently, and then those with the most boxes."""
    distinct: dict[bytes, Sighting] = {}
    for case, outputs in results:
        rows = ((part, row) for part in case.parts for row in range(len(part.outputs["count"])))
        for index, (part, row) in enumerate(rows):
            expected = _row(part.outputs, row, _KEPT)
            sighting = Sighting(
                _row(part.inputs, row, part.inputs), expected, _row(outputs, index, _KEPT)
            )
            key = expected["scores"].round(3).tobytes() + sighting.found["count"].tobytes()
            distinct.setdefault(key, sighting)

    def interest(each: Sighting) -> tuple[bool, int]:
        return each.expected["count"][0] != each.found["count"][0], each.expected["count"][0]

    return tuple(
        each._replace(inputs={name: array.copy() for name, array in each.inputs.items()})
        for each in sorted(distinct.values(), key=interest, reverse=True)[:_SHOWN]
    )


def _row(arrays: Arrays, row: int, names: Iterable[str]) -> Arrays:
    return {name: arrays[name][row : row + 1] for name in names if arrays[name].ndim}
