"""`run`."""

import collections
import contextlib
import functools
import itertools
import logging
import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trtsmith.api.load import load
from trtsmith.core.arrays import Arrays
from trtsmith.core.files import PathLike, scratch_folder, writing
from trtsmith.core.progress import advance
from trtsmith.core.staging import Staging
from trtsmith.core.tensors import TensorSpec
from trtsmith.data.dataset import Dataset
from trtsmith.data.files import Batch
from trtsmith.data.numpy_files import describe
from trtsmith.data.spool import Spool
from trtsmith.errors import ExecutionError, InputError
from trtsmith.runtime import batching
from trtsmith.runtime.runner import Runner
from trtsmith.spec.commands import RunSpec
from trtsmith.spec.options import takes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunResult:
    path: Path | None
    written: tuple[Path, ...]
    ran_on: str
    precision: str
    outputs: tuple[TensorSpec, ...]
    _held: Arrays | None = field(repr=False, metadata={"json": False})

    @functools.cached_property
    def arrays(self) -> Arrays:
        """What the .npz holds. If it was saved, it is read only now."""
        return self._held if self._held is not None else _read(Path(str(self.path)))


class _Result(NamedTuple):
    """That of one piece of one batch."""

    number: int
    batch: Batch
    outputs: Arrays
    rows: int


@takes(RunSpec)
def run(model: PathLike, data: Any, output: PathLike | None = None, **options: Any) -> RunResult:
    """Run an engine or an ONNX file on all of `data`, and join the results along axis 0.

    `output` names an .npz file, or for volumes a .nii or .nii.gz. Images and volumes are prepared
    as they were for the engine's build, unless the options say otherwise.
    """
    target, spec = Path(output) if output else None, RunSpec(**options)
    with contextlib.ExitStack() as stack:
        runner = stack.enter_context(load(model, device=spec.device, plugins=spec.plugins))
        data = Dataset(data, spec, runner._manifest, read_once=True)
        staging = stack.enter_context(Staging([model, *data.files]))
        log.info("Running on %s", runner.device)
        results = stack.enter_context(contextlib.closing(_results(runner, data, spec.independent)))
        if target and target.name.lower().endswith((".nii", ".nii.gz")):
            volumes = dict(_write_volumes(results, target, staging))
            return RunResult(
                target, tuple(volumes), runner.device, runner.precision, tuple(volumes.values()), {}
            )
        file = staging.path(target) if target else stack.enter_context(scratch_folder()) / "out.npz"
        with scratch_folder(file.parent) as folder, writing(target or file):
            _gather(results, spool := Spool(folder))
            spool.write(file, with_origins=data.is_folder)
        held, written = (None, (target,)) if target else (_read(file), ())
        return RunResult(
            target, written, runner.device, runner.precision, tuple(describe(file)), held
        )


def _read(path: Path) -> Arrays:
    with np.load(path) as stored:
        return dict(stored)


def _results(
    runner: Runner, data: Dataset, independent: bool | None
) -> Generator[_Result, None, None]:
    owners: collections.deque[tuple[int, Batch, int]] = collections.deque()
    files, seen = len(data.files), 0

    def pieces() -> Iterator[batching.Piece]:
        nonlocal seen
        for number, batch in enumerate(data.batches(runner.inputs, runner.profiles)):
            for spec in runner.inputs:
                if batch[spec.name].ndim == len(spec.shape) - 1:  # One sample, with no batch axis.
                    batch[spec.name] = np.asarray(batch[spec.name])[None]
            total = next((len(array) for array in batch.values() if array.ndim), 1)
            count, done = len(batch.origins) * len(getattr(batch.grid, "files", [0])), 0
            with _naming(batch):
                for piece in runner._split(batch, independent):
                    owners.append((number, batch, rows := piece.rows or total))
                    done += rows
                    advance(log, seen * total + count * done, max(files, 1) * total)
                    yield piece
            seen += count

    with contextlib.closing(runner._pipeline(pieces())) as finished:
        try:
            for piece, outputs in finished:
                number, batch, rows = owners.popleft()
                yield _Result(number, batch, piece.own_rows(outputs), rows)
        except (InputError, ExecutionError):
            if not owners:
                raise
            with _naming(owners[0][1]):
                raise


@contextlib.contextmanager
def _naming(batch: Batch) -> Iterator[None]:
    try:
        yield
    except (InputError, ExecutionError) as error:
        if not batch.origins:
            raise
        raise type(error)(f"'{batch.origins[0]}': {error}") from error


def _gather(results: Iterator[_Result], spool: Spool) -> None:
    """A lone result is kept as it is. Several must have a row for each sample."""
    first = list(itertools.islice(results, 2))
    if not first:
        raise InputError("The data holds no batches. Give at least one.")
    for _, pieces in itertools.groupby(itertools.chain(first, results), lambda each: each.number):
        done = 0
        for number, batch, outputs, rows in pieces:
            if len(first) > 1 or len(batch.origins) > 1:
                outputs = batching.sample_rows(outputs, rows, rows)
            if len(batch.origins) > 1:
                for row, origin in enumerate(batch.origins[done : done + rows]):
                    spool.add(
                        {name: array[row : row + 1] for name, array in outputs.items()}, origin
                    )
            else:
                spool.add(outputs, batch.origins[0] if batch.origins else str(number))
            done += rows


def _write_volumes(
    results: Iterator[_Result], target: Path, staging: Staging
) -> Iterator[tuple[Path, TensorSpec]]:
    """With several cases or outputs, each file's name gets theirs: `pred_case1_mask.nii.gz`."""
    stem, nii, rest = target.name.lower().rpartition(".nii")
    for _, group in itertools.groupby(results, lambda each: each.number):
        pieces = list(group)
        batch, outputs = pieces[0].batch, batching.join([piece.outputs for piece in pieces])
        if batch.grid is None:
            raise InputError(f"Only volumes can be written to '{target}'. Name an .npz.")
        for name, array in outputs.items():
            case = [batch.origins[0]] * (not batch.grid.alone)
            words = (
                re.sub(r"[^\w.-]+", "_", word) for word in (*case, *[name] * (len(outputs) > 1))
            )
            path = target.with_name("_".join([target.name[: len(stem)], *words]) + nii + rest)
            batch.grid.write(staging.path(path), name, array)
            yield path, TensorSpec(name, array.dtype.name, array.shape)
