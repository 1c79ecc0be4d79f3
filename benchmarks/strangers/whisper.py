"""Whisper's encoder, on sentences that the program espeak-ng speaks."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from strangers.speech import RATE, spoken
from strangers.stranger import (
    Arrays,
    Run,
    Samples,
    Stranger,
    from_hub,
    halves,
    sentences,
    share_equal,
)


@functools.cache
def _whole(folder: Path) -> tuple[Any, Any]:
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    model = WhisperForConditionalGeneration.from_pretrained(folder)
    return model, WhisperProcessor.from_pretrained(folder)


def _samples(folder: Path) -> Samples:
    """Return 16 clips of two sentences each."""
    lines, (_, processor) = sentences(), _whole(folder)
    clips = [spoken(f"{a} {b}") for a, b in zip(lines[:16], lines[16:], strict=True)]
    features = processor.feature_extractor(clips, sampling_rate=RATE, return_tensors="np")
    return halves({"input_features": features["input_features"]}, 2)


def _transcribe(run: Run, inputs: Arrays, folder: Path) -> np.ndarray:
    """Let the original decoder read what `run` encodes."""
    import torch
    from transformers.modeling_outputs import BaseModelOutput

    model, processor = _whole(folder)
    encoded = BaseModelOutput(torch.tensor(run(inputs)["last_hidden_state"]))
    tokens = model.generate(
        encoder_outputs=encoded, language="en", task="transcribe", max_new_tokens=80
    )
    return np.array(processor.batch_decode(tokens, skip_special_tokens=True))


ENCODER = Stranger(
    fetch=from_hub("openai/whisper-tiny", "169d4a4341b33bc18d8881c4b69c2e104e1cc0af"),
    source=lambda folder: _whole(folder)[0].get_encoder(),
    shapes={"input_features": "1:2:4,80,3000"},
    samples=_samples,
    answer=_transcribe,
    agreement=share_equal,
    wording="same transcript for {:.0%} of clips",
)
