"""Paddle's files and live layers."""

import copy
import types
from typing import Any

import paddle

from trtsmith.errors import InputError
from trtsmith.frontends.frameworks import pickles
from trtsmith.frontends.frameworks.adapter import Adapter, Declared
from trtsmith.frontends.frameworks.checkpoints import find_state
from trtsmith.frontends.frameworks.opening import Origin
from trtsmith.frontends.frameworks.paddle.model import PaddleLayer, PaddleSaved


def adapt(layer: Any, example: Any, owned: bool) -> Adapter:
    if isinstance(layer, paddle.DataParallel):
        layer = layer._layers
    if type(layer).__name__.endswith("TranslatedLayer"):
        raise InputError("This layer was loaded from a saved model. Give that model's path.")
    static = getattr(layer.forward, "function_spec", None)  # Left by `paddle.jit.to_static`.
    if example is None and static and static.input_spec:
        example = tuple(paddle.utils.map_structure(_declare, list(static.input_spec)))
    layer = layer if owned else copy.deepcopy(layer)
    for part in layer.sublayers(include_self=True):
        if dynamic := getattr(part.forward, "dygraph_function", None):
            part.forward = types.MethodType(getattr(dynamic, "__func__", dynamic), part)
    return PaddleLayer(layer, example)


def _declare(spec: Any) -> Any:
    return Declared.of_spec(spec) if isinstance(spec, paddle.static.InputSpec) else spec


def load_weights(layer: Any, origin: Origin) -> None:
    with pickles.only_data(origin.weights, origin.allow_pickle):
        content = paddle.load(origin.weights)
    state = find_state(content, layer.state_dict(), (), str(origin.weights), origin.weights_key)
    layer.set_state_dict(state)


def load_saved(origin: Origin, _: Any) -> Adapter:
    return PaddleSaved(origin.path, str(origin.weights))
