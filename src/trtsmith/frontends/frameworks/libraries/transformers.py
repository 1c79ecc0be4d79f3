"""A folder that transformers saved."""

import functools
import inspect
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from trtsmith.core.shapes import Range
from trtsmith.errors import InputError
from trtsmith.formats.processor import EMBEDDING, MASK
from trtsmith.frontends.frameworks.adapter import Adapter
from trtsmith.frontends.frameworks.adapter import missing as missing_package
from trtsmith.frontends.frameworks.libraries import pretrained, transformers_facts
from trtsmith.frontends.frameworks.libraries.lora import Lora
from trtsmith.frontends.frameworks.libraries.padding import with_proven_padding
from trtsmith.frontends.frameworks.libraries.pretrained import Consulted, Facts, Input, SavedModel
from trtsmith.frontends.frameworks.libraries.transformers_answers import answers_of
from trtsmith.frontends.frameworks.libraries.transformers_facts import facts_of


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
    if whole.can_generate():
        note = f"To have {name} write its whole text, build or export it with -o NAME.bundle."
        facts = replace(facts, notes=(*facts.notes, note))
    pretrained.refuse_missing_weights(whole, missing, module, facts.inputs)
    return with_proven_padding(facts, functools.partial(pretrained.outputs_of, module))


def consult(saved: SavedModel, facts: Facts, items: Sequence[Any], answered: int) -> Consulted:
    found = transformers_facts.consult(saved, facts, items)
    if not (answered and facts.processor.task):
        return found
    try:
        answers, by = answers_of(saved, _load(saved).whole, facts.processor, items[:answered])
    except Exception as error:  # A pipeline may not know a model that itself runs well.
        return replace(found, failure=f"{type(error).__name__}: {error}")
    return replace(found, answers=answers, by=by)


def refuse_own_code(saved: SavedModel) -> None:
    """Refuse settings that name code which the installed transformers does not have."""
    if saved.trust_remote_code or not (file := Path(saved.path, "config.json")).is_file():
        return
    settings = json.loads(file.read_bytes())
    is_unknown = "auto_map" in settings and not (
        settings.get("model_type") in transformers.CONFIG_MAPPING
        and set(settings.get("architectures") or ()) <= set(dir(transformers))
    )
    if is_unknown or any("/" in str(v) for key, v in settings.items() if "_implementation" in key):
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


def load_whole(saved: SavedModel) -> tuple[Any, list[str]]:
    """Return the model, and the names of the weights that its files lack."""
    lora = Lora(saved.merged[1]) if saved.merged else None
    saved = replace(saved, path=saved.merged[0]) if saved.merged else saved
    refuse_own_code(saved)
    require_adapter_applies(saved.path)
    how: dict[str, Any] = {"trust_remote_code": saved.trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(saved.path, **how)
    if lora:  # Its head may have another size than the base's. It is merged in FP32.
        lora.fit(config)
        how |= {"config": config, "ignore_mismatched_sizes": True, "dtype": torch.float32}
    kind = (lora and lora.model_class) or _model_class(config, saved)
    whole, loading = kind.from_pretrained(saved.path, output_loading_info=True, **how)
    missing = [*loading["missing_keys"], *(name for name, *_ in loading["mismatched_keys"])]
    return lora.merged_into(whole, missing) if lora else (whole, missing)


def _load(saved: SavedModel) -> _Loaded:
    whole, missing = load_whole(saved)
    for settings in (whole.config, whole.config.get_text_config()):
        if getattr(settings, "use_cache", False):
            settings.use_cache = False
    name, parts = type(whole.eval().float()).__name__, tuple[str, ...]()
    if whole.config.is_encoder_decoder and whole.can_generate():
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
    if _lacks_its_pooler(whole, module, missing):
        module.pooler = None
    return _Loaded(whole, module, part, missing)


def _lacks_its_pooler(whole: Any, module: Any, missing: list[str]) -> bool:
    """An encoder's optional pooler is often saved without weights. It only adds an output."""
    if "add_pooling_layer" not in inspect.signature(type(module).__init__).parameters:
        return False
    pooler = getattr(module, "pooler", None)
    own = set(pooler.parameters()) if pooler is not None else set()
    return any(name in missing and each in own for name, each in whole.named_parameters())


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
