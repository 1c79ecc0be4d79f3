"""Checks an engine's bounded plan as calls use it: with the engine's own for crowded frames."""

from dataclasses import replace
from typing import Any

from trtsmith.core.shapes import choose_profile
from trtsmith.formats.padding import TooCrowded
from trtsmith.runtime.bounded import bounded_plan
from trtsmith.runtime.isolated import SHARED, IsolatedEngine
from trtsmith.runtime.runner import Runner
from trtsmith.verification.reference import Reference
from trtsmith.verification.results import Verification


class BothPlans(Runner):
    """It closes neither."""

    is_engine = True

    def __init__(self, bounded: Runner, looping: Runner) -> None:
        self._bounded, self._looping = bounded, looping
        vars(self).update({name: getattr(looping, name) for name in SHARED})
        self._side_by_side = bounded._side_by_side
        self._asked, self._answered = set[int](), set[int]()  # Profiles.

    def __call__(self, inputs: Any) -> dict[str, Any]:
        profile = choose_profile(self.profiles, {name: a.shape for name, a in inputs.items()})
        self._asked.add(profile)
        try:
            outputs = self._bounded(inputs)
        except TooCrowded:
            return self._looping(inputs)
        self._answered.add(profile)
        return outputs

    @property
    def has_answered_everywhere(self) -> bool:
        """Whether the bounded plan has answered a call on each profile that was called."""
        return self._asked == self._answered

    def close(self) -> None:
        pass


def check_with_bounded(reference: Reference, runner: Runner, tolerance: float) -> Verification:
    """Check a runner and then, if it is an engine that has one, its bounded plan."""
    found = reference.check(runner, tolerance)
    if not (found.passed and runner._manifest):
        return found
    if not (file := bounded_plan(runner._files[0], runner._manifest)):
        return found
    with IsolatedEngine(file) as bounded:
        again = reference.check(BothPlans(bounded, runner), tolerance)
    note = f"The engine's own plan passes, and '{file.name}' misses. Delete that file."
    return found if again.passed else replace(again, notes=(*again.notes, note))
