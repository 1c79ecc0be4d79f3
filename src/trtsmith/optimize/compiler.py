"""Compiles a graph into a checked engine, with the exact profiles that the budget allows."""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import onnx_ir as ir

from trtsmith.compile.builder import Build, Builder
from trtsmith.compile.exact_profiles import BudgetedPlan, build_within_budget
from trtsmith.compile.plan import Plan
from trtsmith.core.cache import CacheEntry
from trtsmith.core.shapes import Profile, at_batch, choose_profile, corner, exact_profile
from trtsmith.core.side_by_side import room_for
from trtsmith.errors import ExecutionError, ToleranceError
from trtsmith.formats.options.commands import BuildSpec
from trtsmith.formats.options.criteria import EVERY_OUTPUT
from trtsmith.formats.options.precisions import TF32_NOTE, engine_tolerance
from trtsmith.formats.records import Workaround
from trtsmith.graph.describe import precision_of
from trtsmith.graph.io import weight_bytes
from trtsmith.optimize.early_kernels import EarlyKernels, pays
from trtsmith.optimize.miscompiles.evidence import explain
from trtsmith.optimize.miscompiles.parts import Part
from trtsmith.optimize.miscompiles.search import WorkaroundSearch, beyond_rounding, suspicious
from trtsmith.optimize.miscompiles.workbench import SECONDS, Execute, Workbench
from trtsmith.optimize.precision import CheckedGraph, check_graph
from trtsmith.optimize.variants import Variant, edited, without_culprits
from trtsmith.passes import rewrites
from trtsmith.prepare.cache import stage_entry
from trtsmith.prepare.cache_keys import behaviour_of
from trtsmith.prepare.repair import PreparedModel
from trtsmith.runtime.loaded_plan import Kernels
from trtsmith.runtime.onnxruntime.runner import OnnxRunner
from trtsmith.runtime.pool import EnginePool, processes_for
from trtsmith.runtime.runner import Runner
from trtsmith.verification.cases import first_of_each_shape
from trtsmith.verification.reference import Case, Reference
from trtsmith.verification.results import CaseResult, Verification

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CompiledEngine(CheckedGraph):
    typed: ir.Model  # The graph before its rewrites.
    plan: Plan
    variant: Variant
    rewrites: dict[str, list[str]]
    exact_bytes: int
    notes: tuple[str, ...]


