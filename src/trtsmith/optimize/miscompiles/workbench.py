"""Builds and runs graphs side by side, each with the settings of the engine that is in doubt."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import onnx_ir as ir

from trtsmith.compile.builder import Builder
from trtsmith.compile.plan import Plan
from trtsmith.core.arrays import Arrays
from trtsmith.core.side_by_side import side_by_side
from trtsmith.core.values import ValueRanges
from trtsmith.errors import TrtsmithError
from trtsmith.formats.options.groups import BuilderSettings
from trtsmith.optimize.miscompiles.parts import Part
from trtsmith.runtime.runner import Runner

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")
Execute = Callable[[ir.Model, Plan], Runner]  # Opens the plan that was built from the graph.

SECONDS = 600  # For all that one job spends on faults of TensorRT.


@dataclass(frozen=True)
class Workbench:
    builder: Builder
    settings: BuilderSettings
    values: ValueRanges
    width: int
    deadline: float
    execute: Execute | None = None  # By default, the plan runs on the GPU.

    def each(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Work on the items side by side. Past the deadline, raise `TimeoutError`."""
        return side_by_side(work, items, self.width, self.deadline)

    def attempt(self, part: Part, use: Callable[[Runner], Result]) -> Result | None:
        """Use the part's engine. Return None if it cannot be built or run, which proves nothing."""
        try:
            with self._engine(part) as engine:
                return use(engine)
        except TrtsmithError as error:
            log.debug("A trial was passed over: %s", error)
            return None

    def outputs(self, part: Part) -> Arrays | None:
        return self.attempt(part, lambda engine: engine(part.inputs))

    @contextlib.contextmanager
    def _engine(self, part: Part) -> Iterator[Runner]:
        plan = self.builder.build(part.graph, [part.profile], self.values, **vars(self.settings))
        with contextlib.ExitStack() as stack:
            stack.callback(plan.delete)
            yield stack.enter_context(
                self.execute(part.graph, plan) if self.execute else self.builder.load(plan)
            )
