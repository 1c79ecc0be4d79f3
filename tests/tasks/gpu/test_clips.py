"""The GPU makes the spectrogram that the CPU makes."""

import numpy as np
import pytest
from pictured import made

from trtsmith.formats.generation import Speech
from trtsmith.tasks.generating.spectrogram import making_clips
from trtsmith.tasks.gpu.clips import Listener


@pytest.mark.parametrize(("fft", "hop", "frames"), [(400, 160, 203), (31, 8, 40), (16, 16, 8)])
@pytest.mark.parametrize(("share", "loudness"), [(1, 1), (0.6, 1e-3), (0.01, 1), (1, 0)])
def test_a_clip_has_the_same_levels(engine, fft, hop, frames, share, loudness):
    random, count = np.random.default_rng(0), max(int(share * frames * hop), 1)
    filters = np.maximum(random.normal(-0.02, 0.02, (12, fft // 2 + 1)), 0)
    sizes = dict(rate=16000, fft=fft, hop=hop, frames=frames, frames_per_stamp=2, no_timestamps=50)
    speech = Speech(**sizes, filters=tuple(map(tuple, filters)))
    sound = np.sin(np.arange(count) / 3) + 1e-3 * random.standard_normal(count)
    sound = (loudness * sound * np.geomspace(1, 1e-4, count)).astype(np.float32)
    listener = Listener(engine._card, speech)
    with making_clips(speech, None) as on_cpu, making_clips(speech, listener) as on_gpu:
        expected, found = on_cpu(sound), on_gpu(sound)
    assert (found.samples, found.frames) == (expected.samples, expected.frames)
    for start in (0, 5):
        levels = made(engine, found.window(start))[0]
        np.testing.assert_allclose(levels, np.asarray(expected.window(start)), atol=1e-4)
