"""Boxes and masks in each picture's own pixels, and drawn on it."""

from pathlib import Path

import numpy as np
import pytest
import scenes
from PIL import Image

import trtsmith
from trtsmith import InputError
from trtsmith.core.shapes import parse_profiles
from trtsmith.tasks.contract import decoded_task
from trtsmith.tasks.data.videos import converter, read_frames
from trtsmith.tasks.results.drawing import COLOURS, drawn

FRAMES = "16:32:64,16:64:128"
CELLS = [8, 16, 16, 16, 24, 12, 40, 20, 56, 10, 16]  # The optimum is 16, and the largest 32.


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """By what it decodes and whether it takes frames, a model that is made when first asked for."""
    folder = tmp_path_factory.mktemp("models")

    def made(decode, frames):
        if not (path := folder / f"{decode}{bool(frames)}.onnx").exists():
            source = scenes.detector() if decode == "boxes" else scenes.segmenter()
            options = {"decode": decode, "frames": frames, "fit": "letterbox"}
            trtsmith.export(source, path, batch="1:3:4", **options)
        return path

    return made


def album():
    """Write pictures of mixed sizes. Return each one's pixels and box."""
    Path("in").mkdir()
    made = [scenes.scene(cell, index % 4, index % 3) for index, cell in enumerate(CELLS)]
    for index, (pixels, _) in enumerate(made):
        Image.fromarray(pixels).save(f"in/{index:02}.png")
    return made


def assert_boxes(answers, made):
    assert [each["names"] for each in answers] == [
        [scenes.COLOURS[n % 3]] for n in range(len(made))
    ]
    np.testing.assert_allclose(
        [each["boxes"] for each in answers], [[b] for _, b in made], atol=0.1
    )


@pytest.mark.parametrize("frames", [None, FRAMES])
def test_boxes_are_in_each_pictures_own_pixels_in_every_format(exported, frames):
    model, made = exported("boxes", frames), album()
    answers = trtsmith.run(model, "in", "out.json").answers
    assert_boxes(answers, made)
    assert {"file", "boxes", "scores", "labels", "names", "count"} <= answers[0].keys()
    result = trtsmith.run(model, "in")
    assert list(trtsmith.stream(model, "in")) == result.answers == answers
    assert result.arrays["boxes"][:, :1].tolist() == [each["boxes"] for each in answers]
    assert result.arrays["count"].tolist() == [1] * len(made)


@pytest.mark.parametrize("frames", [None, FRAMES])
def test_a_mask_has_its_pictures_size_and_is_drawn_on_it(exported, frames):
    model, made = exported("mask", frames), album()
    result = trtsmith.run(model, "in", draw="drawn")
    for index, ((pixels, _), answer) in enumerate(zip(made, result.answers, strict=True)):
        inside = pixels.any(2)
        assert np.mean(answer["mask"] == inside * (index % 3 + 1)) > 0.97
        np.testing.assert_array_equal(result.arrays[f"mask/{index:02}.png"], [answer["mask"]])
        changed = (np.asarray(Image.open(f"drawn/{index:02}.png")) != pixels).any(2)
        np.testing.assert_array_equal(changed, answer["mask"] != 0)
    assert trtsmith.run(model, "in/00.png", "out.json").answers[0]["mask"][0][7:9] == [1, 0]


def test_mixed_sizes_reach_an_engine_in_few_shapes(exported, monkeypatch):
    """An engine's ranges are given to ONNX Runtime here, so that no GPU is needed."""
    made, shapes = album(), set()
    with trtsmith.load(exported("boxes", FRAMES)) as model:
        model.profiles, start = parse_profiles({"images": f"1:3:4,{FRAMES},3"}), model._start
        monkeypatch.setattr(
            model, "_start", lambda x, n: shapes.add(x["images"].shape) or start(x, n)
        )
        assert_boxes(list(trtsmith.stream(model, "in")), made)
        assert shapes == {(batch, *size, 3) for batch in (1, 3) for size in ((32, 32), (32, 64))}
        for cell, size in ((24, (48, 96)), (40, (32, 32))):  # The second is beyond the range.
            shapes.clear()
            made = [scenes.scene(cell, index, index) for index in range(3)]
            video = scenes.video("a.mp4", [pixels for pixels, _ in made])
            assert_boxes(list(trtsmith.stream(model, video)), made)
            assert shapes == {(3, *size, 3)}


