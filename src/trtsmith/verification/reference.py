"""One set of inputs, with the source's answers, that every later result is held to."""

import contextlib
import logging
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.core.progress import advance
from trtsmith.core.shapes import (
    LARGEST_SIZE,
    Profile,
    Shapes,
    admits,
    batch_size,
    batched_inputs,
    corner,
)
from trtsmith.core.tensors import quoted
from trtsmith.core.values import ValueRanges, may_be_shape, values_at
from trtsmith.data import samples as real
from trtsmith.data.noise import SEED, Noise
from trtsmith.data.points import Point, check_points
from trtsmith.data.saved import Saved
from trtsmith.errors import ExecutionError, InputError
from trtsmith.runtime.runner import Runner
from trtsmith.verification import scales
from trtsmith.verification.agreement import METRICS
from trtsmith.verification.compare import Difference, compare
from trtsmith.verification.results import CaseResult, Verification

log = logging.getLogger(__name__)

MAX_INPUT_BYTES = 8 << 30


@dataclass(frozen=True, eq=False)
class Case:
    label: str
    inputs: Arrays
    reference: Arrays

    @property
    def shapes(self) -> Shapes:
        return {name: array.shape for name, array in self.inputs.items()}

    @property
    def size(self) -> int:
        return sum(array.size for array in self.inputs.values())


class Suite:
    def __init__(
        self,
        source: Runner | None,
        profiles: Sequence[Profile],
        samples: Sequence[Arrays] | Noise | Saved,
        batches: Sequence[int] = (),
        metrics: Mapping[str, str] | None = None,
        values: ValueRanges | None = None,
        unjudged: Collection[str] = (),
    ) -> None:
        """`Saved` samples bring their answers, and need no `source`."""
        self.profiles, self._values, self._unjudged = profiles, values or {}, unjudged
        self._batched = batched_inputs(profiles)
        self._next_sample = 0
        self._seen_whole: set[int] = set()
        self._resized = False
        self.notes = [f"Output {name!r} is random: only its shape is checked." for name in unjudged]
        self.cases: list[Case] = []
        self._example: dict[str, tuple[Any, Any]] | None = {}  # None while one is wanted.
        self.spans_range = not isinstance(samples, Saved)
        if isinstance(samples, Saved):
            self.cases = [Case("saved", *call) for call in samples.calls]
            self.reference, self._count = "saved outputs", samples.samples
            if any(corner(profile, "min") != corner(profile, "max") for profile in profiles):
                self.notes.append("Only the shapes of the saved outputs were checked.")
        else:
            assert source is not None
            self._samples, self._count = samples, 0 if isinstance(samples, Noise) else len(samples)
            self._run_source(source, batches)
            self.reference = source.device
        self._metrics = _checked_metrics(metrics or {}, list(self.cases[0].reference))
        self._channels = {}
        for name in self.cases[0].reference:
            self._channels[name] = scales.small_channels([c.reference[name] for c in self.cases])
            if self.spans_range and all(_only_nan(case.reference[name]) for case in self.cases):
                raise InputError(
                    f"The source itself gives only NaN for output {name!r}, so nothing can be "
                    "verified. Give samples that suit the model with --data."
                )

    def _run_source(self, source: Runner, batches: Sequence[int]) -> None:
        log.info("Running the source for reference")
        points = check_points(source.inputs, self.profiles, batches, repeat=bool(self._values))
        for point in points:
            _check_size(source, point.choices[0])
        for point in points:
            self._add_point(source, point)
        if isinstance(self._samples, Noise):
            while self._too_few_rows():
                self.cases.append(self._case(source, "samples", self.cases[0].shapes))
        else:
            self.cases += [Case("samples", x, source(x)) for x in self._remaining(self._samples)]

    def add_shapes(self, source: Runner, wanted: Sequence[Shapes]) -> None:
        """Also check at those of them that are in range, and that the source can take."""
        for shapes in wanted if self.spans_range else ():
            fresh = all(case.shapes != shapes for case in self.cases)
            if fresh and any(admits(profile, shapes) for profile in self.profiles):
                with contextlib.suppress(ExecutionError):
                    self.cases.append(self._case(source, "between", shapes))

    def _too_few_rows(self) -> bool:
        """Whether some output's channels have too few values yet to show their scales."""
        return len(self.cases) < scales.LEAST_VALUES and any(
            sum(case.reference[name].size for case in self.cases)
            < scales.LEAST_VALUES * ref.shape[axis]
            for name, ref in self.cases[0].reference.items()
            for axis in scales.channel_axes(ref)
        )

    def _add_point(self, source: Runner, point: Point) -> None:
        refusal = None
        for shapes in point.choices:
            try:
                self.cases.append(self._case(source, point.label, shapes))
                break
            except ExecutionError as error:
                if point.required:
                    raise InputError(
                        f"The source fails at the range's {point.label} shape. {error} "
                        "Change the range, or give real samples with --data."
                        + " If an input holds a shape, give its --values."
                        * any(map(may_be_shape, source.inputs))
                    ) from error
                refusal = refusal or error
        if refusal:
            self.notes.append(f"The range holds sizes that the source cannot take. {refusal}")

    def _case(self, source: Runner, label: str, shapes: Shapes) -> Case:
        if isinstance(self._samples, Noise):
            for positive in (False, True):
                inputs = self._samples.draw(shapes, positive)
                reference = source(inputs := inputs | values_at(self._values, label, inputs))
                if not any((array != array).any() for array in reference.values()):
                    break
            return Case(label, inputs, reference)
        start, count = self._next_sample, self._rows(shapes)
        inputs = real.stack(self._samples, start, shapes, self._batched)
        inputs |= values_at(self._values, label, inputs)
        case = Case(label, inputs, source(inputs))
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
        """Batches of the samples that have not yet been run at their own size."""
        groups: dict[tuple, list[Arrays]] = {}
        for index, sample in enumerate(samples):
            if index not in self._seen_whole:
                shapes = real.nearest_shapes(sample, self.profiles, LARGEST_SIZE)
                groups.setdefault(tuple(shapes.items()), []).append(sample)
        for key, group in groups.items():
            for start in range(0, len(group), self._rows(dict(key))):
                yield real.stack(group, start, dict(key), self._batched)

    def judge(self, runner: Runner, case: Case, tolerance: float) -> CaseResult:
        try:
            outputs = runner(case.inputs)
        except ExecutionError as error:
            if runner.is_engine:
                raise
            fault = f"it cannot be computed. {error}".rstrip(".")
            differences = tuple(Difference(name, False, fault=fault) for name in case.reference)
        else:
            if case is self.cases[0] and self._example is None:
                self._example = _liveliest(case.reference, outputs)
            differences = tuple(
                compare(
                    name,
                    self._judged(name, outputs.get(name), ref),
                    ref,
                    tolerance,
                    self._metrics.get(name),
                    self._channels[name],
                )
                for name, ref in case.reference.items()
            )
        shapes = case.shapes
        return CaseResult(case.label, shapes, batch_size(self.profiles, shapes), differences)

    def _judged(self, name: str, output: Any, reference: np.ndarray) -> Any:
        random = name in self._unjudged and output is not None
        return reference if random and output.shape == reference.shape else output

    def check(self, runner: Runner, tolerance: float) -> Verification:
        results: list[CaseResult] = []
        self._example = None
        for case in self.cases:
            advance(log, len(results), len(self.cases))
            results.append(self.judge(runner, case, tolerance))
        count = self._count
        data = f"seeded random inputs (seed {SEED}); real samples (--data) are a stronger check"
        if count:
            data = f"{count} real sample{'s' * (count > 1)}"
            data += ", also cropped or repeated to reach the range's shapes" * self._resized
        return Verification(
            passed=all(result.passed for result in results),
            engine_executed=runner.is_engine,
            ran_on=runner.device,
            tolerance=tolerance,
            error=max(output.error for result in results for output in result.outputs),
            real_samples=count,
            data=data,
            batch_sizes=tuple(sorted({result.batch for result in results})),
            cases=tuple(results),
            notes=tuple(self.notes),
            example=self._example or {},
        )

    def smallest_miss(self, verification: Verification) -> tuple[Case, list[Difference]]:
        """The cheapest case in which to look for a fault, and the outputs that miss in it."""
        pairs = zip(self.cases, verification.cases, strict=True)
        case, result = min((pair for pair in pairs if not pair[1].passed), key=lambda p: p[0].size)
        return case, [output for output in result.outputs if not output.passed]


