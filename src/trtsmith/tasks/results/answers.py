"""Turns a call's outputs into one answer for each of its samples."""

import contextlib
import itertools
import logging
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trtsmith.core.files import InMemory
from trtsmith.errors import InputError
from trtsmith.formats.options.commands import PredictSpec
from trtsmith.formats.processor import Processor
from trtsmith.runtime.batching import SQUEEZED, Joiner, no_batch_axis
from trtsmith.runtime.runner import Runner
from trtsmith.tasks.contract import Answer, Sample, decoded_samples, decoded_task, stated_task
from trtsmith.tasks.data.contents import Item
from trtsmith.tasks.data.files import Batch
from trtsmith.tasks.results.calls import finished_calls, open_run_data
from trtsmith.tasks.results.finished import FinishedCall

log = logging.getLogger(__name__)


class Answerer:
    """Gives each sample a dict: which sample it is, and then what the model says of it."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self.joiner, self._seen = runner, Joiner(runner), 0
        self._steps, self._processor, self.notes = runner._steps, runner._processor, list[str]()
        self._windows: list[Answer] = []  # Of a text whose last one is still to come.
        decode = self._steps and self._steps.decode
        self.decoded = decoded_task(decode) if decode else None
        if self._processor and self._steps and self._steps.labels:
            self._processor = replace(self._processor, labels=self._steps.labels)
        task = stated_task(self._processor)
        self.is_brief = bool(self.decoded) or (bool(task) and not getattr(task, "in_pixels", False))

    def __call__(self, call: FinishedCall) -> list[Answer]:
        """Answer the samples that end in this call."""
        contents, answers = list(self._decoded(call)) if self.decoded else self._plain(call), []
        rows = range(call.rows.start, call.rows.start + len(contents))
        beside = call.batch.contents.columns[call.rows] or [{}] * len(rows)
        for (origin, details), columns, content in zip(
            self._which(call.batch, rows), beside, contents, strict=False
        ):
            if "windows" in details:
                self._windows.append(content)
                if len(self._windows) < details["windows"]:
                    continue
                content, self._windows = self._joined(self._windows), []
            answer = {**origin, **details, **columns, **content}
            if len(answer) < 1 + len(details) + len(columns) + len(content):
                answer = renamed({**origin, **details}, columns, content)
            answers.append(answer)
        self._seen += len(answers)
        return answers

    def _joined(self, windows: Sequence[Answer]) -> Answer:
        task = stated_task(self._processor)
        assert task is not None
        if any(isinstance(value, np.ndarray | np.generic) for value in windows[0].values()):
            raise InputError(
                "A text needs several windows, and this model's outputs are not those of its "
                "task, so they cannot be joined. Split the text, or add --truncate."
            )
        return task.joined(windows)

    def _which(self, batch: Batch, rows: range) -> Iterator[tuple[Answer, Mapping[str, Any]]]:
        """Yield for each row the one key that says where it is from, and its details."""
        if not batch.origins:
            return (({"sample": self._seen + index}, {}) for index in range(len(rows)))
        own = slice(rows.start, rows.stop)
        named = own if len(batch.origins) > 1 else slice(1)
        origins: list[Answer] = [
            {"sample": file.number} if isinstance(file, InMemory) else {"file": name}
            for file, name in zip(batch.files[named], batch.origins[named], strict=False)
        ]
        details = batch.details[own] if batch.details else [{"sample": row} for row in rows]
        return zip(itertools.cycle(origins), details)

    def _samples(self, call: FinishedCall) -> Iterator[Sample]:
        assert self._steps is not None
        outputs = {name: array[: call.piece.rows] for name, array in call.outputs.items()}
        placements = call.batch.placements[call.rows]
        return decoded_samples(outputs, self._steps, placements, call.piece.inputs)

    def _decoded(self, call: FinishedCall) -> Iterator[Answer]:
        task = self.decoded
        assert task is not None
        for sample in self._samples(call):
            if (warning := task.warning(sample)) and warning not in self.notes:
                self.notes.append(warning)
                log.warning("%s", warning)
            yield {
                key: value.tolist()
                if hasattr(value, "tolist") and key not in task.arrays
                else value
                for key, value in (task.answer(sample) or {}).items()
            }

    def _plain(self, call: FinishedCall) -> list[Answer]:
        count, processor = call.piece.rows, self._processor
        rows = {name: self._by_sample(name, call)[:count] for name in call.outputs}
        task = stated_task(processor)
        if processor and task and all(array.ndim <= 2 for array in rows.values()):  # No tokens.
            answers = task.answers(Sample(rows, processor.labels, processor))
            if answers is not None:
                return answers
        return [
            self._read(
                {name: array[row] for name, array in rows.items()}, call, call.rows.start + row
            )
            for row in range(count)
        ]

    def _read(self, outputs: Answer, call: FinishedCall, row: int) -> Answer:
        if self._processor is None:
            return outputs
        if not call.batch.contents:
            return read_as(self._processor, outputs)
        padded = next(iter(call.batch.values())).shape[1]
        return read_as(self._processor, outputs, call.batch.contents[row], padded)

    def _by_sample(self, name: str, call: FinishedCall) -> np.ndarray:
        """Return an output with its samples along axis 0."""
        array, size = call.outputs[name], call.piece.size or 0
        if call.batch.tiles or (self._steps and self._steps.labelling):
            return array
        axis = self.joiner.axis(name, [(size, array.shape)], call.piece)
        if size > 1 and axis is None:
            raise no_batch_axis(name)
        if axis is None or axis == SQUEEZED or (size == 1 and self._may_vary(name, axis)):
            return array[None]
        return np.moveaxis(array, axis, 0)

    def _may_vary(self, name: str, axis: int) -> bool:
        """Tell whether an axis is 1 only by chance: it is dynamic, and the batch is not."""
        stated = next(spec.shape for spec in self._runner.outputs if spec.name == name)
        leads = (spec.shape[0] for spec in self._runner.inputs if spec.shape)
        return all(isinstance(lead, int) for lead in leads) and stated[axis:][:1] != (1,)

    def in_own_pixels(self, call: FinishedCall) -> Iterator[FinishedCall]:
        """Yield the call in parts whose boxes or masks are in each picture's own pixels."""
        if not ((task := self.decoded) and task.in_pixels and any(call.batch.placements)):
            yield call
            return
        for row, sample in enumerate(self._samples(call)):
            outputs = {name: array[None] for name, array in task.in_picture(sample).items()}
            rows, piece = call.rows.start + row, call.piece._replace(size=1, rows=1)
            yield call._replace(rows=slice(rows, rows + 1), piece=piece, outputs=outputs)


