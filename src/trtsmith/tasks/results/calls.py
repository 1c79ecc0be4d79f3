"""Calls a model on each batch of the data, and keeps track of whose samples are in each call."""

import collections
import contextlib
import logging
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.core.progress import DETAIL, advance
from trtsmith.core.shapes import batched_inputs, choose_profile
from trtsmith.core.state import refuse_state
from trtsmith.errors import ExecutionError, InputError
from trtsmith.formats.options.commands import PredictSpec
from trtsmith.formats.options.groups import FOR_IMAGES, Generating, refuse_without_bundle
from trtsmith.runtime.batching import Joiner, Piece
from trtsmith.runtime.deferred import Deferred
from trtsmith.runtime.runner import Runner
from trtsmith.tasks.data.dataset import Dataset
from trtsmith.tasks.data.files import Batch
from trtsmith.tasks.data.reading import Reading
from trtsmith.tasks.results.blending import whole_volumes
from trtsmith.tasks.results.finished import FinishedCall
from trtsmith.tasks.results.lanes import file_by_file, may_wait
from trtsmith.tasks.results.non_finite import first_fault
from trtsmith.tasks.results.ordering import in_their_order, may_sort
from trtsmith.tasks.steps.delegating import refuse_image_options
from trtsmith.tasks.steps.metadata import implied_steps, without_colours

log = logging.getLogger(__name__)


def open_run_data(runner: Runner, data: Any, spec: PredictSpec) -> Dataset:
    """Open the data, to be prepared as the model's manifest or metadata records."""
    refuse_state(runner.inputs, "`run` and `stream`")
    refuse_without_bundle(spec, Generating)
    steps = runner._steps or implied_steps(runner._metadata, runner.inputs)
    for name, value in spec.given().items():
        recorded = getattr(steps.preprocessing, name, None) if steps and steps.frames else value
        if name in FOR_IMAGES and value != recorded:
            raise InputError(
                f"This model takes frames and prepares them itself, so --{name.replace('_', '-')} "
                "cannot change. Leave it out, or build the model again."
            )
    if runner._processor and runner._processor.image_processor:
        refuse_image_options(spec)
    given = spec.without_images() if steps and steps.frames else spec
    reading = Reading(
        runner._processor,
        spec.columns,
        spec.prompt,
        spec.skip_damaged,
        spec.truncate,
        may_sort(runner),
        may_pad=bool(runner._card and runner._verified and runner._verified.independent_samples),
        card=runner._card,
        side_by_side=may_wait(runner),
        drop_frames=getattr(spec, "drop_frames", False),
    )
    data = Dataset(data, given, runner._manifest, read_once=True, reading=reading)
    if not steps:
        return data
    known = steps.for_files if runner._steps else without_colours(steps.for_files, given)
    return data.prepared_as(given.over(known), steps)


def finished_calls(
    runner: Runner, data: Dataset, spec: PredictSpec
) -> Generator[FinishedCall, None, None]:
    """Yield every call in order. Later ones are being read and computed meanwhile."""
    with contextlib.closing(_calls(runner, data, spec)) as calls:
        yield from whole_volumes(calls, runner._steps.labelling if runner._steps else None)


def _calls(runner: Runner, data: Dataset, spec: PredictSpec) -> Generator[FinishedCall, None, None]:
    owners: collections.deque[tuple[int, Batch, slice]] = collections.deque()

    def pieces(batches: Iterator[Batch]) -> Iterator[Piece]:
        progress = _Progress(data)
        for number, batch in enumerate(data.reading_time.of(batches)):
            for each in runner.inputs:
                if batch[each.name].ndim == len(each.shape) - 1:  # One sample, with no batch axis.
                    batch[each.name] = np.asarray(batch[each.name])[None]
            leading = (batch[name] for name in [*batched_inputs(runner.profiles), *batch])
            total, done = next((len(array) for array in leading if array.ndim), 1) - batch.copies, 0
            with _naming(batch):
                for piece in runner._split(batch, spec.independent):
                    # What cannot run is refused before it is read from its file.
                    choose_profile(runner.profiles, {n: a.shape for n, a in piece.inputs.items()})
                    rows = piece.rows or total
                    inputs = {
                        name: array if isinstance(array, Deferred) else np.asarray(array)
                        for name, array in piece.inputs.items()
                    }
                    owners.append((number, batch, slice(done, done := done + rows)))
                    progress.show(batch, done, total)
                    yield piece._replace(
                        inputs=inputs, size=piece.size or total + batch.copies, rows=rows
                    )

    def one_by_one(given: Iterator[Piece]) -> Generator[tuple[Piece, Arrays], None, None]:
        """Plain calls share batches with those of other threads, and wait for no later input."""
        return ((piece, runner(piece.inputs)) for piece in given)

    run = one_by_one if data.is_one_item or data.is_live else runner._pipeline
    with (
        contextlib.closing(data.batches(runner.inputs, runner.profiles)) as batches,
        contextlib.closing(run(pieces(batches))) as finished,
    ):
        seen, joiner = 0, Joiner(runner)
        for call in file_by_file(in_their_order(_owned(finished, owners))):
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
        is_shown = log.isEnabledFor(DETAIL)  # Counting texts reads their files once more.
        self._expected, self._seen = max(data.expected_items() if is_shown else 0, 1), 0

    def show(self, batch: Batch, done: int, total: int) -> None:
        """Report that so many of a batch's samples have started."""
        items = len(batch.origins) * len(getattr(batch.grid, "files", [0]))
        if batch.order:
            items = len(batch.order.places)
        if batch.tiles:
            done, total = batch.tiles.start + done, len(batch.tiles.tiling.corners)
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
