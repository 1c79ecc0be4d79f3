"""Four small networks that listen, as their makers' wheels hold them.

pip install --no-deps basic-pitch==0.4.0 silero-vad==6.3 swift-f0==0.3.0 openwakeword==0.4.0
"""

from pathlib import Path

import numpy as np

from strangers.dinov2 import same_neighbour
from strangers.speech import RATE, spoken
from strangers.stranger import (
    Answers,
    Arrays,
    Run,
    Samples,
    Stranger,
    from_wheel,
    halved,
    halves,
    in_wheel,
    only,
    original,
    prose,
    share_equal,
)

_CLIPS = 64
_MUSIC, _MUSIC_RATE, _WINDOW = "serving_default_input_2:0", 22050, 43844
_STEP, _CONTEXT = 512, 64  # Silero reads each chunk with the end of the one before.


def _music(chance: np.random.Generator) -> np.ndarray:
    """A few plucked notes with overtones, over a faint hiss."""
    time, overtones = np.arange(_WINDOW) / _MUSIC_RATE, np.arange(1, 7)[:, None]
    sound = chance.normal(0, 1e-3, _WINDOW)
    for key in chance.integers(40, 85, chance.integers(3, 9)):
        since = (time - chance.uniform(0, 1.5)).clip(0)
        waves = np.sin(2 * np.pi * 440 * 2 ** ((key - 69) / 12) * overtones * since)
        fading = np.exp(-chance.uniform(1, 4) * since) / overtones ** chance.uniform(1, 2)
        sound += chance.uniform(0.03, 0.15) * (waves * fading).sum(0)
    return np.float32(sound)[:, None]


def _pieces(_: Path) -> Samples:
    chance = np.random.default_rng(0)
    return halves({_MUSIC: np.stack([_music(chance) for _ in range(_CLIPS)])}, 8)


def _same_notes(expected: Answers, found: Answers) -> float:
    ours, theirs = np.concatenate(expected), np.concatenate(found)
    return float(2 * (ours & theirs).sum() / (ours.sum() + theirs.sum()))


def _recordings() -> list[np.ndarray]:
    """Sentences after a pause, in some noise, and of three lengths."""
    chance, clips = np.random.default_rng(0), []
    for index, line in enumerate(prose(_CLIPS, 70)):
        length = _STEP * (64, 96, 128)[index % 3]
        sound = np.pad(spoken(line), (chance.integers(RATE), length))[:length]
        noise = chance.normal(0, 10 ** chance.uniform(-3, -1.5), length)
        clips.append(np.float32(chance.uniform(0.3, 1) * sound + noise))
    return clips


def _chunked(clip: np.ndarray) -> Arrays:
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(clip, (_CONTEXT, 0)), _STEP + _CONTEXT
    )
    return {"input": windows[::_STEP]} | dict.fromkeys("hc", np.zeros((1, 1, 128), np.float32))


def _to_track(clip: np.ndarray) -> Arrays:
    return {"audio": clip[None], "fmin": np.float32(46.875), "fmax": np.float32(2093.75)}


def _semitones(run: Run, inputs: Arrays, _: Path) -> np.ndarray:
    """A frame without a voice gets 0."""
    found = run(inputs)
    return np.where(found["confidence"] >= 0.5, 12 * np.log2(found["pitch"]), 0)[0]


def _mel_windows(_: Path) -> Samples:
    """Two of each recording, scaled as openWakeWord scales them."""
    mel = original(in_wheel("openwakeword", "openwakeword/resources/models/melspectrogram.onnx"))
    spectra = (only(mel({"input": 32767 * clip[None]}))[0, 0] / 10 + 2 for clip in _recordings())
    windows = [each[start : start + 76, :, None] for each in spectra for start in (50, 120)]
    return halves({"input_1": np.stack(windows)}, 8)


BASIC_PITCH = Stranger(
    fetch=from_wheel("basic-pitch", "basic_pitch/saved_models/icassp_2022/nmp.onnx"),
    shapes={_MUSIC: f"1:4:8,{_WINDOW},1"},
    samples=_pieces,
    answer=lambda run, inputs, _: run(inputs)["StatefulPartitionedCall:1"] >= 0.3,
    agreement=_same_notes,
    wording="Dice of the sounding notes {:.1%}",
    listed=False,
)
SILERO = Stranger(
    fetch=from_wheel("silero-vad", "silero_vad/data/silero_vad_16k_sequence.onnx"),
    shapes={"input": f"16:96:128,{_STEP + _CONTEXT}"},
    samples=lambda _: halved(list(map(_chunked, _recordings()))),
    answer=lambda run, inputs, _: run(inputs)["speech_probs"] >= 0.5,
    agreement=share_equal,
    wording="same decision for {:.1%} of chunks",
    listed=False,
    batched=False,
)
SWIFT_F0 = Stranger(
    fetch=from_wheel("swift-f0", "swift_f0/model.onnx"),
    shapes={"audio": f"1,{16 * _STEP}:{96 * _STEP}:{128 * _STEP}"},
    samples=lambda _: halved(list(map(_to_track, _recordings()))),
    answer=_semitones,
    agreement=lambda a, b: float(np.mean(abs(np.concatenate(a) - np.concatenate(b)) < 0.5)),
    wording="same voicing, and pitch within 50 cents, in {:.1%} of frames",
    listed=False,
    batched=False,
)
WAKE_WORDS = Stranger(
    fetch=from_wheel("openwakeword", "openwakeword/resources/models/embedding_model.onnx"),
    shapes={"input_1": "1:4:8,76,32,1"},
    samples=_mel_windows,
    answer=lambda run, inputs, _: only(run(inputs))[:, 0, 0],
    agreement=same_neighbour,
    wording="same nearest neighbour for {:.0%} of windows",
    listed=False,
)
