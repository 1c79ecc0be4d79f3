"""What kind of model a path holds, told by its content and with no framework imported."""

import contextlib
import os
import pickletools
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from trtsmith.core.files import PathLike, existing_file, head, names_another_format, require_beside
from trtsmith.errors import InputError
from trtsmith.formats.hub_names import meant_hub_name
from trtsmith.frontends.frameworks import pickles
from trtsmith.frontends.frameworks.adapter import weights_alone
from trtsmith.frontends.frameworks.libraries.pretrained import SavedModel
from trtsmith.frontends.frameworks.opening import Origin

FACTORY = re.compile(r"(.+\.py|[^\W\d][\w.]*):([^\W\d][\w.]*)", re.IGNORECASE)
_PADDLE_PROGRAMS = (".json", ".pdmodel")
_PICKLED = {"pickle": "a whole model", "ultralytics": "an Ultralytics model"}
_TENSORFLOW_NODE = re.compile(rb"\x12[\x05\x0b](Const|Placeholder)")  # The field `op`, as stored.


def detect(source: PathLike, weights: PathLike | None, allow_pickle: bool) -> Origin | None:
    """Recognise a framework's model. Anything else is left to the ONNX reader."""
    text = os.fspath(source)
    if (factory := FACTORY.fullmatch(text)) and not os.path.exists(text):
        if factory[1].lower().endswith(".py"):
            existing_file(factory[1], "factory's file")
        return Origin(None, "factory", factory[1], factory[2], *_weights(weights), allow_pickle)
    path = Path(text)
    folder = path.parent if path.name == "saved_model.pb" else path
    if (folder / "saved_model.pb").is_file():
        return Origin("tensorflow", "saved", str(folder), allow_pickle=allow_pickle)
    if files := _paddle_files(path, weights):
        return Origin("paddle", "saved", files[0], weights=files[1], allow_pickle=allow_pickle)
    if not names_another_format(path) and (meant := meant_hub_name(text)):
        raise InputError(
            f"The source '{text}' does not exist. Check the path, or for a model of the Hugging "
            f"Face hub write {meant}"
        )
    if (kind := _kind_of_file(path)) in _PICKLED and not allow_pickle:
        raise pickles.refusal(path, _PICKLED[kind])
    framework = "tensorflow" if kind in ("keras", "frozen") else "torch"
    return Origin(framework, kind, str(path), allow_pickle=allow_pickle) if kind else None


def files_of(origin: Origin) -> list[Path]:
    if isinstance(origin, SavedModel):
        return list(map(Path, origin.files))
    paths = [Path(path) for path in (origin.path, origin.weights) if path]
    if origin.framework == "tensorflow" and origin.kind == "saved":
        paths = [paths[0] / "saved_model.pb", *sorted(paths[0].glob("variables/*"))]
        for path in paths:
            require_beside(path, Path(origin.path))
    return [path for path in paths if path.is_file()]


def _weights(weights: PathLike | None) -> tuple[str | None, str | None]:
    """Read `FILE` or `FILE:KEY`, which names one of several state dicts."""
    if weights is None:
        return None, None
    file, _, key = os.fspath(weights).rpartition(":")
    if os.path.isfile(file) and not os.path.exists(weights):
        return file, key
    return str(existing_file(weights, "weight file")), None


def _is_paddle_program(path: Path) -> bool:
    if path.suffix.lower() not in _PADDLE_PROGRAMS or not path.is_file():
        return False
    return path.suffix.lower() == ".pdmodel" or b'"pir"' in head(path, 256)


def _paddle_files(path: Path, weights: PathLike | None) -> tuple[str, str] | None:
    """Find a program and its weights by either, by their common prefix, or by their folder."""
    if path.is_dir():
        candidates = sorted(path.iterdir())
    elif path.is_file() and path.suffix.lower() != ".pdiparams":
        candidates = [path]
    else:
        prefix = path.with_suffix("") if path.is_file() else path
        candidates = [Path(f"{prefix}{suffix}") for suffix in _PADDLE_PROGRAMS]
    programs = list(filter(_is_paddle_program, candidates))
    if len({program.stem for program in programs}) > 1:
        names = ", ".join(program.name for program in programs)
        raise InputError(f"The folder '{path}' holds several Paddle models ({names}). Name one.")
    if not programs:
        if path.suffix.lower() == ".pdiparams" and path.is_file():
            raise InputError(f"'{path}' has no .json or .pdmodel beside it. Copy that file too.")
        return None
    stored = Path(weights) if weights else programs[0].with_suffix(".pdiparams")
    if weights or re.search(rb'"#": ?"p"', programs[0].read_bytes()):  # It has parameters.
        existing_file(stored, "model's weight file")
    for file in (programs[0], *([] if weights else [stored])):
        require_beside(file, path)
    return str(programs[0]), str(stored)


def _kind_of_file(path: Path) -> str | None:
    start = head(existing_file(path, "source"), 1 << 16)
    if path.suffix.lower() == ".py":
        raise InputError(f"Name the function that builds the model, as in {path}:make_model.")
    if path.suffix.lower() == ".pdparams" or start[7:10] == b'\0{"':  # The latter is safetensors.
        raise weights_alone(path)
    if start[4:8] == b"TFL3":
        raise InputError(
            f"'{path}' is a TensorFlow Lite model. Give the Keras file or SavedModel that it came "
            "from, or convert it: python -m tf2onnx.convert --tflite MODEL --output model.onnx"
        )
    if start.startswith(b"\x89HDF"):
        return "keras"
    if start.startswith(b"PK"):
        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return _archive(path, archive)
        if path.suffix.lower() in (".pt", ".pth", ".pt2", ".keras"):
            raise InputError(f"'{path}' is cut off or damaged. Copy or save it again.")
    if re.match(rb"\x80[\x02-\x05]", start):
        with path.open("rb") as file:
            return _pickled(path, file)
    if start.startswith(b"\n") and (path.suffix.lower() == ".pb" or _TENSORFLOW_NODE.search(start)):
        return "frozen"
    return None


def _archive(path: Path, archive: zipfile.ZipFile) -> str | None:
    names = archive.namelist()
    inner = {name.partition("/")[2]: name for name in names}
    if "config.json" in names and "metadata.json" in names:
        return "keras"
    if "archive_format" in inner or "serialized_exported_program.json" in names:
        return "program"
    if "constants.pkl" in inner:
        return "script"
    if "data.pkl" not in inner:
        return None
    with archive.open(inner["data.pkl"]) as stream:
        return _pickled(path, stream)


def _pickled(path: Path, stream: IO[bytes]) -> str:
    words = list(_words(stream))
    if "_modules" not in words:  # The attribute in which every module keeps its layers.
        raise weights_alone(path)
    return "ultralytics" if any(word.startswith("ultralytics.") for word in words) else "pickle"


def _words(stream: IO[bytes]) -> Iterator[str]:
    """Yield the strings and class names in a run of pickles, none of which is executed."""
    with contextlib.suppress(ValueError, MemoryError, OverflowError):
        for _ in range(4):  # In PyTorch's old format, three small pickles precede the content.
            yield from (word for _, word, _ in pickletools.genops(stream) if isinstance(word, str))
