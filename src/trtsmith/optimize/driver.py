"""Evaluates recipes, each once, and asks proposers for the next."""

import abc
import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from trtsmith.errors import BuildError, ExecutionError, UnavailableError
from trtsmith.formats.options.commands import ExportSpec
from trtsmith.formats.recipe import Recipe
from trtsmith.optimize.compiler import Compiler
from trtsmith.optimize.outcome import Outcome, Timing
from trtsmith.optimize.speed.clock import Clock, timing_of
from trtsmith.passes.graphs import Graphs
from trtsmith.prepare.repair import PreparedModel
from trtsmith.runtime.onnxruntime.runner import OnnxRunner
from trtsmith.verification.results import Verification

log = logging.getLogger(__name__)


class Proposer(abc.ABC):
    @abc.abstractmethod
    def propose(self, last: Outcome) -> Recipe | None:
        """Return the recipe to evaluate next, or None to leave it to others. It may refuse."""

    def notes(self, final: Recipe) -> Iterator[str]:
        """Yield what the user must know of its part in the result."""
        yield from ()


class Driver:
    """With no compiler, a result is its graph. One that cannot execute is judged by that too."""

    def __init__(
        self, model: PreparedModel, spec: ExportSpec, compiler: Compiler | None = None
    ) -> None:
        self.model, self.spec, self._compiler = model, spec, compiler
        self.graphs = Graphs(model.graph)
        self._outcomes: dict[str, Outcome] = {}
        self._notes: dict[str, tuple[str, ...]] = {}  # Why a recipe's heirs have fewer profiles.

    @property
    def compiler(self) -> Compiler:
        assert self._compiler is not None
        return self._compiler

    def search(self, start: Recipe, proposers: Sequence[Proposer]) -> Outcome:
        """Follow the first proposer with a proposal, until none has one. Return the last."""
        outcome = self.evaluate(start)
        while recipe := next(filter(None, (each.propose(outcome) for each in proposers)), None):
            outcome = self.evaluate(recipe)
        if outcome.failure:
            raise outcome.failure
        return outcome

    def evaluate(self, recipe: Recipe) -> Outcome:
        """Build and verify."""
        outcome, compiler = self._outcome_of(recipe), self._compiler
        if outcome.failure or outcome.verification:
            return outcome
        with _noting_failure(outcome):
            if compiler and compiler.executes:
                self._build(outcome, to_check=True)
                outcome.verification = compiler.check(outcome)
            else:
                model = self.model.in_precision(recipe.types.precision)
                outcome.verification = check_graph(model, outcome.graph, self.spec.allowed_error)
                if compiler and outcome.passed:
                    self._build(outcome, to_check=False)
        return outcome

    def time(self, recipe: Recipe, clock: Clock) -> Timing:
        """Only `evaluate` shows that the engine may be kept. On RTX, that may first build it."""
        outcome = self._outcome_of(recipe)
        if not (outcome.failure or outcome.timing):
            with _noting_failure(outcome):
                if not self.compiler.builder.toolchain.compiles_at_run_time:
                    self._build(outcome, to_check=False)
                outcome.timing = timing_of(self.compiler, outcome, clock)
        if outcome.failure:
            raise outcome.failure
        assert outcome.timing is not None
        return outcome.timing

    def _outcome_of(self, recipe: Recipe) -> Outcome:
        applied = self.graphs.final(recipe)[1]
        outcome = self._outcomes.setdefault(applied.key, Outcome(self.graphs, applied))
        outcome.recipe = replace(outcome.recipe, types=recipe.types)  # With the latest reasons.
        return outcome

    def _build(self, outcome: Outcome, to_check: bool) -> None:
        if outcome.built is None:
            built = self.compiler.build(outcome.graph, outcome.recipe, to_check)
            fitting = built.plan.profiles[len(outcome.recipe.profiles) :]
            notes = self._notes.setdefault(repr((outcome.recipe.types.key, fitting)), built.notes)
            outcome.built = built._replace(notes=built.notes or notes)
            outcome.recipe = replace(outcome.recipe, exact_profiles=tuple(fitting))
            self._outcomes[outcome.recipe.key] = outcome


@contextlib.contextmanager
def _noting_failure(outcome: Outcome) -> Iterator[None]:
    try:
        yield
    except (BuildError, ExecutionError) as error:
        outcome.failure = error


def check_graph(model: PreparedModel, graph: ir.Model, tolerance: float) -> Verification:
    if not model.runnable:
        raise UnavailableError(
            "Only an engine can run this graph, so nothing can be verified without one. "
            "Use `trtsmith build` on a machine with the target GPU."
        )
    log.info("Checking the graph on ONNX Runtime")
    return model.reference.for_the_cpu().check(OnnxRunner(graph, literal=True), tolerance)
