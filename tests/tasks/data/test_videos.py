"""Videos as `--data`."""

import sys
import threading
import tracemalloc
from pathlib import Path

import models
import numpy as np
import pytest
from PIL import Image
from scenes import video

import trtsmith
from trtsmith import InputError
from trtsmith.core.shapes import any_size
from trtsmith.core.tensors import TensorSpec
from trtsmith.formats.options.criteria import SampleLimit
from trtsmith.tasks.data.dataset import Dataset
from trtsmith.tasks.data.videos import read_frames

pytest.importorskip("av")

FRAMES = np.random.default_rng(0).integers(0, 256, (40, 16, 32, 3), np.uint8)


def identity():
    return models.save("(uint8[N,H,W,3] x) => (uint8[N,H,W,3] y) { y = Identity(x) }")


def read(path, **options):
    return np.array([answer["y"] for answer in trtsmith.stream(identity(), path, **options)])


@pytest.mark.parametrize("name", ["a.mp4", "影片 1.MOV", "a.mkv", "a.avi", "a.ts", "12:30.mp4"])
def test_every_frame_comes_in_order_with_its_time(name):
    answers = list(trtsmith.stream(identity(), video(name, FRAMES)))
    np.testing.assert_array_equal([each["y"] for each in answers], FRAMES)
    assert [(each["file"], each["frame"]) for each in answers] == [(name, n) for n in range(40)]
    assert [each["time"] for each in answers] == pytest.approx(np.arange(40) / 25)


