"""What transformers' pipelines answer, in the keys of our own answers."""

import importlib
import importlib.util
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from trtsmith.formats import processor as tasks
from trtsmith.formats.processor import Processor
from trtsmith.frontends.frameworks.libraries.pretrained import SavedModel, ranked
from trtsmith.frontends.frameworks.libraries.transformers_facts import (
    cross_encoder_settings,
    load,
    load_tokenizer,
)

Answers = tuple[list[dict[str, Any]], str]  # With what gave them.


def answers_of(
    saved: SavedModel, model: Any, processor: Processor, items: Sequence[Any]
) -> Answers:
    """Return none where the library has nothing to add to the model's own outputs."""
    ask = {
        tasks.CLASSES: _classes,
        tasks.TOKEN_CLASSES: _entities,
        tasks.NEXT_TOKEN: _next_tokens,
        tasks.TRANSCRIPT: _transcripts,
        tasks.BOXES: _boxes,
    }.get(processor.task or "")
    with torch.no_grad():
        return ask(saved, model, processor, items) if ask and items else ([], "")


def _pipeline(task: str, model: Any, **parts: Any) -> tuple[Any, str]:
    made = transformers.pipeline(task, model, device="cpu", **parts)
    return made, f"transformers' pipeline for {task}"


def _classes(saved: SavedModel, model: Any, processor: Processor, items: Sequence[Any]) -> Answers:
    how: dict[str, Any] = {"top_k": min(2, model.config.num_labels)}
    if processor.tokenizer:
        is_cross_encoder = cross_encoder_settings(saved, model.config) is not None
        if is_cross_encoder and importlib.util.find_spec("sentence_transformers"):
            return _reranked(saved, processor, items)
        ask, by = _pipeline("text-classification", model, tokenizer=load_tokenizer(saved))
        how |= {"truncation": True, "max_length": processor.longest}
        how |= {"function_to_apply": processor.activation} if is_cross_encoder else {}
        items = [
            each
            if isinstance(each, str)
            else {"text": processor.prompt + each[0], "text_pair": each[1]}
            for each in items
        ]
    elif processor.extractor:
        extractor = load(transformers.AutoFeatureExtractor, saved)
        ask, by = _pipeline("audio-classification", model, feature_extractor=extractor)
        how["function_to_apply"] = processor.activation  # This one does not read the config's.
        items = [samples for samples, _ in items]
    else:
        prepare = load(transformers.AutoImageProcessor, saved)
        ask, by = _pipeline("image-classification", model, image_processor=prepare)
    found = (ask(each, **how) for each in items)
    return [ranked([c["label"] for c in each], [c["score"] for c in each]) for each in found], by


def _reranked(saved: SavedModel, processor: Processor, items: Sequence[Any]) -> Answers:
    model = importlib.import_module("sentence_transformers").CrossEncoder(
        saved.path, device="cpu", local_files_only=True, trust_remote_code=saved.trust_remote_code
    )
    how = {"prompt_name": saved.prompt} if saved.prompt else {}
    scores = model.float().predict(list(items), batch_size=1, show_progress_bar=False, **how)
    answers = [ranked(processor.labels, np.atleast_1d(each).tolist()) for each in scores]
    return answers, "sentence-transformers' CrossEncoder"


def _entities(saved: SavedModel, model: Any, processor: Processor, items: Sequence[Any]) -> Answers:
    if not all(isinstance(each, str) for each in items):
        return [], ""
    tokenizer, how = load_tokenizer(saved), dict[str, Any](aggregation_strategy="first")
    if processor.longest:
        tokenizer.model_max_length = processor.longest
        how["stride"] = int(tasks.USUAL_OVERLAP * processor.longest)
    ask, by = _pipeline("token-classification", model, tokenizer=tokenizer, **how)

    def entity(found: dict[str, Any]) -> dict[str, Any]:
        place = {key: int(found[key]) for key in ("start", "end")}
        return {"label": found["entity_group"], "score": float(found["score"]), **place}

    def reads_all(text: str) -> bool:
        """Version 0.23.2 of `tokenizers` loses the later windows."""
        cut = {
            "truncation": True,
            "stride": how.get("stride", 0),
            "return_overflowing_tokens": True,
        }
        windows = tokenizer(text, **cut).encodings
        return max(windows[-1].offsets) == max(tokenizer(text, verbose=False).encodings[0].offsets)

    return [{"entities": list(map(entity, ask(t)))} if reads_all(t) else {} for t in items], by


def _next_tokens(
    saved: SavedModel, model: Any, processor: Processor, items: Sequence[Any]
) -> Answers:
    tokenizer, answers = load_tokenizer(saved), []
    tokenizer.truncation_side = "left"
    for each in items:
        texts = [each] if isinstance(each, str) else each
        tokens = tokenizer(*texts, truncation=True, max_length=processor.longest)
        taken = tokens.keys() & inspect.signature(model.forward).parameters
        best = (
            model(**{name: torch.tensor([tokens[name]]) for name in taken})
            .logits[0, -1]
            .softmax(0)
            .topk(2)
        )
        answer = ranked(best.indices.tolist(), best.values.tolist())
        answers.append({"token_id" if key == "label" else key: answer[key] for key in answer})
    return answers, "transformers' tokenizer and model"


def _transcripts(
    saved: SavedModel, model: Any, processor: Processor, items: Sequence[Any]
) -> Answers:
    parts = {
        "tokenizer": load_tokenizer(saved),
        "feature_extractor": load(transformers.AutoFeatureExtractor, saved),
    }
    ask, by = _pipeline("automatic-speech-recognition", model, **parts)
    return [{"text": ask(samples)["text"]} for samples, _ in items], by


def _boxes(saved: SavedModel, model: Any, processor: Processor, items: Sequence[Any]) -> Answers:
    prepare, answers = load(transformers.AutoImageProcessor, saved), []
    for picture in items:
        outputs = model(**prepare(picture, return_tensors="pt"))
        (found,) = prepare.post_process_object_detection(
            outputs, threshold=0.0, target_sizes=[picture.size[::-1]]
        )
        boxes = found["boxes"].numpy().clip(0, picture.size * 2)
        answers.append({"boxes": boxes} | {key: found[key].numpy() for key in ("scores", "labels")})
    return answers, "transformers' post_process_object_detection"
