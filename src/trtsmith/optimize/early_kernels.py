"""Compiles the kernels of a plan's profiles while RTX still builds that plan.

The builder takes the profiles in turn, on one core. A plan of one profile is ready far sooner, and
RTX reuses the kernels that it leaves in a cache for any other plan that needs them. This only saves
time: the check still runs the whole plan, and meets any failure that is passed over here.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from trtsmith.compile.builder import Build
from trtsmith.compile.exact_profiles import BudgetedPlan, room_for_builders
from trtsmith.compile.plan import Plan
from trtsmith.core.cache import CacheEntry
from trtsmith.core.shapes import Profile, choose_profile
from trtsmith.core.side_by_side import side_by_side
from trtsmith.errors import TrtsmithError
from trtsmith.runtime.isolated import IsolatedEngine
from trtsmith.runtime.loaded_plan import Kernels
from trtsmith.runtime.pool import engines_that_fit
from trtsmith.verification.cases import first_of_each_shape
from trtsmith.verification.reference import Case

log = logging.getLogger(__name__)

_LEAST_NODES = 500  # Over all profiles. Fewer are built in about the time that a second load takes.
_THE_WHOLE_PLAN = -1


def pays(graph: ir.Model, profiles: int) -> bool:
    """Tell whether the builder will take long enough, and the machine has room meanwhile."""
    slow = profiles > 1 and profiles * len(graph.graph) >= _LEAST_NODES
    return slow and room_for_builders(graph) > profiles + 1


class EarlyKernels:
    def __init__(
        self,
        build: Build,
        load: Callable[[Plan], IsolatedEngine],
        profiles: Sequence[Profile],
        call_bytes: int,
    ) -> None:
        self._build, self._load = build, load
        self._profiles, self._call_bytes = profiles, call_bytes
        self._awaited = {_THE_WHOLE_PLAN}  # And the profiles that have yet to run a shape.
        self._compiled: dict[int, CacheEntry] = {}

    def during(
        self, build_whole: Callable[[], BudgetedPlan], cases: Sequence[Case]
    ) -> tuple[BudgetedPlan, Kernels]:
        """Return the whole plan, and kernels for those of the profiles that it has."""
        by_profile: dict[int, list[Case]] = {}
        for case in first_of_each_shape(cases):
            by_profile.setdefault(choose_profile(self._profiles, case.shapes), []).append(case)
        self._awaited.update(by_profile)

        def whole() -> BudgetedPlan:
            built = build_whole()
            self._awaited.discard(_THE_WHOLE_PLAN)
            return built

        jobs: list[Callable[[], Any]] = [whole]
        jobs += [functools.partial(self._attempt, *each) for each in by_profile.items()]
        built = side_by_side(lambda job: job(), jobs, len(jobs))[0]
        return built, {i: e for i, e in self._compiled.items() if i < len(built.plan.profiles)}

    def _attempt(self, index: int, cases: list[Case]) -> None:
        try:
            plan = self._build([self._profiles[index]])
            try:
                self._run(plan, index, cases)
            finally:
                plan.delete()
        except TrtsmithError as error:
            log.debug("Profile %d was not compiled early: %s", index, error)
        self._awaited.discard(index)

    def _run(self, plan: Plan, index: int, cases: list[Case]) -> None:
        with self._load(plan) as engine:
            if engines_that_fit(engine.memory(), plan.size, self._call_bytes) < len(self._profiles):
                return
            for case in cases:
                engine(case.inputs)
                self._awaited.discard(index)
                if not self._awaited:  # The check spreads the other shapes over more processes.
                    break
            self._compiled[index] = engine.kernels(0)