@pytest.mark.parametrize("name", ["a.mp4", "a.avi"])
def test_times_rise_though_frames_are_stored_out_of_order(name):
    drifting = [np.roll(FRAMES[0], shift, 1) for shift in range(12)]
    answers = trtsmith.stream(identity(), video(name, drifting, "mpeg4", max_b_frames=2))
    assert [each["time"] for each in answers] == pytest.approx(np.arange(12) / 25)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_frames_are_turned_as_a_player_shows_them(degrees, mirrored):
    shown = np.rot90(FRAMES[:2], degrees // 90, (1, 2))  # FFmpeg's angle is anticlockwise.
    found = read(video("a.mp4", FRAMES[:2], turn=(degrees, mirrored)))
    np.testing.assert_array_equal(found, shown[:, :, ::-1] if mirrored else shown)


def test_the_stated_colour_space_is_used():
    green = np.full((2, 16, 16, 3), (20, 220, 40), np.uint8)
    found = read(video("a.mp4", green, "libx264", colorspace=1))  # BT.709, as most HD cameras.
    np.testing.assert_allclose(found, green, atol=4)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_video_that_is_cut_off_is_named_and_its_start_kept(name):
    video(name, FRAMES, options={"movflags": "frag_keyframe"} if "mp4" in name else None)
    Path(name).write_bytes((content := Path(name).read_bytes())[: len(content) // 2])
    with pytest.raises(InputError, match=rf"'{name}' is cut off or damaged after \d+ frames"):
        read(name)
    found = read(name, skip_damaged=True)
    assert 0 < len(found) < 20
    np.testing.assert_array_equal(found, FRAMES[: len(found)])


def test_a_transport_stream_that_ends_within_a_frame_is_refused_every_time():
    film = np.random.default_rng(0).integers(0, 256, (13, 144, 176, 3), np.uint8)
    whole = Path(video("a.ts", film, "libx264", gop_size=12)).read_bytes()
    Path("a.ts").write_bytes(whole[:-1000])
    for _ in range(30):
        with pytest.raises(InputError, match="cut off or damaged"):
            list(read_frames(Path("a.ts")))


def test_damage_inside_a_video_is_not_painted_over():
    content = bytearray(Path(video("a.mp4", FRAMES, "libx264")).read_bytes())
    content[len(content) // 2 : len(content) // 2 + 400] = bytes(400)
    Path("a.mp4").write_bytes(content)
    with pytest.raises(InputError, match="cut off or damaged after"):
        read("a.mp4")


@pytest.mark.parametrize(
    ("content", "words"),
    [("", "empty"), ("<html>", "HTML"), ("ffconcat version 1.0\nfile other.mp4\n", "damaged")],
)
def test_what_is_no_video_is_refused_and_a_playlist_is_not_followed(content, words):
    video("other.mp4", FRAMES[:2])
    Path("a.mp4").write_text(content)
    with pytest.raises(InputError, match=rf"'a\.mp4' is not a video.*{words}"):
        read("a.mp4")


def test_a_title_that_is_not_utf8_does_no_harm():
    whole = Path(video("a.avi", FRAMES)).read_bytes()
    assert b"Lavf" in whole
    Path("b.avi").write_bytes(whole.replace(b"Lavf", b"Caf\xe9"))
    np.testing.assert_array_equal(read("b.avi"), read("a.avi"))


def test_without_pyav_the_extra_is_named(monkeypatch):
    video("a.mp4", FRAMES[:2])
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(trtsmith.UnavailableError, match=r"trtsmith\[video\]"):
        read("a.mp4")


def test_a_video_beside_images_is_left_out_by_name():
    Path("in").mkdir()
    video("in/a.mp4", FRAMES[:2])
    Image.fromarray(FRAMES[0]).save("in/b.png")
    result = trtsmith.run(identity(), "in")
    assert (result.samples, result.notes) == (
        1,
        ("Files of other kinds are left out (1): 'a.mp4'.",),
    )


@pytest.mark.parametrize(("length", "least"), [(200, 200), (2100, 2100 // 25)])
def test_a_build_draws_its_samples_from_all_over_a_video(length, least):
    brightening = [np.full((16, 16, 3), 250 * n // length, np.uint8) for n in range(length)]
    for frame in brightening:
        frame[0, 0] = 255
    specs = [TensorSpec("x", "uint8", (1, 16, 16, 3))]
    data = Dataset(video("a.mp4", brightening, gop_size=25))
    levels = [
        s["x"][0, 8, 8, 0] for s in data.drawn_samples(specs, [any_size(specs)], SampleLimit(16))
    ]
    assert len(set(levels)) == 16 and min(levels) < 50 and max(levels) > 200
    assert least <= len(list(data.samples(specs, [any_size(specs)]))) <= 512


def test_what_run_wrote_for_a_video_serves_as_its_reference():
    source = models.save("(float[N,3,8,8] x) => (float[N,3,8,8] y) { y = Neg(x) }")
    trtsmith.run(source, video("a.mp4", FRAMES[:5]), "out.npz")
    result = trtsmith.export(source, "m.onnx", batch="1:2:4", data="a.mp4", reference="out.npz")
    assert (result.verification.real_samples, result.verification.error) == (5, 0)


def test_memory_is_flat_and_a_stream_that_is_left_ends_its_threads():
    source = models.save("(uint8[N,H,W,3] x) => (uint8 y) { y = ReduceMax<keepdims=0>(x) }")

    def peak(count):
        video("a.mp4", [np.zeros((256, 256, 3), np.uint8)] * count)
        tracemalloc.start()
        assert trtsmith.run(source, "a.mp4", "out.jsonl").samples == count
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(120) < peak(40) + 3e6
    before = threading.active_count()
    answers = trtsmith.stream(source, "a.mp4")
    assert next(answers)["frame"] == 0 and threading.active_count() > before
    answers.close()
    assert threading.active_count() == before


DRIFTING = [np.roll(np.kron(FRAMES[0, :4], np.ones((8, 2, 1), np.uint8)), n, 1) for n in range(50)]


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.ts", "libx264"), ("a.mkv", "libx264"), ("a.flv", "libx264"), ("a.avi", "mpeg4"), ("a.webm", "libvpx")],
)  # fmt: skip
def test_frames_are_never_lost_unseen(name, codec):
    whole = Path(video(name, DRIFTING, codec, thread_count=1)).read_bytes()
    found = set()
    for at in map(int, np.linspace(0.3, 0.7, 16) * len(whole)):
        Path(name).write_bytes(whole[:at] + bytes(200) + whole[at + 200 :])
        try:
            found.add(sum(1 for _ in read_frames(Path(name))))
        except InputError:
            found.add("refused")
    assert "refused" in found and found <= {"refused", 50}


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.flv", "libx264"), ("a.avi", "mpeg4"), ("a.webm", "libvpx")],
)  # fmt: skip
def test_a_video_may_pause(name, codec):
    ticks = [*range(20), *range(40, 66), 68, 75, 76, 90]
    assert len(read(video(name, DRIFTING, codec, ticks=ticks))) == 50


@pytest.mark.parametrize("share", [0.2, 0.35, 0.5])
def test_a_recording_may_start_midway(share):
    whole = Path(video("a.ts", DRIFTING, "libx264", gop_size=10)).read_bytes()
    Path("a.ts").write_bytes(whole[int(share * len(whole)) // 188 * 188 :])
    assert len(read("a.ts")) in (10, 20, 30, 40)
