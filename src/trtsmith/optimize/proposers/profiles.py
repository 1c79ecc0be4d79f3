"""Leaves out exact profiles with which an engine fails to run."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from trtsmith.errors import ExecutionError
from trtsmith.formats.recipe import Recipe
from trtsmith.optimize.driver import Proposer
from trtsmith.optimize.outcome import Outcome

log = logging.getLogger(__name__)


class FewerProfiles(Proposer):
    def __init__(self) -> None:
        self._failures: dict[str, str] = {}  # By the types.

    def propose(self, last: Outcome) -> Recipe | None:
        ran_badly = isinstance(last.failure, ExecutionError) and last.built is not None
        if not (ran_badly and last.recipe.exact_profiles):
            return None
        log.info("The engine failed to run, so it is built without exact profiles")
        self._failures[last.recipe.types.key] = str(last.failure)
        return replace(last.recipe, exact_profiles=())

    def notes(self, final: Recipe) -> Iterator[str]:
        if failure := self._failures.get(final.types.key):
            yield f"The engine has no exact profiles, as it failed with them. {failure}"
