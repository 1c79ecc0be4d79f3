"""Merges a LoRA adapter into its base, under the head that it was trained with."""

import importlib
import json
from pathlib import Path
from typing import Any

import transformers

from trtsmith.errors import InputError
from trtsmith.frontends.frameworks.adapter import missing as missing_package

_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "FEATURE_EXTRACTION": "AutoModel",
}
_PREFIX = "base_model.model."
_LAST_LAYERS = ("classifier.weight", "classifier.out_proj.weight", "score.weight")


class Lora:
    def __init__(self, folder: str) -> None:
        if not transformers.utils.is_peft_available():
            raise missing_package("peft", f"'{folder}' holds a LoRA adapter")
        self._peft, self._folder = importlib.import_module("peft"), folder
        self._settings = json.loads(Path(folder, "adapter_config.json").read_bytes())
        self._weights = self._peft.load_peft_weights(folder, device="cpu")
        self._own = {name.removeprefix(_PREFIX): each for name, each in self._weights.items()}

    def fit(self, config: Any) -> None:
        """Give the base's config the adapter's labels: their count, and any names."""
        file = Path(self._folder, "config.json")
        if names := file.is_file() and json.loads(file.read_bytes()).get("id2label"):
            config.id2label = {int(index): name for index, name in names.items()}
            config.label2id = {name: index for index, name in config.id2label.items()}
        for rows in (len(self._own[name]) for name in _LAST_LAYERS if name in self._own):
            if rows != config.num_labels:
                config.num_labels = rows

    @property
    def model_class(self) -> Any:
        """None means the class that the base was saved as."""
        stated = (self._settings.get("auto_mapping") or {}).get("base_model_class")
        name = _CLASSES.get(self._settings.get("task_type")) or stated
        found = getattr(transformers, str(name), None)
        return found if isinstance(found, type) else None

    def merged_into(self, base: Any, missing: list[str]) -> tuple[Any, list[str]]:
        """Also return which of the `missing` weights the adapter does not have either."""
        if self._settings.get("alora_invocation_tokens"):
            raise InputError(f"The adapter in '{self._folder}' acts only after certain tokens.")
        wrapped = self._peft.PeftModel.from_pretrained(base, self._folder, torch_device="cpu")
        places = self._peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)
        whole = {name.replace(".base_layer", "") for name in wrapped.state_dict()}
        unused = [
            n for n in self._weights.keys() - places if n.replace(".base_layer", "") not in whole
        ]
        if odd := sorted([*unused, *places.keys() - self._weights.keys()]):  # peft only warns.
            raise InputError(
                f"The adapter in '{self._folder}' does not fit {type(base).__name__}: only one of "
                f"them has {odd[0]!r}. Check its base_model_name_or_path and its task_type."
            )
        merged = wrapped.merge_and_unload(safe_merge=True)
        return merged, [name for name in missing if name not in self._own]
