"""What a PyTorch module tells of itself beyond its parameters: its config, and its first layer."""

import contextlib
import inspect
import json
import sys
from collections.abc import Mapping
from typing import Any

import torch

from trtsmith.core.tensors import PAST
from trtsmith.frontends.frameworks.opening import class_names

_CONVOLUTIONS = torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Conv3d
_COMPUTED = ("num_labels", "inputs_to_logits_ratio")
_TOKEN_TYPES = "token_type_ids"
_USUAL_SIDES = {1: 1024, 2: 224, 3: 64}  # By a convolution's number of axes.


def library_of(module: torch.nn.Module) -> str | None:
    bases = class_names(module)
    if "transformers.PreTrainedModel" in bases:
        return "transformers"
    return "diffusers" if "diffusers.ModelMixin" in bases else None


def library_facts(module: Any) -> dict[str, Any] | None:
    """Return, as plain data, what a pipeline of transformers or diffusers reads of its model."""
    if (library := library_of(module)) is None:
        return None
    config = dict(module.config) if library == "diffusers" else _settings(module.config)
    names = "main_input_name", "base_model_prefix", "input_modalities"
    attributes = {name: getattr(module, name) for name in names if hasattr(type(module), name)}
    facts = {"name": library, "model": type(module).__name__, "config": config}
    text = json.dumps(facts | {"attributes": attributes}, default=str)
    return json.loads(text, object_hook=_without_origin)


def unread_inputs(module: Any) -> list[str]:
    """Name the token types, if a tokenizer's would end unread in the model's `**kwargs`.

    That is sure only where all layers are transformers' own, and their files never name them.
    """
    files = {type(each).__module__ for each in module.modules()}
    own = [name for name in files if not name.startswith("torch.")]
    if not (own and all(name.startswith("transformers.") for name in own)):
        return []
    with contextlib.suppress(OSError):
        if not any(_TOKEN_TYPES in inspect.getsource(sys.modules[name]) for name in own):
            return [_TOKEN_TYPES]
    return []


def _without_origin(settings: dict[str, Any]) -> dict[str, Any]:
    """Blank the folder that the model was loaded from, as the manifest is shipped."""
    return {key: "" if key.endswith("name_or_path") else value for key, value in settings.items()}


def _settings(config: Any) -> dict[str, Any]:
    """Add to a config's fields its aliases, and what pipelines need it to compute."""
    names = (name for name in (*config.attribute_map, *_COMPUTED) if hasattr(config, name))
    return config.to_dict() | {name: getattr(config, name) for name in names}


def generates(module: Any, example: Mapping[str, Any]) -> bool:
    """Tell whether it is a decoder of transformers that is set to keep a key-value cache."""
    if library_of(module) != "transformers" or not module.can_generate():
        return False
    keeps = example.get("use_cache", getattr(module.config, "use_cache", False))
    if example.get(PAST) is not None:  # Plain tuples, which are inputs like any other.
        return False
    return bool(keeps) and not getattr(module.config, "is_encoder_decoder", False)


def most_tokens(module: Any) -> int | None:
    return _size(module, "max_position_embeddings")


def likely_axes(module: torch.nn.Module) -> tuple[int | None, ...] | None:
    """Guess the first input's axes after the batch from the first layer. None is a length."""
    for layer in module.modules():
        if isinstance(layer, torch.nn.Embedding):
            return (None,)
        if isinstance(layer, torch.nn.Linear):
            return (layer.in_features,)
        if isinstance(layer, torch.nn.RNNBase) and layer.batch_first:
            return None, layer.input_size
        if isinstance(layer, _CONVOLUTIONS):
            rank = len(layer.kernel_size)
            side = _size(module, "image_size") or _size(module, "sample_size")
            return layer.in_channels, *[side or _USUAL_SIDES[rank]] * rank
    return None


def _size(module: Any, name: str) -> int | None:
    size = getattr(module.config, name, None) if library_of(module) else None
    return size if isinstance(size, int) and size > 0 else None
