"""Builds the plan of a recipe, and checks it on the GPU."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import onnx_ir as ir

from trtsmith.compile.builder import Builder
from trtsmith.compile.exact_profiles import BudgetedPlan, build_within_budget
from trtsmith.compile.plan import Plan
from trtsmith.core.shapes import Profile, Shapes, at_batch, corner, exact_profile
from trtsmith.core.side_by_side import room_for
from trtsmith.formats.options.commands import BuildSpec
from trtsmith.formats.options.criteria import EVERY_OUTPUT
from trtsmith.formats.options.precisions import TF32_NOTE, engine_tolerance
from trtsmith.formats.recipe import Recipe
from trtsmith.formats.records import Types
from trtsmith.graph.describe import precision_of
from trtsmith.graph.io import weight_bytes
from trtsmith.optimize.early_kernels import EarlyKernels, pays
from trtsmith.optimize.miscompiles.workbench import Execute, Workbench
from trtsmith.optimize.outcome import Built, Outcome
from trtsmith.passes.rewrites import default_rewrites
from trtsmith.prepare.repair import PreparedModel
from trtsmith.runtime.isolated import start_ahead
from trtsmith.runtime.loaded_plan import Kernels
from trtsmith.runtime.onnxruntime.runner import OnnxRunner
from trtsmith.runtime.pool import EnginePool, processes_for
from trtsmith.runtime.runner import Runner
from trtsmith.tasks.data.lengths import SHORTEST_PADDED
from trtsmith.verification.cases import first_of_each_shape
from trtsmith.verification.results import Verification

log = logging.getLogger(__name__)


@dataclass
class Compiler:
    builder: Builder
    model: PreparedModel
    spec: BuildSpec
    execute: Execute | None = None  # What runs a plan, in place of this machine's GPU.

    def __post_init__(self) -> None:
        self.width = 1  # How many engines of this model may run at once.

    @property
    def executes(self) -> bool:
        return self.execute is not None or self.builder.toolchain.runs_here

    @property
    def usual_rewrites(self) -> dict[str, None]:
        gpu = self.builder.gpu if self.builder.toolchain.runs_here else None
        return default_rewrites(gpu.target if gpu else None)

    def default_recipe(self, types: Types) -> Recipe:
        """The rewrites were made for RTX's kernels, so TensorRT proper gets none untimed."""
        model = self.model
        return Recipe(
            types,
            model.lowered,
            model.bounds,
            self.usual_rewrites if self.builder.toolchain.compiles_at_run_time else {},
            profiles=tuple(model.reference.profiles),
            exact_profiles=tuple(self.exact_profiles),
            settings=self.builder.settings,
        )

    @property
    def exact_profiles(self) -> list[Profile]:
        """The profiles with min = opt = max that are wanted, in the order in which they matter.

        They run as fast as a fixed-shape engine, and share its weights.
        """
        ranges, exact = self.model.reference.profiles, list[Profile]()
        shapes = [at_batch(ranges, batch) for batch in self.spec.batches]
        # A Jetson takes minutes to time each profile, so it gets only those that are asked for.
        if not self.builder.shares_memory or self.spec.exact_budget is not None:
            corners = (corner(each, which) for which in ("opt", "min", "max") for each in ranges)
            shapes += [each for each in corners if each not in self.idle_minima]
        wanted = self.spec.exact_budget != 0 and self.spec.dla is None  # A DLA takes one profile.
        for profile in map(exact_profile, shapes if wanted else ()):
            if profile not in (*ranges, *exact):
                exact.append(profile)
        return exact

    @property
    def idle_minima(self) -> list[Shapes]:
        """A range of lengths may begin with a token or two, but texts are padded beyond that."""
        reads_text = self.spec.processor and self.spec.processor.tokenizer
        return [
            corner(profile, "min")
            for profile in (self.model.reference.profiles if reads_text else ())
            if any(n.min < min(n.opt, SHORTEST_PADDED) for a in profile.values() for n in a[1:2])
        ]

    def build(self, graph: ir.Model, recipe: Recipe, to_check: bool) -> Built:
        """Build with the exact profiles that fit the budget. Meanwhile, prepare for a check."""
        builder, reference, toolchain = self.builder, self.model.reference, self.builder.toolchain
        ranges, exact, seconds = recipe.profiles, recipe.exact_profiles, 0.0

        def whole() -> BudgetedPlan:
            nonlocal seconds
            began, budget = time.monotonic(), self.spec.exact_budget
            built = build_within_budget(builder, graph, build, ranges, exact, budget)
            seconds = time.monotonic() - began
            return built

        ahead = to_check and toolchain.runs_here and toolchain.compiles_at_run_time
        with builder.building(graph, self.model.values, **vars(recipe.settings)) as build:
            if ahead:
                count = processes_for(len(exact), len(first_of_each_shape(reference.cases)))
                count = min(count, room_for(weight_bytes(graph)))
                start_ahead(builder.workers, count, toolchain.flavour)
            if ahead and pays(graph, len(profiles := (*ranges, *exact))):
                early = EarlyKernels(build, builder.load, profiles, self.largest_call)
                (plan, added, notes), kernels = early.during(whole, reference.cases)
            else:
                (plan, added, notes), kernels = whole(), {}
        return Built(plan, added, notes + plan.notes, seconds, kernels)

    @contextlib.contextmanager
    def workbench(self, recipe: Recipe, seconds: float = math.inf) -> Iterator[Workbench]:
        deadline, values = time.monotonic() + seconds, self.model.values
        # Trials that take turns would all be unfinished at the deadline.
        width = self.width if self.builder.toolchain.compiles_at_run_time else 1
        try:
            yield Workbench(self.builder, recipe.settings, values, width, deadline, self.execute)
        finally:
            self.builder.workers.end_idle()

    def _tf32_tolerance(self, graph: ir.Model) -> float | None:
        """Return the default that allows for TF32, if this engine needs it and none was given."""
        spec = self.spec
        if spec.precision not in ("fp32", "auto") or EVERY_OUTPUT in spec.criteria.tolerances:
            return None
        return engine_tolerance(
            precision_of(graph), self.builder.toolchain.flavour, bool(spec.tf32)
        )

    def judge(self, outcome: Outcome, engine: Runner) -> Verification:
        reference = self.model.reference.in_precision(outcome.recipe.types.precision)
        tolerance = self.spec.allowed_error
        if allowing_tf32 := self._tf32_tolerance(outcome.graph):
            reference = replace(reference, notes=(*reference.notes, TF32_NOTE))
            tolerance = allowing_tf32
        return reference.check(engine, tolerance)

    def check(self, outcome: Outcome) -> Verification:
        log.info("Running the engine")
        built = outcome.built
        assert built is not None
        if self.execute:
            self.width = room_for(built.plan.size)
            with self.execute(outcome.graph, built.plan) as runner:
                return self.judge(outcome, runner)
        with self.loaded(built.plan, built.kernels) as pool:
            self.width = pool.room
            return self.judge(outcome, pool)

    def runner(self, engine: Outcome) -> Runner:
        """Return what checks a result on this machine: the engine itself, or else its graph."""
        if self.builder.toolchain.runs_here:
            return self.builder.load(engine.plan)
        return OnnxRunner(engine.graph, literal=True)

    def loaded(self, plan: Plan, kernels: Kernels | None = None) -> EnginePool:
        return EnginePool(
            plan.path,
            self.spec.plugins,
            self.largest_call,
            several=self.builder.toolchain.compiles_at_run_time,
            workers=self.builder.workers,
            borrowed=kernels,
        )

    @property
    def largest_call(self) -> int:
        """The bytes of its inputs and outputs."""
        return max(
            sum(a.nbytes for p in case.parts for a in (*p.inputs.values(), *p.outputs.values()))
            for case in self.model.reference.cases
        )
