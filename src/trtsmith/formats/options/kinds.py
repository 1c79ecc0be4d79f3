"""The kinds of value that options take: how each is read, and how it is spelled again."""

import contextlib
import math
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from trtsmith.core import shapes, units
from trtsmith.core.files import plugin_files
from trtsmith.core.tensors import as_names
from trtsmith.errors import InputError
from trtsmith.formats.options import named_sizes

PORTABLE = "portable"  # The target that covers every GPU from Ampere on.


@dataclass(frozen=True)
class Kind:
    """`parse` reads a keyword's or a flag's value. It must also accept what it returns."""

    placeholder: str  # Stands for the value in the help.
    typed: Any = str  # Its type on the command line, or None if only Python can give it.
    parse: Callable[[Any], Any] = lambda value: value
    spell: Callable[[Any], Iterable[Any]] = lambda value: [value]  # One for each use of the flag.
    takes: str = "a value of another kind"  # For the error, when `parse` fails with no words.
    in_python: str = ""
    files: Literal["read", "written"] | None = None  # What a job does with the files that it names.

    def words(self, flag: str, value: Any) -> list[str]:
        if self.typed is bool:
            return [flag if value else f"--no-{flag[2:]}"]
        return [word for each in self.spell(value) for word in (flag, str(each))]


