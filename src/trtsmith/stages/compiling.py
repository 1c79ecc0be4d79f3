"""Compiles a graph into a checked engine, with the exact profiles that the budget allows."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from trtsmith.artifact.records import Workaround
from trtsmith.compile.builder import Builder
from trtsmith.compile.exact_profiles import build_within_budget
from trtsmith.compile.plan import Plan
from trtsmith.core.shapes import Profile, at_batch, choose_profile, corner, exact_profile
from trtsmith.core.side_by_side import room_for
from trtsmith.errors import ToleranceError
from trtsmith.graph import rewrites
from trtsmith.graph.describe import precision_of
from trtsmith.miscompiles.evidence import save_evidence
from trtsmith.miscompiles.parts import Part
from trtsmith.miscompiles.search import WayRound, beyond_rounding
from trtsmith.miscompiles.workarounds import apply_workarounds, in_words
from trtsmith.miscompiles.workbench import SECONDS, Execute, Workbench
from trtsmith.onnx_runtime.runner import OnnxRunner
from trtsmith.runtime.pool import EnginePool
from trtsmith.runtime.runner import Runner
from trtsmith.spec.commands import BuildSpec
from trtsmith.spec.groups import BuilderSettings
from trtsmith.stages.fitting import CheckedGraph, check_graph
from trtsmith.stages.repairing import PreparedModel
from trtsmith.verification.reference import Case
from trtsmith.verification.results import CaseResult, Verification

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Variant:
    """The choices that change an engine's speed and not its function."""

    rewrites: tuple[str, ...]
    settings: BuilderSettings
    exact: bool = True
    workarounds: tuple[Workaround, ...] = ()
    dropped: Mapping[str, str] = field(default_factory=dict)  # Rewrites, and the miss of each.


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
        self._learnt: dict[str, tuple[Workaround, ...]] = {}  # By precision.
        self._seconds_left: float = SECONDS
        self._width = 1  # How many engines of this model may run at once.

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
        while not (engine := self.build_and_check(typed, variant)).verification.passed:
            with self._workbench(engine.variant) as bench:
                variant = self._amended(engine, bench)
            self._learnt[precision] = variant.workarounds
        return engine

    def build_and_check(self, typed: ir.Model, variant: Variant) -> CompiledEngine:
        """Make an engine of just this variant, whether it passes or not."""
        return self._built(typed, variant, None)

    @property
    def executes(self) -> bool:
        return self.execute is not None or self.builder.toolchain.runs_here

    def _check_and_build(self, typed: ir.Model, variant: Variant) -> CompiledEngine:
        reference, tolerance = self.model.reference, self.spec.allowed_error
        while True:
            graph, rewritten, _ = _edited(typed, variant)
            verification = check_graph(self.model, graph, tolerance).verification
            if verification.passed:
                return self._built(typed, variant, verification)
            case, _ = reference.smallest_miss(verification)

            def passing(variants: Sequence[Variant], case: Case = case) -> list[bool]:
                runners = (OnnxRunner(_edited(typed, each)[0], literal=True) for each in variants)
                return [reference.judge(runner, case, tolerance).passed for runner in runners]

            if not (fewer := _without_culprits(variant, rewritten, verification, passing)):
                raise ToleranceError(verification.first_miss(), verification)
            variant = fewer

    def _amended(self, engine: CompiledEngine, bench: Workbench) -> Variant:
        """Return a variant that gets the engine's smallest missed call right, or refuse."""
        reference, tolerance = self.model.reference, self.spec.allowed_error
        variant, verification, profiles = engine.variant, engine.verification, engine.plan.profiles
        case, misses = reference.smallest_miss(verification)
        whole = Part(engine.graph, profiles[choose_profile(profiles, case.shapes)], case.inputs)
        refusal, search = ToleranceError(verification.first_miss(), verification), None

        def passes(runner: Runner) -> bool:
            return reference.judge(runner, case, tolerance).passed

        def emulate(graph: ir.Model) -> CaseResult:
            return reference.judge(OnnxRunner(graph, literal=True), case, tolerance)

        def passing(variants: Sequence[Variant]) -> list[bool]:
            parts = [whole.with_graph(_edited(engine.typed, each)[0]) for each in variants]
            return bench.each(lambda part: bool(bench.attempt(part, passes)), parts)

        if self.model.runnable:
            emulated = {output.name: output for output in emulate(engine.graph).outputs}
            if wrong := [m for m in misses if beyond_rounding(m, emulated[m.name], tolerance)]:
                log.info("The engine is far from its graph, so TensorRT computes a node wrongly")
                search = WayRound(bench, whole, wrong[0], tolerance, passes)
                if found := search.find():
                    return replace(variant, workarounds=(*variant.workarounds, *found))
            elif not engine.rewrites or not emulate(engine.typed).passed:
                raise refusal
        with contextlib.suppress(TimeoutError):
            if fewer := _without_culprits(variant, engine.rewrites, verification, passing):
                return fewer
        if search and not search.may_be_rounding:
            raise ToleranceError(self._blame(search, verification), verification, final=True)
        raise refusal

    def _blame(self, search: WayRound, verification: Verification) -> str:
        fault, title = search.fault, self.builder.toolchain.title
        count = len(fault.part.graph.graph)
        where = f"node {fault.node!r}" if count == 1 else f"{count} nodes up to {fault.node!r}"
        outcome = f" in {SECONDS} s" if search.out_of_time else ""
        saved = f" {save_evidence(fault.part, self.output)}" if self.output else ""
        return (
            f"{verification.first_miss()} That is not rounding: {title} computes {where} wrongly, "
            f"and no way round was found{outcome}.{saved} Try another version of TensorRT or "
            "another range, and report the fault to NVIDIA."
        )

    @contextlib.contextmanager
    def _workbench(self, variant: Variant) -> Iterator[Workbench]:
        deadline, values = time.monotonic() + self._seconds_left, self.model.values
        try:
            yield Workbench(
                self.builder, variant.settings, values, self._width, deadline, self.execute
            )
        finally:
            self._seconds_left = deadline - time.monotonic()
            self.builder.end_processes()

    def _built(
        self, typed: ir.Model, variant: Variant, verification: Verification | None
    ) -> CompiledEngine:
        """Build the variant, and check it unless its graph has a `verification` already."""
        graph, rewritten, variant = _edited(typed, variant)
        wanted = self.exact_profiles if variant.exact else []
        plan, added, notes = build_within_budget(
            self.builder,
            graph,
            variant.settings,
            self.model.reference.profiles,
            wanted,
            self.model.values,
            self.spec.exact_budget,
        )
        title = self.builder.toolchain.title
        notes += tuple(in_words(workaround, title) for workaround in variant.workarounds)
        notes += tuple(
            f"The rewrite {rule} was dropped, as it causes a miss. {miss}"
            for rule, miss in variant.dropped.items()
            if rule not in rewritten
        )
        verification = verification or self._check(graph, plan)
        return CompiledEngine(graph, verification, typed, plan, variant, rewritten, added, notes)

    def _check(self, graph: ir.Model, plan: Plan) -> Verification:
        reference, tolerance = self.model.reference, self.spec.allowed_error
        if not self.executes:
            return check_graph(self.model, graph, tolerance).verification
        log.info("Running the engine")
        if self.execute:
            self._width = room_for(plan.size)
            with self.execute(graph, plan) as runner:
                return reference.check(runner, tolerance)
        several = self.builder.toolchain.compiles_at_run_time
        with EnginePool(plan.path, self.spec.plugins, largest_call, several=several) as pool:
            self._width = pool.room
            return reference.check(pool, tolerance)


def _edited(typed: ir.Model, variant: Variant) -> tuple[ir.Model, dict[str, list[str]], Variant]:
    """Return TensorRT's graph, what the rewrites replaced, and the variant as it was applied."""
    graph, rewritten = rewrites.apply_rewrites(typed, variant.rewrites)
    graph, applied = apply_workarounds(graph, variant.workarounds)
    return graph, rewritten, replace(variant, workarounds=applied)


def _without_culprits(
    variant: Variant,
    applied: Collection[str],
    verification: Verification,
    passing: Callable[[Sequence[Variant]], list[bool]],
) -> Variant | None:
    """Drop the one rewrite that causes a miss, or else all if they do so together."""
    if not applied:
        return None
    log.info("Checking whether a rewrite causes the miss")

    def without(rules: Collection[str]) -> Variant:
        dropped = {**variant.dropped, **dict.fromkeys(rules, verification.first_miss())}
        kept = tuple(rule for rule in variant.rewrites if rule not in rules)
        return replace(variant, rewrites=kept, dropped=dropped)

    if not passing([without(applied)])[0]:
        return None
    fewer = [without([rule]) for rule in applied] if len(applied) > 1 else []
    return next(itertools.compress(fewer, passing(fewer)), without(applied))
