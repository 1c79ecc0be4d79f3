"""Calls a model on each batch of the data, and keeps track of whose samples are in each call."""

import collections
import contextlib
import logging
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.core.progress import advance
from trtsmith.core.shapes import batched_inputs, choose_profile
from trtsmith.errors import ExecutionError, InputError
from trtsmith.formats.options.commands import StreamSpec
from trtsmith.formats.options.groups import FOR_IMAGES
from trtsmith.runtime.batching import Joiner, Piece
from trtsmith.runtime.runner import Runner
from trtsmith.tasks.data.dataset import Dataset
from trtsmith.tasks.data.files import Batch
from trtsmith.tasks.results.non_finite import first_fault

log = logging.getLogger(__name__)


class FinishedCall(NamedTuple):
    """One piece of one batch, with its outputs."""

    number: int  # The batch's.
    batch: Batch
    rows: slice  # The batch's samples that are in this piece.
    piece: Piece
    outputs: Arrays

    @property
    def origins(self) -> Sequence[str]:
        """The file of all of the piece's samples, or of each."""
        origins = self.batch.origins or [str(self.number)]
        return origins[self.rows] if len(origins) > 1 else origins

    def first(self, count: int) -> "FinishedCall":
        """Return the call as if only so many samples were the caller's, and the batch's last."""
        rows = slice(self.rows.start, self.rows.start + count)
        return self._replace(rows=rows, piece=self.piece._replace(rows=count, last=True))

    def sample_in_words(self, row: int, earlier: int) -> str:
        """Name a sample of the piece. So many `earlier` ones have run."""
        batch, index = self.batch, self.rows.start + row
        if not batch.origins:
            return f"sample {earlier + row}"
        details = batch.details[index] if batch.details else {"sample": index}
        which = (
            f"{key} {details[key]} of " for key in ("line", "frame", "sample") if key in details
        )
        return f"{next(which, '')}'{batch.origins[index if len(batch.origins) > 1 else 0]}'"


def open_run_data(runner: Runner, data: Any, spec: StreamSpec) -> Dataset:
    """Open the data, to be prepared as the model's manifest or metadata records."""
    steps = runner._steps
    for name, value in spec.given().items():
        recorded = getattr(steps.preprocessing, name, None) if steps and steps.frames else value
        if name in FOR_IMAGES and value != recorded:
            raise InputError(
                f"This model takes frames and prepares them itself, so --{name.replace('_', '-')} "
                "cannot change. Leave it out, or build the model again."
            )
    given = spec.without_images() if steps and steps.frames else spec
    data = Dataset(
        data,
        given,
        runner._manifest,
        read_once=True,
        skip_damaged=spec.skip_damaged,
        truncate=spec.truncate,
        processor=runner._processor,
    )
    return data.prepared_as(given.over(steps.for_files), steps) if steps else data


def finished_calls(
    runner: Runner, data: Dataset, spec: StreamSpec
) -> Generator[FinishedCall, None, None]:
    """Yield every call in order. Later ones are being read and computed meanwhile."""
    owners: collections.deque[tuple[int, Batch, slice]] = collections.deque()

    def pieces(batches: Iterator[Batch]) -> Iterator[Piece]:
        progress = _Progress(data)
        for number, batch in enumerate(batches):
            for each in runner.inputs:
                if batch[each.name].ndim == len(each.shape) - 1:  # One sample, with no batch axis.
                    batch[each.name] = np.asarray(batch[each.name])[None]
            leading = (batch[name] for name in [*batched_inputs(runner.profiles), *batch])
            total, done = next((len(array) for array in leading if array.ndim), 1), 0
            with _naming(batch):
                for piece in runner._split(batch, spec.independent):
                    # What cannot run is refused before it is read from its file.
                    choose_profile(runner.profiles, {n: a.shape for n, a in piece.inputs.items()})
                    rows = piece.rows or total
                    inputs = {name: np.asarray(array) for name, array in piece.inputs.items()}
                    owners.append((number, batch, slice(done, done := done + rows)))
                    progress.show(batch, done, total)
                    yield piece._replace(inputs=inputs, size=piece.size or total, rows=rows)

    with (
        contextlib.closing(data.batches(runner.inputs, runner.profiles)) as batches,
        contextlib.closing(runner._pipeline(pieces(batches))) as finished,
    ):
        seen, joiner = 0, Joiner(runner)
        for call in _owned(finished, owners):
            if not spec.allow_nan and (
                fault := first_fault(runner, joiner, call.piece, call.outputs)
            ):
                if fault.row:
                    yield call.first(fault.row)
                raise fault.error(call.sample_in_words(fault.row, seen), runner.precision)
            seen += call.piece.rows
            yield call


def _owned(
    finished: Iterator[tuple[Piece, Arrays]], owners: collections.deque[tuple[int, Batch, slice]]
) -> Iterator[FinishedCall]:
    try:
        for piece, outputs in finished:
            yield FinishedCall(*owners.popleft(), piece, outputs)
    except (InputError, ExecutionError):
        if not owners:
            raise
        with _naming(owners[0][1]):
            raise


class _Progress:
    """Counts files, or the frames of videos."""

    def __init__(self, data: Dataset) -> None:
        self._expected, self._seen = max(data.expected_items(), 1), 0

    def show(self, batch: Batch, done: int, total: int) -> None:
        """Report that so many of a batch's samples have started."""
        items = len(batch.origins) * len(getattr(batch.grid, "files", [0]))
        if items == total:
            now, whole = self._seen + done, self._expected
        else:  # A file holds many samples. Take the others to be as long.
            now, whole = self._seen * total + max(items, 1) * done, self._expected * total
        advance(log, now, max(now, whole))
        if done == total:
            self._seen += items


@contextlib.contextmanager
def _naming(batch: Batch) -> Iterator[None]:
    try:
        yield
    except (InputError, ExecutionError) as error:
        if not batch.origins:
            raise
        raise type(error)(f"'{batch.origins[0]}': {error}") from error
