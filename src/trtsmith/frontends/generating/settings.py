"""Reads how a model generates, and names each of its settings that a bundle does not follow."""

import json
from collections.abc import Iterator
from typing import Any

import transformers

from trtsmith.errors import InputError
from trtsmith.formats.generation import LANGUAGE, MOST_CANDIDATES, Generation, Speech
from trtsmith.frontends.frameworks.libraries.pretrained import SavedModel
from trtsmith.frontends.frameworks.libraries.transformers_facts import load, storable

_USUAL_TOKENS, _USUAL_INPUT_TOKENS, _USUAL_TOP_K = 128, 256, 50
_READS = {"input_ids": "text", "input_features": "audio", "pixel_values": "images"}
_FOLLOWED = {
    "begin_suppress_tokens", "bos_token_id", "decoder_start_token_id", "eos_token_id",
    "forced_bos_token_id", "forced_eos_token_id", "max_length", "max_new_tokens", "min_length",
    "min_new_tokens", "no_repeat_ngram_size", "pad_token_id", "repetition_penalty",
    "suppress_tokens", "top_k", "top_p",
}  # fmt: skip
_FOR_SPEECH = {
    "alignment_heads", "forced_decoder_ids", "is_multilingual", "lang_to_id", "language",
    "max_initial_timestamp_index", "no_timestamps_token_id", "prev_sot_token_id",
    "return_timestamps", "task", "task_to_id",
}  # fmt: skip
_WITHOUT_EFFECT = (  # On the text. Each is how a name starts.
    "_", "assistant_", "cache_", "num_assistant_", "output_", "return_dict_", "target_lookbehind",
    "transformers_version", "use_cache",
)  # fmt: skip
_NEUTRAL_AT_ONE = {
    "encoder_repetition_penalty", "guidance_scale", "length_penalty", "num_beam_groups",
    "num_beams", "num_return_sequences", "temperature", "typical_p",
}  # fmt: skip


def reads_of(model: Any) -> str:
    name = type(model).__name__
    if not model.can_generate():
        raise InputError(
            f"{name} generates no text, so it makes no bundle. Name an .engine or .onnx."
        )
    reads = _READS.get(model.main_input_name)
    is_speech = getattr(model.generation_config, "no_timestamps_token_id", None) is not None
    if not reads or (reads == "audio") != is_speech:
        raise InputError(
            f"{name} takes {model.main_input_name!r}, for which there is no bundle. One reads "
            "text, pictures, or speech as Whisper does. Name an .engine or .onnx for its encoder."
        )
    return reads


