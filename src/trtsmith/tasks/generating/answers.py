"""Runs the items' jobs in full batches, and gives their answers in order."""

import collections
import logging
import time
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from trtsmith.errors import InputError
from trtsmith.formats.options.commands import PredictSpec
from trtsmith.runtime.token_loop import Request, TokenLoop, Written
from trtsmith.tasks.contract import Answer
from trtsmith.tasks.generating.items import Item, items_in
from trtsmith.tasks.generating.jobs import LIMIT, Job, Jobs
from trtsmith.tasks.results.answers import renamed

log = logging.getLogger(__name__)

_MOST_WAITING = 1024  # Answers that wait for an earlier, longer recording.


@dataclass
class _Running:
    item: Item
    job: Job
    state: Sequence[Request] | Answer | InputError | None = None

    def resume(self, written: Sequence[Written] | None) -> None:
        try:
            if isinstance(self.item.content, InputError):
                raise self.item.content
            self.state = next(self.job) if written is None else self.job.send(written)
        except StopIteration as finished:
            self.state = renamed(self.item.which, self.item.columns, finished.value)
        except InputError as error:
            self.state = error

    @property
    def requests(self) -> Sequence[Request]:
        return self.state if isinstance(self.state, Sequence) else ()


class Answers:
    """A row of the batch goes to the next item as soon as its own has ended."""

    def __init__(self, loop: TokenLoop, spec: PredictSpec) -> None:
        self._loop, self._spec = loop, spec
        self._jobs = Jobs(loop.generation, spec, loop.card)
        self.files: dict[Any, None] = {}  # All that were read, in order.
        self.skipped: dict[str, None] = {}
        self.count = self.cut_short = 0  # The answers, and those that reached the limit.
        self.model_seconds = 0.0

    def of(self, given: Iterable[Any]) -> Generator[Answer, None, None]:
        own, waiting = self._loop.generation, collections.deque[_Running]()
        items, rows = enumerate(items_in(given, own.reads, self._spec.columns)), list[_Running]()
        try:
            while True:
                while sum(len(each.requests) for each in rows) < own.batch:
                    if len(waiting) >= _MOST_WAITING + own.batch or not (
                        found := next(items, None)
                    ):
                        break
                    waiting.append(running := self._started(*found))
                    rows += [running] if running.requests else []
                if not waiting:
                    return
                self._advance(rows)
                rows = [each for each in rows if each.requests]
                while waiting and not waiting[0].requests:
                    yield from self._finished(waiting.popleft())
        finally:
            for each in waiting:
                each.job.close()

    def _advance(self, rows: Sequence[_Running]) -> None:
        requests, batch = [r for row in rows for r in row.requests], self._loop.generation.batch
        start, found = time.perf_counter(), list[Written]()
        for at in range(0, len(requests), batch):
            found += self._loop.write(requests[at : at + batch])
        self.model_seconds += time.perf_counter() - start
        for row in rows:
            own, found = found[: len(row.requests)], found[len(row.requests) :]
            row.resume(own)

    def _started(self, number: int, item: Item) -> _Running:
        if "file" in item.which:
            self.files[item.file] = None
        running = _Running(item, self._jobs.of(item.content, number, item.where))
        running.resume(None)
        return running

    def _finished(self, running: _Running) -> list[Answer]:
        if isinstance(running.state, dict):
            self.count += 1
            self.cut_short += LIMIT in running.state
            return [running.state]
        assert isinstance(running.state, InputError)
        if not self._spec.skip_damaged:
            raise running.state
        log.warning("Skipped: %s", running.state)
        self.skipped[str(running.item.file)] = None
        return []