@dataclass
class Compiler:
    builder: Builder
    model: PreparedModel
    spec: BuildSpec
    output: Path | None = None  # A graph that shows a fault of TensorRT is saved beside it.
    execute: Execute | None = None  # What runs a plan, in place of this machine's GPU.

    def __post_init__(self) -> None:
        self._learnt: dict[str, tuple[Workaround, ...]] = {}  # By precision, once searched.
        self._seconds_left: float = SECONDS
        self._width = 1  # How many engines of this model may run at once.
        self.build_seconds = 0.0  # What the builder took for the last engine.

    @property
    def _cut_short(self) -> bool:
        """Whether the deadline has ended a search for a workaround."""
        return self._seconds_left <= 0

    @property
    def default_variant(self) -> Variant:
        gpu = self.builder.gpu if self.builder.toolchain.runs_here else None
        flavour, target = self.builder.toolchain.flavour, gpu.target if gpu else None
        return Variant(rewrites.default_rewrites(flavour, target), self.builder.settings)

    @property
    def exact_profiles(self) -> list[Profile]:
        """The profiles with min = opt = max that are wanted, in the order in which they matter.

        They run as fast as a fixed-shape engine, and share its weights.
        """
        ranges, exact = self.model.reference.profiles, list[Profile]()
        shapes = [at_batch(ranges, batch) for batch in self.spec.batches]
        # A Jetson takes minutes to time each profile, so it gets only those that are asked for.
        slow = self.builder.gpu and self.builder.gpu.integrated
        if not slow or self.spec.exact_budget is not None:
            shapes += [corner(each, which) for which in ("opt", "min", "max") for each in ranges]
        wanted = self.spec.exact_budget != 0 and self.spec.dla is None  # A DLA takes one profile.
        for profile in map(exact_profile, shapes if wanted else ()):
            if profile not in (*ranges, *exact):
                exact.append(profile)
        return exact

    def compile(self, typed: ir.Model, variant: Variant | None = None) -> CompiledEngine:
        """Make an engine that passes from a graph that has its final types.

        A rewrite that causes a miss is dropped, and a fault of TensorRT is avoided. Any other miss
        raises `ToleranceError`, which is `final` if wider types cannot help.
        """
        precision = precision_of(typed)
        variant = variant or replace(
            self.default_variant, workarounds=self._learnt.get(precision, ())
        )
        if not self.executes:
            return self._check_and_build(typed, variant)
        start, entry = variant, self._known_workarounds(typed, variant)
        if entry and (blob := entry.read()):
            found = msgspec.json.decode(blob, type=tuple[Workaround, ...])
            self._learnt[precision], variant = found, replace(variant, workarounds=found)
        while not (engine := self.build_and_check(typed, variant)).verification.passed:
            with self.workbench(engine.variant, self._seconds_left) as bench:
                try:
                    variant = self._amended(engine, bench)
                finally:
                    self._seconds_left = bench.deadline - time.monotonic()
            self._learnt[precision] = variant.workarounds
        is_new = variant.workarounds != start.workarounds
        if entry and is_new and not (variant.dropped or self._cut_short):
            entry.write(msgspec.json.encode(variant.workarounds))
        return engine

    def _known_workarounds(self, typed: ir.Model, variant: Variant) -> CacheEntry | None:
        """Return where an earlier build of this very engine left them. They are verified again."""
        model, spec, gpu = self.model, self.spec, self.builder.gpu
        if not spec.cache:
            return None
        graph = behaviour_of(typed, model.reference, model.export.source.identity)
        machine = self.builder.toolchain.title, gpu and gpu.name
        how = precision_of(typed), repr(variant), spec.tolerance
        profiles = *model.reference.profiles, *self.exact_profiles
        return stage_entry(("workarounds", graph, machine, how, profiles))

    def build_and_check(self, typed: ir.Model, variant: Variant) -> CompiledEngine:
        """Make an engine of just this variant, whether it passes or not."""
        return self._built(typed, variant, None)

    def build_unchecked(self, like: CompiledEngine, variant: Variant) -> CompiledEngine:
        """Make a variant of an engine, to be timed. It may be kept only once it is `checked`."""
        return self._built(like.typed, variant, replace(like.verification, passed=False))

    def checked(self, engine: CompiledEngine) -> CompiledEngine:
        if not (found := self._check(engine.graph, engine.plan)).passed:
            raise ToleranceError(found.first_miss(), found)
        return replace(engine, verification=found)

    @property
    def executes(self) -> bool:
        return self.execute is not None or self.builder.toolchain.runs_here

    def _check_and_build(self, typed: ir.Model, variant: Variant) -> CompiledEngine:
        reference, tolerance = self.model.reference, self.spec.allowed_error
        while True:
            graph, rewritten, _ = edited(typed, variant)
            verification = check_graph(self.model, graph, tolerance).verification
            if verification.passed:
                return self._built(typed, variant, verification)
            case, _ = reference.smallest_miss(verification)

            def passing(variants: Sequence[Variant], case: Case = case) -> list[bool]:
                runners = (OnnxRunner(edited(typed, each)[0], literal=True) for each in variants)
                return [reference.judge(runner, case, tolerance).passed for runner in runners]

            if not (fewer := without_culprits(variant, rewritten, verification, passing)):
                raise ToleranceError(verification.first_miss(), verification)
            variant = fewer

    def _amended(self, engine: CompiledEngine, bench: Workbench) -> Variant:
        """Return a variant that gets the engine's smallest missed call right, or refuse."""
        reference, tolerance = self.model.reference, engine.verification.tolerance
        variant, verification, profiles = engine.variant, engine.verification, engine.plan.profiles
        case, misses = reference.smallest_miss(verification)
        whole = Part(engine.graph, profiles[choose_profile(profiles, case.shapes)], case.inputs)
        refusal, search = ToleranceError(verification.first_miss(), verification), None

        def passes(runner: Runner) -> bool:
            return reference.judge(runner, case, tolerance).passed

        def emulate(graph: ir.Model) -> CaseResult:
            return reference.judge(OnnxRunner(graph, literal=True), case, tolerance)

        def passing(variants: Sequence[Variant]) -> list[bool]:
            parts = [whole.with_graph(edited(engine.typed, each)[0]) for each in variants]
            return bench.each(lambda part: bool(bench.attempt(part, passes)), parts)

        if self.model.runnable:
            emulated = {output.name: output for output in emulate(engine.graph).outputs}
            wrong = [m for m in misses if beyond_rounding(m, emulated[m.name], tolerance)]
            odd = [m for m in misses if suspicious(m, emulated[m.name])]
            precision = precision_of(engine.typed)
            if wrong or (odd and precision not in self._learnt):
                log.info("The engine differs from its graph, so TensorRT is in doubt")
                self._learnt[precision] = variant.workarounds
                search = WorkaroundSearch(
                    bench, whole, (wrong or odd)[0], tolerance, passes, bool(wrong)
                )
                if found := search.find():
                    return replace(variant, workarounds=(*variant.workarounds, *found))
            if not wrong and not (engine.rewrites and emulate(engine.typed).passed):
                raise refusal
        with contextlib.suppress(TimeoutError):
            if fewer := without_culprits(variant, engine.rewrites, verification, passing):
                return fewer
        if search and not search.may_be_rounding:
            blame = explain(search, self.builder.toolchain.title, self.output)
            raise ToleranceError(f"{verification.first_miss()} {blame}", verification, final=True)
        raise refusal

    @contextlib.contextmanager
    def workbench(self, variant: Variant, seconds: float) -> Iterator[Workbench]:
        deadline, values = time.monotonic() + seconds, self.model.values
        try:
            yield Workbench(
                self.builder, variant.settings, values, self._width, deadline, self.execute
            )
        finally:
            self.builder.end_processes()

    def _built(
        self, typed: ir.Model, variant: Variant, verification: Verification | None
    ) -> CompiledEngine:
        """Build the variant, and check it unless its graph has a `verification` already."""
        graph, rewritten, variant = edited(typed, variant)
        wanted = [p for p in self.exact_profiles if variant.exact and p not in variant.idle]
        with self.builder.building(graph, self.model.values, **vars(variant.settings)) as build:
            (plan, added, notes), kernels = self._plan(graph, build, wanted, not verification)
        notes += plan.notes + variant.notes(self.builder.toolchain.title)
        if self._cut_short:
            notes += (
                f"The search for a workaround was cut short by its deadline of {SECONDS} s. With "
                "more cores, another build may find one, and keep less in FP32.",
            )
        try:
            verification = verification or self._check(graph, plan, kernels)
        except ExecutionError as error:
            if not added:
                raise
            log.info("The engine failed to run, so it is built without exact profiles")
            plan.delete()
            return self._built(typed, replace(variant, exact=False, failure=str(error)), None)
        return CompiledEngine(graph, verification, typed, plan, variant, rewritten, added, notes)

    def _plan(
        self, graph: ir.Model, build: Build, exact: list[Profile], to_check: bool
    ) -> tuple[BudgetedPlan, Kernels]:
        """Build the plan, and meanwhile prepare for its check."""
        builder, reference = self.builder, self.model.reference
        ranges, toolchain = reference.profiles, builder.toolchain

        def whole() -> BudgetedPlan:
            began, budget = time.monotonic(), self.spec.exact_budget
            built = build_within_budget(builder, graph, build, ranges, exact, budget)
            self.build_seconds = time.monotonic() - began
            return built

        if not (to_check and toolchain.runs_here and toolchain.compiles_at_run_time):
            return whole(), {}
        count = processes_for(len(exact), len(first_of_each_shape(reference.cases)))
        builder.runners.start_ahead(min(count, room_for(weight_bytes(graph))), toolchain.flavour)
        if not pays(graph, len(profiles := (*ranges, *exact))):
            return whole(), {}
        early = EarlyKernels(build, builder.load, profiles, _largest_call(reference))
        return early.during(whole, reference.cases)

    def _tf32_tolerance(self, graph: ir.Model) -> float | None:
        """Return the default that allows for TF32, if this engine needs it and none was given."""
        spec = self.spec
        if spec.precision not in ("fp32", "auto") or EVERY_OUTPUT in spec.criteria.tolerances:
            return None
        return engine_tolerance(
            precision_of(graph), self.builder.toolchain.flavour, bool(spec.tf32)
        )

    def _check(self, graph: ir.Model, plan: Plan, kernels: Kernels | None = None) -> Verification:
        reference, tolerance = self.model.reference, self.spec.allowed_error
        if not self.executes:
            return check_graph(self.model, graph, tolerance).verification
        if allowing_tf32 := self._tf32_tolerance(graph):
            reference = replace(reference, notes=(*reference.notes, TF32_NOTE))
            tolerance = allowing_tf32
        log.info("Running the engine")
        if self.execute:
            self._width = room_for(plan.size)
            with self.execute(graph, plan) as runner:
                return reference.check(runner, tolerance)
        with self.loaded(plan, kernels) as pool:
            self._width = pool.room
            return reference.check(pool, tolerance)

    def runner(self, engine: CompiledEngine) -> Runner:
        """Return what checks a result on this machine: the engine itself, or else its graph."""
        if self.builder.toolchain.runs_here:
            return self.loaded(engine.plan)
        return OnnxRunner(engine.graph, literal=True)

    def loaded(self, plan: Plan, kernels: Kernels | None = None) -> EnginePool:
        return EnginePool(
            plan.path,
            self.spec.plugins,
            _largest_call(self.model.reference),
            several=self.builder.toolchain.compiles_at_run_time,
            processes=self.builder.runners,
            borrowed=kernels,
        )


def _largest_call(reference: Reference) -> int:
    """Return the bytes of its inputs and outputs."""
    return max(
        sum(
            a.nbytes for part in case.parts for a in (*part.inputs.values(), *part.outputs.values())
        )
        for case in reference.cases
    )
