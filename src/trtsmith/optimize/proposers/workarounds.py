"""Works around what TensorRT computes wrongly, and refuses an engine where that fails."""

import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec

from trtsmith.core.cache import CacheEntry
from trtsmith.errors import ToleranceError
from trtsmith.formats.recipe import Recipe
from trtsmith.formats.records import Workaround
from trtsmith.graph.describe import precision_of
from trtsmith.optimize.driver import Driver, Proposer
from trtsmith.optimize.miscompiles.evidence import explain
from trtsmith.optimize.miscompiles.search import WorkaroundSearch
from trtsmith.optimize.miscompiles.workbench import SECONDS
from trtsmith.optimize.outcome import Outcome
from trtsmith.optimize.proposers.missed_call import MissedCall
from trtsmith.prepare.cache import stage_entry
from trtsmith.prepare.cache_keys import behaviour_of

log = logging.getLogger(__name__)

Edits = tuple[Workaround, ...]


class Workarounds(Proposer):
    """What it finds for one graph serves the next of that precision, and later builds."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._compiler, self._model = driver, driver.compiler, driver.model
        self._learnt: dict[str, Edits] = {}  # By precision.
        self._searched: set[str] = set()  # The precisions.
        self._seconds_left: float = SECONDS
        self._entries: dict[str, CacheEntry] = {}  # By the types.
        self.fruitless: WorkaroundSearch | None = None  # The search for the last outcome, if any.

    def with_known(self, recipe: Recipe) -> Recipe:
        """Start from those of an earlier graph or build. They are verified again."""
        typed = self._driver.graphs.typed(recipe.types)
        recipe = replace(recipe, workarounds=self._learnt.get(precision := precision_of(typed), ()))
        compiler, model, gpu = self._compiler, self._model, self._compiler.builder.gpu
        if not (compiler.spec.cache and compiler.executes):
            return recipe
        graph = behaviour_of(typed, model.reference, model.export.source.identity)
        machine = compiler.builder.toolchain.title, gpu and gpu.name
        if entry := stage_entry(
            ("workarounds", graph, machine, recipe.key, compiler.spec.tolerance)
        ):
            self._entries[recipe.types.key] = entry
            if blob := entry.read():
                self._learnt[precision] = msgspec.json.decode(blob, type=Edits)
        return replace(recipe, workarounds=self._learnt.get(precision, ()))

    def propose(self, last: Outcome) -> Recipe | None:
        self.fruitless = None
        if not ((miss := last.miss) and self._compiler.executes and self._model.runnable):
            return None
        call, precision = MissedCall(self._model.reference, last, miss), precision_of(last.typed)
        wrong, odd = call.beyond_rounding, call.suspicious
        if not (wrong or (odd and precision not in self._searched)):
            return None
        log.info("The engine differs from its graph, so TensorRT is in doubt")
        with self._compiler.workbench(last.recipe, self._seconds_left) as bench:
            whole, first = call.on(last.graph), (wrong or odd)[0]
            search = WorkaroundSearch(bench, whole, first, call.tolerance, call.passes, bool(wrong))
            found = search.find()
            self._seconds_left = bench.deadline - time.monotonic()
        self._searched.add(precision)
        self.fruitless = None if found else search
        return self.keeping(last, (*last.recipe.workarounds, *found)) if found else None

    def keeping(self, last: Outcome, edits: Edits) -> Recipe:
        """Return the recipe with these workarounds, and remember them."""
        self._learnt[precision_of(last.typed)] = edits
        if self._seconds_left > 0 and (entry := self._entries.get(last.recipe.types.key)):
            entry.write(msgspec.json.encode(edits))
        return replace(last.recipe, workarounds=edits)

    def notes(self, final: Recipe) -> Iterator[str]:
        if self._seconds_left <= 0:
            yield (
                f"The search for a workaround was cut short by its deadline of {SECONDS} s. With "
                "more cores, another build may find one, and keep less in FP32."
            )


class Refusal(Proposer):
    """Ends the build at a miscompilation that was not avoided, since wider types cannot help."""

    def __init__(self, workarounds: Workarounds, tensorrt: str, output: Path | None) -> None:
        """A graph that shows the fault is saved beside `output`."""
        self._workarounds, self._tensorrt, self._output = workarounds, tensorrt, output

    def propose(self, last: Outcome) -> None:
        search = self._workarounds.fruitless
        if last.miss and search and not search.may_be_rounding:
            blame = explain(search, self._tensorrt, self._output)
            raise ToleranceError(f"{last.miss.first_miss()} {blame}", last.miss, final=True)
