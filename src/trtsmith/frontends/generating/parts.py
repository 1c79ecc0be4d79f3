"""The parts of a bundle, as modules that call the whole model with a cache of our own.

Every size is fixed. An export keeps only what a part's outputs need, so each has its own weights.
"""

import contextlib
import inspect
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from transformers import Cache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from trtsmith.frontends.frameworks.torch.cache import PARAMETERS
from trtsmith.frontends.generating.attention import PlainAttention
from trtsmith.frontends.generating.choice import Choice, Tensors, in_whole_blocks

IN_FP32 = "/choice/*"  # The nodes that choose the token. Rounding there would only make ties.
_ALIGNED = 8  # A cache has a multiple of so many places, which TensorRT then reads at once.

Outputs = dict[str, dict[str, torch.Tensor]]


class _Layers(Cache):
    """Keys and values in turn. A token is written `here`, or else they are added as a layer.

    The model computes with FP32, whatever type the cache has.
    """

    def __init__(self, held: Sequence[torch.Tensor] = (), place: Any = 0, here: Any = None) -> None:
        super().__init__(layers=[])
        self._place, self._here = place, here
        for keys, values in zip(held[::2], held[1::2], strict=True):
            self._add(keys, values)

    def _add(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        facts = {"is_sliding": False, "is_compileable": False}
        self.layers.append(SimpleNamespace(keys=keys, values=values, **facts))

    def update(
        self, key_states: Any, value_states: Any, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Any, Any]:
        if layer_idx == len(self.layers):
            self._add(key_states, value_states)
            return key_states, value_states
        layer = self.layers[layer_idx]
        layer.keys = torch.where(self._here, key_states.to(layer.keys.dtype), layer.keys)
        column = value_states.to(layer.values.dtype).flatten(1)[..., None, None]
        layer.values = torch.where(self._here, column, layer.values)
        values = layer.values.reshape(*value_states.shape[:2], value_states.shape[3], -1)
        return layer.keys.float(), values.float().mT

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._place

    def named(self, prefix: str, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        tensors = (each for layer in self.layers for each in (layer.keys, layer.values))
        return {f"{prefix}_{index}": each.to(dtype) for index, each in enumerate(tensors)}

    def for_steps(self, places: int, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        """Return the cache as a step takes it, with room for so many tokens.

        Each of the values' channels lies as a head of its own, so its tokens are side by side.
        """
        held = self.named("cache", dtype)
        room = (0, 0, 0, places + -places % _ALIGNED - held["cache_0"].shape[2])
        for index, (name, each) in enumerate(held.items()):
            each = each.mT.flatten(1, 2)[..., None] if index % 2 else each
            held[name] = torch.nn.functional.pad(each, room)
        return held


class _OnePosition(torch.overrides.TorchFunctionMode):
    """Some models count positions up from the cache's length. In a step, that gives just one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.arange and len(args) == 2 and isinstance(args[0], torch.Tensor):
            return args[0].reshape(1)
        return func(*args, **(kwargs or {}))


def _call(model: Any, cache: Any, **inputs: Any) -> Any:
    taken = inspect.signature(model.forward).parameters
    optional = {"position_ids", "logits_to_keep"} - taken.keys()
    inputs = {name: value for name, value in inputs.items() if name not in optional}
    inputs[next((name for name in PARAMETERS if name in taken), PARAMETERS[-1])] = cache
    return model(**inputs, use_cache=True, return_dict=True)


def _additive(visible: torch.Tensor) -> torch.Tensor:
    """Make a mask by row, query and key, which the model then takes as it is."""
    return torch.where(visible, 0.0, torch.finfo(torch.float32).min)[:, None]


def _numbered(tensors: Mapping[str, torch.Tensor], prefix: str) -> list[torch.Tensor]:
    count = sum(name.startswith(f"{prefix}_") for name in tensors)
    return [tensors[f"{prefix}_{index}"] for index in range(count)]


def _with_values_turned(held: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Between the parts, values have their tokens last. A step then sums along the memory."""
    return [each.mT if index % 2 else each for index, each in enumerate(held)]


class Encoder(torch.nn.Module):
    """Gives the keys and values of each layer's cross-attention."""

    def __init__(self, model: Any, start: int, cached_as: torch.dtype) -> None:
        super().__init__()
        self.model, self._start, self._cached_as = model, start, cached_as

    def forward(self, **inputs: torch.Tensor) -> Outputs:
        cross = self.run(inputs)[1].cross_attention_cache.named("cross", self._cached_as)
        cross = dict(zip(cross, _with_values_turned(cross.values()), strict=True))
        if (mask := inputs.get("attention_mask")) is not None:
            cross["length"] = mask.sum(1, keepdim=True)
        return {"given": cross}

    def run(self, inputs: Tensors) -> tuple[Any, Any]:
        """Return the model's result for its first token, and the cache that this leaves."""
        first, cache = next(iter(inputs.values())), EncoderDecoderCache(_Layers(), _Layers())
        start = {
            "decoder_input_ids": torch.full((len(first), 1), self._start, device=first.device),
            "decoder_attention_mask": torch.zeros(len(first), 1, 1, 1, device=first.device),
        }
        return _call(self.model, cache, **inputs, **start), cache


class Prompt(torch.nn.Module):
    """Reads prompts that are padded on the left, and gives the cache and the last logits."""

    def __init__(self, model: Any, places: int, cached_as: torch.dtype) -> None:
        super().__init__()
        self.model, self._places, self._cached_as = model, places, cached_as

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Outputs:
        length, cache = input_ids.shape[1], _Layers()
        keys = torch.arange(length, device=input_ids.device)[None, None]
        queries = keys.transpose(1, 2)
        padding = length - attention_mask.sum(1, keepdim=True)
        visible = ((keys >= padding[:, None]) & (keys < queries)) | (keys == queries)
        result = _call(
            self.model,
            cache,
            input_ids=input_ids,
            attention_mask=_additive(visible),
            position_ids=(keys[0] - padding).clamp(min=0),
            logits_to_keep=1,
        )
        state = cache.for_steps(self._places, self._cached_as)
        logits = in_whole_blocks(result.logits[:, -1])
        return {"state": {"logits": logits, **state}, "given": {"padding": padding}}


class Step(torch.nn.Module):
    """Chooses a token from the last logits, and gives the logits that follow it.

    In that order the choice reads only inputs, and so is the same in every precision.
    """

    def __init__(self, model: Any, choice: Choice, encoded: Sequence[int] | None) -> None:
        """`encoded` is the shape of the encoder's result, if there is an encoder."""
        super().__init__()
        self.model, self.choice, self._encoded = model, choice, encoded

    def forward(self, state: Tensors, given: Tensors) -> Outputs:
        places = self.choice.places
        place = state["place"].clamp(0, places.shape[1] - 1)
        token, broken = self.choice(state["logits"], state["tokens"], place, given)
        # TensorRT then writes in place. Given `place` itself, RTX 1.6.1 may read zeros for it.
        again = state["place"].int().reshape(-1, 1, 1, 1).clamp(0, places.shape[1] - 1)
        slots = torch.arange(state["cache_0"].shape[2], device=place.device)[None]
        here = slots.int().reshape(-1, 1) == again
        own, visible = _Layers(_numbered(state, "cache"), place[0, 0], here), slots <= place
        attention = PlainAttention(state["cache_0"].shape[1])
        with attention, _OnePosition() if self._encoded else contextlib.nullcontext():
            if self._encoded:
                result = self._attending(token, own, visible, given)
            else:
                padding = given["padding"]
                result = _call(
                    self.model,
                    own,
                    input_ids=token,
                    attention_mask=_additive((visible & (slots >= padding))[:, None]),
                    position_ids=(place - padding).clamp(min=0),
                )
        following = {
            "logits": in_whole_blocks(result.logits.flatten(1)),
            "tokens": torch.where(places == place, token, state["tokens"]),
            "place": state["place"] + 1,
            "broken": state["broken"] + broken,
        }
        return {"next": following | own.named("cache", state["cache_0"].dtype)}

    def _attending(
        self, token: torch.Tensor, own: _Layers, visible: torch.Tensor, given: Tensors
    ) -> Any:
        assert self._encoded is not None
        length, masks = self._encoded[1], {"decoder_attention_mask": _additive(visible[:, None])}
        if "length" in given:
            real = torch.arange(length, device=token.device)[None] < given["length"].clamp(min=1)
            masks["attention_mask"] = _additive(real[:, None])
        cross = _with_values_turned(each.float() for each in _numbered(given, "cross"))
        cache = EncoderDecoderCache(own, _Layers(cross, length))
        # With the keys and values at hand, nothing reads the encoder's result.
        unread = BaseModelOutput(last_hidden_state=torch.zeros(*self._encoded, device=token.device))
        return _call(self.model, cache, decoder_input_ids=token, encoder_outputs=unread, **masks)
