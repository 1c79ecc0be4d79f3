"""Chooses what decodes a run's pictures, and first shows that the answers hold with the GPU's."""

import contextlib
import logging
from typing import Any

import numpy as np

from trtsmith.errors import InputError, ToleranceError, UnavailableError
from trtsmith.formats.options.commands import StreamSpec
from trtsmith.runtime.runner import Runner
from trtsmith.tasks.contract import Answer, stated_task
from trtsmith.tasks.data.dataset import Dataset
from trtsmith.tasks.gpu import nvcuvid
from trtsmith.tasks.results.answers import Answerer
from trtsmith.tasks.results.calls import finished_calls

log = logging.getLogger(__name__)

_TRIED, _WORTH_TRYING = 32, 512  # Files.
_SLACK = 0.05  # Of a score.


def with_its_decoder(runner: Runner, data: Dataset, spec: StreamSpec) -> Dataset:
    insists = spec.decoder == "gpu"
    if insists and not (runner._card and data.files and data.kinds in ({"images"}, {"videos"})):
        raise InputError("--decoder gpu needs an engine, and images or videos on disk. Drop it.")
    if spec.decoder == "cpu" or not runner._card:
        return data
    if data.kinds == {"videos"}:  # NVDEC paints over some damage, so it must be asked for.
        if insists and not nvcuvid.is_present():
            raise UnavailableError(
                "The driver's video decoder was not found. In a container, add video to "
                "NVIDIA_DRIVER_CAPABILITIES. Or drop --decoder."
            )
        return data.decoded_by(gpu=insists)
    if data.kinds != {"images"} or not (insists or len(data.files) >= _WORTH_TRYING):
        return data
    from trtsmith.tasks.gpu import jpeg  # It needs Pillow.

    if not (insists or jpeg.has_gpu_decoder()):
        return data
    try:
        _require_same_answers(runner, data, spec)
    except (ToleranceError, UnavailableError) as error:
        if insists:
            raise
        log.warning("The CPU decodes the pictures. %s", error)
        return data
    return data.decoded_by(gpu=True)


def _require_same_answers(runner: Runner, data: Dataset, spec: StreamSpec) -> None:
    trial = data.decoded_by(gpu=True, most=_TRIED)
    found = _answers(runner, trial, spec)
    if "nvJPEG" not in trial.decoders:
        raise UnavailableError("The GPU decodes none of the first files. It takes colour JPEGs.")
    expected = _answers(runner, data.decoded_by(gpu=False, most=_TRIED), spec)
    for ours, theirs in zip(found, expected, strict=False):
        if len(found) != len(expected) or not _holds(runner, ours, theirs):
            raise ToleranceError(
                f"The GPU's decoder gives slightly other pixels, and they change the answer for "
                f"'{theirs['file']}'. --decoder cpu avoids it."
            )


def _answers(runner: Runner, data: Dataset, spec: StreamSpec) -> list[Answer]:
    with contextlib.closing(finished_calls(runner, data, spec)) as calls:
        answerer = Answerer(runner)
        return [answer for call in calls for answer in answerer(call)]


def _holds(runner: Runner, ours: Answer, theirs: Answer) -> bool:
    """The task decides where there is one. Bare outputs are held to the engine's tolerance."""
    task = Answerer(runner).decoded or stated_task(runner._processor)
    if task and not any(isinstance(value, np.ndarray) for value in theirs.values()):
        best: Answer = {key: theirs[key] for key in ("label", "score") if key in theirs}
        return task.agrees(ours, best or theirs, _SLACK)  # The classes behind it often tie.
    tolerance = runner._manifest.verification["tolerance"] if runner._manifest else 0
    return all(
        _error(ours[name], value) <= tolerance
        for name, value in theirs.items()
        if isinstance(value, np.ndarray | np.generic)
    )


def _error(ours: Any, theirs: Any) -> float:
    if np.shape(ours) != np.shape(theirs):
        return np.inf
    ours, theirs = (np.asarray(each, np.float64) for each in (ours, theirs))
    return float(np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) or 1))
