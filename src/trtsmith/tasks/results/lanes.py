"""Puts the results of videos that were read side by side back in the files' order."""

import contextlib
import gzip
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from trtsmith.core.files import writing
from trtsmith.runtime.runner import Runner
from trtsmith.tasks.data.files import Batch
from trtsmith.tasks.results.finished import FinishedCall
from trtsmith.tasks.results.ordering import may_sort

_MOST_BYTES = 64 << 10  # Of one frame's outputs.
_WHERE = "a temporary file (see TMPDIR)"


def may_wait(runner: Runner) -> bool:
    """Tell whether a frame's outputs are small enough to wait on disk."""
    sizes = (np.prod(each.shape[1:]) * np.dtype(each.dtype).itemsize for each in runner.outputs)  # type: ignore[arg-type]
    return may_sort(runner) and bool(sum(sizes) <= _MOST_BYTES)


class _Waiting(contextlib.ExitStack):
    """The calls of one video, in a private file."""

    def __init__(self) -> None:
        super().__init__()
        with writing(_WHERE):
            self._file = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._packed = self.enter_context(gzip.open(self._file, "wb", 1))  # noqa: SIM115
        self._count = 0

    def add(self, call: FinishedCall) -> None:
        shapes: Any = {n: SimpleNamespace(shape=a.shape) for n, a in call.piece.inputs.items()}
        vars(batch := Batch(shapes)).update(vars(call.batch))
        with writing(_WHERE):
            pickle.dump(
                call._replace(batch=batch, piece=call.piece._replace(inputs=shapes)), self._packed
            )
        self._count += 1

    def calls(self) -> Iterator[FinishedCall]:
        with writing(_WHERE):
            self._packed.close()
            self._file.seek(0)
        with self, gzip.open(self._file, "rb") as stored:
            yield from (pickle.load(stored) for _ in range(self._count))


def file_by_file(calls: Iterable[FinishedCall]) -> Iterator[FinishedCall]:
    """The oldest video's results pass at once. Those of the others wait for it to end."""
    waiting, current = dict[int, _Waiting](), None
    try:
        for call in calls:
            if not (place := call.batch.lane):
                yield call
            elif current in (None, place.lane):
                yield call
                current = _unless_ended(call)
                while current is None and waiting:
                    for late in waiting.pop(min(waiting)).calls():
                        yield late
                        current = _unless_ended(late)
            else:
                if place.lane not in waiting:
                    waiting[place.lane] = _Waiting()
                waiting[place.lane].add(call)
    finally:
        for each in waiting.values():
            each.close()


def _unless_ended(call: FinishedCall) -> int | None:
    assert call.batch.lane is not None
    return None if call.batch.lane.is_last and call.piece.last else call.batch.lane.lane
