"""Finds a metric that a result would pass, where it misses on its error alone."""

import shlex
from collections.abc import Iterator

from trtsmith.runtime.runner import Runner
from trtsmith.spec.criteria import Criteria, parse_metrics
from trtsmith.verification.agreements import fitting_kinds
from trtsmith.verification.reference import Reference
from trtsmith.verification.results import Verification

_HOLDS = {"boxes": "boxes", "dice": "a mask", "text": "text for CTC", "top1": "class scores"}
_BEYOND_ROUNDING = 0.5


def metric_advice(reference: Reference, runner: Runner, missed: Verification) -> Iterator[str]:
    """Run the result again, and yield a note for each output that a fitting metric would pass."""
    judge = reference.outputs
    options = {
        each.name: list(fitting_kinds(each.name, judge.facts[each.name], judge.samples))
        for each in missed.by_output()
        if not each.passed
        and each.name not in judge.criteria.metrics
        and each.error < _BEYOND_ROUNDING
    }
    while kinds := {name: rest.pop(0) for name, rest in options.items() if rest}:
        trial = reference.judged_by(Criteria(metrics=parse_metrics(kinds) or {}))
        for each in trial.check(runner, missed.tolerance).by_output():
            if each.passed and each.rule == kinds.get(each.name):
                del options[each.name]
                yield (
                    f"If output {each.name!r} holds {_HOLDS[each.rule]}, judge it so: it agrees to "
                    f"{each.agreement:.2%}, and passes with --metric "
                    f"{shlex.quote(f'{each.name}={each.rule}')}."
                )
