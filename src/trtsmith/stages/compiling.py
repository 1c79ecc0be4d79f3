"""A lowered graph made into a checked engine, with the exact profiles that the budget allows."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from trtsmith.compile.builder import Builder
from trtsmith.compile.capability import refusal_of
from trtsmith.compile.settings import Plan
from trtsmith.core.shapes import Profile, at_batch, corner, exact_profile
from trtsmith.errors import BuildError, UnavailableError
from trtsmith.graph import rewrites
from trtsmith.graph.describe import precision_of
from trtsmith.onnx_runtime.runner import OnnxRunner
from trtsmith.runtime.isolated import IsolatedEngine
from trtsmith.stages.task import Task
from trtsmith.verification.results import Verification

log = logging.getLogger(__name__)

EXACT_BUDGET = 64 << 20


@dataclass(frozen=True)
class Variant:
    """The choices that change an engine's speed and not its function."""

    rewrites: tuple[str, ...]
    exact: bool = True
    settings: dict[str, int] = field(default_factory=dict)  # Changes to the builder's.


@dataclass(frozen=True)
class Checked:
    graph: ir.Model
    verification: Verification


@dataclass(frozen=True)
class Forged(Checked):
    plan: Plan
    variant: Variant
    rewrites: dict[str, list[str]]
    exact_bytes: int
    notes: tuple[str, ...]


def check_graph(task: Task, graph: ir.Model) -> Checked:
    if not task.runnable:
        raise UnavailableError(
            "Only an engine can run this graph, so nothing can be verified without one. "
            "Use `trtsmith build` on a machine with the target GPU."
        )
    log.info("Checking the graph on ONNX Runtime")
    return Checked(graph, task.suite.check(OnnxRunner(graph, literal=True), task.tolerance))


@dataclass(frozen=True)
class Forge:
    task: Task
    builder: Builder
    exact_budget: int
    variant: Variant

    @classmethod
    def with_defaults(cls, task: Task, builder: Builder, exact_budget: int) -> "Forge":
        target = builder.gpu.target if builder.gpu and builder.toolchain.runs_here else None
        return cls(task, builder, exact_budget, Variant(rewrites.default_rewrites(target)))

    def __call__(self, lowered: ir.Model) -> Forged:
        graph, rewritten = rewrites.apply_rewrites(lowered, self.variant.rewrites)
        log.info("Building with %s", self.builder.toolchain.title)
        try:
            general = self._build(graph, ())
        except BuildError as error:
            if refusal := refusal_of(self.builder, graph, precision_of(graph)):
                raise refusal from error
            raise
        plan, notes = self._add_exact_profiles(graph, general)
        if self.builder.toolchain.runs_here:
            log.info("Running the engine")
            with IsolatedEngine(plan.path, self.builder.settings.plugins) as engine:
                verification = self.task.suite.check(engine, self.task.tolerance)
        else:
            verification = check_graph(self.task, graph).verification
        added = plan.size - general.size
        return Forged(graph, verification, plan, self.variant, rewritten, added, notes)

    def _build(self, graph: ir.Model, exact: Sequence[Profile]) -> Plan:
        profiles = (*self.task.profiles, *exact)  # Other programs use the first by default.
        return self.builder.build(graph, profiles, values=self.task.values, **self.variant.settings)

    def _add_exact_profiles(self, graph: ir.Model, general: Plan) -> tuple[Plan, tuple[str, ...]]:
        """The last, which matter least, are dropped until the rest fit."""
        wanted = exact_profiles(self.task.profiles, self.task.batches)
        notes: tuple[str, ...] = ()
        for count in range(len(wanted) if self.exact_budget and self.variant.exact else 0, 0, -1):
            log.info("Building with %d exact profiles", count)
            try:
                plan = self._build(graph, wanted[:count])
            except BuildError as error:
                return general, (f"The engine has no exact profiles, because {error}",)
            if plan.size - general.size <= self.exact_budget:
                return plan, notes
            notes = (
                f"Only {count - 1} of {len(wanted)} exact profiles fit: one more would make them "
                f"add {(plan.size - general.size) / 2**20:.3g} MiB. See --exact-budget.",
            )
            plan.path.unlink()
        return general, notes


def exact_profiles(profiles: Sequence[Profile], batches: Sequence[int]) -> list[Profile]:
    """Profiles with min = opt = max run as fast as a fixed-shape engine, and share its weights.

    These are for the listed batches and each range's corners, in the order in which they matter.
    """
    shapes = [at_batch(profiles, batch) for batch in batches]
    shapes += [corner(profile, which) for which in ("opt", "min", "max") for profile in profiles]
    exact: list[Profile] = []
    for profile in map(exact_profile, shapes):
        if profile not in (*profiles, *exact):
            exact.append(profile)
    return exact
