"""The files that `run` writes, one class a format."""

import abc
import contextlib
import itertools
import json
import logging
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from trtsmith.core.files import writing
from trtsmith.core.records import plain
from trtsmith.core.staging import Staging
from trtsmith.core.tensors import TensorSpec
from trtsmith.errors import InputError, TrtsmithError
from trtsmith.runtime.batching import Joiner
from trtsmith.runtime.runner import Runner
from trtsmith.tasks.contract import Answer, DecodedTask, decoded_task
from trtsmith.tasks.data.numpy_files import describe, storable
from trtsmith.tasks.data.spool import Spool
from trtsmith.tasks.results.answers import Answerer
from trtsmith.tasks.results.finished import FinishedCall

log = logging.getLogger(__name__)

JSON, VOLUMES = (".json", ".jsonl"), (".nii", ".nii.gz")
_BUFFER = 1 << 18


class Writer(abc.ABC):
    """Takes the calls in order, and writes them where they are staged."""

    needs_answers = False
    samples = 0  # How many it has taken.

    @abc.abstractmethod
    def add(self, call: FinishedCall, answers: Sequence[Answer]) -> None:
        """Take a call. It has answers if they are needed, or if the model decodes them."""

    @abc.abstractmethod
    def finish(self) -> tuple[tuple[Path, ...], tuple[TensorSpec, ...]]:
        """Complete the files. Return their final paths, and the arrays that they hold."""

    def keep(self, cause: BaseException) -> Path | None:
        """Save what a failed run has got so far, under a name that no file has."""
        return None

    def close(self) -> None:  # noqa: B027
        """Let go of any open file."""


def writer_for(target: Path, staging: Staging, answerer: Answerer, with_origins: bool) -> Writer:
    name = target.name.lower()
    if name.endswith(VOLUMES):
        return VolumeWriter(target, staging, answerer.joiner)
    file = staging.path(target, ".npz", *JSON, *VOLUMES)
    if name.endswith(JSON):
        return JsonWriter(target, file, answerer.decoded)
    return ArrayWriter(target, file, answerer, with_origins)


@contextlib.contextmanager
def keeping_results(writer: Writer) -> Iterator[None]:
    """If the block fails, keep the results so far and say where they are."""
    try:
        yield
    except BaseException as error:
        kept = None
        with contextlib.suppress(TrtsmithError):  # The first failure is the one to tell of.
            kept = writer.keep(error) if writer.samples else None
        if kept:
            words = f"The results so far ({writer.samples}) are in '{kept}'."
            if isinstance(error, TrtsmithError):
                error.args = (f"{error} {words}",)
            else:
                log.warning("%s", words)
        raise


class _OneFile(Writer):
    def __init__(self, target: Path, file: Path) -> None:
        self._target, self._path = target, file

    def keep(self, cause: BaseException) -> Path | None:
        self.finish()
        marks = (f"partial-{n}" if n > 1 else "partial" for n in itertools.count(1))
        target = self._target
        names = (target.with_name(f"{target.stem}.{mark}{target.suffix}") for mark in marks)
        with writing(free := next(name for name in names if not name.exists())):
            return self._path.rename(free)


class JsonWriter(_OneFile):
    """One object a line, which in a .json file are the items of a list."""

    needs_answers = True

    def __init__(self, target: Path, file: Path, task: DecodedTask | None) -> None:
        super().__init__(target, file)
        self._task = task
        is_list = target.suffix.lower() == ".json"
        self._start, self._between, self._end = (
            (b"[\n", b",\n", b"\n]\n") if is_list else (b"", b"\n", b"\n")
        )
        with writing(target):
            self._file = file.open("wb", _BUFFER)

    def add(self, call: FinishedCall, answers: Sequence[Answer]) -> None:
        self.write(answers)

    def write(self, answers: Sequence[Answer]) -> None:
        with writing(self._target):
            for answer in map(self._task.in_json, answers) if self._task else answers:
                self._file.write((self._between if self.samples else self._start) + _line(answer))
                self.samples += 1

    def finish(self) -> tuple[tuple[Path, ...], tuple[TensorSpec, ...]]:
        with writing(self._target), self._file:
            self._file.write((b"" if self.samples else self._start) + self._end)
        return (self._target,), ()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()


