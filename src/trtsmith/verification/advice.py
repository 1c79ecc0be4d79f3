"""Finds the options that a result would pass with, such as a metric that suits its outputs."""

from collections.abc import Iterator

from trtsmith.core import commands
from trtsmith.formats.options.criteria import LEAST_AGREEMENT, Criteria, parse_metrics
from trtsmith.runtime.runner import Runner
from trtsmith.verification.agreements import fitting_kinds
from trtsmith.verification.decoded import DecodedJudge
from trtsmith.verification.reference import Reference
from trtsmith.verification.results import Verification

_HOLDS = {"boxes": "boxes", "dice": "a mask", "text": "text for CTC", "top1": "class scores"}
_BEYOND_ROUNDING = 0.5


def metric_advice(reference: Reference, runner: Runner, tolerance: float) -> Iterator[str]:
    """Yield a note for each output that misses on its error, and would pass a metric that fits."""
    judge = reference.outputs
    options = {
        name: kinds
        for name, facts in judge.facts.items()
        if judge.rule(name, tolerance)[0] == facts.kind
        and name not in reference.state_outputs
        and not isinstance(judge, DecodedJudge)
        and (kinds := list(fitting_kinds(name, facts, judge.samples)))
    }
    while kinds_tried := {name: rest.pop(0) for name, rest in options.items() if rest}:
        trial = reference.judged_by(
            Criteria(metrics=parse_metrics(kinds_tried) or {}, same_weights=False)
        )
        for each in trial.check(runner, tolerance).by_output():
            allowed = judge.rule(each.name, tolerance)[1] or 0
            if each.name in options and not allowed < each.error < _BEYOND_ROUNDING:
                del options[each.name]
            elif each.passed and each.rule == kinds_tried.get(each.name):
                del options[each.name]
                yield (
                    f"Output {each.name!r} has an error of {each.error:.2g}. If it holds "
                    f"{_HOLDS[each.rule]}, it agrees to {each.agreement:.2%}, and passes with "
                    f"--metric {commands.quote(f'{each.name}={each.rule}')}."
                )


def way_to_accept(missed: Verification) -> str:
    """Name the option that would let it pass. No tolerance excuses a metric's miss."""
    for each in (output for case in missed.cases for output in case.outputs):
        if each._misses_by_answers and each.metric in LEAST_AGREEMENT:
            option = commands.quote(f"{each.name}={each.metric}:SHARE")
            return f"Name a lower agreement with --metric {option}"
    return "Raise --tolerance"


def changed_answers(reference: Reference, runner: Runner, tolerance: float) -> Iterator[str]:
    """Yield a note for each output of no known task whose answers would change, if it had one."""
    judge = reference.outputs
    known = {*judge.agreements, *reference.state_outputs}
    unknown = {name: each for name, each in judge.facts.items() if name not in known}
    guesses = {n: next(fitting_kinds(n, facts, judge.samples), "") for n, facts in unknown.items()}
    if not (metrics := parse_metrics({name: kind for name, kind in guesses.items() if kind})):
        return
    trial = reference.judged_by(Criteria(metrics=metrics, same_weights=False))
    for name, count in trial.check(runner, tolerance, quiet=True).counts.items():
        if name in metrics:
            yield (
                f"Nothing says what output {name!r} means, so only its error was limited. If it "
                f"holds {_HOLDS[count.metric]}, {count.in_words()}. "
                f"--metric {commands.quote(f'{name}={count.metric}')} lets the answers decide."
            )
