"""A model's file, factory or live object, as an adapter."""

import importlib
import importlib.machinery
import importlib.util
import random
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trtsmith.errors import InputError
from trtsmith.frameworks.adapter import Adapter, reading, require

# Each framework's module here has `adapt`, `load_weights` and a loader for each kind of file.
_BASES = {  # Keras first: on another backend its layer is a PyTorch module too.
    "tensorflow": {
        "keras.Layer", "tf_keras.Layer", "tensorflow.Module", "tensorflow.ConcreteFunction",
        "tensorflow.AutoTrackable",
    },
    "torch": {"ultralytics.Model", "torch.Module", "torch.ExportedProgram"},
    "paddle": {"paddle.Layer"},
}  # fmt: skip


@dataclass(frozen=True)
class Origin:
    """Where a model comes from. Paths are strings, as Path's pickles vary with the Python."""

    framework: str | None  # None for a factory, which has to be called to find out.
    kind: str  # Names the loader: `load_KIND`.
    path: str
    name: str | None = None  # The factory's.
    weights: str | None = None
    weights_key: str | None = None
    allow_pickle: bool = False


def class_names(model: Any) -> set[str]:
    """Name its classes as PACKAGE.CLASS, so that none has to be imported."""
    return {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in type(model).__mro__}


def framework_of(model: Any) -> str | None:
    return next((name for name, bases in _BASES.items() if bases & class_names(model)), None)


def _loaders(framework: str) -> Any:
    require(framework)
    return importlib.import_module(f"trtsmith.frameworks.{framework}_loading")


def adapt(model: Any, example: Any) -> Adapter:
    """Wrap a caller's own model, and leave it as it is."""
    return _loaders(str(framework_of(model))).adapt(model, example, owned=False)


def load(origin: Origin, example: Any) -> Adapter:
    if origin.name or origin.allow_pickle:  # For the classes that a factory or a pickle names.
        sys.path.append(str(Path.cwd()))
    if origin.framework:
        loader = getattr(_loaders(origin.framework), f"load_{origin.kind}")
        with reading(origin.path):
            return loader(origin, example)
    with reading(f"{origin.path}:{origin.name}", "The factory must work with no arguments."):
        model = _call_factory(origin)
    if not (framework := framework_of(model)):
        raise InputError(
            f"The factory {origin.name!r} returned a {type(model).__name__}. "
            "Make it return a PyTorch module, a Paddle layer or a Keras model."
        )
    loaders = _loaders(framework)
    if origin.weights:
        with reading(origin.weights):
            loaders.load_weights(model, origin)
    return loaders.adapt(model, example, owned=True)


def _call_factory(origin: Origin) -> Any:
    if origin.path.lower().endswith(".py"):
        file = Path(origin.path).absolute()
        sys.path.insert(0, str(file.parent))
        name = file.stem if file.stem not in sys.modules else f"_{file.stem}"
        loader = importlib.machinery.SourceFileLoader(name, str(file))
        spec = importlib.util.spec_from_file_location(name, file, loader=loader)
        assert spec is not None
        found: Any = sys.modules.setdefault(name, importlib.util.module_from_spec(spec))
        loader.exec_module(found)
    else:
        found = importlib.import_module(origin.path)
    for part in str(origin.name).split("."):
        if not hasattr(found, part):
            raise InputError(f"'{origin.path}' defines no {origin.name!r}. Check the name.")
        found = getattr(found, part)
    _seed()
    return found if framework_of(found) else found()


def _seed() -> None:
    # So that a factory with random weights gives `verify` the model that it gave `build`.
    random.seed(0)
    np.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
    if paddle := sys.modules.get("paddle"):
        paddle.seed(0)
    for name in ("keras", "tf_keras"):
        if keras := sys.modules.get(name):
            keras.utils.set_random_seed(0)
