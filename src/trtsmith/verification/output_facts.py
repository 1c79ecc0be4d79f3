"""What the reference shows of each output: its kind, its scales, and whether it says anything."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from trtsmith.errors import InputError
from trtsmith.verification.cases import BatchAxes, Call, by_sample
from trtsmith.verification.kinds import VALUES
from trtsmith.verification.scales import Scales

if TYPE_CHECKING:  # Judging needs no onnx.
    from trtsmith.verification.output_kinds import OutputKind

_MOST_NAN = 0.9


@dataclass(frozen=True)
class OutputFacts:
    kind: str
    axis: int | None  # That of its samples.
    scales: Scales
    emptiness: str | None  # Why comparing it shows next to nothing.
    has_values: bool = True
    class_axis: int | None = None  # One along which the values are shares that sum to 1.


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
    if class_axis := _summing_axis(filled):  # Its logarithms show the small values.
        scales = Scales(scales.typical, least_floor=1.0)
    scales = replace(scales, typical=scales.typical or 1.0)
    return OutputFacts(kind, axis, scales, emptiness, bool(filled), class_axis)


def _summing_axis(arrays: Sequence[np.ndarray]) -> int | None:
    def sums_to_one(axis: int) -> bool:
        firsts = (array[:1].astype(np.float32) for array in arrays)
        return all(
            a.ndim > axis and a.min() >= 0 and np.allclose(a.sum(axis), 1, atol=1e-2)
            for a in firsts
        )

    if not arrays or arrays[0].dtype.kind in "biu":
        return None
    shape = arrays[0].shape
    return next((n for n in range(len(shape) - 1, 0, -1) if shape[n] > 1 and sums_to_one(n)), None)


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
