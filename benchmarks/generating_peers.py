"""transformers, set up as its expert would, for `generating_speed.py`."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

Measure = Callable[[], dict[str, Any]]


def _model(name: str, device: str) -> Any:
    transformers.logging.set_verbosity_error()
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    dtype = torch.float16 if device == "cuda" else torch.float32
    model = kind.from_pretrained(name, dtype=dtype).to(device).eval()
    fresh, kept = model._prepare_static_cache, {}

    def same_cache(*given: Any, **how: Any) -> Any:
        """A new one for each call would have other addresses, and so need a new CUDA graph."""
        sizes = tuple(each for each in (*given, *how.values()) if isinstance(each, int))
        if sizes in kept:
            with torch.no_grad():
                kept[sizes].reset()
        else:
            kept[sizes] = fresh(*given, **how)
        return kept[sizes]

    model._prepare_static_cache = same_cache
    return model


def _settings(most: int, compiled: bool) -> dict[str, Any]:
    how: dict[str, Any] = {"max_new_tokens": most, "num_beams": 1, "do_sample": False}
    if compiled:
        config = transformers.CompileConfig(mode="reduce-overhead", dynamic=False)
        how |= {"cache_implementation": "static", "compile_config": config}
    return how


def _require_compiled(model: Any, device: str) -> None:
    if device == "cuda" and not hasattr(model, "_compiled_call"):
        raise RuntimeError("transformers did not compile the model.")


class _Ticks(transformers.StoppingCriteria):
    """Notes when each token is made. It stops nothing, and starts no work on the GPU."""

    def __init__(self, device: str) -> None:
        self.times, self._never = list[float](), torch.zeros(1, dtype=torch.bool, device=device)

    def __call__(self, *_: Any, **__: Any) -> Any:
        self.times.append(time.perf_counter())
        return self._never


def token(name: str, item: str | np.ndarray, most: int, device: str) -> Measure:
    """`generate` at batch 1, with a static cache and torch.compile. It is warm on return."""
    model, processor = _model(name, device), transformers.AutoProcessor.from_pretrained(name)
    how, ticks = _settings(most, compiled=True), _Ticks(device)
    how |= {} if isinstance(item, str) else {"language": "en"}

    def call() -> str:
        if not isinstance(item, str):
            inputs = processor(item, sampling_rate=16000, return_tensors="pt", device=device)
            inputs = inputs.to(model.dtype)
        elif processor.chat_template:
            chat = [{"role": "user", "content": item}]
            inputs = processor.apply_chat_template(
                chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
            )
        else:
            inputs = processor(item, return_tensors="pt")
        ticks.times.clear()
        stops = transformers.StoppingCriteriaList([ticks])
        tokens = model.generate(**inputs.to(device), **how, stopping_criteria=stops)
        return processor.decode(tokens[0, -most:], skip_special_tokens=True)

    def measure() -> dict[str, Any]:
        calls, steps = [], []
        for _ in range(4):
            start, text = time.perf_counter(), call()
            calls.append(time.perf_counter() - start)
            steps.append(statistics.median(np.diff(ticks.times)))
        found = {"token_ms": 1e3 * min(steps), "call_ms": 1e3 * min(calls)}
        return found | {"tokens": len(ticks.times), "text": text}

    for _ in range(3):
        call()
    _require_compiled(model, device)
    return measure


def talk(name: str, sound: np.ndarray, most: int, device: str, compiled: bool) -> Measure:
    """The pipeline, with all chunks in one batch, and their spectrograms made on the GPU."""

    class Extractor(transformers.WhisperFeatureExtractor):
        def __call__(self, *given: Any, **how: Any) -> Any:
            return super().__call__(*given, **how, device=device)

    pipeline = transformers.pipeline(
        "automatic-speech-recognition",
        model := _model(name, device),
        tokenizer=transformers.AutoTokenizer.from_pretrained(name),
        feature_extractor=Extractor.from_pretrained(name),
        device=device,
    )
    how = _settings(most, compiled) | {"language": "en"}

    def call() -> dict[str, Any]:
        start = time.perf_counter()
        text = pipeline(sound, chunk_length_s=30, batch_size=32, generate_kwargs=dict(how))["text"]
        return {"seconds": time.perf_counter() - start, "text": text}

    for _ in range(2 if compiled else 1):
        call()
    if compiled:
        _require_compiled(model, device)
    return lambda: min((call() for _ in range(2)), key=lambda found: found["seconds"])
