"""Reads the facts of a model from transformers' config and processors. It needs no PyTorch."""

import bisect
import json
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from trtsmith.core.shapes import Range
from trtsmith.formats import processor as tasks
from trtsmith.formats.processor import MASK, Processor
from trtsmith.frontends.frameworks.libraries.image_processors import prepared, with_image_processor
from trtsmith.frontends.frameworks.libraries.pretrained import (
    TRIAL_TEXTS,
    Consulted,
    Facts,
    Input,
    SavedModel,
    pictures,
)

_TASKS = {
    r"For(Sequence|Image|Audio)Classification": tasks.CLASSES,
    r"ForTokenClassification$": tasks.TOKEN_CLASSES,
    r"ForQuestionAnswering$": tasks.SPAN,
    r"ForCausalLM$|LMHeadModel$": tasks.NEXT_TOKEN,
    r"ForCTC$": tasks.TRANSCRIPT,
    r"ForObjectDetection$": tasks.BOXES,
    r"ForSemanticSegmentation$": tasks.SEGMENTS,
}
_ACTIVATIONS: dict[str, tasks.Activation] = {
    "Identity": "none",
    "Sigmoid": "sigmoid",
    "Softmax": "softmax",
}
_NO_LIMIT = 10**9  # A tokenizer that knows of no limit states a larger one.
_SHORTEST_SOUND, _USUAL_SOUND, _LONGEST_SOUND = 0.25, 5, 30  # Seconds.


def describe_graph(saved: SavedModel, names: Collection[str]) -> Facts:
    settings = json.loads(Path(saved.path, "config.json").read_bytes())
    config = transformers.PretrainedConfig.from_dict(settings)
    if settings.get("model_type") in transformers.CONFIG_MAPPING:
        config = transformers.AutoConfig.from_pretrained(saved.path, trust_remote_code=False)
    title = (config.architectures or ["a model"])[0]
    return facts_of(saved, f"an ONNX file of {title}", title, config, names, exactly=True)


def facts_of(
    saved: SavedModel,
    title: str,
    architecture: str,
    config: Any,
    names: Collection[str],
    exactly: bool = False,
) -> Facts:
    """Describe a model that takes some of these inputs, or `exactly` these."""
    task = next((task for key, task in _TASKS.items() if re.search(key, architecture)), None)
    labels = () if task == tasks.NEXT_TOKEN else _labels(config)
    processor = Processor(task=task, labels=labels, activation=_activation(config))
    facts = Facts(title, processor=processor)
    if task == tasks.CLASSES and (own := cross_encoder_settings(saved, config)) is not None:
        facts = _as_cross_encoder(facts, own, config, saved.prompt)
    if "pixel_values" in names:
        return _with_pictures(facts, saved, config)
    if {"input_values", "input_features"} & set(names):
        return _with_sound(facts, saved, config, names)
    if "input_ids" not in names:
        return facts
    facts, tokenizer = replace(facts, width=width_of(config)), load_tokenizer(saved)
    given = tasks.TOKEN_INPUTS if exactly else getattr(tokenizer, "model_input_names", [MASK])
    taken = ["input_ids", *(n for n in tasks.TOKEN_INPUTS[1:] if n in names and n in given)]
    return with_text(facts, tokenizer, taken, getattr(config, "max_position_embeddings", None))


def consult(saved: SavedModel, facts: Facts, items: Sequence[Any], answered: int = 0) -> Consulted:
    """Give only the inputs, which need no model."""
    if facts.preparation:
        return Consulted(items, prepared(load(transformers.AutoImageProcessor, saved), items))
    if not (processor := facts.processor).tokenizer:
        return Consulted(items)
    tokenizer, cut = load_tokenizer(saved), {"truncation": True, "max_length": processor.longest}
    texts = ([each] if isinstance(each, str) else each for each in items)
    found = (tokenizer(processor.prompt + first, *second, **cut) for first, *second in texts)
    return Consulted(items, [{name: np.array(each[name]) for name in each} for each in found])


def load(auto: Any, saved: SavedModel, folder: str | None = None) -> Any:
    return auto.from_pretrained(folder or saved.path, trust_remote_code=saved.trust_remote_code)


