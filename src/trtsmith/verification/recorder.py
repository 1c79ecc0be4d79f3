"""Runs the source at the shapes and on the samples that a result must get right."""

import contextlib
import logging
import math
from collections.abc import Iterator, Sequence

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.core.shapes import LARGEST_SIZE, Profile, Shapes, admits, batched_inputs, corner
from trtsmith.core.values import ValueRanges, may_be_shape, values_at
from trtsmith.data import samples as real
from trtsmith.data.noise import SEED, Noise
from trtsmith.data.points import Point, check_points
from trtsmith.data.saved import SavedOutputs
from trtsmith.errors import ExecutionError, InputError
from trtsmith.runtime.runner import Runner
from trtsmith.verification import scales
from trtsmith.verification.reference import Case, Reference

log = logging.getLogger(__name__)

MAX_INPUT_BYTES = 8 << 30


def from_saved(saved: SavedOutputs, profiles: Sequence[Profile]) -> Reference:
    cases, count = tuple(Case("saved", *call) for call in saved.calls), saved.samples
    ranged = any(corner(profile, "min") != corner(profile, "max") for profile in profiles)
    notes = ("Only the shapes of the saved outputs were checked.",) if ranged else ()
    return Reference(cases, profiles, "saved outputs", _counted(count), count, notes, False)


def _counted(count: int) -> str:
    return "1 real sample" if count == 1 else f"{count} real samples"


class Recorder:
    def __init__(
        self,
        source: Runner,
        profiles: Sequence[Profile],
        samples: Sequence[Arrays] | Noise,
        values: ValueRanges | None = None,
    ) -> None:
        self._source, self._samples, self._values = source, samples, values or {}
        self._profiles, self._batched = profiles, batched_inputs(profiles)
        self._cases, self._notes = list[Case](), list[str]()
        self._next_sample, self._seen_whole, self._resized = 0, set[int](), False

    def record(self, batches: Sequence[int] = (), doubtful: Sequence[Shapes] = ()) -> Reference:
        """Run the source. Of the `doubtful` shapes, those that it can take are checked too."""
        log.info("Running the source for reference")
        source, samples, cases = self._source, self._samples, self._cases
        points = check_points(source.inputs, self._profiles, batches, repeat=bool(self._values))
        for point in points:
            _check_size(source, point.choices[0])
        for point in points:
            self._add_point(point)
        if isinstance(samples, Noise):
            while self._too_few_rows():
                cases.append(self._case("samples", cases[0].shapes))
        else:
            cases += [Case("samples", x, source(x)) for x in self._remaining(samples)]
        for shapes in doubtful:
            fresh = all(case.shapes != shapes for case in cases)
            if fresh and any(admits(profile, shapes) for profile in self._profiles):
                with contextlib.suppress(ExecutionError):
                    cases.append(self._case("between", shapes))
        for name in cases[0].reference:
            if all(_only_nan(case.reference[name]) for case in cases):
                raise InputError(
                    f"The source itself gives only NaN for output {name!r}, so nothing can be "
                    "verified. Give samples that suit the model with --data."
                )
        count = 0 if isinstance(samples, Noise) else len(samples)
        data = f"seeded random inputs (seed {SEED}); real samples (--data) are a stronger check"
        if count:
            data = _counted(count)
        if self._resized:
            data += ", also cropped or repeated to reach the range's shapes"
        return Reference(tuple(cases), self._profiles, source.device, data, count, (*self._notes,))

    def _too_few_rows(self) -> bool:
        """Tell whether some output's channels have too few values yet to show their scales."""
        return len(self._cases) < scales.LEAST_VALUES and any(
            sum(case.reference[name].size for case in self._cases)
            < scales.LEAST_VALUES * ref.shape[axis]
            for name, ref in self._cases[0].reference.items()
            for axis in scales.channel_axes(ref)
        )

    def _add_point(self, point: Point) -> None:
        refusal = None
        for shapes in point.choices:
            try:
                self._cases.append(self._case(point.label, shapes))
                break
            except ExecutionError as error:
                if point.required:
                    shaped = any(map(may_be_shape, self._source.inputs))
                    raise InputError(
                        f"The source fails at the range's {point.label} shape. {error} "
                        "Change the range, or give real samples with --data."
                        + (" If an input holds a shape, give its --values." if shaped else "")
                        + (" If axis 0 is a batch, say so with --batch." if self._batched else "")
                    ) from error
                refusal = refusal or error
        if refusal:
            self._notes.append(f"The range holds sizes that the source cannot take. {refusal}")

    def _case(self, label: str, shapes: Shapes) -> Case:
        if isinstance(self._samples, Noise):
            for positive in (False, True):
                inputs = self._samples.draw(shapes, positive)
                reference = self._source(inputs := inputs | values_at(self._values, label, inputs))
                if not any((array != array).any() for array in reference.values()):
                    break
            return Case(label, inputs, reference)
        start, count = self._next_sample, self._rows(shapes)
        inputs = real.stack(self._samples, start, shapes, self._batched)
        inputs |= values_at(self._values, label, inputs)
        case = Case(label, inputs, self._source(inputs))
        self._next_sample += count
        for index in (row % len(self._samples) for row in range(start, start + count)):
            if not self._values and real.is_own_size(self._samples[index], shapes, self._batched):
                self._seen_whole.add(index)
            else:
                self._resized = True
        return case

    def _rows(self, shapes: Shapes) -> int:
        return shapes[self._batched[0]][0] if self._batched else 1

    def _remaining(self, samples: Sequence[Arrays]) -> Iterator[Arrays]:
        """Yield batches of the samples that have not yet been run at their own size."""
        groups: dict[tuple, list[Arrays]] = {}
        for index, sample in enumerate(samples):
            if index not in self._seen_whole:
                shapes = real.nearest_shapes(sample, self._profiles, LARGEST_SIZE)
                groups.setdefault(tuple(shapes.items()), []).append(sample)
        for key, group in groups.items():
            for start in range(0, len(group), self._rows(dict(key))):
                yield real.stack(group, start, dict(key), self._batched)


def _check_size(source: Runner, shapes: Shapes) -> None:
    size = sum(math.prod(shapes[s.name]) * np.dtype(s.dtype).itemsize for s in source.inputs)
    if size > MAX_INPUT_BYTES:
        raise InputError(
            f"The inputs at {shapes} take {size / 2**30:.3g} GiB, and at most "
            f"{MAX_INPUT_BYTES >> 30} GiB are checked in one call. Lower the range's maximum."
        )


def _only_nan(array: np.ndarray) -> bool:
    return bool(array.size and (array != array).all())