def json_answers(model: Runner, answers: Sequence[Answer]) -> list[bytes]:
    """Spell what `predict` gave as `run` writes it."""
    decode = model._steps and model._steps.decode
    brief = map(decoded_task(decode).in_json, answers) if decode else answers
    return list(map(_line, brief))


def _line(answer: Answer) -> bytes:
    """Spell an answer as strict JSON, in which NaN and infinity are null."""
    lists = {key: listed(value) for key, value in answer.items()}
    try:
        return msgspec.json.encode(lists)
    except (TypeError, UnicodeError):  # A file's name may not be UTF-8. Its escape is also JSON's.
        text = json.dumps(plain(lists), ensure_ascii=False, separators=(",", ":"))
        return text.encode(errors="backslashreplace")


def listed(value: Any) -> Any:
    is_numpy = isinstance(value, np.ndarray | np.generic)
    return storable(np.asarray(value)).tolist() if is_numpy else value


def read_answers(path: Path) -> list[Answer]:
    with path.open(encoding="utf-8") as file:
        return json.load(file) if path.suffix.lower() == ".json" else list(map(json.loads, file))


class ArrayWriter(_OneFile):
    """An .npz file."""

    def __init__(self, target: Path, file: Path, answerer: Answerer, with_origins: bool) -> None:
        super().__init__(target, file)
        with writing(target):
            self._file = tempfile.TemporaryFile(dir=file.parent)  # noqa: SIM115
        self._spool, self._with_origins = Spool(self._file, answerer.joiner), with_origins
        self._answerer = answerer

    def add(self, call: FinishedCall, answers: Sequence[Answer]) -> None:
        with writing(self._target):
            for part in self._answerer.in_own_pixels(call):
                self._spool.add(part.piece, part.outputs, part.origins)
                self.samples += part.piece.rows

    def finish(self) -> tuple[tuple[Path, ...], tuple[TensorSpec, ...]]:
        with writing(self._target):
            self._spool.write(self._path, self._with_origins)
        return (self._target,), tuple(describe(self._path))

    def keep(self, cause: BaseException) -> Path | None:
        """Keep nothing after Ctrl-C, as joining the arrays may take minutes."""
        return super().keep(cause) if isinstance(cause, Exception) else None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()


class VolumeWriter(Writer):
    """NIfTI files. Those of several cases or outputs get their names: `out_case1_mask.nii`."""

    def __init__(self, target: Path, staging: Staging, joiner: Joiner) -> None:
        self._target, self._staging, self._joiner = target, staging, joiner
        self._case: list[FinishedCall] = []
        self._written: dict[Path, TensorSpec] = {}

    def add(self, call: FinishedCall, answers: Sequence[Answer]) -> None:
        if (batch := call.batch).grid is None:
            raise InputError(f"Only volumes can be written to '{self._target}'. Name an .npz.")
        self._case.append(call)
        self.samples += call.piece.rows
        if not call.piece.last:
            return
        outputs = self._joiner.join([(each.piece, each.outputs) for each in self._case])
        self._case.clear()
        stem, nii, rest = self._target.name.lower().rpartition(".nii")
        for name, array in outputs.items():
            case = [] if batch.grid.alone else batch.origins
            names = [*case, name] if len(outputs) > 1 else case
            words = [self._target.name[: len(stem)], *(re.sub(r"[^\w.-]+", "_", n) for n in names)]
            path = self._target.with_name("_".join(words) + nii + rest)
            batch.grid.write(self._staging.path(path), name, array)
            self._written[path] = TensorSpec(name, array.dtype.name, array.shape)

    def finish(self) -> tuple[tuple[Path, ...], tuple[TensorSpec, ...]]:
        return tuple(self._written), tuple(self._written.values())