def load_tokenizer(saved: SavedModel) -> Any:
    folder = saved.pipeline_tokenizer or saved.path
    has_one = any(Path(folder).glob("tokenizer*")) or any(Path(folder).glob("vocab*"))
    return load(transformers.AutoTokenizer, saved, folder) if has_one else None


def width_of(config: Any) -> int | None:
    width = getattr(config, "hidden_size", None)
    return width if isinstance(width, int) and width > 0 else None


def _labels(config: Any) -> tuple[str, ...]:
    names = {int(index): str(name) for index, name in (config.id2label or {}).items()}
    return tuple(names.get(index, str(index)) for index in range(max(names, default=-1) + 1))


def _activation(config: Any) -> tasks.Activation:
    """Choose what makes scores of logits, as transformers' pipelines do."""
    problem = getattr(config, "problem_type", None)
    if problem == "regression":
        return "none"
    several = problem == "multi_label_classification"
    return "sigmoid" if several or config.num_labels == 1 else "softmax"


def cross_encoder_settings(saved: SavedModel, config: Any) -> dict[str, Any] | None:
    """Return what sentence-transformers has stored of a CrossEncoder, in any of its places."""
    file, found = Path(saved.path, "config_sentence_transformers.json"), None
    if stated := getattr(config, "sbert_ce_default_activation_function", None):
        found = {"activation_fn": stated}
    found = getattr(config, "sentence_transformers", None) or found
    own = json.loads(file.read_bytes()) if file.is_file() else {}
    return (found or {}) | own if own.get("model_type") == "CrossEncoder" else found


def _as_cross_encoder(
    facts: Facts, own: Mapping[str, Any], config: Any, prompt: str | None
) -> Facts:
    usual = "Sigmoid" if config.num_labels == 1 else "Identity"
    name = str(own.get("activation_fn") or usual).rpartition(".")[2]
    processor = replace(facts.processor, takes_pairs=True)
    processor = with_prompts(
        processor, own.get("prompts"), prompt or own.get("default_prompt_name")
    )
    if name in _ACTIVATIONS:
        return replace(facts, processor=replace(processor, activation=_ACTIVATIONS[name]))
    note = f"The CrossEncoder's activation, {name}, is not applied, so answers hold its logits."
    return replace(facts, processor=replace(processor, task=None), notes=(note,))


def with_prompts(
    processor: Processor, prompts: Mapping[str, str] | None, chosen: str | None
) -> Processor:
    own = {name: text or "" for name, text in (prompts or {}).items()}
    return replace(processor, prompts=own, prompt=own.get(chosen or "", ""))


def with_text(
    facts: Facts,
    tokenizer: Any,
    names: list[str],
    positions: int | None,
    encode: Callable[[str], Mapping[str, Any]] | None = None,
) -> Facts:
    """Add inputs of tokens. `encode` is how the library makes them, if not by the tokenizer."""
    limits = getattr(tokenizer, "model_max_length", None), positions
    longest = min((n for n in limits if isinstance(n, int) and 0 < n < _NO_LIMIT), default=None)
    batch, most = Range(1, 8, 16), min(longest or 512, 512)
    stored, least = storable(tokenizer, encode), 1
    if facts.processor.task == tasks.NEXT_TOKEN:  # Each token has a logit for every word.
        batch, most = Range(1, 2, 4), min(most, 256)
    elif stored is not None:  # No text is shorter, and a miss there would cost every text speed.
        least = min(max(tokenizer.num_special_tokens_to_add(), 1), most)
    inputs = dict.fromkeys(names, Input("int64", (batch, Range(least, min(64, most), most))))
    if stored is None:
        why = "has none" if tokenizer is None else "has one that needs Python code"
        note = f"Text needs a tokenizer, and the model {why}. Give --data its tokens, in an .npz."
        return replace(facts, inputs=inputs, notes=(*facts.notes, note))
    padding = tokenizer.pad_token_id, tokenizer.eos_token_id, 0
    processor = replace(
        facts.processor,
        tokenizer=stored,
        longest=longest,
        cuts_the_start=tokenizer.truncation_side == "left",
        pads=MASK in names,
        pad_id=next(each for each in padding if each is not None),
    )
    return replace(facts, inputs=inputs, processor=processor)


