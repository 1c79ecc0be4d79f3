"""Tells which library saved a folder, and which of its files make up the model."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from trtsmith.core.files import require_beside, require_small
from trtsmith.core.tensors import quoted
from trtsmith.errors import InputError

INDEXES = ("config.json", "model_index.json", "modules.json", "config_sentence_transformers.json")
ADAPTER = "adapter_config.json"
PEFT = "peft"  # The library of a folder that has an adapter, and no model.

_LIBRARIES = {"_class_name": "diffusers", "model_type": "transformers", "architecture": "timm"}
_SETTINGS = re.compile(r".*\.(json|jinja|model|spm|codes|tiktoken)|(vocab|merges).*\.txt")
_SHARD = r"(-\d+-of-\d+)?"
_WEIGHTS = (  # Best first. Variants such as model.fp16.safetensors are left alone.
    re.compile(rf"(diffusion_pytorch_)?model{_SHARD}\.safetensors"),
    re.compile(rf"(diffusion_)?pytorch_model{_SHARD}\.bin"),
)
_ADAPTERS = re.compile(r"(adapter_model|pytorch_lora_weights)\.(safetensors|bin)")
_DENOISERS = ("unet", "transformer")


class Choice(NamedTuple):
    """Paths are within the repository."""

    library: str | None  # None for a single file, such as an ONNX graph.
    path: str
    files: list[str]
    settings: str | None = None  # The folder of transformers' settings for an ONNX graph.
    pipeline_tokenizer: str | None = None
    notes: tuple[str, ...] = ()


def files_in(folder: Path) -> list[str]:
    """List the files, down to the depth at which a model's lie."""
    found = (file for depth in ("*", "*/*", "*/*/*") for file in folder.glob(depth))
    return sorted(file.relative_to(folder).as_posix() for file in found if file.is_file())


def is_saved_model(folder: Path) -> bool:
    if not os.path.isdir(folder) or any(folder.glob("*.pdiparams")):
        return False
    if (folder / "saved_model.pb").is_file():
        return False
    indexed = any((folder / n).is_file() for n in ("model_index.json", "modules.json", ADAPTER))
    return indexed or bool(_LIBRARIES.keys() & read_json(folder / "config.json", dict))


def saved_model(folder: Path, with_code: bool) -> tuple[Path, Choice]:
    """Choose the model in a saved folder. Return it with the root that its paths start from."""
    whole = Path(os.path.abspath(folder))
    root = whole.parent if (whole.parent / "model_index.json").is_file() else whole
    found = Folder(f"The folder '{folder}'", root, files_in(root), with_code)
    choice = found.choose("" if root == whole else whole.name)
    for file in choice.files:
        require_beside(root / file, root)
    return root, choice


def read_json(file: Path, kind: type) -> Any:
    if not file.is_file():
        return kind()
    try:
        content = json.loads(require_small(file).read_bytes())
    except (OSError, RecursionError, ValueError) as error:
        raise InputError(f"'{file}' cannot be read: {error}. Save or copy it again.") from error
    return content if isinstance(content, kind) else kind()


