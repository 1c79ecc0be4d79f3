"""TensorFlow's and Keras's files and live models."""

import contextlib
import inspect
import json
import zipfile
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from trtsmith.core import trees
from trtsmith.errors import InputError
from trtsmith.frontends.frameworks import pickles
from trtsmith.frontends.frameworks.adapter import Adapter, require, weights_alone
from trtsmith.frontends.frameworks.calling import Calling
from trtsmith.frontends.frameworks.opening import Origin
from trtsmith.frontends.frameworks.tensorflow import graph
from trtsmith.frontends.frameworks.tensorflow.model import FrozenGraph, TensorFlowFunction, declare


def adapt(model: Any, example: Any, owned: bool) -> Adapter:
    # Nothing here leaves a model changed, so none is copied.
    if hasattr(model, "signatures"):
        return _saved_model(model)
    if hasattr(model, "structured_input_signature"):
        return _concrete(model, model)
    if not hasattr(model, "call"):
        return _by_parameters(model, model, Calling.of(model.__call__, example))
    backends = ("keras.src.backend.torch", "keras.src.backend.jax")
    if any(base.__module__.startswith(backends) for base in type(model).__mro__):
        raise InputError(
            "This Keras model does not run on TensorFlow. Save it as a .keras file, and give that."
        )

    def infer(*leading: Any, **keywords: Any) -> Any:
        with _in_fp32(model):
            return model(*leading, **keywords, training=False)

    if (symbolic := _symbolic_inputs(model)) is None:
        own = inspect.signature(model.call).parameters.values()
        calling = Calling((p for p in own if p.name != "training"), example)
        return _by_parameters(infer, model, calling)
    tree, tensors = trees.flatten(symbolic, lambda _, tensor: tensor._keras_history[0].name)
    return TensorFlowFunction(
        lambda given: infer(trees.rebuild(tree, given)),
        model,
        declare(tensors),
        tuple(tensor._keras_history[0].name for tensor in model.outputs),
    )


@contextlib.contextmanager
def _in_fp32(model: Any) -> Iterator[None]:
    """Set a mixed policy aside for one call. The build then chooses the types."""
    with contextlib.ExitStack() as stack:
        for layer in getattr(model, "_flatten_layers", tuple)():
            is_settable = getattr(getattr(type(layer), "dtype_policy", None), "fset", None)
            if is_settable and layer.dtype_policy.name.startswith("mixed_"):
                stack.callback(setattr, layer, "dtype_policy", layer.dtype_policy)
                layer.dtype_policy = "float32"
        yield


def _symbolic_inputs(model: Any) -> Any:
    """Return those of a functional or a built sequential model, nested as it takes them."""
    if not getattr(model, "inputs", None):
        return None
    nested = getattr(model, "_inputs_struct", getattr(model, "_nested_inputs", None))
    return model.inputs[0] if nested is None else nested


def _by_parameters(function: Any, owner: Any, calling: Calling) -> Adapter:
    return TensorFlowFunction(lambda x: calling.call(function, x), owner, calling.parameters)


def _concrete(function: Any, owner: Any, order: list[str] | None = None) -> Adapter:
    def name(route: trees.Route, spec: Any) -> str:
        return route[1] if route[0] == 1 and len(route) == 2 else spec.name or f"input_{route[1]}"

    tree, specs = trees.flatten(function.structured_input_signature, name)

    def call(given: dict[str, Any]) -> Any:
        leading, keywords = trees.rebuild(tree, given)
        result = function(*leading, **keywords)
        return dict(sorted(result.items())) if isinstance(result, dict) else result

    return TensorFlowFunction(call, owner, declare({n: specs[n] for n in order or specs}))


def _saved_model(loaded: Any) -> Adapter:
    names = [name for name in loaded.signatures if not name.startswith("__")]
    if "serving_default" not in names and len(names) != 1:
        raise InputError(
            f"The SavedModel has the signatures {names}, and none is 'serving_default'. "
            "Save it again with the one to convert."
        )
    signature = loaded.signatures["serving_default" if "serving_default" in names else names[0]]
    keywords = sorted(signature.structured_input_signature[1])
    orders = (order for order in _input_orders(loaded) if sorted(order) == keywords)
    return _concrete(signature, loaded, next(orders, keywords))


def _input_orders(loaded: Any) -> Iterator[list[str]]:
    # A signature forgets the order of its inputs. The function that it wraps remembers.
    for member in vars(loaded).values():
        for function in getattr(member, "concrete_functions", ()):
            specs = tf.nest.flatten(function.structured_input_signature)
            yield [str(spec.name) for spec in specs if isinstance(spec, tf.TensorSpec)]


def load_weights(model: Any, origin: Origin) -> None:
    model.load_weights(origin.weights)


def load_saved(origin: Origin, _: Any) -> Adapter:
    return _saved_model(tf.saved_model.load(origin.path))


def load_frozen(origin: Origin, _: Any) -> Adapter:
    return FrozenGraph(graph.read(origin.path))


def load_keras(origin: Origin, example: Any) -> Adapter:
    version, config = _keras_header(origin.path)
    if config is None:
        raise weights_alone(origin.path)
    if not origin.allow_pickle and _has_lambda(config):
        raise pickles.refusal(origin.path, "a Lambda layer")
    keras = require("keras")
    if version.startswith(("1.", "2.")) and not keras.__version__.startswith("2."):
        keras = require("tf_keras")
    try:
        with pickles.only_data(origin.path, origin.allow_pickle):
            model = keras.models.load_model(
                origin.path, compile=False, safe_mode=not origin.allow_pickle
            )
    except (TypeError, ValueError) as error:
        if not any(words in str(error) for words in ("Could not locate", "Unknown layer")):
            raise
        raise InputError(
            f"'{origin.path}' uses a class of your own, which the file does not hold. Give a "
            "factory that imports it and loads the model: trtsmith build models.py:load_model"
        ) from error
    return adapt(model, example, owned=True)


def _keras_header(path: str) -> tuple[str, Any]:
    """Read the version of Keras that wrote the file, and the network's description."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            version = json.loads(archive.read("metadata.json"))["keras_version"]
            return version, json.loads(archive.read("config.json"))
    with require("h5py").File(path, "r") as file:
        version, config = file.attrs.get("keras_version", "2."), file.attrs.get("model_config")
    version = version.decode() if isinstance(version, bytes) else version
    return version, None if config is None else json.loads(config)


def _has_lambda(config: Any) -> bool:
    # Keras's safe mode does not cover every version and format.
    if isinstance(config, dict):
        is_one = config.get("class_name") in ("Lambda", "__lambda__")
        return is_one or _has_lambda([*config.values()])
    return isinstance(config, list) and any(map(_has_lambda, config))
