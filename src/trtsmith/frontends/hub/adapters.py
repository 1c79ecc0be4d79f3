"""Finds the base model of a folder that holds only a LoRA adapter."""

import os
import re
from pathlib import Path

from trtsmith.errors import InputError
from trtsmith.formats.hub_names import HubName
from trtsmith.frontends.hub.folders import ADAPTER, Choice, read_json

_REPOSITORY = re.compile(r"[\w-][\w.-]*/[\w-][\w.-]*")
_MERGE = "Merge it into the model, as with merge_and_unload(), and save that without it."


def base_of(adapter: Path, from_the_hub: bool) -> str:
    """Name a folder or a model of the hub. A downloaded adapter may not name a folder here."""
    settings = read_json(adapter / ADAPTER, dict)
    if (kind := settings.get("peft_type")) != "LORA":
        raise InputError(f"'{adapter}' holds an adapter of the type {kind}, not LORA. {_MERGE}")
    name = str(settings.get("base_model_name_or_path") or "")
    for folder in (Path(name), adapter / name) if name and not from_the_hub else ():
        if os.path.isdir(folder):
            return os.path.abspath(folder)
    if not _REPOSITORY.fullmatch(name):
        raise InputError(
            f"The base of the adapter in '{adapter}' is {name!r}, which cannot be found. In its "
            f"{ADAPTER}, set base_model_name_or_path to a folder, or to the hub's ORG/NAME."
        )
    return str(HubName(name, settings.get("revision")))


def require_plain_base(base: Choice, name: str) -> None:
    if base.library != "transformers" or any(Path(file).name == ADAPTER for file in base.files):
        raise InputError(f"The adapter's base {name} is no plain model of transformers. {_MERGE}")


def has_own_processor(adapter: Path) -> bool:
    """Training may have changed the tokenizer, and then saves it with the adapter."""
    return any(adapter.glob("tokenizer_config.json")) or any(adapter.glob("*processor_config.json"))
