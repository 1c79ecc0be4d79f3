"""`run`."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from trtsmith.engine.plugins import Plugins
from trtsmith.errors import InputError
from trtsmith.files import PathLike, Staging, existing_file, writing
from trtsmith.progress import advance
from trtsmith.runtime.batching import join, sample_rows
from trtsmith.runtime.loading import load
from trtsmith.runtime.runner import Runner
from trtsmith.samples.arrays import data_files, read_batches, write_npz
from trtsmith.tensors import Arrays, TensorSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunResult:
    path: Path | None
    ran_on: str
    precision: str
    outputs: tuple[TensorSpec, ...]
    arrays: Arrays = field(repr=False, metadata={"json": False})


def run(
    model: PathLike,
    data: Any,
    output: PathLike | None = None,
    *,
    device: int | str | None = None,
    independent: bool | None = None,
    plugins: Plugins = (),
) -> RunResult:
    """Run an engine or an ONNX file on all of `data`, and join the results along axis 0.

    They are returned, and saved under the outputs' names if `output` names an .npz file.
    `device` and `plugins` are those of `load`, and `independent` that of `map`.
    """
    files = data_files(data)
    with (
        Staging(protect=[existing_file(model, "model"), *files]) as staging,
        load(model, device=device, plugins=plugins) as runner,
    ):
        staged = None if output is None else staging.path(output)
        log.info("Running on %s", runner.device)
        sizes: list[int] = []
        batches = _batches(runner, data, len(files), sizes)
        arrays = _join(list(runner.map(batches, independent=independent)), sizes)
        if staged:
            with writing(staged):
                write_npz(staged, arrays)
    specs = tuple(TensorSpec(name, a.dtype.name, a.shape) for name, a in arrays.items())
    return RunResult(
        Path(output) if output else None, runner.device, runner.precision, specs, arrays
    )


class _Watched:
    """An array that reports progress as its rows are read."""

    def __init__(self, array: Any, files_done: int, files: int) -> None:
        self._array, self.shape = array, array.shape
        self._before, self._total = files_done * len(array), max(files, 1) * len(array)

    def __getitem__(self, rows: Any) -> np.ndarray:
        last = rows.stop if isinstance(rows, slice) else int(rows.max()) + 1
        advance(log, self._before + last, self._total)
        return self._array[rows]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self[0 : self.shape[0]]


def _batches(runner: Runner, data: Any, files: int, sizes: list[int]) -> Iterator[dict[str, Any]]:
    """The size of each batch is added to `sizes`."""
    for index, batch in enumerate(read_batches(data, runner.inputs)):
        for spec in runner.inputs:
            if batch[spec.name].ndim == len(spec.shape) - 1:  # One sample, without a batch axis.
                batch[spec.name] = np.asarray(batch[spec.name])[None]
        ranked = [name for name, array in batch.items() if array.ndim]
        sizes.append(len(batch[ranked[0]]) if ranked else 1)
        if ranked:
            batch[ranked[0]] = _Watched(batch[ranked[0]], index if files else 0, files)
        yield batch


def _join(parts: list[Arrays], sizes: list[int]) -> Arrays:
    if len(parts) == 1:
        return parts[0]
    if not parts:
        raise InputError("The data holds no batches. Give at least one.")
    parts = [sample_rows(part, size, size) for part, size in zip(parts, sizes, strict=True)]
    for name in parts[0]:
        if len(shapes := {part[name].shape[1:] for part in parts}) > 1:
            raise InputError(
                f"Output {name!r} has different shapes from batch to batch ({sorted(shapes)}), so "
                "it cannot be saved as one array. Run each size on its own."
            )
    return join(parts)
