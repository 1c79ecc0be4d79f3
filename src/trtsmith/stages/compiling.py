"""Compiles a graph into a checked engine, with the exact profiles that the budget allows."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from trtsmith.compile.builder import Builder
from trtsmith.compile.capability import refusal_of
from trtsmith.compile.plan import Plan
from trtsmith.core.shapes import Profile, at_batch, corner, exact_profile
from trtsmith.errors import BuildError
from trtsmith.graph import rewrites
from trtsmith.graph.describe import precision_of
from trtsmith.runtime.isolated import IsolatedEngine
from trtsmith.spec.commands import BuildSpec
from trtsmith.spec.groups import BuilderSettings
from trtsmith.stages.fitting import CheckedGraph, check_graph
from trtsmith.stages.repairing import PreparedModel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Variant:
    """The choices that change an engine's speed and not its function."""

    rewrites: tuple[str, ...]
    settings: BuilderSettings
    exact: bool = True


@dataclass(frozen=True)
class CompiledEngine(CheckedGraph):
    typed: ir.Model  # The graph before its rewrites.
    plan: Plan
    variant: Variant
    rewrites: dict[str, list[str]]
    exact_bytes: int
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Compiler:
    builder: Builder
    model: PreparedModel
    spec: BuildSpec

    @property
    def default_variant(self) -> Variant:
        gpu = self.builder.gpu if self.builder.toolchain.runs_here else None
        return Variant(
            rewrites.default_rewrites(gpu.target if gpu else None), self.builder.settings
        )

    @property
    def exact_profiles(self) -> list[Profile]:
        """The profiles with min = opt = max that are wanted, in the order in which they matter.

        They run as fast as a fixed-shape engine, and share its weights.
        """
        ranges, exact = self.model.reference.profiles, list[Profile]()
        shapes = [at_batch(ranges, batch) for batch in self.spec.batches]
        shapes += [corner(profile, which) for which in ("opt", "min", "max") for profile in ranges]
        for profile in map(exact_profile, shapes if self.spec.exact_budget else ()):
            if profile not in (*ranges, *exact):
                exact.append(profile)
        return exact

    def compile(self, typed: ir.Model, variant: Variant | None = None) -> CompiledEngine:
        """Rewrite a graph that has its final types, build it, and check the result."""
        variant, tolerance = variant or self.default_variant, self.spec.allowed_error
        graph, rewritten = rewrites.apply_rewrites(typed, variant.rewrites)
        log.info("Building with %s", self.builder.toolchain.title)
        try:
            general = self._build(graph, variant, ())
        except BuildError as error:
            if refusal := refusal_of(self.builder, graph, precision_of(graph)):
                raise refusal from error
            raise
        plan, notes = self._add_exact_profiles(graph, variant, general)
        if self.builder.toolchain.runs_here:
            log.info("Running the engine")
            with IsolatedEngine(plan.path, self.spec.plugins) as engine:
                verification = self.model.reference.check(engine, tolerance)
        else:
            verification = check_graph(self.model, graph, tolerance).verification
        added = plan.size - general.size
        return CompiledEngine(graph, verification, typed, plan, variant, rewritten, added, notes)

    def _build(self, graph: ir.Model, variant: Variant, exact: Sequence[Profile]) -> Plan:
        profiles = (*self.model.reference.profiles, *exact)  # Other programs default to the first.
        return self.builder.build(graph, profiles, self.model.values, **vars(variant.settings))

    def _add_exact_profiles(
        self, graph: ir.Model, variant: Variant, general: Plan
    ) -> tuple[Plan, tuple[str, ...]]:
        """Build with them, and drop the last until the rest fit the budget."""
        wanted = self.exact_profiles if variant.exact else []
        notes: tuple[str, ...] = ()
        for count in range(len(wanted), 0, -1):
            log.info("Building with %d exact profiles", count)
            try:
                plan = self._build(graph, variant, wanted[:count])
            except BuildError as error:
                return general, (f"The engine has no exact profiles, because {error}",)
            if plan.size - general.size <= self.spec.exact_budget:
                return plan, notes
            notes = (
                f"Only {count - 1} of {len(wanted)} exact profiles fit: one more would make them "
                f"add {(plan.size - general.size) / 2**20:.3g} MiB. See --exact-budget.",
            )
            plan.path.unlink()
        return general, notes
