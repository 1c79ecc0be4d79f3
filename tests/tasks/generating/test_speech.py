"""A tiny Whisper's bundle writes what `generate` writes, for recordings of any length."""

import asyncio
import io
import tracemalloc
import wave
from pathlib import Path

import numpy as np
import pytest

import trtsmith
from trtsmith.core.files import InMemory
from trtsmith.tasks.data import audio
from trtsmith.tasks.generating.items import items_in
from trtsmith.tasks.generating.spectrogram import Spectrogram, whole_spectrogram
from trtsmith.tasks.generating.subtitles import subtitles
from trtsmith.tasks.generating.transcripts import chunks

pytestmark = pytest.mark.frameworks


@pytest.fixture
def bundle(exported):
    with trtsmith.load(exported("whisper")[1].path) as loaded:
        yield loaded


@pytest.fixture
def features(exported, generators):
    extractor = generators.tf.AutoFeatureExtractor.from_pretrained(exported("whisper")[0])

    def of(sound):
        long = dict(truncation=False, padding="longest") if len(sound) > extractor.n_samples else {}
        return extractor(sound, sampling_rate=16000, return_tensors="pt", **long).input_features

    return of


def as_wav(sound):
    with wave.open(stored := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((sound * 32767).astype("<i2").tobytes())
    return stored.getvalue()


@pytest.mark.parametrize(
    "options", [{}, {"timestamps": True}, {"language": "german"}, {"task": "translate"}], ids=str
)
def test_transcripts_are_those_of_generate(options, bundle, exported, generators, features):
    source = exported("whisper")[0]
    model = generators.library_model(source)
    tokenizer = generators.tf.AutoTokenizer.from_pretrained(source)
    sounds = [generators.sound(each, seed) for seed, each in enumerate((7.31, 0.4, 2, 4.5, 1.2))]
    answers = bundle.predict([(each, 16000) for each in sounds], **options)
    for sound, answer in zip(sounds, answers, strict=True):
        timed = "timestamps" in options or len(sound) > 32000
        how = {name: value for name, value in options.items() if name != "timestamps"}
        how |= dict(return_timestamps=timed, return_segments=True, max_new_tokens=12)
        (segments,) = model.generate(features(sound), **how)["segments"]
        texts = [tokenizer.decode(each["tokens"], skip_special_tokens=True) for each in segments]
        assert answer["text"] == "".join(texts) and answer["seconds"] == len(sound) / 16000
        assert ("segments" in answer) == timed
        if timed:
            assert [each["text"] for each in answer["segments"]] == texts
            for key in ("start", "end"):
                theirs = [float(each[key]) for each in segments]
                assert [each[key] for each in answer["segments"]] == pytest.approx(theirs)
        detected = generators.WORDS[
            model.detect_language(features(sound), num_segment_frames=200)[0]
        ]
        assert answer["language"] == ("de" if "language" in options else detected[2:4])
    assert len(answers[0]["segments"]) > 3 and any(each["text"] for each in answers)


@pytest.mark.parametrize("samples", [100, 32000, 32001, 32160, 48000, 81234])
def test_the_spectrogram_is_the_extractors(samples, bundle, generators, features):
    sound = generators.sound(6)[:samples] * np.geomspace(1e-5, 1, samples, dtype=np.float32)
    theirs = features(sound)[0].numpy()
    file = InMemory(0, (sound, 16000))
    with whole_spectrogram(file, bundle._generation.speech, None) as (ours, count):
        assert (ours.frames, count) == (theirs.shape[1], samples)
        for start in range(0, ours.frames, 77):
            expected = np.pad(theirs, ((0, 0), (0, 200)))[:, start : start + 200]
            np.testing.assert_allclose(ours.window(start), expected, atol=1e-4)


def test_a_long_recording_takes_no_more_memory(bundle, generators):
    peaks = []
    for seconds in (5, 60, 600):
        (file := Path("long.wav")).write_bytes(as_wav(generators.sound(seconds)))
        tracemalloc.start()
        sound = Spectrogram(file, bundle._generation.speech)
        assert (
            sum(1 for at in range(0, sound.frames, 200) if sound.window(at).any()) >= seconds // 2
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    whole = 4 * sound.frames * len(bundle._generation.speech.filters)
    assert peaks[2] - peaks[1] < whole / 5  # How many blocks are under way at once varies.


def test_subtitles_have_their_formats_own_marks():
    segments = [
        {"start": 0, "end": 1, "text": " "},
        {"start": 59.9996, "end": 3723.45, "text": " a <b>\n\nc"},
    ]
    assert subtitles(segments, "srt") == "1\n00:01:00,000 --> 01:02:03,450\na <b> c\n\n"
    vtt = "WEBVTT\n\n1\n00:01:00.000 --> 01:02:03.450\na &lt;b&gt; c\n\n"
    assert subtitles(segments, "vtt") == vtt


def test_run_writes_subtitles_and_passes_over_damage(bundle, exported, generators):
    path, clips = exported("whisper")[1].path, Path("clips")
    clips.mkdir()
    (clips / "a.wav").write_bytes(b"no sound")
    (clips / "b.wav").write_bytes(as_wav(generators.sound(5)))
    (answer,) = bundle.predict([clips / "b.wav"], language="en")
    trtsmith.run(path, clips / "b.wav", "b.srt", language="en")
    assert Path("b.srt").read_text() == subtitles(answer["segments"], "srt") != ""
    ran = trtsmith.run(path, clips, "all.json", language="en", skip_damaged=True)
    assert ran.answers == [answer] and ran.skipped == (str(clips / "a.wav"),)
    for words, output, options in (
        ("one recording", "all.vtt", {}),
        ("a.wav", "b.json", {}),
        ("no language 'xx'", "b.json", {"language": "xx"}),
    ):
        with pytest.raises(trtsmith.InputError, match=words):
            trtsmith.run(path, clips, output, **options)
        assert not Path(output).exists()


def test_the_server_takes_openais_form(bundle, generators):
    from trtsmith.serving.routes import Routes

    httpx, sound = pytest.importorskip("httpx"), as_wav(generators.sound(1.5))

    async def ask(**form):
        transport = httpx.ASGITransport(Routes(bundle, {}).app())
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            return await client.post("/v1/audio/transcriptions", data=form, files={"file": sound})

    (plain,), (timed,) = (bundle.predict([sound], language="de", timestamps=t) for t in (0, 1))
    assert asyncio.run(ask(language="de", temperature="0")).json()["text"] == plain["text"]
    found = asyncio.run(ask(language="de", response_format="vtt"))
    assert found.text == subtitles(timed["segments"], "vtt")
    assert asyncio.run(ask(prompt="A name.")).status_code == 400
    assert asyncio.run(ask(chunking_strategy="server_vad")).status_code == 400
    sound = as_wav(generators.sound(5))
    (chunked,) = bundle.predict([sound], chunked=True)
    assert chunked["text"] != bundle.predict([sound])[0]["text"]
    assert asyncio.run(ask(chunking_strategy="auto")).json()["text"] == chunked["text"]


def test_chunks_end_in_pauses_and_lose_nothing(bundle, generators):
    sound = generators.sound(5)
    for pause in (1.7, 3.5):
        sound[int(pause * 16000) : int((pause + 0.26) * 16000)] = 0
    for given in ((sound, 16000), as_wav(sound)):
        found = list(chunks(InMemory(0, given), bundle._generation.speech))
        np.testing.assert_allclose(np.concatenate(found), sound, atol=1e-4)
        assert np.cumsum([*map(len, found)]) / 16000 == pytest.approx([1.83, 3.63, 5], abs=0.02)


@pytest.mark.parametrize("timestamps", [False, True])
def test_each_chunk_is_heard_as_a_recording_of_its_own(timestamps, bundle, generators):
    sounds = [(generators.sound(each, seed), 16000) for seed, each in enumerate((9, 0.5, 4))]
    answers = bundle.predict(sounds, chunked=True, timestamps=timestamps)
    for sound, answer in zip(sounds, answers, strict=True):
        pieces = [(each, 16000) for each in chunks(InMemory(0, sound), bundle._generation.speech)]
        assert answer["language"] == bundle.predict(pieces[:1])[0]["language"]
        assert answer["seconds"] == len(sound[0]) / 16000 and ("segments" in answer) == timestamps
        if timestamps:
            times = [each[key] for each in answer["segments"] for key in ("start", "end")]
            assert (
                times == sorted(times) and answer["seconds"] - 2 <= times[-1] <= answer["seconds"]
            )
        else:
            alone = bundle.predict(pieces, language=answer["language"])
            assert answer["text"] == "".join(each["text"] for each in alone)


def test_recordings_that_come_in_one_array_are_kept_apart():
    def refilled(array):
        for level in (0.25, 0.5):
            array.fill(level)
            yield array, 16000

    items = list(items_in(refilled(np.zeros(8, np.float32)), "audio", ()))
    assert [audio.decode(each.content, 16000)[0] for each in items] == [0.25, 0.5]
