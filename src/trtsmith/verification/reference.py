"""One set of inputs, with the source's answers, that every later result is held to."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trtsmith.core.arrays import Arrays, is_finite
from trtsmith.core.progress import advance
from trtsmith.core.shapes import Profile, admits, batch_size
from trtsmith.core.side_by_side import side_by_side
from trtsmith.errors import ExecutionError
from trtsmith.formats.options.criteria import Criteria
from trtsmith.runtime.runner import Runner
from trtsmith.verification.cases import (
    EXTRAS,
    MASKED,
    SAMPLES,
    Call,
    Case,
    SampleKey,
    first_of_each_shape,
)
from trtsmith.verification.compare import Difference
from trtsmith.verification.counting import Counted
from trtsmith.verification.decoded import DecodedJudge
from trtsmith.verification.excuses import excused
from trtsmith.verification.judge import Judge, Tallies
from trtsmith.verification.results import CaseResult, ChangedSample, Verification
from trtsmith.verification.sequences import in_its_sequence
from trtsmith.verification.shown_boxes import sightings
from trtsmith.verification.steadiness import Apart

log = logging.getLogger(__name__)

_OWN_SIZES = 4
_WAIVED = (
    "Output {!r} is further off in places than is right, unless rounding explains it. That could "
    "not be measured: it takes a graph of the source that runs, and keeps its outputs' shapes."
)

_Found = tuple[list[Difference], Tallies]


@dataclass(frozen=True, eq=False)
class Reference:
    cases: tuple[Case, ...]
    outputs: Judge
    profiles: Sequence[Profile]
    ran_on: str  # What gave the answers.
    data: str  # The inputs, in words.
    real_samples: int
    notes: tuple[str, ...] = ()
    spans_range: bool = True
    independent_samples: bool = False  # Whether a batch may be split and joined along axis 0.
    names: Sequence[str] = ()  # Of the real samples, by their numbers.
    partial: bool = False  # Whether it holds less than its build checked.
    whole_calls: bool = False  # Whether the real samples ran in the calls that they came in.

    def judged_by(self, criteria: Criteria) -> "Reference":
        return replace(self, outputs=replace(self.outputs, criteria=criteria))

    def in_precision(self, precision: str) -> "Reference":
        """Return it for a result in this precision. Only `auto` leaves that open."""
        if (criteria := self.outputs.criteria).precision != "auto":
            return self
        return self.judged_by(replace(criteria, precision=precision))

    def only(self, cases: Sequence[Case]) -> "Reference":
        """Return a reference of these cases, which still judges as the whole does."""
        return replace(self, cases=tuple(cases))

    @functools.cached_property
    def state_outputs(self) -> set[str]:
        return {output for case in self.cases for output in case.feeds.values()}

    def non_finite_outputs(self) -> tuple[str, ...]:
        """Name the outputs in which the source itself has given NaN or infinity."""
        calls, names = self.outputs.calls, self.outputs.facts
        return tuple(n for n in names if not all(is_finite(call.outputs[n]) for call in calls))

    def for_the_cpu(self) -> "Reference":
        """Leave out the cases that others stand in for."""
        apart = any(case.for_engines and case.label in ("opt", "max") for case in self.cases)
        note = "The largest batch and the largest size were checked apart. An engine gets both."
        cases = tuple(case for case in self.cases if not case.for_engines)
        return replace(self, cases=cases, notes=(*self.notes, note) if apart else self.notes)

    def one_of_each_shape(self) -> "Reference":
        """Keep a small case of each size, and one with several samples. That suits FP32 graphs.

        Real samples may each have a size of their own. Only the smallest few of those are kept,
        since the finished result is held to all.
        """
        kept: dict[Any, Case] = {}
        for case in (case for case in self.cases if case.label not in EXTRAS and not case.feeds):
            several = not any(len(each.parts) > 1 for each in kept.values())
            small = self.shortened(case, 2 if several else 1)
            kept.setdefault(tuple(small.shapes.items()), small)
        own = sorted((c for c in kept.values() if c.label == SAMPLES), key=lambda c: c.size)
        more = (case for case in self.cases if case.label == MASKED or case.feeds)
        return self.only([*(c for c in kept.values() if c not in own[_OWN_SIZES:]), *more])

    def shortened(self, case: Case, rows: int, start: int = 0) -> Case:
        """Return these samples of a case as a call of their own, if they can be one."""
        whole = case.feeds or start >= len(case.parts)
        part = case if whole else Case(case.label, case.parts[start:][:rows])
        return part if any(admits(profile, part.shapes) for profile in self.profiles) else case

    def judge(self, runner: Runner, case: Case, tolerance: float) -> CaseResult:
        return self._results([case], [self._run(runner, case, tolerance, {})])[0][0]

    def check(self, runner: Runner, tolerance: float, quiet: bool = False) -> Verification:
        """Run every case. `tolerance` is for the outputs that the criteria say nothing of."""
        example: dict[str, tuple[Any, Any]] = {}
        given: dict[Case, Arrays] = {}
        states: dict[Call, Arrays] = {}
        done, width = itertools.count(1), runner._side_by_side

        def keep(case: Case, outputs: Arrays) -> None:
            if case is self.cases[0]:
                example.update(self._liveliest(case, outputs))
            if self._has_boxes(case, outputs):
                given[case] = outputs

        def run(case: Case) -> _Found:
            each = self._run(runner, case, tolerance, states, functools.partial(keep, case))
            if not quiet:
                advance(log, next(done), len(self.cases))
            return each

        if width > 1:  # New shapes go first, so that no thread waits while one is yet to compile.
            order = list(dict.fromkeys([*first_of_each_shape(self.cases), *self.cases]))
            by_case = dict(zip(order, side_by_side(run, order, width), strict=True))
            found = [by_case[case] for case in self.cases]
        else:
            found = list(map(run, self.cases))
        results, counted = self._results(self.cases, found)
        waived = dict.fromkeys(o.name for result in results for o in result.outputs if o._waived)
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
            notes=(*self.outputs.notes(), *self.notes, *map(_WAIVED.format, waived)),
            agreements={name: each.agreement for name, each in counted.items()},
            counts={name: each.count for name, each in counted.items()},
            changed=self._changed(results, counted) if self.real_samples and not quiet else (),
            partial=self.partial or bool(waived),
            example=example,
            _sightings=sightings((case, given[case]) for case in self.cases if case in given),
        )

    def _has_boxes(self, case: Case, outputs: Arrays) -> bool:
        """Tell whether these are decoded boxes, in arrays of the right shapes."""
        judge = self.outputs
        return (
            isinstance(judge, DecodedJudge)
            and judge.decoding.kind == "boxes"
            and all(np.shape(outputs.get(n, ())) == case.expected_shape(n, 0) for n in judge.facts)
        )

    def _run(
        self,
        runner: Runner,
        case: Case,
        tolerance: float,
        states: dict[Call, Arrays],
        keep: Callable[[Arrays], None] | None = None,
    ) -> _Found:
        try:
            outputs = in_its_sequence(runner, case, states)
            apart = self._in_the_smallest_batch(runner, case, tolerance)
        except ExecutionError as error:
            if runner.is_engine:
                raise
            fault = f"it cannot be computed. {error}".rstrip(".")
            return [
                Difference(n, False, fault=fault, unrunnable=True) for n in self.outputs.facts
            ], {}
        if keep:
            keep(outputs)
        return self.outputs.differences(case, outputs, tolerance, apart)

    def _in_the_smallest_batch(self, runner: Runner, case: Case, tolerance: float) -> Apart | None:
        """Run the first sample of a batch that repeats its samples, if a smaller one is allowed."""
        if case.feeds or len(set(case.parts)) == len(case.parts):
            return None
        for rows in range(1, len(case.parts)):
            if (small := self.shortened(case, rows)) is not case:
                on_a_gpu = runner.is_engine or "CUDA" in runner.device
                first = self.outputs.first_sample(small, runner(small.inputs), tolerance)
                return Apart(rows, first, on_a_gpu)
        return None

    def _results(
        self, cases: Sequence[Case], found: Sequence[_Found]
    ) -> tuple[list[CaseResult], dict[str, Counted]]:
        """Decide the metrics over all cases. Return the results, and each output's count."""
        is_real = bool(self.real_samples)
        counted = {
            name: Counted(bound, [tallies.get(bound, []) for _, tallies in found], is_real)
            for name, bound in self.outputs.agreements.items()
        }
        by_output = []
        for column in zip(*(differences for differences, _ in found), strict=True):
            judged: Sequence[Difference] = column
            if count := counted.get(name := column[0].name):
                rows = (tallies.get(self.outputs.agreements[name], []) for _, tallies in found)
                judged = list(map(count.applied, excused(cases, column, count), rows))
            by_output.append([replace(each, _excuse=None) for each in judged])
        results = [
            CaseResult(case.label, case.shapes, batch_size(self.profiles, case.shapes), outputs)
            for case, outputs in zip(cases, zip(*by_output, strict=True), strict=True)
        ]
        return results, counted

    def _changed(
        self, results: Sequence[CaseResult], counted: dict[str, Counted]
    ) -> tuple[ChangedSample, ...]:
        """List the samples whose answers changed, or with no metric those beyond the tolerance."""
        errors: dict[tuple[SampleKey, str], float] = {}
        changed = {(key, name) for name, each in counted.items() for key in each.changed}
        for case, result in zip(self.cases, results, strict=True):
            for output in result.outputs if case.label != MASKED else ():
                for key, (error, misses) in output._by_sample(case).items():
                    errors[key, output.name] = max(error, errors.get((key, output.name), 0))
                    changed |= {(key, output.name)} if misses else set()
        listed: dict[tuple[int, int], ChangedSample] = {}
        for (number, row), name in sorted(c for c in changed if isinstance(c[0][0], int)):
            if isinstance(number, int) and number < len(self.names):
                words = f"row {row} of {self.names[number]}" if row else self.names[number]
                listed.setdefault(
                    (number, row), ChangedSample(words, name, errors.get(((number, row), name)))
                )
        return tuple(listed.values())

    def worst_cases(self, verification: Verification) -> list[Case]:
        """Return the worst sample of each case that misses, as a call of its own if it can be.

        The verification must be of this reference, or of its part for the CPU.
        """
        worst = [
            (max(result.outputs, key=lambda output: output.excess), case)
            for case, result in self._paired(verification)
            if not result.passed
        ]
        worst.sort(key=lambda pair: -pair[0].excess)
        return [self.shortened(case, 1, output.sample) for output, case in worst]

    def smallest_miss(self, verification: Verification) -> tuple[Case, list[Difference]]:
        """Return the cheapest case that misses, and the outputs that miss in it."""
        missed = (pair for pair in self._paired(verification) if not pair[1].passed)
        case, result = min(missed, key=lambda pair: pair[0].size)
        return case, [output for output in result.outputs if not output.passed]

    def _paired(self, verification: Verification) -> Iterator[tuple[Case, CaseResult]]:
        whole = len(verification.cases) == len(self.cases)
        cases = (self if whole else self.for_the_cpu()).cases
        return zip(cases, verification.cases, strict=True)

    def _liveliest(self, case: Case, outputs: Arrays) -> Iterator[tuple[str, tuple[Any, Any]]]:
        """Pick for each output the sample that varies most. A volume's first slices are empty."""
        for name, facts in self.outputs.facts.items():
            shape = case.expected_shape(name, facts.axis)
            if (
                not facts.axis
                and len(shape) > 2
                and all(shape)
                and np.shape(outputs.get(name, ())) == shape
            ):
                rows = [row for part in case.parts[:8] for row in part.outputs[name][:8]]
                some = (np.nan_to_num(r.flat[:: 1 + r.size // 65537].astype(float)) for r in rows)
                best = int(np.argmax([np.ptp(each) for each in some]))
                yield name, (rows[best], outputs[name][best].copy())
