"""Hashes files and folders, and remembers the hash for as long as a file is untouched."""

import hashlib
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from trtsmith.core.cache import CacheEntry
from trtsmith.core.files import sha256, state_of

_SETTLED_NS = 3 * 10**9  # A file system may not tell two writes within this time apart.


def content_hash(paths: Iterable[Path]) -> str:
    """Hash the files' bytes and, within a folder, their names. Where they lie does not count."""
    return hashlib.sha256(" ".join(map(_of_one, paths)).encode()).hexdigest()


def _of_one(path: Path) -> str:
    files = list(files_under(path))
    states = list(map(state_of, files))
    entry = CacheEntry("hashes", os.path.abspath(path), files, states)
    if known := entry.read():
        return known.decode()
    parts = (f"{file.relative_to(path).as_posix()} {sha256([file])}" for file in files)
    found = hashlib.sha256(" ".join(parts).encode(errors="surrogateescape")).hexdigest()
    if all(time.time_ns() - max(state[1:3], default=0) > _SETTLED_NS for state in states):
        entry.write(found.encode())
    return found


def files_under(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    seen = set[str]()
    for folder, subfolders, names in os.walk(path, followlinks=True):
        seen.add(os.path.realpath(folder))
        subfolders[:] = sorted(
            s for s in subfolders if os.path.realpath(Path(folder, s)) not in seen
        )
        yield from (file for name in sorted(names) if (file := Path(folder, name)).is_file())
