"""What the reference shows of each output: its kind, its scales, and whether it says anything."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from trtsmith.errors import InputError
from trtsmith.verification.cases import BatchAxes, Call, by_sample
from trtsmith.verification.kinds import PROBABILITIES, VALUES
from trtsmith.verification.scales import Scales
from trtsmith.verification.series import LEAST_SAMPLES

if TYPE_CHECKING:  # Judging needs no onnx.
    from trtsmith.verification.output_kinds import OutputKind

_LEAST_PROBABILITY = 1e-4
_MOST_NAN = 0.9
_LEAST_PLACES = 8


@dataclass(frozen=True)
class OutputFacts:
    kind: str
    axis: int | None  # That of its samples.
    scales: Scales
    emptiness: str | None  # Why comparing it shows next to nothing.
    has_values: bool = True
    logit_size: float = 1.0  # For probabilities: the root mean square of their log-odds.
    class_axis: int | None = None  # Where they sum to 1, once the samples are along axis 0.
    shows_trends: bool = False  # Whether it is a map or sequence of them, with many samples.


def output_facts(
    calls: Sequence[Call], axes: BatchAxes, kinds: Mapping[str, "OutputKind"]
) -> dict[str, OutputFacts]:
    return {
        name: _facts([by_sample(c.outputs[name], axis) for c in calls], axis, kinds.get(name))
        for name, axis in axes.items()
    }


def _facts(arrays: list[np.ndarray], axis: int | None, shown: "OutputKind | None") -> OutputFacts:
    scales, kind = Scales.of(arrays, 1 if axis is not None else 2), shown.name if shown else VALUES
    emptiness, filled = None, [array for array in arrays if array.size]
    if scales.nan_share > _MOST_NAN:
        emptiness = "only NaN" if scales.nan_share == 1 else "almost only NaN"
    elif not scales.typical and (shown is None or shown.reads_values):
        emptiness = "only zeros" if filled else "no values"
    if kind != PROBABILITIES or not filled:
        return OutputFacts(
            kind, axis, replace(scales, typical=scales.typical or 1.0), emptiness, bool(filled)
        )
    if max(float(array.max()) for array in filled) < _LEAST_PROBABILITY:
        emptiness = "only probabilities near zero"
    some = np.concatenate([array.flat[:: 1 + array.size // 4099] for array in filled])
    chances = np.nan_to_num(some.astype(np.float64), nan=0.5).clip(1e-7, 1 - 1e-7)
    first = filled[0][:1]
    summing = (
        each
        for each in reversed(range(1, first.ndim))
        if first.shape[each] > 1 and np.allclose(first.sum(each, np.float64), 1, atol=1e-2)
    )
    class_axis = next(summing, None)
    many = sum(len(array) for array in filled if _has_many_places(array.shape, class_axis))
    return OutputFacts(
        kind,
        axis,
        Scales(max(scales.typical, _LEAST_PROBABILITY)),  # All channels have the same unit.
        emptiness,
        True,
        float(np.sqrt(np.mean(np.log(chances / (1 - chances)) ** 2))),
        class_axis,
        many >= LEAST_SAMPLES,
    )


def _has_many_places(shape: tuple[int, ...], class_axis: int | None) -> bool:
    """Tell a map or a sequence from one row of classes."""
    sides = [length for axis, length in enumerate(shape) if axis not in (0, class_axis)]
    is_row = class_axis is None and sum(length > 1 for length in sides) < 2
    return math.prod(sides) >= _LEAST_PLACES and not is_row


def emptiness_notes(facts: Mapping[str, OutputFacts], refuse: bool) -> Iterator[str]:
    """Yield a note for each output that shows next to nothing. If all do, that is no check."""
    empty = {name: each for name, each in facts.items() if each.emptiness}
    for name, each in empty.items():
        words = f"The source itself gives {each.emptiness} for output {name!r}"
        hopeless = len(empty) == len(facts) and any(e.has_values for e in empty.values())
        if refuse and (hopeless or each.scales.nan_share == 1):
            raise InputError(
                f"{words}, so nothing can be verified. Give suitable samples with --data."
            )
        yield f"{words}, so next to nothing was compared there. Give samples that show more."
