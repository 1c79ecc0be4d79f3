"""Refuses a project in which one model would write over another's files."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from trtsmith.api.project.file import Model
from trtsmith.core.contents import files_under
from trtsmith.core.staging import identity
from trtsmith.errors import InputError, TrtsmithError
from trtsmith.formats.options.commands import BuildSpec
from trtsmith.formats.planfile import engine_files
from trtsmith.formats.recipe_options import with_recipe
from trtsmith.frontends.hub.source_files import source_files

# What one model saves for a later one to read: by the key that writes it, the key that reads it.
_HANDED_ON = {"save_onnx": "source", "save_calibration": "calibration", "output": "recipe"}


def require_apart(models: Sequence[Model], project: Path) -> None:
    writers: dict[str, tuple[Model, str]] = {}
    for model in models:
        for key, file in _written(model):
            other, _ = writers.setdefault(identity(file), (model, key))
            if other is not model:
                raise InputError(
                    f"{other.name!r} and {model.name!r} have the same {key}, '{file}'. Rename one."
                )
    if found := writers.get(identity(project)):
        raise InputError(f"The {found[1]} of {found[0].name!r} is the project file. Rename it.")
    for place, model in enumerate(models):
        recipe = model.keywords.get("recipe")
        if recipe and writers.get(identity(Path(recipe)), (None,))[0] is model:
            raise InputError(
                f"The recipe of {model.name!r} is its own manifest, which each build replaces. "
                "Copy that file, and name the copy."
            )
        for file in _read(model):
            if not (found := writers.get(identity(file))) or (writer := found[0]) is model:
                continue
            taken = {"source": model.source, **model.keywords}.get(_HANDED_ON.get(found[1], ""))
            if not (taken and Path(taken) == file and writer in models[:place]):
                raise InputError(
                    f"{model.name!r} reads '{file}', which {writer.name!r} would replace with its "
                    f"{found[1]}. Rename that."
                )


def _written(model: Model) -> Iterator[tuple[str, Path]]:
    yield from (("output", file) for file in engine_files(model.output))
    for each in BuildSpec.declared():
        if each.kind.files == "written" and each.name in model.keywords:
            yield each.name, Path(model.keywords[each.name])


def _read(model: Model) -> Iterator[Path]:
    yield from (Path(each) for each in (model.source, model.keywords.get("recipe")) if each)
    with contextlib.suppress(TrtsmithError):  # Its own build will say what is wrong.
        spec = with_recipe(model.keywords)[0]
        yield from (file for path in spec.files("read") for file in (path, *files_under(path)))
        yield from source_files(model.source, spec)
