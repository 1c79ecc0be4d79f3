"""A folder that sentence-transformers saved: a transformer, its pooling, and what follows that."""

import functools
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import sentence_transformers
import torch

from trtsmith.formats.processor import EMBEDDING, TOKEN_INPUTS, Processor
from trtsmith.frontends.frameworks.adapter import Adapter
from trtsmith.frontends.frameworks.libraries import pretrained
from trtsmith.frontends.frameworks.libraries.padding import with_proven_padding
from trtsmith.frontends.frameworks.libraries.pretrained import (
    TRIAL_TEXTS,
    Consulted,
    Facts,
    SavedModel,
)
from trtsmith.frontends.frameworks.libraries.transformers import (
    refuse_own_code,
    require_adapter_applies,
)
from trtsmith.frontends.frameworks.libraries.transformers_facts import (
    width_of,
    with_prompts,
    with_text,
)


class _Encoder(torch.nn.Module):
    """Gives what `encode` gives, for tokens that are passed by name."""

    def __init__(self, model: Any, prompt: str | None) -> None:
        super().__init__()
        self.model = model
        self.prompt = model.prompts.get(prompt or model.default_prompt_name) or ""
        self._constants = {}
        if self.prompt:  # A pooling may leave it out, and then needs its length.
            found = _tokenize(model, TRIAL_TEXTS[1], self.prompt)
            self._constants = {key: found[key] for key in found.keys() & {"prompt_length"}}

    def forward(
        self, input_ids: Any, attention_mask: Any, token_type_ids: Any = None
    ) -> dict[str, Any]:
        features = {"input_ids": input_ids, "attention_mask": attention_mask, **self._constants}
        if token_type_ids is not None:
            features["token_type_ids"] = token_type_ids
        embedding = self.model(features)["sentence_embedding"]
        return {"sentence_embedding": embedding[:, : self.model.truncate_dim]}


def _tokenize(model: Any, text: str, prompt: str = "") -> Any:
    if hasattr(model, "preprocess"):
        return model.preprocess([text], prompt=prompt or None)
    features = model.tokenize([prompt + text])  # Before version 5.4.
    length = model.tokenize([prompt])["input_ids"].shape[-1] - 1
    return features | {"prompt_length": length} if prompt else features


def _load(saved: SavedModel) -> _Encoder:
    pretrained.chosen_part(saved, "A SentenceTransformer")
    modules = json.loads(Path(saved.path, "modules.json").read_bytes())
    own = any(not each["type"].startswith("sentence_transformers.") for each in modules)
    if own and not saved.trust_remote_code:
        raise pretrained.needs_own_code(saved.path)
    for each in modules:
        refuse_own_code(replace(saved, path=str(Path(saved.path, each["path"]))))
        require_adapter_applies(str(Path(saved.path, each["path"])))
    model = sentence_transformers.SentenceTransformer(
        saved.path, device="cpu", local_files_only=True, trust_remote_code=saved.trust_remote_code
    )
    return _Encoder(model, saved.prompt).eval().float()


def load_saved(saved: SavedModel, example: Any) -> Adapter:
    with pretrained.offline():
        return pretrained.adapter_for(_load(saved), saved, example)


def describe(saved: SavedModel) -> Facts:
    encoder = _load(saved)
    model = encoder.model
    steps = ", ".join(type(step).__name__ for step in model)
    width = width_of(getattr(getattr(model[0], "auto_model", None), "config", None))
    facts = with_text(
        Facts(f"a SentenceTransformer ({steps})", processor=Processor(task=EMBEDDING), width=width),
        model.tokenizer,
        [name for name in TOKEN_INPUTS[:3] if name in _tokenize(model, TRIAL_TEXTS[1])],
        model.max_seq_length,
        lambda text: _tokenize(model, text),
    )
    facts = with_proven_padding(facts, functools.partial(pretrained.outputs_of, encoder))
    processor = with_prompts(
        facts.processor, model.prompts, saved.prompt or model.default_prompt_name
    )
    after_prompt = not all(getattr(step, "include_prompt", True) for step in model)
    return replace(facts, processor=replace(processor, pools_after_prompt=after_prompt))


def consult(saved: SavedModel, facts: Facts, items: Sequence[Any], answered: int) -> Consulted:
    texts = [each for each in items[:answered] if isinstance(each, str)]
    encoder = _load(saved)
    how = {"prompt": encoder.prompt or None, "batch_size": 1, "show_progress_bar": False}
    answers = [{"embedding": each} for each in encoder.model.encode(texts, **how)]
    return Consulted(texts, (), answers, by="sentence-transformers' encode")
