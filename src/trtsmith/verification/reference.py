"""One set of inputs, with the source's answers, that every later result is held to."""

import functools
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.core.progress import advance
from trtsmith.core.shapes import Profile, Shapes, batch_size
from trtsmith.core.tensors import quoted
from trtsmith.errors import ExecutionError, InputError
from trtsmith.runtime.runner import Runner
from trtsmith.verification import scales
from trtsmith.verification.agreement import METRICS
from trtsmith.verification.compare import Difference, compare
from trtsmith.verification.results import CaseResult, Verification

log = logging.getLogger(__name__)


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


@dataclass(frozen=True, eq=False)
class Reference:
    cases: tuple[Case, ...]
    profiles: Sequence[Profile]
    ran_on: str  # What gave the answers.
    data: str  # The inputs, in words.
    real_samples: int
    notes: tuple[str, ...] = ()
    spans_range: bool = True
    independent_samples: bool = False
    metrics: Mapping[str, str] = field(default_factory=dict)
    random_outputs: Collection[str] = ()  # Only their shapes are checked.

    def __post_init__(self) -> None:
        names = list(self.cases[0].reference)
        for name, metric in self.metrics.items():
            if name not in names or metric not in METRICS:
                raise InputError(
                    f"Cannot measure {metric!r} on {name!r}. Pair one of the outputs "
                    f"{quoted(names)} with one of {quoted(METRICS)}."
                )

    @functools.cached_property
    def _small_channels(self) -> dict[str, list[scales.SmallChannels]]:
        return {
            name: scales.small_channels([case.reference[name] for case in self.cases])
            for name in self.cases[0].reference
        }

    def judge(self, runner: Runner, case: Case, tolerance: float) -> CaseResult:
        return self._run(runner, case, tolerance)[0]

    def _run(self, runner: Runner, case: Case, tolerance: float) -> tuple[CaseResult, Arrays]:
        try:
            outputs = runner(case.inputs)
        except ExecutionError as error:
            if runner.is_engine:
                raise
            outputs, fault = {}, f"it cannot be computed. {error}".rstrip(".")
            found = tuple(
                Difference(name, False, fault=fault, unrunnable=True) for name in case.reference
            )
        else:
            found = tuple(
                self._compare(name, outputs.get(name), expected, tolerance)
                for name, expected in case.reference.items()
            )
        batch = batch_size(self.profiles, case.shapes)
        return CaseResult(case.label, case.shapes, batch, found), outputs

    def _compare(self, name: str, output: Any, expected: np.ndarray, limit: float) -> Difference:
        if name in self.random_outputs and output is not None and output.shape == expected.shape:
            output = expected
        metric, channels = self.metrics.get(name), self._small_channels[name]
        return compare(name, output, expected, limit, metric, channels)

    def check(self, runner: Runner, tolerance: float) -> Verification:
        results, example = list[CaseResult](), {}
        for case in self.cases:
            advance(log, len(results), len(self.cases))
            result, outputs = self._run(runner, case, tolerance)
            results.append(result)
            if case is self.cases[0]:
                example = _liveliest(case.reference, outputs)
        random = (
            f"Output {n!r} is random: only its shape is checked." for n in self.random_outputs
        )
        return Verification(
            passed=all(result.passed for result in results),
            engine_executed=runner.is_engine,
            ran_on=runner.device,
            tolerance=tolerance,
            error=max(output.error for result in results for output in result.outputs),
            real_samples=self.real_samples,
            data=self.data,
            batch_sizes=tuple(sorted({result.batch for result in results})),
            cases=tuple(results),
            notes=(*random, *self.notes),
            example=example,
        )

    def smallest_miss(self, verification: Verification) -> tuple[Case, list[Difference]]:
        """Return the cheapest case that misses, and the outputs that miss in it."""
        pairs = zip(self.cases, verification.cases, strict=True)
        case, result = min((pair for pair in pairs if not pair[1].passed), key=lambda p: p[0].size)
        return case, [output for output in result.outputs if not output.passed]


def _liveliest(reference: Arrays, outputs: Arrays) -> dict[str, tuple[Any, Any]]:
    """Pick for each output the sample that varies most. A volume's first slices are empty."""
    example = {}
    for name, array in reference.items():
        if array.ndim > 2 and array.size and np.shape(outputs.get(name, ())) == array.shape:
            spread = [np.ptp(np.nan_to_num(row.astype(np.float64))) for row in array[:8]]
            row = int(np.argmax(spread))
            example[name] = array[row].copy(), outputs[name][row].copy()
    return example