def answers_of(runner: Runner, data: Any, spec: PredictSpec) -> Generator[Answer, None, None]:
    calls, answerer = (
        finished_calls(runner, open_run_data(runner, data, spec), spec),
        Answerer(runner),
    )
    with contextlib.closing(calls):
        for call in calls:
            yield from answerer(call)


def renamed(which: Answer, columns: Mapping[str, Any], content: Answer) -> Answer:
    """Join keys that clash: an output becomes `output_NAME`, and a user's column `input_NAME`."""
    named = {f"output_{key}" if key in which else key: value for key, value in content.items()}
    copied, taken = Answer(), {*which, *named}
    for name, value in columns.items():
        key = name
        while key in taken or key in copied or (key != name and key in columns):
            key = f"input_{key}"
        copied[key] = value
    return which | copied | named


def read_as(
    processor: Processor, outputs: Answer, item: Item | None = None, padded: int = 0
) -> Answer:
    """Read a sample's outputs by the processor's task. Its `item` was `padded` to this length."""
    if item and item.tokens:  # Only an output with an axis of tokens has the padded length there.
        outputs = {
            name: array[: item.length] if array.ndim > 1 and len(array) == padded else array
            for name, array in outputs.items()
        }
    task, sample = stated_task(processor), Sample(outputs, processor.labels, processor, item=item)
    return (task.answer(sample) if task else None) or outputs
