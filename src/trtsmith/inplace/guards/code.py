"""Identifies code: a library's by its file, and the user's own by its instructions."""

import dis
import functools
import hashlib
import sys
import types
from collections.abc import Iterator
from pathlib import Path


def is_pythons(module: str | None) -> bool:
    return (module or "builtins").partition(".")[0] in sys.stdlib_module_names


@functools.cache
def library_stamp(module: str | None) -> str | None:
    """Return what changes with an installed module, or None for one of the user's own."""
    package = (module or "").partition(".")[0]
    if package == "__main__" or not module:
        return None
    if is_pythons(module) or package == "trtsmith":
        return module
    top = vars(sys.modules[package]) if package in sys.modules else {}
    if not top.get("__file__"):
        return None
    home = Path(top["__file__"]).parents[1 if "__path__" in top else 0]
    if not _holds_installed_packages(home):
        return None
    file = Path(getattr(sys.modules.get(module), "__file__", None) or top["__file__"])
    content = hashlib.sha256(file.read_bytes()).hexdigest() if file.suffix == ".py" else ""
    return f"{module} {top.get('__version__')} {content}"


@functools.cache
def _holds_installed_packages(folder: Path) -> bool:
    return any(folder.glob("*.dist-info"))


def _within(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _within(constant)


def names_in(code: types.CodeType) -> list[str]:
    """List the globals and attributes that the code may read."""
    return list(dict.fromkeys(name for each in _within(code) for name in each.co_names))


def imported_by(function: types.FunctionType) -> list[types.ModuleType]:
    """List the loaded modules that `import` statements within the function may name."""
    parts = (function.__globals__.get("__package__") or "").split(".")
    packages = [".".join(parts[:depth]) for depth in range(len(parts) + 1)]
    names = (
        ".".join(filter(None, (package, name)))
        for name in _imports(function.__code__)
        for package in packages
    )
    found = (sys.modules.get(each) for name in names for each in (name.partition(".")[0], name))
    return [each for each in found if isinstance(each, types.ModuleType)]


@functools.lru_cache(4096)
def _imports(code: types.CodeType) -> list[str]:
    steps = (step for each in _within(code) for step in dis.get_instructions(each))
    return [step.argval for step in steps if step.opname == "IMPORT_NAME"]


def instructions(code: types.CodeType) -> str:
    """Hash what the code does, and not where it stands."""

    def spelled(constant: object) -> object:
        if isinstance(constant, frozenset):
            return sorted(map(repr, constant))
        return None if isinstance(constant, types.CodeType) else constant

    parts = [
        (each.co_code, each.co_names, each.co_varnames, [*map(spelled, each.co_consts)])
        for each in _within(code)
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()
