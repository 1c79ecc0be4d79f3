"""Adding a version to a model's folder, and losing nothing that is there."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from trtsmith.core.files import scratch_folder, writing
from trtsmith.core.staging import write_atomically

CONFIG = "config.pbtxt"
_AS_GENERATED, _REPLACED = "generated.pbtxt", "replaced.pbtxt"


@dataclass
class Version:
    folder: Path  # Where to put its files.
    number: int = 0
    notes: list[str] = field(default_factory=list)


@contextlib.contextmanager
def new_version(home: Path, config: str) -> Iterator[Version]:
    """Add a version, which appears whole under the next free number when the block succeeds.

    A model has one config for all versions. The user's edits to it stand for as long as the
    generated one stays the same.
    """
    with writing(home):
        home.mkdir(parents=True, exist_ok=True)
        with scratch_folder(home) as scratch:
            (version := Version(scratch / "version")).folder.mkdir()
            yield version
            last = max(
                (int(each.name) for each in home.iterdir() if each.name.isdecimal()), default=0
            )
            before, current = (
                _text(path) for path in (home / str(last) / _AS_GENERATED, home / CONFIG)
            )
            (version.folder / _AS_GENERATED).write_text(config)
            replace = current is None or (before != config and current != config)
            if replace and current is not None:
                (version.folder / _REPLACED).write_bytes((home / CONFIG).read_bytes())
            _claim(version, home, last + 1)
    if replace:
        write_atomically(home / CONFIG, config.encode())
    if replace and current is not None:
        kept = version.folder / _REPLACED
        version.notes.append(f"This version needs another config. The earlier one is in '{kept}'.")
    elif current not in (None, config):
        version.notes.append(f"Your edits to '{home / CONFIG}' are kept.")


def _text(path: Path) -> str | None:
    return path.read_text(errors="replace") if path.is_file() else None


def _claim(version: Version, home: Path, first: int) -> None:
    for number in itertools.count(first):
        try:
            version.folder, version.number = version.folder.rename(home / str(number)), number
            return
        except OSError:
            if not (home / str(number)).exists():  # Else another job has just taken it.
                raise
