"""Videos give an engine the frames that they give on the CPU, whatever decodes them."""

import contextlib
import threading
from pathlib import Path

import numpy as np
import pytest
from pictured import photo
from scenes import video

import trtsmith
from trtsmith import InputError
from trtsmith.tasks.gpu import nvcuvid

pytest.importorskip("av")


def film(count=30, seed=0):
    return [np.roll(photo(144, 176, seed), 3 * n, 1) for n in range(count)]


def told(model, data, **options):
    """Return the answers, and the error that ended them."""
    found = []
    try:
        for each in trtsmith.stream(model, data, **options):
            found.append((each["file"], each["frame"], each["time"], each["y"].tobytes()))
    except InputError as error:
        return found, str(error)
    return found, None


@pytest.mark.parametrize(
    ("name", "codec", "settings", "on_gpu"),
    [
        ("a.mp4", "libx264", {}, True),
        ("a.mkv", "libx264", dict(colorspace=1), True),
        ("a.ts", "libx264", dict(color_range=2), True),
        ("a.mov", "libx264", dict(turn=(90, True)), True),
        ("a.mp4", "libx265", dict(turn=(180,)), True),
        ("a.mp4", "libx264", dict(ticks=[*range(20), *range(40, 50)]), True),
        ("a.mp4", "libx264rgb", {}, False),
        ("a.avi", "mpeg4", {}, False),
    ],
)
def test_frames_are_the_same(engine, machine, plans, name, codec, settings, on_gpu):
    expected = told(plans / "same.onnx", video(name, film(), codec, **settings))
    assert len(expected[0]) == 30 and told(engine, name, decoder="cpu") == expected
    if machine == "GPU":
        assert told(engine, name, decoder="gpu") == expected
        decoders = trtsmith.run(plans / "mean.engine", name, decoder="gpu").decoded_by
        assert decoders == (("NVDEC",) if on_gpu else ("the CPU",))
        assert trtsmith.run(plans / "mean.engine", name).decoded_by == ("the CPU",)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_the_default_finds_the_damage_that_the_cpu_finds_and_nvdec_finds_a_cut(plans, name, codec):
    whole, refused = Path(video(name, film(60), codec, gop_size=12)).read_bytes(), 0
    noise = np.random.default_rng(0)
    with trtsmith.load(plans / "same.engine") as engine:
        for index, at in enumerate(map(int, np.linspace(0.2, 0.9, 12) * len(whole))):
            patch = (bytes(200), noise.bytes(8), None)[index % 3]
            Path(name).write_bytes(
                whole[:at] + (patch + whole[at + len(patch) :] if patch else b"")
            )
            decoders = ("auto" if patch else "gpu", "cpu")
            found, expected = (told(engine, name, decoder=each) for each in decoders)
            assert (found[1] is None) == (expected[1] is None), (index, found[1], expected[1])
            refused += bool(found[1])
    assert refused


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "x264"), ("a.ts", "x265")])
def test_parts_that_are_decoded_at_once_give_the_same_frames(
    machine, plans, monkeypatch, name, codec
):
    from stand_in_nvdec import Library

    if library := machine == "stand-in" and Library():
        monkeypatch.setattr(nvcuvid, "_library", lambda: library)
        monkeypatch.setattr(nvcuvid, "is_present", lambda: True)
    options = {f"{codec}-params": "keyint=50:scenecut=0:open-gop=0"}
    with trtsmith.load(plans / "same.engine") as engine:
        for seed in range(2):  # The second video gets the decoders of the first.
            video(name, film(270, seed), f"lib{codec}", encoder=options)
            assert told(engine, name, decoder="gpu") == told(engine, name, decoder="cpu")
        assert 0 < len(engine._card.idle) <= 4
        with contextlib.closing(trtsmith.stream(engine, name, decoder="gpu")) as answers:
            assert next(answers)["frame"] == 0
    assert trtsmith.run(plans / "mean.engine", name, decoder="gpu").decoded_by == ("NVDEC",)
    assert not (library and library.decoders)


def several(damaged=None):
    Path("in").mkdir()
    for seed, count in enumerate([21, 3, 30, 1, 8, 13, 4, 17, 9, 26]):
        video(
            f"in/{seed}.mp4",
            film(count, seed),
            "libx264",
            options={"movflags": "faststart"},
            max_b_frames=0,
        )
    if damaged:
        name, share = damaged
        whole = Path("in", name).read_bytes()
        Path("in", name).write_bytes(whole[: int(share * len(whole))])
    return "in"


@pytest.mark.parametrize("damaged", [None, ("2.mp4", 0.9), ("4.mp4", 0.01), ("0.mp4", 0.9)])
def test_videos_that_are_read_at_once_answer_in_their_order(engine, plans, damaged):
    folder = several(damaged)
    for skip in (False, True):
        expected = told(plans / "same.onnx", folder, skip_damaged=skip)
        assert (expected[1] is None) == (skip or not damaged)
        assert told(engine, folder, skip_damaged=skip) == expected
        assert told(engine, sorted(Path(folder).iterdir()), skip_damaged=skip)[0] == expected[0]


def test_they_are_written_in_order_and_leave_no_thread(machine, plans):
    folder, before = several(), threading.active_count()
    found, expected = (trtsmith.run(plans / f"same.{end}", folder) for end in ("engine", "onnx"))
    np.testing.assert_equal(found.arrays, expected.arrays)
    with contextlib.closing(trtsmith.stream(plans / "same.engine", folder)) as answers:
        assert next(answers)["frame"] == 0 and threading.active_count() > before + 1
    assert threading.active_count() == before