def generation_of(
    model: Any,
    tokenizer: Any,
    extractor: Any,
    batch: int,
    max_tokens: int | None,
    max_input_tokens: int | None,
) -> Generation:
    """It takes the settings that are not followed out of the model, which then writes as we do."""
    reads, own = reads_of(model), model.generation_config
    if (stored := storable(tokenizer, None)) is None:
        raise InputError(
            "A bundle needs a tokenizer that runs without transformers, and this model has none. "
            "Save it with a tokenizer.json."
        )
    if max_input_tokens and reads != "text":
        raise InputError(f"This model reads {reads}. Leave --max-input-tokens out.")
    ends, start = _listed(own.eos_token_id), None
    if model.config.is_encoder_decoder:
        start = next(iter(_listed(own.decoder_start_token_id) or _listed(own.bos_token_id)), None)
        if start is None:
            raise InputError("The model has no decoder_start_token_id. Save it with one.")
    template = tokenizer.get_chat_template() if start is None and tokenizer.chat_template else None
    special = {n: t for n, t in tokenizer.special_tokens_map.items() if isinstance(t, str)}
    spaced = tokenizer("a , b . c n't", add_special_tokens=False)["input_ids"]
    found: dict[str, Any] = {
        "reads": reads,
        "batch": batch,
        "words": len(model.get_output_embeddings().weight),
        "start": start,
        "ends": ends,
        "pad": (*_listed(own.pad_token_id), *ends, 0)[0],
        "forced_first": own.forced_bos_token_id,
        "forced_last": min(_listed(own.forced_eos_token_id), default=None),
        "min_length": own.min_length or 0,
        "min_new_tokens": own.min_new_tokens or 0,
        "repetition_penalty": own.repetition_penalty or 1.0,
        "top_k": _USUAL_TOP_K if own.top_k is None else own.top_k,
        "top_p": own.top_p or 1.0,
        "tokenizer": stored,
        "tidies_spaces": tokenizer.decode(spaced) != tokenizer.backend_tokenizer.decode(spaced),
        "chat_template": template,
        "special_tokens": special if template else {},
        "speech": _speech(model, extractor) if reads == "audio" else None,
        "image_processor": _image_processor(extractor) if reads == "images" else None,
        "notes": tuple(_dropped(own, reads)),
    }
    positions = _positions(model.config.get_text_config(decoder=True))
    if reads == "text":
        room = positions if start is None else _positions(model.config)
        usual = min(_USUAL_INPUT_TOKENS, room // 2 if start is None else room)
        found["max_input_tokens"] = _within(max_input_tokens, usual, room, "--max-input-tokens")
    ahead = Generation(**found, max_tokens=1).room_ahead
    stated = own.max_new_tokens or (start is not None and own.max_length and own.max_length - ahead)
    most = _within(max_tokens, stated or _USUAL_TOKENS, positions - ahead, "--max-tokens")
    return Generation(**found, max_tokens=most)


def extractor_of(model: Any, saved: SavedModel) -> Any:
    """Load what prepares the model's sound or pictures, in a form that needs no PyTorch."""
    if (reads := reads_of(model)) != "images":
        return load(transformers.AutoFeatureExtractor, saved) if reads == "audio" else None
    return transformers.AutoImageProcessor.from_pretrained(
        saved.path, backend="pil", trust_remote_code=saved.trust_remote_code
    )


def _listed(tokens: Any) -> tuple[int, ...]:
    return () if tokens is None else (tokens,) if isinstance(tokens, int) else tuple(tokens)


def _positions(config: Any) -> int:
    """Return how many places the model can tell apart, all of which see each other."""
    names = "max_target_positions", "max_position_embeddings", "sliding_window"
    return min((n for name in names if (n := getattr(config, name, None))), default=1 << 20)


def _within(asked: int | None, usual: int, room: int, flag: str) -> int:
    if (asked or 1) > room:
        raise InputError(
            f"The model's positions leave room for {room} tokens there. Give a smaller {flag}, "
            "or leave more room with the other limit."
        )
    return asked or min(usual, room)


def _dropped(settings: Any, reads: str) -> Iterator[str]:
    followed = _FOLLOWED | _FOR_SPEECH if reads == "audio" else _FOLLOWED
    others = {
        name: value
        for name, value in settings.to_diff_dict().items()
        if name not in followed and not name.startswith(_WITHOUT_EFFECT)
        if (value not in (None, 1) if name in _NEUTRAL_AT_ONE else value)
    }
    for name in others:
        setattr(settings, name, None)
    if others:
        listed = ", ".join(f"{name}={value!r}" for name, value in others.items())
        yield (
            f"The bundle does not follow the model's {listed}. It writes what `generate` does "
            "without them: the likeliest token, or with --temperature a sampled one."
        )
    if settings.top_k is not None and not 0 < settings.top_k <= MOST_CANDIDATES:
        yield f"Sampling takes the best {MOST_CANDIDATES} tokens, not top_k={settings.top_k}."


def _image_processor(processor: Any) -> dict[str, Any]:
    if getattr(transformers, name := type(processor).__name__, None) is not type(processor):
        raise InputError(
            f"A bundle holds no code, and {name} is the model's own. Build its encoder."
        )
    settings = json.loads(processor.to_json_string())
    return {"library": "transformers", "name": name, "settings": settings}


def _speech(model: Any, extractor: Any) -> Speech:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    own = model.generation_config
    if not isinstance(extractor, transformers.WhisperFeatureExtractor) or extractor.dither:
        raise InputError(
            "A bundle computes Whisper's spectrogram with no dither, and this model has another. "
            "Name an .engine or .onnx for its encoder."
        )
    codes, tasks = dict[str, int](), dict[str, int]()
    if getattr(own, "is_multilingual", True):
        codes = {name.strip("<|>"): token for name, token in getattr(own, "lang_to_id", {}).items()}
        tasks = dict(getattr(own, "task_to_id", {}))
    languages = codes | {n: codes[code] for n, code in TO_LANGUAGE_CODE.items() if code in codes}
    language, task = getattr(own, "language", None), getattr(own, "task", None)
    forced: list[Any]
    if language or task:
        forced = [languages.get(str(language).strip("<|>").lower()), tasks[task or "transcribe"]]
    else:
        pairs = getattr(own, "forced_decoder_ids", None)
        pairs = pairs or getattr(model.config, "forced_decoder_ids", None)
        forced = [token for _, token in pairs or ()]
    forced = [each for each in forced if each is not None]
    known = {own.no_timestamps_token_id, *codes.values(), *tasks.values()}
    if unknown := set(forced) - known:
        raise InputError(
            f"The model's forced_decoder_ids hold the token {min(unknown)}, which is no language "
            "and no task. A bundle cannot force it. Save the model without it."
        )
    return Speech(
        rate=extractor.sampling_rate,
        fft=extractor.n_fft,
        hop=extractor.hop_length,
        frames=extractor.nb_max_frames,
        filters=tuple(map(tuple, extractor.mel_filters.T.tolist())),
        frames_per_stamp=extractor.nb_max_frames // model.config.max_source_positions,
        no_timestamps=own.no_timestamps_token_id,
        latest_first_stamp=getattr(own, "max_initial_timestamp_index", None),
        languages=languages,
        tasks=tasks,
        language=next((each for each in forced if each in codes.values()), LANGUAGE),
        task=next((each for each in forced if each in tasks.values()), None),
        timed=bool(getattr(own, "return_timestamps", False)),
    )
