"""Holds our way from a pretrained model's files to its answers to that of its own library.

The source itself computes here, so that only the preparing and the decoding can differ.
"""

import contextlib
import logging
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.core.progress import logging_at
from trtsmith.core.shapes import Profile
from trtsmith.core.tensors import TensorSpec, by_name
from trtsmith.errors import InputError, ToleranceError
from trtsmith.formats.options.commands import ExportSpec, PredictSpec
from trtsmith.formats.processor import TOKEN_INPUTS, Processor
from trtsmith.formats.records import Decoding, Steps, Verified
from trtsmith.frontends.frameworks.libraries.pretrained import Consulted
from trtsmith.frontends.sources.source import Source
from trtsmith.prepare.decoded_reference import decoded_outputs
from trtsmith.runtime.runner import Runner
from trtsmith.tasks.contract import Answer, stated_task
from trtsmith.tasks.data.items import parts_of
from trtsmith.tasks.results.answers import answers_of
from trtsmith.tasks.results.calls import open_run_data
from trtsmith.tasks.scores import EVIDENCE

log = logging.getLogger(__name__)

_SLACK, _SLACK_OF_PICTURES = 2e-3, 0.05  # Two right resizers differ by a level here and there.
_KINDS = {"text": "texts", "audio": "sounds", None: "pictures"}


def prove_answers(source: Source, profiles: Sequence[Profile], spec: ExportSpec) -> Sequence[str]:
    """Raise `ToleranceError` on a difference. Return notes that say what was compared."""
    found: Consulted | None = spec.pretrained.consulted if spec.pretrained else None
    if not (found and (processor := spec.processor)):
        return ()
    notes = [f"Answers were not compared with the library's, which failed: {found.failure}"]
    notes, kind = notes[: bool(found.failure)], _KINDS[processor.reads]
    if not (found.answers or found.inputs):
        return notes
    if spec.uint8_images or _is_resized(source, profiles, found):
        return ["Answers were not compared with the library's, as your options change the input."]
    log.info("Comparing with the model's library")
    with (
        _AsBuilt(source, profiles, spec, processor) as model,
        logging_at(logging.ERROR, "trtsmith.tasks"),
    ):
        compare = _compare_answers if found.answers else _compare_tokens
        count = sum(1 for _ in compare(model, found))
    what = f"answers equal those of {found.by}" if found.answers else "tokens equal the library's"
    if count:
        return [*notes, f"On {count} {kind} of several sizes, the {what}."]
    return [*notes, f"No {kind} fit these inputs, so answers were not compared with the library's."]


def _is_resized(source: Source, profiles: Sequence[Profile], found: Consulted) -> bool:
    """Tell whether the user's ranges give pictures another size than the library does."""
    own = source.around.profiles if source.around else profiles
    return bool(found.sides) and any(axes[2:] != found.sides for axes in own[0].values())


class _AsBuilt(Runner):
    """The source, with all that `run` will know of the result."""

    def __init__(
        self, source: Source, profiles: Sequence[Profile], spec: ExportSpec, processor: Processor
    ) -> None:
        self._source, self._own = source, processor
        self._inner: Runner | None = None
        self.inputs, self.profiles = source.inputs, tuple(profiles)
        self.outputs, self.precision, self.device = (), "fp32", "the source"
        steps = source.around or Steps(self.profiles, spec.for_files)
        task = stated_task(processor)
        is_needed = task and task.has_idle_rows and steps.decode == task.name
        steps = replace(steps, preprocessing=replace(steps.preprocessing, overlap=None), labels=())
        usual = steps.decoding and replace(
            steps.decoding, min_score=Decoding.min_score, max_boxes=Decoding.max_boxes
        )
        self._carried_steps = replace(steps, decoding=usual if is_needed else None)
        self._carried_ranges = Verified(self.profiles, independent_samples=True)

    @property
    def _processor(self) -> Processor:
        return self._own

    def __call__(self, inputs: Any) -> Arrays:
        self._inner = self._inner or self._source.runner()
        outputs = self._inner(named := by_name(inputs, self.inputs))
        if self._carried_steps and self._carried_steps.decoding:
            outputs = decoded_outputs(named, outputs, self._carried_steps)
        outputs = {name: a for name, a in outputs.items() if not name.startswith(EVIDENCE)}
        is_fixed = isinstance(self.inputs[0].shape[0], int)
        self.outputs = tuple(
            TensorSpec(
                n,
                a.dtype.name,
                (self.inputs[0].shape[0] if is_fixed else None, *[None] * a.ndim)[: a.ndim],
            )
            for n, a in outputs.items()
        )
        return outputs

    def close(self) -> None:
        if self._inner:
            self._inner.close()


def _compare_answers(model: _AsBuilt, found: Consulted) -> Iterator[None]:
    """Yield once for each item that was compared. One that `run` would refuse is left out."""
    processor, items = model._processor, found.items[: len(found.answers)]
    task, slack = stated_task(processor), _SLACK if processor.reads else _SLACK_OF_PICTURES
    assert task is not None
    ours: list[Answer] = []
    with contextlib.suppress(InputError):
        ours += answers_of(model, parts_of(items, processor.reads), PredictSpec(skip_damaged=True))
    for answer in ours:
        if "windows" in answer and _longest(model.profiles) < (processor.longest or np.inf):
            continue  # The library's are longer.
        if not (theirs := found.answers[answer["sample"]]):
            continue
        if not task.agrees(answer, theirs, slack):
            shown = {key: answer.get(key) for key in theirs}
            raise _differs(items[answer["sample"]], shown, found.by, theirs)
        yield


def _longest(profiles: Sequence[Profile]) -> int:
    return max(each["input_ids"][1].max for each in profiles)


def _compare_tokens(model: _AsBuilt, found: Consulted) -> Iterator[None]:
    data = open_run_data(model, parts_of(found.items, "text"), PredictSpec(skip_damaged=True))
    ours: list[Any] = []
    with contextlib.suppress(InputError):
        ours += (
            (
                item,
                {
                    name: array[row, : item.length]
                    for name, array in batch.items()
                    if name in TOKEN_INPUTS
                },
            )
            for batch in data.batches(model.inputs, model.profiles)
            for row, item in enumerate(batch.contents)
            if "windows" not in item.details
        )
    for item, inputs in ours:
        given, theirs = found.items[item.file.number], found.inputs[item.file.number]
        for name in theirs.keys() & inputs.keys():
            if not np.array_equal(inputs[name], theirs[name]):
                raise _differs(given, inputs[name].tolist(), "its tokenizer", theirs[name])
        yield


def _differs(item: Any, ours: Any, by: str, theirs: Any) -> ToleranceError:
    def brief(value: Any) -> str:
        return textwrap.shorten(repr(value), 200, placeholder=" ...")

    sample = f"a picture of {item.size} pixels" if hasattr(item, "getbands") else brief(item)
    return ToleranceError(
        f"trtsmith would not answer as the model's library does. For {sample}, it gives "
        f"{brief(ours)}, and {by} gives {brief(theirs)}. Build from a factory such as "
        "models.py:make_model, and prepare and read its arrays yourself."
    )
