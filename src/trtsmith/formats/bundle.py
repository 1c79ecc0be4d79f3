"""`X.bundle`: a folder of named engines or ONNX files, and `bundle.json`, which lists them."""

import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec

from trtsmith.core.files import PathLike, existing_file, require_small, sha256, writing
from trtsmith.core.records import to_json
from trtsmith.core.staging import Staging
from trtsmith.errors import InputError
from trtsmith.formats import versioned
from trtsmith.formats.planfile import engine_files, is_plan

FORMAT_VERSION = 1
INDEX = "bundle.json"
CHAIN = "chain"  # The parts run in turn. An input takes the earlier output of its name.

_AGAIN = "Copy the whole folder again, or build it again."
_Word = Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]*\Z")]  # No path can hide in it.


@dataclass(frozen=True)
class Part:
    name: _Word
    files: dict[_Word, str]  # With their hashes. The first is the model.


@dataclass(frozen=True)
class Index:
    format_version: int
    task: str  # What runs the parts.
    parts: Annotated[tuple[Part, ...], msgspec.Meta(min_length=1)]
    files: dict[_Word, str] = field(default_factory=dict)  # Those of the task, with their hashes.

    def __post_init__(self) -> None:
        if len({part.name for part in self.parts if part.files}) < len(self.parts):
            raise ValueError("a part has no file, or the name of another")

    def models_in(self, folder: Path) -> dict[str, Path]:
        """Return each part's engine or ONNX file, by the part's name."""
        return {part.name: folder / next(iter(part.files)) for part in self.parts}


def is_bundle(path: Any) -> bool:
    is_folder = isinstance(path, str | os.PathLike) and os.path.isdir(path)
    return is_folder and (names_a_bundle(path) or Path(path, INDEX).exists())


def names_a_bundle(output: PathLike) -> bool:
    return Path(output).suffix.lower() == ".bundle"


def refuse_bundles(models: Iterable[Any], command: str, advice: str) -> None:
    for model in filter(is_bundle, models):
        raise InputError(f"{command} does not take a bundle such as '{model}'. {advice}")


def require_room(folder: Path) -> None:
    """Refuse to write a bundle over anything but an earlier one."""
    is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    if not (is_free or (folder / INDEX).is_file()):
        raise InputError(f"'{folder}' exists, and is no bundle. Choose another name.")


def read_bundle(folder: Path) -> Index:
    """Read the index. Each part must be the very one that was bundled with the others."""
    file = existing_file(folder / INDEX, "bundle's index")
    with versioned.reading(f"The bundle '{folder}'", _AGAIN):
        document = versioned.parse(require_small(file).read_bytes(), FORMAT_VERSION)
        index = msgspec.convert(document, Index)
    listed = (index.files, *(part.files for part in index.parts))
    for name, digest in (item for files in listed for item in files.items()):
        if not (folder / name).is_file() or sha256([folder / name]) != digest:
            raise InputError(f"'{folder / name}' is missing from its bundle, or differs. {_AGAIN}")
    return index


def write_bundle(
    folder: Path, models: Mapping[str, Path], task: str = CHAIN, files: Sequence[Path] = ()
) -> None:
    """Copy engines or ONNX files, by name and in order, with the files that lie beside them."""
    parts = []
    with Staging(protect=models.values()) as staging, writing(folder):
        for name, model in models.items():
            beside = engine_files(model) if is_plan(model) else [model, Path(f"{model}.data")]
            present = [file for file in beside if file == model or file.is_file()]
            for other in (folder / f"{model.stem}{suffix}" for suffix in (".engine", ".onnx")):
                for earlier in (*engine_files(other), Path(f"{other}.data")):
                    staging.drop_unless_written(earlier)
            for file in present:
                shutil.copyfile(file, staging.path(folder / file.name))
            # An engine's manifest changes as it is verified, and holds the others' hashes.
            fixed = present[:1] if is_plan(model) else present
            parts.append({"name": name, "files": {file.name: sha256([file]) for file in fixed}})
        document = {"format_version": FORMAT_VERSION, "task": task, "parts": parts}
        for file in files:
            shutil.copyfile(file, staging.path(folder / file.name))
        document |= {"files": {file.name: sha256([file]) for file in files}} if files else {}
        try:
            msgspec.convert(document, Index)
        except msgspec.ValidationError as error:
            raise InputError(f"Parts and their files need plain names: {error}.") from error
        staging.path(folder / INDEX).write_text(to_json(document), encoding="utf-8")