def test_frames_from_python_need_no_batch_axis(exported):
    made = [scenes.scene(16, index, index) for index in range(3)]
    assert_boxes(list(trtsmith.stream(exported("boxes", FRAMES), (p for p, _ in made))), made)


def test_boxes_are_drawn_on_a_picture_and_on_videos(exported):
    model, made = exported("boxes", FRAMES), [scenes.scene(64, n, n) for n in range(3)]

    def assert_outlined(pixels, index, atol):
        np.testing.assert_allclose(pixels[40, 64 * index], COLOURS[index], atol=atol)
        np.testing.assert_allclose(
            pixels[40, 64 * index + 32], made[index][0][40, 64 * index], atol=atol
        )

    Image.fromarray(made[1][0]).save("a.bmp")
    assert Path("b.png") in trtsmith.run(model, "a.bmp", "out.json", draw="b.png").written
    assert_outlined(np.asarray(Image.open("b.png")), 1, 0)
    Path("in").mkdir()
    scenes.video("in/a.mp4", [np.rot90(pixels, -1) for pixels, _ in made], turn=(90,))
    scenes.video("in/b.mkv", [pixels[:-1, :-1] for pixels, _ in made])
    trtsmith.run(model, "in", "out.jsonl", draw="drawn")
    for name in ("a.mp4", "b.mkv.mp4"):
        frames, pixels = list(read_frames(Path("drawn", name))), converter()
        assert [(f.seconds, pixels(f).shape) for f in frames] == [
            (n / 25, (128, 256, 3)) for n in range(3)
        ]
        for index, frame in enumerate(frames):
            assert pixels(frame)[40, 64 * index + 32].argmax() == index
            label = pixels(frame)[:2, 64 * index + 4 : 64 * index + 30].mean((0, 1))
            np.testing.assert_allclose(label, COLOURS[index], atol=30)


@pytest.mark.parametrize(
    "answer",
    [
        {"text": "two\nlines 犬"},
        {"labels": [3, 1], "scores": [0.7, 0.2], "names": ["cat", "dog"]},
        {"labels": [], "scores": [], "count": 0},
    ],
)
def test_a_class_or_a_text_is_one_line_in_the_corner(answer):
    task = decoded_task("text" if {"text", "count"} & answer.keys() else "classes")
    left, top, _, bottom = drawn(Image.new("L", (200, 100)), task, answer).getbbox()
    assert (left, top) == (0, 0) and bottom < 20


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        ("in", {"draw": "in"}, "already reads or writes"),
        ("in", {"draw": "a.png"}, "Name a folder"),
        ("in/00.png", {"draw": "a.mp4"}, r"End its name in \.png"),
        (np.zeros((1, 16, 16, 3), np.uint8), {"draw": "out"}, "needs images or videos"),
        ("in", {"bgr": True}, "prepares them itself, so --bgr"),
    ],
)
def test_what_cannot_be_done_is_refused_and_spoils_nothing(exported, data, options, words):
    made = album()
    with pytest.raises(InputError, match=words):
        trtsmith.run(exported("boxes", FRAMES), data, "out.json", **options)
    np.testing.assert_array_equal(Image.open("in/00.png"), made[0][0])
    assert not list(Path().glob("out*"))


def test_only_decoded_answers_can_be_drawn():
    album()
    with pytest.raises(InputError, match="--decode"):
        trtsmith.run(scenes.detector(), "in", draw="out")


@pytest.mark.gpu
def test_an_engine_finds_the_boxes_of_mixed_pictures():
    options = {"batch": "1:3:4", "frames": FRAMES, "decode": "boxes", "exact_budget": 0}
    trtsmith.build(scenes.detector(), "m.engine", **options)
    made = album()
    assert_boxes(trtsmith.run("m.engine", "in", "out.json", draw="drawn").answers, made)
