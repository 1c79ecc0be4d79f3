"""Drops the one rewrite that causes a miss, or else all if they do so together."""

import itertools
import logging
from collections.abc import Iterator, Sequence

from trtsmith.formats.recipe import Recipe
from trtsmith.optimize.compiler import Compiler
from trtsmith.optimize.driver import Proposer
from trtsmith.optimize.outcome import Outcome
from trtsmith.optimize.proposers.missed_call import MissedCall

log = logging.getLogger(__name__)


class FewerRewrites(Proposer):
    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._dropped: dict[str, dict[str, str]] = {}  # By the types, each rewrite and its miss.

    def propose(self, last: Outcome) -> Recipe | None:
        if not ((miss := last.miss) and (applied := list(last.recipe.rewrites))):
            return None
        model = self._compiler.model
        call = MissedCall(model.reference, last, miss)
        if model.runnable and not (call.emulated(last.typed).passed or call.beyond_rounding):
            return None
        log.info("Checking whether a rewrite causes the miss")
        if self._compiler.executes and not self._curing(last, call, [applied]):
            return None
        singly = [[name] for name in applied] if len(applied) > 1 else []
        culprits = next(iter(self._curing(last, call, singly)), applied)
        dropped = self._dropped.setdefault(last.recipe.types.key, {})
        dropped |= dict.fromkeys(culprits, miss.first_miss())
        return last.recipe.without(culprits)

    def _curing(
        self, last: Outcome, call: MissedCall, choices: Sequence[list[str]]
    ) -> list[list[str]]:
        """Return those choices of rewrites without which the call is right."""
        graphs = (last.graphs.final(last.recipe.without(each))[0] for each in choices)
        if not self._compiler.executes:
            return list(itertools.compress(choices, (call.emulated(g).passed for g in graphs)))
        with self._compiler.workbench(last.recipe) as bench:
            cured = bench.each(lambda graph: bench.attempt(call.on(graph), call.passes), graphs)
        return list(itertools.compress(choices, cured))

    def notes(self, final: Recipe) -> Iterator[str]:
        for name, miss in self._dropped.get(final.types.key, {}).items():
            if name not in final.rewrites:
                yield f"The rewrite {name} was dropped, as it causes a miss. {miss}"
