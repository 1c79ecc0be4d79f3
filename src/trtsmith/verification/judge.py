"""Judges a result's outputs: each by its metric, its own tolerance, or the rule for its kind."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.core.tensors import quoted
from trtsmith.errors import InputError
from trtsmith.formats.options.criteria import EVERY_OUTPUT, LEAST_AGREEMENT, Criteria, Metric
from trtsmith.verification import metrics, selections, trends
from trtsmith.verification.agreements import Agreement, bind
from trtsmith.verification.boxes import BoxMetric
from trtsmith.verification.cases import EXTRAS, Call, Case, by_sample
from trtsmith.verification.compare import Difference, shape_fault, value_checks, verdict, with_slack
from trtsmith.verification.figures import Figures, measure
from trtsmith.verification.kinds import DETECTIONS, PROBABILITIES
from trtsmith.verification.output_facts import OutputFacts
from trtsmith.verification.probabilities import Movement, movement, probability_checks
from trtsmith.verification.series import DRIFT, ERROR, LOGARITHMS
from trtsmith.verification.ties import Ties

SHAPE_ONLY = "shape only"
_MOST_SLACK, _MOST_ERROR = 10, 0.25
_SLACK_OF_MOST = 3  # For the median sample of a map or sequence of classes.
_SLACK_IN_DOUBT = 2  # For one sample of those, at the places where the source has no clear class.
_SLACK_OF_MOST_MAPS = 2  # For the median sample of a Sigmoid's map.
_QUIETEST = 1e-3
_LEAST_ROUNDING = 1e-3  # Under a stricter tolerance, a detector's rows must be the same ones.
_NOISE_SLACK = 1.5  # Two runs that round apart differ by √2 times the noise.

Tallies = dict[Agreement, list[metrics.Tally]]  # One for each sample of a call.
_Measured = tuple[Figures, list[Movement]]


@dataclass(frozen=True, eq=False)
class Judge:
    calls: Sequence[Call]  # All that the source answered.
    facts: Mapping[str, OutputFacts]
    ties: Ties | None = None
    random: Sequence[str] = ()
    criteria: Criteria = Criteria()  # noqa: RUF009
    selected: Sequence[str] = ()  # The outputs whose rows a suppression keeps.
    random_sizes: Sequence[str] = ()  # Of the random outputs, those whose shapes are random too.
    rounding_noise: Mapping[str, float] = field(default_factory=dict)  # Of a quantised source.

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

    @functools.cached_property
    def samples(self) -> list[Arrays]:
        """The reference's outputs for each sample."""
        return [sample for call in self.calls for sample in self._samples_of(call.outputs)]

    @functools.cached_property
    def _asked(self) -> list[Agreement]:
        return [bind(name, each, self.samples) for name, each in self.criteria.metrics.items()]

    @functools.cached_property
    def _detector(self) -> Agreement | None:
        """The boxes of a model that predicts a set of them, as DETR does. Most rows are idle."""
        for name, each in self.facts.items():
            shape = self.samples[0][name].shape if self.samples else ()
            if each.kind == PROBABILITIES and not each.class_axis and shape[2:] == (4,):
                layout = BoxMetric.find(name, self.samples)
                if layout and len(layout.decoding.outputs) > 1 and shape[1] > 1:
                    found = bind(name, Metric("boxes", LEAST_AGREEMENT["boxes"]), self.samples)
                    return found if found.has_content else None
        return None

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
        implied = [self._detector] if self._detector else []
        implied = [
            a for a in implied if all(self.criteria.tolerance_of(n) is None for n in a.outputs)
        ]
        every = filter(None, (*implied, self._selection, *self._asked))
        return {name: a for a in every if a.has_content for name in a.outputs}

    def notes(self) -> Iterator[str]:
        for name in self.random:
            checked = "number of axes" if name in self.random_sizes else "shape"
            yield f"Output {name!r} is random: only its {checked} is checked."
        for name, noise in self.rounding_noise.items():
            if self.criteria.tolerance_of(name) is None:
                yield (
                    f"The source is quantized, and its own rounding moves {name!r} by up to "
                    f"{noise:.2g}. Any other runtime tips some of those roundings, so an error of "
                    f"{self._noise_floor(name):.2g} is allowed there even where the default is "
                    "less. A build from the float model can be checked more sharply."
                ) + (
                    f" To accept all that its rounding explains, give --tolerance {needed:.2g}."
                    if (needed := _NOISE_SLACK * noise) > _MOST_ERROR
                    else ""
                )
        for idle in (each for each in self._asked if not each.has_content):
            yield (
                f"The source gives nothing that {idle.metric.name} could count in "
                f"{quoted(idle.outputs)}, so the error decides there."
            )

    def rule(self, name: str, default: float) -> tuple[str, float | None]:
        """Return the name of an output's rule, and the error that it allows."""
        rule, allowed = self._usual_rule(name, default)
        if allowed is None or self.criteria.tolerance_of(name) is not None:
            return rule, allowed
        return rule, max(allowed, self._noise_floor(name))

    def _noise_floor(self, name: str) -> float:
        return min(_NOISE_SLACK * self.rounding_noise.get(name, 0), _MOST_ERROR)

    def _usual_rule(self, name: str, default: float) -> tuple[str, float | None]:
        facts, given = self.facts[name], self.criteria.tolerance_of(name)
        if name in self.random:
            return SHAPE_ONLY, None
        if (agreement := self.agreements.get(name)) in self._asked and agreement:
            return agreement.metric.name, given
        if given is not None:
            return facts.kind, given
        if (detector := self._detector) and detector.outputs[0] in self.agreements:
            rows = self.samples[0][detector.outputs[0]].shape[:2]
            if self.samples[0][name].shape[:2] == rows:
                return DETECTIONS, with_slack(default, _MOST_SLACK, _MOST_ERROR)
        doubt = _SLACK_IN_DOUBT if facts.shows_trends and facts.class_axis else 1
        return facts.kind, with_slack(self._by_logits(name, default), doubt, _MOST_ERROR)

    def _by_logits(self, name: str, default: float, most: float = _MOST_SLACK) -> float:
        """Probabilities move by the logits' absolute error, which grows with their size."""
        times = min(max(self.facts[name].logit_size, 1), most)
        return max(with_slack(default, times, _MOST_ERROR), self._noise_floor(name))

    def probabilities(self) -> list[str]:
        """Name the outputs that are probabilities. A detector's boxes only look so."""
        named = (name for name, each in self.facts.items() if each.kind == PROBABILITIES)
        return [name for name in named if self.rule(name, 0)[0] != DETECTIONS]

    def _follows_trends(self, name: str, default: float) -> bool:
        return (
            self.criteria.tolerance_of(name) is None
            and self.rule(name, default)[0] == PROBABILITIES
            and default > 0
        )

    def with_trends(
        self, name: str, cases: Sequence[Case], found: Sequence[Difference], default: float
    ) -> Sequence[Difference]:
        """Judge one output over all these calls, given what each showed by itself."""
        if not self._follows_trends(name, default):
            return found
        return trends.with_trends(cases, found, self._limits_of_trends(name, default))

    def _limits_of_trends(self, name: str, default: float) -> trends.Limits:
        facts, usual = self.facts[name], self._by_logits(name, default)
        if facts.class_axis:
            most = self._by_logits(name, default, _SLACK_OF_MOST)
            of_most, figure, of_a_group = {ERROR: most, LOGARITHMS: most}, DRIFT, usual / 2
        else:
            most = self._by_logits(name, default, _SLACK_OF_MOST_MAPS)
            of_most, figure, of_a_group = {ERROR: most}, ERROR, most
        if not facts.shows_trends:  # Only the least sure take turns, so they are unlike the rest.
            of_most, of_a_group = {}, math.inf
        return trends.Limits(of_most, figure, of_a_group, usual / 4, usual)

    def differences(
        self, case: Case, outputs: Arrays, default: float
    ) -> tuple[list[Difference], Tallies]:
        """Judge one call. Its metrics are only tallied, as they are decided over all calls."""
        expected, rows = case.parts[0].outputs, None
        if self._selection in self.agreements.values() and len(case.parts) == 1:
            limit = self.criteria.tolerances.get(EVERY_OUTPUT, default)
            if limit >= _LEAST_ROUNDING and (
                match := selections.matched(self.selected, outputs, expected, limit)
            ):
                outputs, rows = match
        for name in self.random_sizes:
            if name in outputs and outputs[name].ndim == expected[name].ndim:
                outputs = outputs | {name: expected[name]}
        faults = {
            name: fault
            for name, facts in self.facts.items()
            if (fault := shape_fault(outputs.get(name), case.expected_shape(name, facts.axis)))
        }
        whole = [name for name in self.facts if name not in faults]
        pieces = [case.split(outputs[name], self.facts[name].axis) for name in whole]
        parts = [dict(zip(whole, each, strict=True)) for each in zip(*pieces, strict=True)]
        found = {name: self._difference(name, case, parts, default) for name in whole}
        if self.ties and not faults and any(each.error for each in found.values()):
            limit = self.criteria.tolerances.get(EVERY_OUTPUT, default)
            parts = [
                self.ties.settled(part, call, limit)
                if self._chooses_otherwise(part, call, found)
                else part
                for part, call in zip(parts, case.parts, strict=True)
            ]
            found |= {
                name: self._difference(name, case, parts, default) for name in self.ties.names
            }
        found |= {name: Difference(name, False, fault=fault) for name, fault in faults.items()}
        tallies: Tallies = {}
        if case.label not in EXTRAS and all(each.error < math.inf for each in found.values()):
            tallies = {
                each: self._tallies(each, case, parts)
                for each in set(self.agreements.values()) - {self._selection}
            }
        if self._selection and rows:
            tallies[self._selection] = [rows]
        for hold in case.holds:
            found[hold.output] = trends.held(found[hold.output], hold)
        return [found[name] for name in self.facts], tallies

    def _chooses_otherwise(self, part: Arrays, call: Call, found: Mapping[str, Difference]) -> bool:
        names = self.ties.names if self.ties else ()
        return any(
            not np.array_equal(part[name], call.outputs[name])
            and (part[name].dtype.kind in "biu" or not found[name].passed)
            for name in names
        )

    def _tallies(
        self, agreement: Agreement, case: Case, parts: list[Arrays]
    ) -> list[metrics.Tally]:
        return [
            agreement.tally(*pair)
            for part, call in zip(parts, case.parts, strict=True)
            for pair in zip(self._samples_of(part), self._samples_of(call.outputs), strict=True)
        ]

    def _difference(self, name: str, case: Case, parts: list[Arrays], default: float) -> Difference:
        rule, allowed = self.rule(name, default)
        measured, last = list[_Measured](), dict[Call, tuple[np.ndarray, _Measured]]()
        for part, call in zip(parts, case.parts, strict=True):
            found = call.outputs[name] if rule == SHAPE_ONLY else part[name]
            # A large batch repeats its samples, and mostly gives the same bits for them.
            if call not in last or not np.array_equal(last[call][0], found):
                last[call] = found, self._measure(name, found, call, rule == PROBABILITIES)
            measured.append(last[call][1])
        figures = Figures.joined([each for each, _ in measured])
        checks, given, series = [], self.criteria.tolerance_of(name), {}
        if allowed is not None:
            usual = max(default, self._noise_floor(name))
            checks = value_checks(figures, allowed, usual if given is None else given)
        if allowed is not None and rule == PROBABILITIES:
            moved = [each for _, some in measured for each in some]
            usual = self._by_logits(name, default) if given is None else given
            checks += probability_checks(moved, figures.errors, usual, allowed)
            if self._follows_trends(name, default):
                series = {
                    ERROR: figures.errors.tolist(),
                    LOGARITHMS: [each.logarithms_error for each in moved],
                    DRIFT: [each.drift for each in moved],
                }
        difference = verdict(name, figures, checks)
        return replace(difference, rule=rule, tolerance=allowed, _by_sample=series)

    def _measure(self, name: str, output: np.ndarray, call: Call, as_chances: bool) -> _Measured:
        facts = self.facts[name]
        found, expected = (by_sample(array, facts.axis) for array in (output, call.outputs[name]))
        figures = measure(found, expected, facts.scales, self._quietness(facts, call, len(found)))
        axis = facts.class_axis and facts.class_axis - 1
        pairs = zip(found, expected, strict=True) if as_chances else ()
        return figures, [movement(*pair, axis, figures.max_absolute) for pair in pairs]

    @functools.cached_property
    def _usual_loudness(self) -> float:
        spreads = np.concatenate([call.loudness for call in self.calls])
        return float(np.median(spreads[spreads > 0])) if spreads.any() else 0.0

    def _quietness(self, facts: OutputFacts, call: Call, samples: int) -> np.ndarray | float | None:
        """Return how far each sample's floor is lowered: a quiet input may give a quiet result.

        None stands for no lowering at all, since a low probability only says that nothing is there.
        """
        if facts.kind == PROBABILITIES:
            return None
        if len(call.loudness) != samples or not self._usual_loudness:
            return 1.0
        shares = (call.loudness / self._usual_loudness).clip(_QUIETEST, 1)
        return np.where(call.loudness > 0, shares, 1.0)
