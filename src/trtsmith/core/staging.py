"""Writes output files without ever leaving a half-written one."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock

from trtsmith.core.files import PathLike, cache_folder, writing
from trtsmith.errors import InputError


class Staging:
    """Output files that appear together when the `with` block succeeds, or not at all.

    Each is written under its final name in a hidden folder beside its place, so that files which
    refer to each other stay right, and is then renamed into place.
    """

    def __init__(self, protect: Iterable[PathLike | None] = ()) -> None:
        """`protect` holds the job's own inputs, which no output may replace."""
        self._taken = {Path(path).resolve() for path in protect if path}
        self._folders: dict[Path, Path] = {}

    def path(self, target: PathLike) -> Path:
        """Where to write the file that will become `target`."""
        target = Path(target)
        if target.is_dir():
            raise InputError(f"The output '{target}' is a folder. Name a file in it.")
        if target.resolve() in self._taken:
            raise InputError(f"This job already reads or writes '{target}'. Choose another name.")
        self._taken.add(target.resolve())
        parent = target.parent.resolve()
        if parent not in self._folders:
            with writing(target):
                parent.mkdir(parents=True, exist_ok=True)
                self._folders[parent] = Path(tempfile.mkdtemp(prefix=".trtsmith-", dir=parent))
        return self._folders[parent] / target.name

    def __enter__(self) -> "Staging":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self._publish()
        finally:
            for folder in self._folders.values():
                shutil.rmtree(folder, ignore_errors=True)

    def _publish(self) -> None:
        # In reverse order of name, `x.engine.json` and `x.onnx.data` land before their main files.
        moves = [
            (file, parent / file.name)
            for parent, folder in self._folders.items()
            for file in sorted(folder.iterdir(), reverse=True)
        ]
        for file, target in moves:
            with writing(target), file.open("r+b") as handle:
                os.fsync(handle.fileno())
        with _one_publisher():
            for file, target in moves:
                with writing(target):
                    file.replace(target)


@contextlib.contextmanager
def _one_publisher() -> Iterator[None]:
    """Keep two jobs from interleaving their renames. Without the lock, hashes still catch it."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):
            cache_folder("").mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(cache_folder("publish.lock"), timeout=10))
        yield


def write_atomically(target: Path, content: bytes) -> None:
    with Staging() as staging, writing(target):
        staging.path(target).write_bytes(content)
