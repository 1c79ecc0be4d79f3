"""A folder that diffusers saved for one of a pipeline's models."""

import json
from pathlib import Path
from typing import Any

import diffusers
import torch

from trtsmith.core.shapes import Range
from trtsmith.errors import InputError
from trtsmith.frontends.frameworks.adapter import Adapter
from trtsmith.frontends.frameworks.libraries import pretrained
from trtsmith.frontends.frameworks.libraries.pretrained import Facts, Input, SavedModel

_PROMPT_TOKENS = 77  # CLIP's, which no UNet's own settings state.
_SIZE_IDS = 6  # Stable Diffusion XL is told an original size, a corner and a target size.
_REFINER_IDS = 5  # An aesthetic score stands in place of the target's two sides.
_SMALL_SAMPLE = 32


class _Decoder(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, latents: Any) -> dict[str, Any]:
        return {"sample": self.model.decode(latents).sample}


class _Encoder(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, sample: Any) -> dict[str, Any]:
        latents = self.model.encode(sample).latent_dist
        return {"mean": latents.mean, "logvar": latents.logvar}


_HALVES: dict[str, Any] = {"decoder": _Decoder, "encoder": _Encoder}


def _load(saved: SavedModel) -> tuple[Any, Any, list[str]]:
    """Return the model, the part of it that is built, and the weights that its files lack."""
    name = json.loads(Path(saved.path, "config.json").read_bytes())["_class_name"]
    found: Any = getattr(diffusers, name, None)
    if diffusers.ModelMixin not in getattr(found, "__mro__", ()):
        raise InputError(
            f"diffusers {diffusers.__version__} has no model {name!r}. Upgrade diffusers, or give "
            "a factory such as models.py:make_model."
        )
    whole, loading = found.from_pretrained(
        saved.path, output_loading_info=True, low_cpu_mem_usage=False
    )
    halves = tuple(_HALVES) if isinstance(whole, diffusers.AutoencoderKL) else ()
    part = pretrained.chosen_part(saved, name, halves)
    module = _HALVES[part](whole) if part else whole
    return whole, module.eval().float(), list(loading["missing_keys"])


def load_saved(saved: SavedModel, example: Any) -> Adapter:
    with pretrained.offline():
        return pretrained.adapter_for(_load(saved)[1], saved, example)


def describe(saved: SavedModel) -> Facts:
    whole, module, missing = _load(saved)
    title, config, shapes = type(whole).__name__, whole.config, {}
    size = config.get("sample_size")
    sides = (size, size) if isinstance(size, int) else tuple(size or ())
    if isinstance(module, _Decoder):
        scale = 2 ** (len(config.block_out_channels) - 1)
        title = f"the decoder of {title} (--component encoder gives the other half)"
        shapes = {"latents": (config.latent_channels, *(side // scale for side in sides))}
    elif isinstance(module, _Encoder):
        title, shapes = f"the encoder of {title}", {"sample": (config.in_channels, *sides)}
    elif isinstance(whole, diffusers.UNet2DModel | diffusers.UNet2DConditionModel):
        shapes = {"sample": (config.in_channels, *sides), "timestep": (), **_conditions(config)}
    # Guidance runs each picture with and without its prompt, so batches come in twos.
    batch = Range(1, 4, 8) if max(sides, default=0) <= _SMALL_SAMPLE else Range(1, 2, 2)
    whole_steps = config.get("time_embedding_type") != "fourier" and not _conditions(config)
    integers = {"class_labels", *(["timestep"] if whole_steps else [])}
    inputs = {
        name: Input("int64" if name in integers else "float32", (batch, *map(Range.fixed, shape)))
        for name, shape in (shapes if sides else {}).items()
    }
    pretrained.refuse_missing_weights(whole, missing, module, inputs)
    return Facts(title, inputs)


def _conditions(config: Any) -> dict[str, tuple[int, ...]]:
    """Return what steers a UNet, with the shapes of one sample."""
    shapes: dict[str, tuple[int, ...]] = {}
    if isinstance(width := config.get("encoder_hid_dim") or config.get("cross_attention_dim"), int):
        shapes["encoder_hidden_states"] = _PROMPT_TOKENS, width
    if config.get("num_class_embeds"):
        shapes["class_labels"] = ()
    if width := config.get("time_cond_proj_dim"):
        shapes["timestep_cond"] = (width,)
    if config.get("addition_embed_type") == "text_time":
        whole, each = config.projection_class_embeddings_input_dim, config.addition_time_embed_dim
        # A refiner has one text encoder, whose pooled output is then as wide as its tokens.
        ids = (
            _REFINER_IDS if whole - _REFINER_IDS * each == config.cross_attention_dim else _SIZE_IDS
        )
        shapes["added_cond_kwargs.text_embeds"] = (whole - ids * each,)
        shapes["added_cond_kwargs.time_ids"] = (ids,)
    return shapes
