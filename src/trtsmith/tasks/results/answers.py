"""Turns a call's outputs into one answer for each of its samples."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trtsmith.runtime.batching import SQUEEZED, Joiner, no_batch_axis
from trtsmith.runtime.runner import Runner
from trtsmith.tasks.results.calls import FinishedCall
from trtsmith.tasks.results.tasks import Task
from trtsmith.tasks.steps.answers import answers as decoded_answers

log = logging.getLogger(__name__)

Answer = dict[str, Any]


class Answerer:
    """Gives each sample a dict: which sample it is, and then what the model says of it."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._joiner, self._seen = runner, Joiner(runner), 0
        self._steps = runner._steps if runner._steps and runner._steps.decode else None
        self.decodes, self.notes = self._steps is not None, list[str]()
        if (processor := runner._processor) and runner._steps and runner._steps.labels:
            processor = replace(processor, labels=runner._steps.labels)
        self._task = Task(processor) if processor else None
        self.is_brief = self.decodes or bool(processor and processor.task)

    def __call__(self, call: FinishedCall) -> list[Answer]:
        contents = self._decoded(call) if self.decodes else self._plain(call)
        answers = []
        for row, content in enumerate(contents, call.rows.start):
            which = self._which(call, row)
            named = {f"output_{k}" if k in which else k: value for k, value in content.items()}
            answers.append(which | named)
            self._seen += 1
        return answers

    def _which(self, call: FinishedCall, row: int) -> Answer:
        batch = call.batch
        if not batch.origins:
            return {"sample": self._seen}
        file = batch.origins[row if len(batch.origins) > 1 else 0]
        return {"file": file, **(batch.details[row] if batch.details else {"sample": row})}

    def _decoded(self, call: FinishedCall) -> Iterator[Answer]:
        assert self._steps is not None
        outputs = {name: array[: call.piece.rows] for name, array in call.outputs.items()}
        for answer in decoded_answers(outputs, self._steps, call.batch.placements[call.rows]):
            if self._steps.decode == "boxes" and answer["count"] == outputs["boxes"].shape[1]:
                self._note_limit(outputs["boxes"].shape[1])
            yield {
                key: value.tolist() if hasattr(value, "tolist") and key != "mask" else value
                for key, value in answer.items()
            }

    def _note_limit(self, most: int) -> None:
        if not self.notes:
            self.notes.append(
                f"Some pictures reach the limit of {most} boxes, and may hold more. "
                "Build with a larger --max-boxes or --min-score."
            )
            log.warning("%s", self.notes[0])

    def _plain(self, call: FinishedCall) -> Iterator[Answer]:
        rows = {name: self._by_sample(name, call) for name in call.outputs}
        for row in range(call.piece.rows):
            outputs = {name: array[row] for name, array in rows.items()}
            yield self._read(outputs, call, call.rows.start + row)

    def _read(self, outputs: Answer, call: FinishedCall, row: int) -> Answer:
        if self._task is None:
            return outputs
        if not call.batch.contents:
            return self._task(outputs, None, 0)
        padded = next(iter(call.batch.values())).shape[1]
        return self._task(outputs, call.batch.contents[row], padded)

    def _by_sample(self, name: str, call: FinishedCall) -> np.ndarray:
        """Return an output with its samples along axis 0."""
        array, size = call.outputs[name], call.piece.size or 0
        axis = self._joiner.axis(name, [(size, array.shape)], call.piece)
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


def in_own_pixels(call: FinishedCall, answers: Sequence[Answer]) -> Iterator[FinishedCall]:
    """Yield the call in parts whose boxes or masks are in each picture's own pixels."""
    if not (answers and any(call.batch.placements) and {"boxes", "mask"} & answers[0].keys()):
        yield call
        return
    for row, answer in enumerate(answers):
        outputs = {name: array[row : row + 1].copy() for name, array in call.outputs.items()}
        if "mask" in answer:
            outputs["mask"] = answer["mask"][None]
        elif answer["boxes"]:
            outputs["boxes"][0, : len(answer["boxes"])] = answer["boxes"]
        rows = slice(call.rows.start + row, call.rows.start + row + 1)
        yield call._replace(rows=rows, piece=call.piece._replace(size=1, rows=1), outputs=outputs)
