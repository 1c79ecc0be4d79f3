"""A folder that transformers saved."""

import inspect
import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from trtsmith.core.shapes import Range
from trtsmith.errors import InputError
from trtsmith.formats.processor import EMBEDDING, MASK
from trtsmith.frontends.frameworks.adapter import Adapter, require
from trtsmith.frontends.frameworks.adapter import missing as missing_package
from trtsmith.frontends.frameworks.libraries import pretrained
from trtsmith.frontends.frameworks.libraries.pretrained import Facts, Input, SavedModel
from trtsmith.frontends.frameworks.libraries.transformers_facts import TRIAL_TEXTS, facts_of

_SAME = 1e-3  # The relative difference that padding may make, by rounding alone.


class _Loaded(NamedTuple):
    whole: Any
    module: Any  # The whole, or the part of it that is built.
    part: str | None
    missing: list[str]


class _TextTower(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Any, attention_mask: Any = None) -> dict[str, Any]:
        found = self.model.get_text_features(input_ids=input_ids, attention_mask=attention_mask)
        return {"text_embeds": getattr(found, "pooler_output", found)}


class _ImageTower(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Any) -> dict[str, Any]:
        found = self.model.get_image_features(pixel_values=pixel_values)
        return {"image_embeds": getattr(found, "pooler_output", found)}


_TOWERS = {"image": _ImageTower, "text": _TextTower}


def load_saved(saved: SavedModel, example: Any) -> Adapter:
    with pretrained.offline():
        return pretrained.adapter_for(_load(saved).module, saved, example)


def describe(saved: SavedModel) -> Facts:
    whole, module, part, missing = _load(saved)
    name, names = type(whole).__name__, list(inspect.signature(module.forward).parameters)
    if (main := getattr(module, "main_input_name", None)) in names:
        names = [main, MASK, "token_type_ids"] if main == "input_ids" else [main, MASK]
        names = [each for each in names if each in inspect.signature(module.forward).parameters]
    title = f"the {part} part of {name}" if part else name
    facts = facts_of(saved, title, "" if part else name, whole.config.get_text_config(), names)
    if part in _TOWERS:
        facts = replace(facts, processor=replace(facts.processor, task=EMBEDDING))
    if saved.pipeline_tokenizer or (part == "text" and MASK not in facts.inputs):
        facts = _at_full_length(facts)
    pretrained.refuse_missing_weights(whole, missing, module, facts.inputs)
    return with_proven_padding(facts, module)


def refuse_own_code(saved: SavedModel) -> None:
    """Refuse settings that name code which the installed transformers does not have."""
    if saved.trust_remote_code or not (file := Path(saved.path, "config.json")).is_file():
        return
    settings = json.loads(file.read_bytes())
    known = settings.get("model_type") in transformers.CONFIG_MAPPING and (
        set(settings.get("architectures") or ()) <= set(dir(transformers))
    )
    kernels = any("/" in str(v) for key, v in settings.items() if "_implementation" in key)
    if kernels or ("auto_map" in settings and not known):
        raise pretrained.needs_own_code(saved.path)


def require_adapter_applies(folder: str) -> None:
    """Without peft or the adapter's settings, transformers silently loads the base model."""
    settings, weights = (
        any(Path(folder).glob(f"adapter_{part}.*")) for part in ("config", "model")
    )
    if weights and not settings:
        raise InputError(
            f"'{folder}' holds a LoRA adapter without its adapter_config.json. Copy that too."
        )
    if settings and not transformers.utils.is_peft_available():
        raise missing_package("peft", f"'{folder}' holds a LoRA adapter, which would be left out")


def _load(saved: SavedModel) -> _Loaded:
    refuse_own_code(saved)
    require_adapter_applies(saved.path)
    trust = {"trust_remote_code": saved.trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(saved.path, **trust)
    whole, loading = _model_class(config, saved).from_pretrained(
        saved.path, output_loading_info=True, **trust
    )
    for settings in (whole.config, whole.config.get_text_config()):
        if getattr(settings, "use_cache", False):
            settings.use_cache = False
    name, parts = type(whole.eval().float()).__name__, tuple[str, ...]()
    if config.is_encoder_decoder and whole.can_generate():
        parts = ("encoder",)
    elif hasattr(whole, "get_text_features") and hasattr(whole, "get_image_features"):
        parts = tuple(_TOWERS)
        if not saved.part:
            raise InputError(
                f"{name} holds two models. Add --component image, or --component text."
            )
    module = whole
    if part := pretrained.chosen_part(saved, name, parts):
        module = _TOWERS[part](whole) if part in _TOWERS else whole.get_encoder()
    return _Loaded(whole, module, part, list(loading["missing_keys"]))


def _model_class(config: Any, saved: SavedModel) -> Any:
    """Find the class that the model was saved as, and so its head."""
    if not config.architectures:
        return transformers.AutoModel
    name, own = config.architectures[0], getattr(config, "auto_map", {})
    auto = next((key for key, code in own.items() if str(code).endswith(f".{name}")), None)
    found = getattr(transformers, auto if auto and saved.trust_remote_code else name, None)
    if not isinstance(found, type):
        raise InputError(
            f"transformers {transformers.__version__} has no class {name!r}, which the model was "
            "saved as. Upgrade transformers, or give a factory such as models.py:make_model."
        )
    return found


def _at_full_length(facts: Facts) -> Facts:
    """Describe a text encoder that was trained on padded text with no mask."""
    if not (longest := facts.processor.longest):
        return facts
    inputs = {"input_ids": Input("int64", (Range(1, 2, 8), Range.fixed(longest)))}
    return replace(facts, inputs=inputs, processor=replace(facts.processor, pads=True))


def with_proven_padding(facts: Facts, module: Any) -> Facts:
    """Allow padding under the mask only if a trial shows that the model's results stay the same."""
    processor = facts.processor
    if not (processor.pads and MASK in facts.inputs):
        return facts
    lead = next(iter(facts.inputs))
    if processor.tokenizer:
        tokenizer = require("tokenizers").Tokenizer.from_str(processor.tokenizer)
        values, filler = np.array([tokenizer.encode(TRIAL_TEXTS[1]).ids]), processor.pad_id
    else:
        values, filler = np.sin(np.arange(facts.inputs[lead].axes[1].min))[None], 0
    alone = {
        name: (values if name == lead else np.full_like(values, name == MASK)).astype(each.dtype)
        for name, each in facts.inputs.items()
    }
    room = (0, 0), (0, min(values.size, facts.inputs[lead].axes[1].max - values.size))
    padded = {n: np.pad(a, room, constant_values=filler * (n == lead)) for n, a in alone.items()}
    results = (pretrained.outputs_of(module, inputs) for inputs in (alone, padded))
    if all(
        np.linalg.norm(a - b[tuple(map(slice, a.shape))]) <= _SAME * np.linalg.norm(a)
        for a, b in zip(*results, strict=True)
    ):
        return facts
    note = "Padding changes this model's results, so each sample keeps its own length."
    return replace(facts, processor=replace(processor, pads=False), notes=(*facts.notes, note))