def _flat(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    nested = isinstance(value, Sequence) and not isinstance(value, str)
    return [item for part in value for item in _flat(part)] if nested else [value]


def _numbers(value: Any) -> tuple[float, ...]:
    numbers = tuple(map(float, value.split(",") if isinstance(value, str) else _flat(value)))
    if isinstance(value, bool) or not numbers or not all(map(math.isfinite, numbers)):
        raise ValueError(value)
    return numbers


def _number(value: Any) -> float:
    (number,) = _numbers(value)
    return number


def _switch(value: Any) -> bool:
    if isinstance(value, str) or value not in (True, False):
        raise TypeError(value)
    return bool(value)


def _count(value: Any) -> int:
    count = min(float(value), shapes.LARGEST_SIZE)
    if isinstance(value, bool) or count != int(count):
        raise ValueError(value)
    return int(count)


def _seconds(value: Any) -> float:
    if isinstance(value, bool) or not float(value) >= 0:
        raise ValueError(value)
    return float(value)


def _device(value: Any) -> int | str:
    with contextlib.suppress(TypeError, ValueError):
        return value if value == "cpu" else _count(value)
    raise InputError(f"{value!r} is not a device. Give a GPU's index, or 'cpu'.")


def _of_type(*types: type) -> Callable[[Any], Any]:
    def parse(value: Any) -> Any:
        if not isinstance(value, types):
            raise TypeError(value)
        return value

    return parse


def _endings(value: Any) -> tuple[str, ...]:
    names = value if isinstance(value, list | tuple) else str(value).split(",")
    return tuple(str(name).strip(" _-").lower() for name in names)


def _columns(value: Any) -> tuple[str, ...]:
    names = tuple(value.split(",") if isinstance(value, str) else value)
    if len(names) > 2 or not all(isinstance(name, str) and name for name in names):
        raise ValueError(value)
    return names


def _targets(value: Any) -> tuple[str, ...]:
    names = (re.sub(r"[._ ]", "", name.lower()) for name in ",".join(as_names(value)).split(","))
    unique = tuple(dict.fromkeys(f"sm{n}" if n.isdigit() else n for n in names if n))
    if PORTABLE in unique and len(unique) > 1:
        raise InputError("The target 'portable' cannot be combined with others. Drop one.")
    return unique


def _version(value: Any) -> str:
    if isinstance(value, float):  # 10.10 would be 10.1.
        raise TypeError(value)
    if tuple(map(int, f"{value}.0".split("."))) < (8, 5):
        raise ValueError(value)
    return str(value)


def _callable(value: Any) -> Any:
    if not callable(value):
        raise TypeError(value)
    return value


def _sides(value: Any) -> tuple[shapes.Range, ...]:
    sides = shapes.parse_axes(value)
    if len(sides) != 2 or not all(side.min for side in sides):
        raise ValueError(value)
    return sides


def _labels(value: Any) -> Any:
    if isinstance(value, Mapping):
        return tuple(str(value[index]) for index in sorted(value, key=int))
    return value if isinstance(value, str | os.PathLike) else tuple(map(str, value))


def _absolute(value: Any) -> list[str]:
    return [os.path.abspath(value)] if isinstance(value, str | os.PathLike) and value else []


def _commas(value: Any) -> list[str]:
    return [shapes.spell(_flat(value))]


def _functions(value: Any) -> dict[str, Any]:
    named = isinstance(value, Mapping)
    given = dict(value) if named else dict(text.partition("=")[::2] for text in as_names(value))
    if not all(isinstance(name, str) and name and function for name, function in given.items()):
        raise ValueError(value)
    return given


def spell_function(function: Any) -> str:
    """Name a file by its whole path, and a live object in angle brackets."""
    if not isinstance(function, str | os.PathLike):
        return f"<{getattr(function, '__name__', type(function).__name__)}>"
    file = (text := os.fspath(function)).rpartition(":")[0]
    in_module = file and not file.lower().endswith(".py") and not os.path.exists(text)
    return text if in_module else os.path.abspath(text)


def names(placeholder: str) -> Kind:
    return Kind(placeholder, list[str], as_names, list, "a name, or a list of names")


def pairs(placeholder: str) -> Kind:
    def parse(value: Any) -> dict[str, Any]:
        named = isinstance(value, Mapping)
        return dict(value) if named else dict(t.rpartition("=")[::2] for t in as_names(value))

    def spell(value: dict[str, Any]) -> list[str]:
        plain = (each.__name__ if isinstance(each, type) else each for each in value.values())
        return [f"{name}={_commas(each)[0]}" for name, each in zip(value, plain, strict=True)]

    return Kind(placeholder, list[str], parse, spell, "a dict by name", "A dict by name.")


def choice(choices: Iterable[Any], refusal: str) -> Kind:
    """Make a kind that takes one of these values. `refusal` follows a wrong one in the error."""
    listed, numeric = list(choices), isinstance(choices, range)

    def parse(value: Any) -> Any:
        if isinstance(value, bool) or value not in listed:
            allowed = f"{listed[0]} to {listed[-1]}" if numeric else ", ".join(map(str, listed))
            raise InputError(f"{value!r} {refusal}. Choose from {allowed}.")
        return listed[listed.index(value)]  # JSON cannot hold its equal from NumPy.

    return Kind("N" if numeric else "|".join(map(str, listed)), type(listed[0]), parse)


class _Shapes(Kind):
    def words(self, flag: str, value: Any) -> list[str]:
        first, *rest = (
            [f"{name}={shapes.spell(axes)}" for name, axes in profile.items()] for profile in value
        )
        flags = [(flag, each) for each in first] or [("--profile", "")]
        flags += [("--profile", ";".join(profile)) for profile in rest]
        return [word for pair in flags for word in pair]


SWITCH = Kind("", bool, _switch, takes="True or False")
EITHER_WAY = replace(SWITCH)  # A switch that may also be left open.
VERSION = Kind("N.M", str, _version, takes="a version from 8.5 on, such as '10.3'")
TEXT = Kind("NAME", str, _of_type(str), takes="a text")
COUNT = Kind("N", int, _count, takes="a whole number")
DEVICE = Kind("N|cpu", str, _device)
TIME_LIMIT = Kind("SECONDS", float, _seconds, takes="a number of seconds, from 0 up")
NUMBER = Kind("X", float, _number, takes="a number")
NUMBERS = Kind("X,Y,...", str, _numbers, _commas, "numbers, with commas between them")
ENDINGS = Kind("flair,t1", str, _endings, _commas)
COLUMNS = Kind("A[,B]", str, _columns, lambda names: [",".join(names)], "one name, or two")
SIZE = Kind("SIZE", str, units.parse_bytes)
PATH = Kind("PATH", Path, _of_type(str, os.PathLike), _absolute, "a path", files="read")
OUTPUT = replace(PATH, files="written")
PROGRAM = Kind("PATH", str, os.fspath, lambda p: _absolute(shutil.which(p) or p), files="read")
DATA = Kind(
    "PATH",
    Path,
    spell=_absolute,
    in_python="Or an array, a dict, or an iterable of them.",
    files="read",
)
PLUGINS = Kind("LIBRARY", list[Path], plugin_files, list, files="read")
FUNCTIONS = Kind(
    "NAME=FUNCTION",
    list[str],
    _functions,
    lambda value: [f"{name}={spell_function(function)}" for name, function in value.items()],
    "NAME=FILE.py:FUNCTION or NAME=FILE.onnx",
    "A dict by name. A PyTorch function, a FunctionProto or a ModelProto serves too.",
    files="read",
)
TARGETS = Kind("smNN", list[str], _targets, list)
RANGE = Kind("MIN:OPT:MAX", str, shapes.parse_range)
SIDES = Kind(
    "H,W", str, _sides, lambda sides: [shapes.spell(sides)], "a height and a width, like 1080,1920"
)
LABELS = Kind("FILE", Path, _labels, _absolute, "a file", "Or the names themselves.", files="read")
BATCHES = Kind("1,2,4", str, shapes.parse_batches, _commas)
NAMED_SIZES = Kind(
    "NAME=AXES",
    list[str],
    named_sizes.parse_sizes,
    lambda sizes: map(named_sizes.spell_size, sizes),
    "a list of shapes, such as [(1, 64), (8, 128)]",
    "A list of shapes, or of dicts by input name.",
)
SHAPES = _Shapes(
    "NAME=AXES",
    list[str],
    shapes.parse_profiles,
    in_python="A dict by input name, or a list of dicts for several profiles.",
)
HOOK = Kind("", None, _callable, lambda _: [], "a function")
PYTHON_ONLY = Kind("", None, spell=lambda _: [])
