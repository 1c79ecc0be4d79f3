import collections
import contextlib
import functools
import itertools
import logging
import re
import tempfile
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trtsmith.api.load import load
from trtsmith.core.arrays import Arrays
from trtsmith.core.files import PathLike, scratch_folder, writing
from trtsmith.core.progress import advance
from trtsmith.core.shapes import batched_inputs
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
    notes: tuple[str, ...]
    _held: Arrays | None = field(repr=False, metadata={"json": False})

    @functools.cached_property
    def arrays(self) -> Arrays:
        """What the .npz holds. If it was saved, it is read only now."""
        return self._held if self._held is not None else _read(Path(str(self.path)))


class _Result(NamedTuple):
    """The result of one piece of one batch."""

    number: int
    batch: Batch
    origins: Sequence[str]  # The file of all of the piece's samples, or of each.
    piece: batching.Piece
    outputs: Arrays


@takes(RunSpec)
def run(model: PathLike, data: Any, output: PathLike | None = None, **options: Any) -> RunResult:
    """Run an engine or an ONNX file on all of `data`, and join each output along its batch axis.

    `output` names an .npz file, or for volumes a .nii or .nii.gz. Images and volumes are prepared
    as they were for the engine's build, unless the options say otherwise.
    """
    target, spec = Path(output) if output else None, RunSpec(**options)
    with contextlib.ExitStack() as stack:
        runner = stack.enter_context(load(model, device=spec.device, plugins=spec.plugins))
        data = Dataset(data, spec, runner._manifest, read_once=True)
        if steps := runner._steps:
            data = data.prepared_as(spec.over(steps.for_files))
        staging = stack.enter_context(Staging([model, *data.files]))
        log.info("Running on %s", runner.device)
        results = stack.enter_context(contextlib.closing(_results(runner, data, spec.independent)))
        joiner, held = batching.Joiner(runner), None
        if target and target.name.lower().endswith((".nii", ".nii.gz")):
            volumes, held = dict(_write_volumes(results, joiner, target, staging)), Arrays()
            written, outputs = tuple(volumes), tuple(volumes.values())
        elif target:
            file = staging.path(target, ".npz", ".nii", ".nii.gz")
            written, outputs = (target,), _write_arrays(results, joiner, file, data.is_folder)
        else:
            file = stack.enter_context(scratch_folder()) / "out.npz"
            written, outputs = (), _write_arrays(results, joiner, file, data.is_folder)
            held = _read(file)
        notes = tuple(data.notes)
        return RunResult(target, written, runner.device, runner.precision, outputs, notes, held)


def _read(path: Path) -> Arrays:
    with np.load(path) as stored:
        return dict(stored)


def _results(
    runner: Runner, data: Dataset, independent: bool | None
) -> Generator[_Result, None, None]:
    owners: collections.deque[tuple[int, Batch, Sequence[str]]] = collections.deque()
    files, seen = len(data.files), 0

    def pieces() -> Iterator[batching.Piece]:
        nonlocal seen
        for number, batch in enumerate(data.batches(runner.inputs, runner.profiles)):
            for spec in runner.inputs:
                if batch[spec.name].ndim == len(spec.shape) - 1:  # One sample, with no batch axis.
                    batch[spec.name] = np.asarray(batch[spec.name])[None]
            leading = (batch[name] for name in [*batched_inputs(runner.profiles), *batch])
            total = next((len(array) for array in leading if array.ndim), 1)
            count, done = len(batch.origins) * len(getattr(batch.grid, "files", [0])), 0
            with _naming(batch):
                for piece in runner._split(batch, independent):
                    rows, origins = piece.rows or total, batch.origins or [str(number)]
                    owners.append((number, batch, origins[done : done + rows] or origins))
                    done += rows
                    advance(log, seen * total + count * done, max(files, 1) * total)
                    inputs = {name: np.asarray(array) for name, array in piece.inputs.items()}
                    yield piece._replace(inputs=inputs, size=piece.size or total, rows=rows)
            seen += count

    with contextlib.closing(runner._pipeline(pieces())) as finished:
        try:
            for piece, outputs in finished:
                yield _Result(*owners.popleft(), piece, outputs)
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


def _write_arrays(
    results: Iterator[_Result], joiner: batching.Joiner, path: Path, with_origins: bool
) -> tuple[TensorSpec, ...]:
    if not (first := next(results, None)):
        raise InputError("The data holds no batches. Give at least one.")
    with writing(path), tempfile.TemporaryFile(dir=path.parent) as file:
        spool = Spool(file, joiner)
        for result in itertools.chain([first], results):
            spool.add(result.piece, result.outputs, result.origins)
        spool.write(path, with_origins)
    return tuple(describe(path))


def _write_volumes(
    results: Iterator[_Result], joiner: batching.Joiner, target: Path, staging: Staging
) -> Iterator[tuple[Path, TensorSpec]]:
    """Write volumes. Those of several cases or outputs get their names: `out_case1_mask.nii`."""
    stem, nii, rest = target.name.lower().rpartition(".nii")
    for _, group in itertools.groupby(results, lambda each: each.number):
        pieces = list(group)
        if (batch := pieces[0].batch).grid is None:
            raise InputError(f"Only volumes can be written to '{target}'. Name an .npz.")
        outputs = joiner.join([(each.piece, each.outputs) for each in pieces])
        for name, array in outputs.items():
            case = [] if batch.grid.alone else batch.origins
            names = [*case, name] if len(outputs) > 1 else case
            words = (re.sub(r"[^\w.-]+", "_", word) for word in names)
            path = target.with_name("_".join([target.name[: len(stem)], *words]) + nii + rest)
            batch.grid.write(staging.path(path), name, array)
            yield path, TensorSpec(name, array.dtype.name, array.shape)