def _liveliest(reference: Arrays, outputs: Arrays) -> dict[str, tuple[Any, Any]]:
    """For each output, the sample that varies most: a volume's first slices are empty."""
    example = {}
    for name, array in reference.items():
        if array.ndim > 2 and array.size and np.shape(outputs.get(name, ())) == array.shape:
            spread = [np.ptp(np.nan_to_num(row.astype(np.float64))) for row in array[:8]]
            row = int(np.argmax(spread))
            example[name] = array[row].copy(), outputs[name][row].copy()
    return example


def _checked_metrics(metrics: Mapping[str, str], names: list[str]) -> Mapping[str, str]:
    for name, metric in metrics.items():
        if name not in names or metric not in METRICS:
            raise InputError(
                f"Cannot measure {metric!r} on {name!r}. Pair one of the outputs {quoted(names)} "
                f"with one of {quoted(METRICS)}."
            )
    return metrics


def _check_size(source: Runner, shapes: Shapes) -> None:
    size = sum(math.prod(shapes[s.name]) * np.dtype(s.dtype).itemsize for s in source.inputs)
    if size > MAX_INPUT_BYTES:
        raise InputError(
            f"The inputs at {shapes} take {size / 2**30:.3g} GiB, and at most "
            f"{MAX_INPUT_BYTES >> 30} GiB are checked in one call. Lower the range's maximum."
        )


def _only_nan(array: np.ndarray) -> bool:
    return bool(array.size and (array != array).all())