def storable(tokenizer: Any, encode: Callable[[str], Mapping[str, Any]] | None) -> str | None:
    """Return the tokenizer's JSON, if that alone gives the tokens that the library gives."""
    if not (backend := getattr(tokenizer, "backend_tokenizer", None)):
        return None
    expected = [np.ravel((encode or tokenizer)(text)["input_ids"]).tolist() for text in TRIAL_TEXTS]
    backend.no_padding()
    backend.no_truncation()
    return backend.to_str() if [backend.encode(t).ids for t in TRIAL_TEXTS] == expected else None


def _has_processor(saved: SavedModel) -> bool:
    return any(Path(saved.path).glob("*processor_config.json"))


def _with_sound(facts: Facts, saved: SavedModel, config: Any, names: Collection[str]) -> Facts:
    if not _has_processor(saved):
        return facts
    extractor = load(transformers.AutoFeatureExtractor, saved)
    rate = extractor.sampling_rate
    trials = [
        extractor(np.sin(np.arange(int(seconds * rate), dtype=np.float32)), sampling_rate=rate)
        for seconds in (_SHORTEST_SOUND, _USUAL_SOUND, _LONGEST_SOUND)
    ]
    arrays = {n: [np.asarray(trial[n]) for trial in trials] for n in trials[0] if n in names}
    kernels, strides = (getattr(config, name, ()) for name in ("conv_kernel", "conv_stride"))
    pads = MASK in arrays and "input_values" in arrays and bool(strides)
    inputs = {}
    for name, found in arrays.items():
        axes = [Range(*sizes) for sizes in zip(*(a.shape[1:] for a in found), strict=True)]
        batch = Range(1, 2, 4) if pads or all(a.min == a.max for a in axes) else Range.fixed(1)
        inputs[name] = Input("int64" if name == MASK else "float32", (batch, *axes))
    processor = replace(
        facts.processor,
        extractor=json.loads(extractor.to_json_string()),
        longest=_heard(extractor)
        if len({a.shape for a in next(iter(arrays.values()))}) == 1
        else None,
        pads=pads,
        window=1 + sum((size - 1) * math.prod(strides[:i]) for i, size in enumerate(kernels)),
        stride=math.prod(strides),
    )
    if processor.task == tasks.TRANSCRIPT:
        processor = _with_letters(processor, saved, config)
    return replace(facts, inputs=inputs, processor=processor)


def _heard(extractor: Any) -> int | None:
    """Find where an extractor that gives one size cuts a sound off, to a tenth of a second."""
    rate = extractor.sampling_rate
    noise = np.random.default_rng(0).uniform(-1, 1, 4 * _LONGEST_SOUND * rate).astype(np.float32)

    def features(length: int) -> bytes:
        found = extractor(noise[:length], sampling_rate=rate)
        return np.asarray(next(iter(found.values()))).tobytes()

    whole, lengths = features(len(noise)), range(rate // 2, len(noise), rate // 10)
    index = bisect.bisect_left(lengths, True, key=lambda length: features(length) == whole)
    return lengths[index] if index < len(lengths) else None


def _with_letters(processor: Processor, saved: SavedModel, config: Any) -> Processor:
    tokenizer = None
    if Path(saved.path, "vocab.json").is_file():
        tokenizer = load(transformers.AutoTokenizer, saved)
    if not isinstance(tokenizer, transformers.Wav2Vec2CTCTokenizer):
        return replace(processor, task=None, labels=())
    tokens = tokenizer.convert_ids_to_tokens(list(range(config.vocab_size)))
    letters = (" " if token == tokenizer.word_delimiter_token else token for token in tokens)
    labels = tuple(letter.lower() if tokenizer.do_lower_case else letter for letter in letters)
    return replace(processor, labels=labels, pad_id=tokenizer.pad_token_id)


def _with_pictures(facts: Facts, saved: SavedModel, config: Any) -> Facts:
    channels = getattr(config, "num_channels", 3)
    if not _has_processor(saved):
        if not isinstance(side := getattr(config, "image_size", None), int):
            return facts
        note = "The model has no image processor. Give its --fit, --mean and --std yourself."
        inputs = {"pixel_values": pictures(channels, Range.fixed(side), Range.fixed(side))}
        return replace(facts, inputs=inputs, notes=(*facts.notes, note))
    return with_image_processor(facts, load(transformers.AutoImageProcessor, saved), channels)
