"""A model's file, factory or live object, as an adapter."""

import importlib
import importlib.machinery
import importlib.util
import random
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trtsmith.errors import InputError
from trtsmith.frontends.frameworks.adapter import Adapter, reading, require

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


@dataclass(frozen=True)
class LiveFunction:
    """A PyTorch function of the caller's, for an operator of their own."""

    function: Callable[..., Any]


Functions = Mapping[str, Origin | LiveFunction | None]  # By operator. None for an ONNX function.


def class_names(model: Any) -> set[str]:
    """Name its classes as PACKAGE.CLASS, so that none has to be imported."""
    return {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in type(model).__mro__}


def framework_of(model: Any) -> str | None:
    return next((name for name, bases in _BASES.items() if bases & class_names(model)), None)


def loaders_of(framework: str) -> Any:
    require(framework)
    module = f"{framework}.loading" if framework in _BASES else f"libraries.{framework}"
    return importlib.import_module(f"trtsmith.frontends.frameworks.{module}")


def open_model(model: Any, example: Any, functions: Functions) -> Adapter:
    """Load an `Origin`, or wrap a caller's own model and leave it as it is.

    The functions come first, as their files may register the operators that the model needs.
    """
    found = {name: _function(each) if each else None for name, each in functions.items()}
    if isinstance(model, Origin):
        adapter = _load(model, example)
    elif isinstance(model, LiveFunction):
        adapter = loaders_of("torch").adapt_function(model.function)
    else:
        adapter = loaders_of(str(framework_of(model))).adapt(model, example, owned=False)
    adapter.use_equivalents(found)
    return adapter


def _function(given: Origin | LiveFunction) -> Any:
    if isinstance(given, LiveFunction):
        return given.function
    sys.path.append(str(Path.cwd()))
    with reading(f"{given.path}:{given.name}", "Check the file that --operator names."):
        return imported(given)


def _load(origin: Origin, example: Any) -> Adapter:
    if origin.name or origin.allow_pickle:  # For the classes that a factory or a pickle names.
        sys.path.append(str(Path.cwd()))
    if origin.framework:
        loader = getattr(loaders_of(origin.framework), f"load_{origin.kind}")
        with reading(origin.path, *(["Check that file."] if origin.name else [])):
            return loader(origin, example)
    with reading(f"{origin.path}:{origin.name}", "The factory must work with no arguments."):
        model = _call_factory(origin)
    if not (framework := framework_of(model)):
        raise InputError(
            f"The factory {origin.name!r} returned a {type(model).__name__}. "
            "Make it return a PyTorch module, a Paddle layer or a Keras model."
        )
    loaders = loaders_of(framework)
    if origin.weights:
        with reading(origin.weights):
            loaders.load_weights(model, origin)
    return loaders.adapt(model, example, owned=True)


def _call_factory(origin: Origin) -> Any:
    found = imported(origin)
    _seed()
    return found if framework_of(found) else found()


def imported(origin: Origin) -> Any:
    """Return what FILE.py:NAME or package.module:NAME names."""
    if origin.path.lower().endswith(".py"):
        found = _import_file(Path(origin.path).absolute())
    else:
        found = importlib.import_module(origin.path)
    for part in str(origin.name).split("."):
        if not hasattr(found, part):
            raise InputError(f"'{origin.path}' defines no {origin.name!r}. Check the name.")
        found = getattr(found, part)
    return found


def _import_file(file: Path) -> Any:
    """Run it only once, since an operator cannot be registered twice."""
    name = file.stem
    while name in sys.modules:
        if Path(getattr(sys.modules[name], "__file__", None) or "").resolve() == file.resolve():
            return sys.modules[name]
        name = f"_{name}"
    sys.path.insert(0, str(file.parent))
    loader = importlib.machinery.SourceFileLoader(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(sys.modules[name])
    except BaseException:
        del sys.modules[name]
        raise
    return sys.modules[name]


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
