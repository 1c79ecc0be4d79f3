"""Finds the files of one kind that a path stands for."""

import functools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from trtsmith.core.files import existing_file
from trtsmith.errors import InputError
from trtsmith.tasks.data import numpy_files

_CLUTTER = re.compile(r"\..*|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini", re.DOTALL)
_KINDS = {
    "arrays": r"\.np[yz]$",
    "images": r"\.(avif|bmp|gif|hei[cf]|jfif|jpe?g|p[bgp]m|png|tiff?|webp)$",
    "volumes": r"\.nii(\.gz)?$",
    "videos": r"\.(3gp|asf|avi|flv|h26[45]|hevc|m2?ts|m4v|mkv|mov|mp4|mpe?g|mxf|ogv|ts|webm|wmv)$",
}
# These are data only for a model whose processor reads them.
_PROCESSED = {
    "text": r"\.(txt|jsonl|ndjson|csv|tsv)$",
    "audio": r"\.(aac|aiff?|flac|m4a|mp3|og[ag]|opus|wav)$",
}
_IN_WORDS = {
    "text": "text (.txt, .csv, .tsv, .jsonl)",
    "audio": "audio (such as .wav, .flac, .mp3)",
}
# These often lie beside other data. A folder is of such a kind only if it holds no earlier one.
_LESSER_KINDS = ("audio", "text", "videos")
_TABLE = re.compile(r"\.[ct]sv$", re.IGNORECASE)


class Found(NamedTuple):
    kind: str
    files: list[Path]
    others: list[Path]


def kind_of(file: Path, reads: str | None) -> str | None:
    """Go by its name. `reads` is the kind that the model's processor takes, if any."""
    found = _endings(reads).search(file.name)
    return found.lastgroup if found else None


@functools.cache
def _endings(reads: str | None) -> re.Pattern[str]:
    kinds = {"arrays": _KINDS["arrays"], reads: _PROCESSED[reads]} if reads else _KINDS
    return re.compile("|".join(f"(?P<{kind}>{key})" for kind, key in kinds.items()), re.IGNORECASE)


def find(path: Path, reads: str | None, prefers_volumes: bool) -> Found:
    is_folder = os.path.isdir(path)
    found = list(_walk(path)) if is_folder else [existing_file(path, "data file")]
    by_kind: dict[str, list[Path]] = {}
    for file in found:
        if kind := kind_of(file, reads):
            by_kind.setdefault(kind, []).append(file)
    if not (by_kind or is_folder) and numpy_files.is_numpy(path):
        by_kind = {"arrays": found}
    if prefers_volumes and "volumes" in by_kind:  # Beside them there may be previews.
        by_kind = {"volumes": by_kind["volumes"]}
    for kind in reversed(_LESSER_KINDS):
        if len(by_kind) > 1:
            by_kind.pop(kind, None)
    if len(by_kind) != 1:
        held = " and ".join(f"{kind} ({files[0].name})" for kind, files in by_kind.items())
        raise InputError(
            f"'{path}' holds {held or 'no kind of data that can be read'}. Give one kind: "
            f"arrays (.npy, .npz){_other_kinds(reads, found)}"
        )
    ((kind, files),) = by_kind.items()
    files = [file for file in files if not _TABLE.search(file.name)] or files  # It may list them.
    return Found(kind, files, sorted(set(found) - set(files)) if len(files) < len(found) else [])


def _other_kinds(reads: str | None, found: Sequence[Path]) -> str:
    """End the list of the kinds of data that the model takes."""
    if reads:
        return f" or {_IN_WORDS[reads]}."
    kinds = ", images (such as .png, .jpg, .tif), videos (such as .mp4) or NIfTI (.nii, .nii.gz)."
    if any(re.search(key, file.name, re.I) for key in _PROCESSED.values() for file in found):
        kinds += " Text and audio need a model that brings its processor: hf:// or a saved folder."
    return kinds


def _walk(folder: Path) -> Iterator[Path]:
    """Yield the files in order of name, without what is hidden or what systems add."""

    def refuse(error: OSError) -> None:
        raise InputError(f"The folder '{error.filename}' cannot be read. Check its permissions.")

    seen = set()
    for place, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        seen.add(os.path.realpath(place))
        visible = (name for name in folders if not _CLUTTER.fullmatch(name))
        folders[:] = sorted(n for n in visible if os.path.realpath(Path(place, n)) not in seen)
        within = Path(place)
        yield from (within / name for name in sorted(names) if not _CLUTTER.fullmatch(name))