class Folder:
    """A repository or a saved folder. Only its `INDEXES` have to be on disk."""

    def __init__(self, name: str, root: Path, files: Sequence[str], with_code: bool) -> None:
        self._name, self._root, self._files, self._with_code = name, root, files, with_code

    def choose(self, path: str = "") -> Choice:
        """Choose the model that a path means: a file, a folder, or with none the main one."""
        if path in self._files:
            return self._file(path)
        if path and not any(file.startswith(f"{path}/") for file in self._files):
            raise InputError(f"{self._name} has no {path!r}. {self._offer()}")
        if modules := self._sentence_modules(path):
            folders = dict.fromkeys([path, *(_join(path, each) for each in modules)])
            files = [file for each in folders for file in self._model_files(each)]
            if any(map(self._weights, folders)):
                return Choice("sentence_transformers", path, files)
        if self._weights(path) and (library := self._library(path)):
            return self._in_library(library, path)
        parts = self._parts(path)
        if denoiser := next((p for p in parts if PurePosixPath(p).name in _DENOISERS), None):
            note = f"The pipeline has the parts {quoted(parts)}. For another, add it to the path."
            return self.choose(denoiser)._replace(notes=(note,))
        graphs = self._graphs(path)
        usual = [
            g for g in graphs if g in (_join(path, "model.onnx"), _join(path, "onnx/model.onnx"))
        ]
        if usual or len(graphs) == 1:
            return self._file((usual or graphs)[0])
        if self.is_adapter(path):
            return Choice(PEFT, path, [*self._in(path, _SETTINGS), *self._in(path, _ADAPTERS)])
        self._refuse_adapter(path, "but not the model that it adapts")
        raise InputError(
            f"{self._name} holds no single model of transformers, timm, sentence-transformers, "
            f"diffusers or ONNX with its weights. {self._offer()}"
        )

    def is_adapter(self, folder: str = "") -> bool:
        """Tell whether it has an adapter of peft with its settings, and no weights of a model."""
        whole = _join(folder, ADAPTER) in self._files and self._in(folder, _ADAPTERS)
        return bool(whole) and not self._weights(folder)

    def _refuse_adapter(self, folder: str, why: str) -> None:
        if adapters := self._in(folder, _ADAPTERS):
            raise InputError(
                f"{self._name} holds the LoRA adapter {adapters[0]!r}, {why}. Merge it into the "
                "model, as with merge_and_unload() or fuse_lora(), and save that without it."
            )

    def _offer(self) -> str:
        if models := [*self._parts(""), *self._graphs("")]:
            more = f", or {len(models) - 8} more" if len(models) > 8 else ""
            return f"Add one of these to its path: {quoted(models[:8])}{more}."
        return "Name a model's file in it, or give a factory such as models.py:make_model."

    def _in(self, folder: str, pattern: re.Pattern[str]) -> list[str]:
        pairs = ((file, *file.rpartition("/")[::2]) for file in self._files)
        return [file for file, place, name in pairs if place == folder and pattern.fullmatch(name)]

    def _weights(self, folder: str) -> list[str]:
        return next(filter(None, (self._in(folder, kind) for kind in _WEIGHTS)), [])

    def _model_files(self, folder: str) -> list[str]:
        code = self._in(folder, re.compile(r".*\.py")) if self._with_code else []
        adapters = self._in(folder, _ADAPTERS)
        return [*self._in(folder, _SETTINGS), *self._weights(folder), *adapters, *code]

    def _library(self, folder: str) -> str | None:
        config = read_json(self._root / folder / "config.json", dict)
        return next((library for key, library in _LIBRARIES.items() if key in config), None)

    def _parts(self, folder: str) -> list[str]:
        index = read_json(self._root / folder / "model_index.json", dict)
        return [part for name in index if self._weights(part := _join(folder, name))]

    def _graphs(self, folder: str) -> list[str]:
        inside = (file for file in self._files if not folder or file.startswith(f"{folder}/"))
        return [file for file in inside if file.lower().endswith(".onnx")]

    def _sentence_modules(self, folder: str) -> list[str]:
        """List the folders of a SentenceTransformer. A plain CrossEncoder is transformers' own."""
        modules = read_json(self._root / folder / "modules.json", list)
        settings = read_json(self._root / folder / "config_sentence_transformers.json", dict)
        kind = settings.get("model_type", "SentenceTransformer")
        if kind != "SentenceTransformer" and len(modules) > 1:
            raise InputError(
                f"{self._name} is a {kind} of sentence-transformers, which cannot be built by "
                "name. Give a factory such as models.py:make_model."
            )
        paths = [str(each.get("path", "")) for each in modules if isinstance(each, dict)]
        return paths if kind == "SentenceTransformer" else []

    def _in_library(self, library: str, folder: str) -> Choice:
        files, (above, _, name) = self._model_files(folder), folder.rpartition("/")
        if library != "transformers":
            for each in (folder, above):
                self._refuse_adapter(each, f"which {library} does not load with the model")
        tokenizer = _join(above, name.replace("text_encoder", "tokenizer"))
        if tokenizer != folder and (more := self._in(tokenizer, _SETTINGS)):
            return Choice(library, folder, [*files, *more], pipeline_tokenizer=tokenizer)
        return Choice(library, folder, files)

    def _file(self, path: str) -> Choice:
        """Choose a file with the nearest settings. Only an ONNX graph can name its weights."""
        own = [path]
        folders = (path.rpartition("/")[0], "") if path.lower().endswith(".onnx") else ()
        for folder in folders:
            if self._library(folder) == "transformers":
                return Choice(None, path, [*own, *self._in(folder, _SETTINGS)], folder)
        return Choice(None, path, own)


def _join(folder: str, name: str) -> str:
    return f"{folder}/{name}".strip("/")
