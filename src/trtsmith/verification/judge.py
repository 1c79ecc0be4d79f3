"""Judges a result's outputs in one call: each sample by its error, or by the task's metric."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.core.tensors import quoted
from trtsmith.errors import InputError
from trtsmith.formats.options.criteria import EVERY_OUTPUT, LEAST_AGREEMENT, Criteria, Metric
from trtsmith.formats.options.precisions import CALIBRATED, QUANTISED, RESOLUTIONS, TOLERANCES
from trtsmith.verification import metrics, selections
from trtsmith.verification.agreements import Agreement, Stated, bind
from trtsmith.verification.cases import EXTRAS, Call, Case, SampleKey, by_sample
from trtsmith.verification.compare import (
    Check,
    Difference,
    row_checks,
    shape_fault,
    value_checks,
    verdict,
)
from trtsmith.verification.figures import Figures, has_rows, measure
from trtsmith.verification.kinds import KEPT_ROWS, LABELS, RANKED_ROWS
from trtsmith.verification.limits import (
    FAITHFUL,
    MOST_ERROR,
    NEGLIGIBLE,
    QUANTIZED,
    SLACK,
    with_slack,
)
from trtsmith.verification.output_facts import OutputFacts
from trtsmith.verification.rounding_room import RoundingRoom
from trtsmith.verification.steadiness import Apart, Steadiness
from trtsmith.verification.ties import Ties

SHAPE_ONLY = "shape only"
_USUAL_CALLS = 3

Tallies = dict[Agreement, list[tuple[SampleKey, metrics.Tally]]]  # One for each row of a call.


@dataclass(frozen=True, eq=False)
class Judge:
    calls: Sequence[Call]  # All that the source answered.
    facts: Mapping[str, OutputFacts]
    ties: Ties | None = None
    random: Sequence[str] = ()
    criteria: Criteria = Criteria()  # noqa: RUF009
    selected: Sequence[str] = ()  # The outputs whose rows a suppression keeps.
    random_sizes: Sequence[str] = ()  # Of the random outputs, those whose shapes are random too.
    rounding_noise: Mapping[str, float] = field(default_factory=dict)  # Of a quantized source.
    stated: Mapping[str, Stated] = field(default_factory=dict)
    rounded_runs: Callable[[Call, int], Arrays | None] | None = None  # See `roundings.py`.
    _moved: dict[tuple[Call, int], dict[str, Figures]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        named = {*self.criteria.tolerances, *self.criteria.metrics} - {EVERY_OUTPUT}
        if unknown := named - self.facts.keys():
            raise InputError(
                f"Cannot measure {quoted(sorted(unknown))}: the model has no such output. Name one "
                f"of {quoted(self.facts)}."
            )

    def _samples_of(self, outputs: Mapping[str, np.ndarray]) -> Iterator[Arrays]:
        arrays = {name: by_sample(outputs[name], each.axis) for name, each in self.facts.items()}
        for row in range(max(map(len, arrays.values()))):
            yield {name: a[row : row + 1] if len(a) > 1 else a for name, a in arrays.items()}

    def _keyed(self, call: Call, outputs: Arrays) -> Iterator[tuple[SampleKey, Arrays]]:
        rows = list(self._samples_of(outputs))
        return zip(call.keys(len(rows)), rows, strict=True)

    @functools.cached_property
    def samples(self) -> list[Arrays]:
        """The reference's outputs for each sample, at the largest size at which it ran."""
        found: dict[SampleKey, Arrays] = {}
        for key, sample in (
            each for call in self.calls for each in self._keyed(call, call.outputs)
        ):
            found[key] = max(found.get(key, sample), sample, key=_size)
        return list(found.values())

    @functools.cached_property
    def _asked(self) -> list[Agreement]:
        return [bind(name, each, self.samples) for name, each in self.criteria.metrics.items()]

    @property
    def _in_8_bits(self) -> bool:
        return self.criteria.precision in CALIBRATED

    @functools.cached_property
    def _of_the_task(self) -> dict[Agreement, bool]:
        """The stated metrics, and whether each decides. Only in 8 bits is any other strict."""
        found = {}
        for name, (kind, decides) in self.stated.items() if self.criteria.precision else ():
            with contextlib.suppress(InputError):  # Its outputs are not those of that task.
                bound = bind(name, Metric(kind, LEAST_AGREEMENT[kind]), self.samples)
                found[replace(bound, lenient=not (decides or self._in_8_bits))] = decides
        return found

    @functools.cached_property
    def _selection(self) -> Agreement | None:
        """The rows that a suppression keeps, which are counted as each call is matched."""
        if not self.selected:
            return None
        first, metric = self.selected[0], Metric(selections.METRIC, selections.LEAST)
        calls = [call.outputs for call in self.calls]
        return Agreement(metric, self.selected, lambda _, b: {"": (0, 2 * len(b[first]))}, calls)

    @functools.cached_property
    def agreements(self) -> dict[str, Agreement]:
        """By output, the metric that it must meet."""
        every = filter(None, (*self._of_the_task, self._selection, *self._asked))
        return {name: a for a in every if a.has_content for name in a.outputs}

    @functools.cached_property
    def kinds(self) -> dict[str, str]:
        return {n: KEPT_ROWS if n in self.selected else f.kind for n, f in self.facts.items()}

    def notes(self) -> Iterator[str]:
        for name in self.random:
            checked = "number of axes" if name in self.random_sizes else "shape"
            yield f"Output {name!r} is random: only its {checked} is checked."
        for name, noise in self.rounding_noise.items():
            if self.criteria.tolerance_of(name) is None and QUANTIZED * noise > NEGLIGIBLE:
                yield (
                    f"The source is quantized, and a change of its last digits moves {name!r} by "
                    f"up to {noise:.2g}. So the default tolerance there is at least "
                    f"{self._noise_floor(name):.2g}. A build from the float model can be checked "
                    "more sharply."
                )
        for idle in (each for each in self._asked if not each.has_content):
            yield (
                f"The source gives nothing that {idle.metric.name} could count in "
                f"{quoted(idle.outputs)}, so the error decides there."
            )

    def rule(self, name: str, default: float) -> tuple[str, float | None]:
        """Return the name of an output's rule, and the error that it allows."""
        given, agreement = self.criteria.tolerance_of(name), self.agreements.get(name)
        if name in self.random:
            return SHAPE_ONLY, None
        if agreement and (agreement in self._asked or self._of_the_task.get(agreement)):
            return agreement.metric.name, given
        return self.facts[name].kind, max(
            default, self._noise_floor(name)
        ) if given is None else given

    def _noise_floor(self, name: str) -> float:
        return min(QUANTIZED * self.rounding_noise.get(name, 0), MOST_ERROR)

    def _rounded(self, call: Call, seed: int) -> dict[str, Figures]:
        """Return by output the figures of one seeded rounding, if it runs."""
        if (call, seed) not in self._moved:
            run = (self.rounded_runs and self.rounded_runs(call, seed)) or {}
            alike = (n for n in self.facts if n in run and run[n].shape == call.outputs[n].shape)
            self._moved[call, seed] = {name: self._measure(name, run[name], call) for name in alike}
        return self._moved[call, seed]

    def rounding(self, name: str, times: float = 1) -> RoundingRoom:
        coarseness = TOLERANCES.get(self.criteria.precision or "", 0) / TOLERANCES["fp16"]
        times *= max(coarseness, 1)
        return RoundingRoom(lambda call, seed: self._rounded(call, seed).get(name), times)

    @functools.cached_property
    def _usual_calls(self) -> list[Call]:
        """A few of middling size."""
        by_size = sorted(self.calls, key=lambda call: _size(call.inputs))
        return by_size[max(len(by_size) - _USUAL_CALLS, 0) // 2 :][:_USUAL_CALLS]

    def judges_rows(self, name: str) -> bool:
        """Labels and kept rows have rules of their own."""
        if self.criteria.precision in (None, *QUANTISED):
            return False  # In 8 bits, rounding is not what the seeded runs measure.
        shapes = (by_sample(call.outputs[name], self.facts[name].axis).shape for call in self.calls)
        return self.kinds[name] not in (LABELS, KEPT_ROWS) and any(map(has_rows, shapes))

    def differences(
        self, case: Case, outputs: Arrays, default: float, apart: Apart | None = None
    ) -> tuple[list[Difference], Tallies]:
        """Judge one call. Its metrics are only tallied, as they are decided over all calls."""
        expected, rows = case.parts[0].outputs, None
        limit = self.criteria.tolerances.get(EVERY_OUTPUT, default)
        selects = self._selection in self.agreements.values() and len(case.parts) == 1
        if selects and limit >= NEGLIGIBLE:
            match = selections.matched(self.selected, outputs, expected, limit)
            outputs, rows = match or (outputs, None)
        for name in self.random_sizes:
            if name in outputs and outputs[name].ndim == expected[name].ndim:
                outputs = outputs | {name: expected[name]}
        parts, faults = self._split(case, outputs)
        found = {name: self._difference(name, case, parts, default, apart) for name in parts[0]}
        if self.ties and not faults and any(each.error for each in found.values()):
            parts = [
                self.ties.settled(part, call, limit)
                if self._chooses_otherwise(part, call, found)
                else part
                for part, call in zip(parts, case.parts, strict=True)
            ]
            found |= {
                name: self._difference(name, case, parts, default, apart)
                for name in self.ties.names
            }
        found |= {name: Difference(name, False, fault=fault) for name, fault in faults.items()}
        tallies: Tallies = {}
        if case.label not in EXTRAS and all(each.error < math.inf for each in found.values()):
            tallies = {
                each: self._tallies(each, case, parts)
                for each in set(self.agreements.values()) - {self._selection}
            }
        if self._selection and rows:
            tallies[self._selection] = [(case.parts[0].keys(1)[0], rows)]
        return [found[name] for name in self.facts], tallies

    def _split(self, case: Case, outputs: Arrays) -> tuple[list[Arrays], dict[str, str]]:
        """Return each part's outputs, and what is wrong with those that have another shape."""
        faults = {
            name: fault
            for name, facts in self.facts.items()
            if (fault := shape_fault(outputs.get(name), case.expected_shape(name, facts.axis)))
        }
        whole = (name for name in self.facts if name not in faults)
        pieces = {name: case.split(outputs[name], self.facts[name].axis) for name in whole}
        return [{n: each[i] for n, each in pieces.items()} for i in range(len(case.parts))], faults

    def first_sample(self, case: Case, outputs: Arrays, default: float) -> Arrays:
        """Return its outputs, with rows that tie in the source's order."""
        (first, *_), faults = self._split(case, outputs)
        if faults or not self.ties or RANKED_ROWS not in self.kinds.values():
            return first
        limit = self.criteria.tolerances.get(EVERY_OUTPUT, default)
        return self.ties.settled(first, case.parts[0], limit)

    def _chooses_otherwise(self, part: Arrays, call: Call, found: Mapping[str, Difference]) -> bool:
        names = self.ties.names if self.ties else ()
        return any(
            not np.array_equal(part[name], call.outputs[name])
            and (part[name].dtype.kind in "biu" or not found[name].passed)
            for name in names
        )

    def _tallies(
        self, agreement: Agreement, case: Case, parts: list[Arrays]
    ) -> list[tuple[SampleKey, metrics.Tally]]:
        return [
            (key, agreement.tally(found, expected))
            for part, call in zip(parts, case.parts, strict=True)
            for found, (key, expected) in zip(
                self._samples_of(part), self._keyed(call, call.outputs), strict=True
            )
        ]

    def _difference(
        self, name: str, case: Case, parts: list[Arrays], default: float, apart: Apart | None
    ) -> Difference:
        rule, allowed = self.rule(name, default)
        measured, last = list[Figures](), dict[Call, tuple[np.ndarray, Figures]]()
        for part, call in zip(parts, case.parts, strict=True):
            found = call.outputs[name] if rule == SHAPE_ONLY else part[name]
            # A large batch repeats its samples, and mostly gives the same bits for them.
            if call not in last or not np.array_equal(last[call][0], found):
                last[call] = found, self._measure(name, found, call)
            measured.append(last[call][1])
        figures, others = Figures.joined(measured), list[Check]()
        usual = max(default, self._noise_floor(name)) if allowed is None else allowed
        is_measured = rule != SHAPE_ONLY and not figures.misplaced
        checks = [] if allowed is None else value_checks(figures, allowed)
        if is_measured and allowed is None and self._must_be_faithful(name):
            checks = _explained(self.rounding(name, FAITHFUL), case, measured, usual)
        if is_measured and (allowed is not None or checks) and self.judges_rows(name):
            others += self._wrong_rows(name, case, measured, usual)
        if is_measured and len(last) < len(case.parts):
            each_part = [part[name] for part in parts]
            steady = Steadiness(name, case, each_part, usual, self._measure, self.rounding)
            others += steady.between_places()
            if apart and not self._in_8_bits:  # There each value may tip.
                others += steady.between_sizes(apart, self.facts[name])

        def by_its_answers() -> Difference:
            room = replace(self.rounding(name, FAITHFUL), waives=False)
            checks, kind = _explained(room, case, measured, usual), self.stated[name].kind
            if kind == "top1":  # A class is answered with its score.
                checks += value_checks(figures, with_slack(usual))[:1]
            return replace(verdict(name, figures, checks + others), rule=kind)

        excuse = by_its_answers if allowed is not None and self.may_be_excused(name) else None
        judged = verdict(name, figures, checks + others)
        return replace(judged, rule=rule, tolerance=allowed, _excuse=excuse)

    def may_be_excused(self, name: str) -> bool:
        """A stated task may excuse the default tolerance of 16 bits, but none that was given."""
        is_default = self.criteria.tolerance_of(name) is None
        return name in self.stated and is_default and self.criteria.precision in RESOLUTIONS

    def _wrong_rows(self, name: str, case: Case, found: list[Figures], least: float) -> list[Check]:
        """Only a miss is returned, as a limit that is raised on demand tells a search nothing."""
        room = replace(self.rounding(name, SLACK), usual=self._usual_calls)
        checks = room.checks(case.parts, found, lambda each: row_checks(each, least))
        return [each for each in checks if each.misses or each.waived]

    def _must_be_faithful(self, name: str) -> bool:
        """A metric may not excuse more than rounding does. In 8 bits, that would be anything."""
        known = self.criteria.same_weights or name not in self.criteria.metrics
        return known and not self._in_8_bits

    def _measure(self, name: str, output: np.ndarray, call: Call) -> Figures:
        facts = self.facts[name]
        found, expected = (by_sample(array, facts.axis) for array in (output, call.outputs[name]))
        quietness = 1.0 if facts.class_axis else self._quietness(call, len(found))
        return measure(found, expected, facts.scales, quietness, logs=bool(facts.class_axis))

    @functools.cached_property
    def _usual_loudness(self) -> float:
        spreads = np.concatenate([call.loudness for call in self.calls])
        return float(np.median(spreads[spreads > 0])) if spreads.any() else 0.0

    def _quietness(self, call: Call, samples: int) -> np.ndarray | float:
        """Return how far each sample's floor is lowered: a quiet input may give a quiet result."""
        if len(call.loudness) != samples or not self._usual_loudness:
            return 1.0
        shares = (call.loudness / self._usual_loudness).clip(NEGLIGIBLE, 1)
        return np.where(call.loudness > 0, shares, 1.0)


def _explained(room: RoundingRoom, case: Case, found: list[Figures], least: float) -> list[Check]:
    whole, *parts = room.checks(case.parts, found, lambda each: value_checks(each, least))
    return [whole._replace(words="its error is {:.2e}, and rounding explains only {:.2e}"), *parts]


def _size(sample: Arrays) -> int:
    return sum(array.size for array in sample.values())
