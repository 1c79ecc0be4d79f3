"""What became of a recipe, and what a search ends with."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from trtsmith.compile.plan import Plan
from trtsmith.errors import ToleranceError, TrtsmithError
from trtsmith.formats.recipe import Recipe
from trtsmith.formats.records import Trial
from trtsmith.passes.graphs import Graphs
from trtsmith.passes.precision.arithmetic import Mix
from trtsmith.runtime.loaded_plan import Kernels
from trtsmith.verification.results import Verification

_LEAST_GAIN = 0.01


class Built(NamedTuple):
    plan: Plan
    exact_bytes: int  # What the exact profiles add.
    notes: tuple[str, ...]
    seconds: float  # What the builder took.
    kernels: Kernels  # Those that were compiled meanwhile.


class Timing(NamedTuple):
    ms: float  # The geometric mean over the shapes.
    noise: float  # The spread between rounds, as a share of `ms`.
    by_case: Sequence[float] = ()  # The seconds of each shape.

    def beats(self, other: "Timing") -> tuple[bool, str]:
        gain, noise = 1 - self.ms / other.ms, max(self.noise, other.noise, _LEAST_GAIN)
        verdict = f"{abs(gain):.1%} {'faster' if gain > 0 else 'slower'}"
        if abs(gain) <= noise:
            verdict += f", within the noise of {noise:.1%}"
        return gain > noise, verdict


@dataclass
class Outcome:
    """The driver fills in each result when it is first needed."""

    graphs: Graphs
    recipe: Recipe  # As it was applied: with the nodes that changed, and the profiles that fit.
    built: Built | None = None
    verification: Verification | None = None
    timing: Timing | None = None
    failure: TrtsmithError | None = None  # Why it could not be built or run.

    @property
    def graph(self) -> ir.Model:
        return self.graphs.final(self.recipe)[0]

    @property
    def typed(self) -> ir.Model:
        """The graph before its rewrites."""
        return self.graphs.typed(self.recipe.types)

    @property
    def plan(self) -> Plan:
        assert self.built is not None
        return self.built.plan

    @property
    def passed(self) -> bool:
        return bool(self.verification and self.verification.passed and not self.failure)

    @property
    def miss(self) -> Verification | None:
        """The verification, if there is one that did not pass."""
        return self.verification if self.verification and not self.verification.passed else None


@dataclass(frozen=True)
class Fitted:
    """A result that has passed."""

    outcome: Outcome
    mix: Mix
    notes: tuple[str, ...] = ()
    trials: tuple[Trial, ...] = ()  # What else was weighed.

    def __post_init__(self) -> None:
        if miss := self.outcome.miss:
            raise ToleranceError(miss.first_miss(), miss)

    @property
    def verification(self) -> Verification:
        assert self.outcome.verification is not None
        return self.outcome.verification
