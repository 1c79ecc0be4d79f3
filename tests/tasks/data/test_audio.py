"""Audio files are read whole, or named as damaged."""

import io
from pathlib import Path

import numpy as np
import pytest
import texts

import trtsmith
from trtsmith import InputError
from trtsmith.core.files import InMemory
from trtsmith.tasks.data import audio

av = pytest.importorskip("av")

CODECS = {"wav": "pcm_s16le", "aiff": "pcm_s16be", "flac": "flac", "mp3": "mp3", "ogg": "libopus", "mp4": "aac", "adts": "aac", "matroska": "libopus"}  # fmt: skip


def encoded(kind, rate=48000, layout="mono", start=0, **options):
    """Two seconds, which grow louder, so that the bit rate varies."""
    levels = np.random.default_rng(0).uniform(-1, 1, 2 * rate) * np.linspace(0, 0.5, 2 * rate) ** 2
    with av.open(content := io.BytesIO(), "w", kind, container_options=options) as container:
        stream = container.add_stream(CODECS[kind], rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.float32([levels]), "fltp", "mono")
        frame.sample_rate, frame.pts = rate, start * rate
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return content.getvalue()


def answer(content, model=None, **options):
    Path("a.wav").write_bytes(content)  # FFmpeg goes by the content.
    return next(trtsmith.stream(model or texts.listener(), "a.wav", **options))


@pytest.mark.parametrize("kind", CODECS)
def test_a_whole_file_is_read(kind):
    assert answer(encoded(kind))["count"] == pytest.approx(32000, abs=1000)


@pytest.mark.parametrize("kind", ["wav", "aiff", "flac", "mp3", "mp4", "matroska"])
def test_a_file_that_is_cut_off_is_named(kind):
    with pytest.raises(InputError, match="cut off or damaged"):
        answer((whole := encoded(kind))[: len(whole) // 2])


@pytest.mark.parametrize("kind", ["flac", "mp3", "adts", "ogg"])
def test_a_hole_is_found(kind):
    half = len(whole := encoded(kind)) // 2
    with pytest.raises(InputError, match="cut off or damaged"):
        answer(whole[:half] + bytes(3000) + whole[half + 3000 :])


@pytest.mark.parametrize("kind", ["ogg", "matroska", "mp4"])
def test_a_capture_may_start_late(kind):
    assert answer(encoded(kind, start=5))["count"] == pytest.approx(32000, abs=1000)


def test_an_mp3_may_end_in_padding():
    assert answer(encoded("mp3") + bytes(2000))["count"] == pytest.approx(32000, abs=1000)


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_from_a_pipe_states_no_length(size):
    content = bytearray(encoded("wav"))
    for at in (4, content.index(b"data") + 4):
        content[at : at + 4] = size.to_bytes(4, "little")
    assert answer(content)["count"] == 32000


@pytest.mark.parametrize("second", [dict(rate=22050), dict(layout="stereo"), dict(write_xing="0")])
def test_joined_files_are_read(second):
    assert answer(encoded("mp3") + encoded("mp3", **second))["seconds"] == pytest.approx(4, abs=0.2)


def test_a_long_one_is_cut_only_as_its_extractor_does_or_on_request():
    found = answer(encoded("mp3"), texts.listener(longest=8000))
    assert (found["count"], found["truncated"]) == (8000, True)
    assert found["seconds"] == pytest.approx(2, abs=0.1)
    trtsmith.export(texts.listener(), "m.onnx", shapes={"input_values": "1,400:800:16000"})
    with pytest.raises(InputError, match=r"longer than the 1 seconds .* --truncate"):
        answer(encoded("wav"), "m.onnx")
    assert answer(encoded("wav"), "m.onnx", truncate=True)["count"] == 16000


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("rate", [8000, 16000])
def test_a_sample_that_is_no_number_is_refused(value, rate):
    sound = np.where(np.arange(rate) == 500, value, 0.1).astype(np.float32)
    with av.open("a.wav", "w") as file:
        stream = file.add_stream("pcm_f32le", rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(sound[None], "flt", "mono")
        frame.sample_rate = rate
        file.mux([*stream.encode(frame), *stream.encode(None)])
    for given in (Path("a.wav"), InMemory(0, (sound, rate))):
        with pytest.raises(InputError, match="holds NaN or infinity"):
            audio.decode(given, 16000)
