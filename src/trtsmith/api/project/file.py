"""Reads `trtsmith.toml`: the models of a project, each with the keywords of its build."""

import difflib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from trtsmith.core.files import PathLike, existing_file, read_text
from trtsmith.errors import InputError
from trtsmith.formats.bundle import names_a_bundle
from trtsmith.formats.generation import STEP
from trtsmith.formats.hub_names import is_hub_name
from trtsmith.formats.options.commands import BuildSpec

_OPTIONS = {each.name: each for each in BuildSpec.declared() if each.kind.typed is not None}
_BACKSLASHES = "Write paths with / between folders, or put them in single quotes."


@dataclass(frozen=True)
class Model:
    name: str
    source: str
    output: Path
    keywords: dict[str, Any]  # With paths that hold in any current folder.
    table: dict[str, Any]  # As the file has it, so that it is the same in every checkout.

    @property
    def plan(self) -> Path:
        """The engine whose manifest records what it was made from."""
        return self.output / f"{STEP}.engine" if names_a_bundle(self.output) else self.output


def read_project(path: PathLike) -> list[Model]:
    file = existing_file(path, "project file")
    text = read_text(file)
    try:
        document = msgspec.toml.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        hint = _BACKSLASHES if "\\" in text else "Mend that line."
        raise InputError(f"'{file}' is not valid TOML: {error}. {hint}") from error
    _require_known(document, ("defaults", "models"), f"'{file}'")
    defaults, tables = document.get("defaults", {}), document.get("models")
    if not tables or not isinstance(tables, dict):
        raise InputError(f"'{file}' has no models. Add a table such as [models.detector].")
    known = "source", "output", *_OPTIONS
    _require_known(defaults, known, "[defaults]")
    models: list[Model] = []
    for name, table in tables.items():
        _require_known(table, known, f"[models.{name}]")
        models.append(_model(name, defaults | table, file.absolute().parent))
    return models


def _require_known(table: Any, known: Iterable[str], where: str) -> None:
    if not isinstance(table, dict):
        raise InputError(f"{where} must be a table of keys. Write its name in brackets.")
    by_flag = {o.flag[2:]: name for name, o in _OPTIONS.items() if name in known}
    for key in (key for key in table if key not in known):
        nearest = by_flag.get(key) or difflib.get_close_matches(key, list(known), 1, 0)[0]
        raise InputError(f"{where} has the unknown key {key!r}. The nearest known is {nearest!r}.")


def _model(name: str, table: dict[str, Any], folder: Path) -> Model:
    for key in ("source", "output"):
        if not isinstance(table.get(key), str):
            raise InputError(f"[models.{name}] has no {key}. Add a line such as {key} = 'PATH'.")

    for key, value in table.items():
        if key in _OPTIONS and _OPTIONS[key].kind.typed is bool and not isinstance(value, bool):
            raise InputError(f"In [models.{name}], {key} is {value!r}. Write true or false, bare.")
    if not isinstance(table.get("operators", {}), dict):
        raise InputError(f"In [models.{name}], write operators = {{'NAME' = 'FILE.onnx'}}.")

    def placed(value: Any, key: str) -> Any:
        if isinstance(value, list):
            return [placed(each, key) for each in value]
        if isinstance(value, dict):
            return {label: placed(each, key) for label, each in value.items()}
        if not isinstance(value, str):
            raise InputError(f"In [models.{name}], {key} takes a path, not {value!r}. Quote it.")
        if not value.isprintable():  # In double quotes, \n and \t are no folder's start.
            raise InputError(f"In [models.{name}], {key} is {value!r}. {_BACKSLASHES}")
        whole = os.path.normpath(folder / os.path.expanduser(value.replace("\\", "/")))
        return value if _names_no_file(key, value, whole) else whole

    keywords = {
        key: placed(value, key)
        if key not in _OPTIONS
        or (isinstance(value, str) if key == "labels" else _OPTIONS[key].kind.files)
        else value
        for key, value in table.items()
    }
    return Model(name, keywords.pop("source"), Path(keywords.pop("output")), keywords, table)


def names_a_module(text: str) -> bool:
    """Tell `package.module:function` from a file, and from a function in one."""
    module = text.rpartition(":")[0]
    importable = all(map(str.isidentifier, module.split("."))) and not module.endswith(".py")
    return len(module) > 1 and importable


def _names_no_file(key: str, value: str, whole: str) -> bool:
    if key == "python":  # It may be a program on the search path.
        return not os.path.exists(whole)
    if key == "source" and is_hub_name(value):
        return True
    return key in ("source", "operators") and names_a_module(value)
