"""PyTorch's files and live modules."""

import copy
from typing import Any

import torch

from trtsmith.errors import InputError
from trtsmith.frontends.frameworks import pickles
from trtsmith.frontends.frameworks.adapter import (
    Adapter,
    Declared,
    Parameters,
    require,
    summary,
    weights_alone,
)
from trtsmith.frontends.frameworks.checkpoints import find_state
from trtsmith.frontends.frameworks.opening import Origin, class_names, imported
from trtsmith.frontends.frameworks.torch.function import TorchFunction
from trtsmith.frontends.frameworks.torch.model import TorchModel, TorchProgram


def adapt(model: Any, example: Any, owned: bool) -> Adapter:
    if isinstance(model, torch.export.ExportedProgram):
        return TorchProgram(model)
    wrappers = torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel
    while isinstance(model, wrappers) or hasattr(model, "_orig_mod"):  # The latter is compiled.
        model = model.module if isinstance(model, wrappers) else model._orig_mod
    bases = class_names(model)
    if "ultralytics.Model" in bases:
        return adapt(model.model, example, owned)
    model = model if owned else _copy(model)
    if "ultralytics.BaseModel" in bases:
        return _ultralytics(model, example)
    return TorchModel(model, example)


def adapt_function(function: Any) -> Adapter:
    return TorchFunction(_copy(function) if isinstance(function, torch.nn.Module) else function)


def load_function(origin: Origin, _: Any) -> Adapter:
    return adapt_function(imported(origin))


def _copy(module: torch.nn.Module) -> torch.nn.Module:
    held = (value for part in module.modules() for value in vars(part).values())
    computed = [t for t in held if isinstance(t, torch.Tensor) and not t.is_leaf]  # By weight norm.
    try:
        return copy.deepcopy(module, {id(tensor): tensor.detach().clone() for tensor in computed})
    except Exception as error:
        raise InputError(
            f"The module cannot be copied, and trtsmith works on a copy. {summary(error)} "
            "Give a factory, as in models.py:make_model, with --weights."
        ) from error


def _read(path: str, allow_pickle: bool) -> Any:
    with open(path, "rb") as file:
        if file.read(9)[8:] == b"{":
            return require("safetensors.torch").load_file(path)
    with pickles.only_data(path, allow_pickle):
        return torch.load(path, map_location="cpu", weights_only=False)


def load_weights(model: torch.nn.Module, origin: Origin) -> None:
    state = model.state_dict(keep_vars=True)
    content = _read(str(origin.weights), origin.allow_pickle)
    aliases: dict[int, list[str]] = {}
    for name, tensor in state.items():
        aliases.setdefault(id(tensor), []).append(name)
    tied = [names for names in aliases.values() if len(names) > 1]  # Files may hold one of each.
    optional = {name for name in state if name.endswith("num_batches_tracked")}.union(*tied)
    needed = {name: tensor for name, tensor in state.items() if name not in optional}
    found = find_state(content, needed, optional, str(origin.weights), origin.weights_key)
    if absent := [names[0] for names in tied if found.keys().isdisjoint(names)]:
        raise InputError(f"'{origin.weights}' has no weight {absent[0]!r}. Check the factory.")
    model.load_state_dict(found, strict=False)


def load_script(origin: Origin, example: Any) -> Adapter:
    return TorchModel(torch.jit.load(origin.path, map_location="cpu"), example)


def load_program(origin: Origin, _: Any) -> Adapter:
    with pickles.only_data(origin.path, origin.allow_pickle), open(origin.path, "rb") as file:
        return TorchProgram(torch.export.load(file))


def load_pickle(origin: Origin, example: Any) -> Adapter:
    content = _read(origin.path, origin.allow_pickle)
    nested = [content.get(key) for key in ("ema", "model")] if isinstance(content, dict) else []
    for model in (content, *nested):
        if isinstance(model, torch.nn.Module):
            return adapt(model, example, owned=True)
    raise weights_alone(origin.path)


def load_ultralytics(origin: Origin, example: Any) -> Adapter:
    return adapt(require("ultralytics").YOLO(origin.path), example, owned=True)


class _Detector(torch.nn.Module):
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        result = self.network(images)
        results = result if isinstance(result, tuple | list) else [result]
        return {f"output{index}": tensor for index, tensor in enumerate(results)}


def _ultralytics(network: Any, example: Any) -> Adapter:
    """Adapt it with the names of Ultralytics' own exports: `images` and `output0`."""
    network = network.eval().float().fuse(verbose=False)
    for layer in network.modules():
        if hasattr(layer, "export"):  # A head, which then gives its predictions alone.
            layer.export, layer.format, layer.dynamic = True, "onnx", True
        if hasattr(layer, "forward_split"):
            layer.forward = layer.forward_split
    adapter = TorchModel(_Detector(network), example)
    settings = getattr(network, "args", {})
    size = (settings if isinstance(settings, dict) else vars(settings)).get("imgsz", 640)
    sides = tuple(size) if isinstance(size, list | tuple) else (size, size)
    channels = network.yaml.get("channels", network.yaml.get("ch", 3))
    stated = {
        "task": require("ultralytics.nn.tasks").guess_model_task(network),
        "head": type(network.model[-1]).__name__,
        "names": network.names,
        "stride": int(max(getattr(network, "stride", [32]))),
        "imgsz": list(sides),
        "channels": channels,
        "end2end": getattr(network, "end2end", False),
    }
    if shape := getattr(network.model[-1], "kpt_shape", None):
        stated["kpt_shape"] = list(shape)
    adapter.metadata = tuple((key, str(value)) for key, value in stated.items())
    if example is None:
        images = Declared("images", "float32", usual=(1, channels, *sides))
        adapter.parameters = Parameters((images,))
    return adapter
