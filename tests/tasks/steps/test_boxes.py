"""Boxes are those of greedy suppression, in the frame's pixels, for every layout."""

import json
from pathlib import Path

import models
import numpy as np
import pictured
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pictured import answers, constant_model

import trtsmith


def greedy(corners, scores, labels, least=0.25, iou=0.7, most=300):
    """The textbook's loop, with none of our code in it."""

    def overlap(a, b):
        shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(
            min(a[3], b[3]) - max(a[1], b[1]), 0
        )
        return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)

    kept, corners = [], corners.tolist()
    for i in np.argsort(-scores, kind="stable"):
        free = (labels[j] != labels[i] or overlap(corners[i], corners[j]) <= iou for j in kept)
        if len(kept) < most and scores[i] > least and all(free):
            kept.append(i)
    return kept


def scene(count, seed=0, field=200):
    random = np.random.default_rng(seed)
    starts = random.integers(0, field, (count, 2))
    corners = np.hstack([starts, starts + random.integers(20, 60, (count, 2))])
    scores = (random.permutation(count) + 1) / (count + 1)
    return corners.astype(np.float32), scores.astype(np.float32), random.integers(0, 3, count)


def as_yolov8(corners, scores, labels):
    centred = np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])
    return np.hstack([centred, np.eye(3)[labels] * scores[:, None]]).T[None].astype(np.float32)


def assert_keeps(found, kept, corners, scores, labels, row=0):
    count = found["count"][row]
    np.testing.assert_allclose(found["scores"][row, :count], scores[kept], 1e-5)
    np.testing.assert_allclose(found["boxes"][row, :count], corners[kept], 1e-5, 1e-3)
    np.testing.assert_array_equal(found["labels"][row, :count], labels[kept])
    assert not any(found[name][row, count:].any() for name in ("boxes", "scores", "labels"))


@pytest.fixture(scope="module", params=[False, pytest.param(True, marks=pytest.mark.gpu)])
def suppress(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("boxes")
    job, name = (trtsmith.build, "m.engine") if request.param else (trtsmith.export, "m.onnx")
    job(
        pictured.passing_on("N,7,A", folder / "model.onnx"), folder / name, decode="boxes", iou=0.5,
        shapes={"x": "1:1:2,7,8:400:5000"}, data=as_yolov8(*scene(400)), precision="fp32",
    )  # fmt: skip
    with trtsmith.load(folder / name) as runner:
        yield runner


@given(st.sampled_from([8, 130, 400]), st.integers(0, 99), st.sampled_from([10, 60, 2000]))
def test_the_boxes_are_those_of_greedy_suppression(suppress, count, seed, field):
    scenes = [scene(count, seed, field), scene(count, seed + 1, 100)]
    found = suppress(np.concatenate([as_yolov8(*each) for each in scenes]))
    for row, each in enumerate(scenes):
        assert_keeps(found, greedy(*each, iou=0.5), *each, row)


def test_a_long_chain_of_overlaps_keeps_every_other_box(suppress):
    left = np.arange(500, dtype=np.float32)[:, None] * [10, 0, 10, 0]
    chain = left + np.float32([0, 0, 40, 40]), np.linspace(0.99, 0.3, 500), np.zeros(500, int)
    assert_keeps(suppress(as_yolov8(*chain)), np.arange(0, 500, 2), *chain)


def test_no_candidate_is_cut_however_many_there_are(suppress):
    corners = np.tile(np.float32([0, 0, 40, 40]), (5000, 1))
    corners[-1] += 100
    crowd = corners, np.linspace(0.99, 0.3, 5000), np.zeros(5000, int)
    assert_keeps(suppress(as_yolov8(*crowd)), [0, 4999], *crowd)


def bounded(job, name, data, **options):
    source, shapes = pictured.passing_on("N,7,A", "model.onnx"), {"x": "1:1:2,7,400"}
    options = dict(decode="boxes", iou=0.5, precision="fp32", max_candidates=128) | options
    return job(source, name, shapes=shapes, data=data, **options)


def few(seed, field=200):
    corners, scores, labels = scene(400, seed, field)
    return corners, np.where(scores > 0.7, scores, 0), labels


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_with_room_for_so_many_candidates_a_frame_is_right_or_an_error(on_gpu):
    result = bounded(trtsmith.build, "m.engine", as_yolov8(*few(0)), save_onnx="m.onnx")
    assert [spec.name for spec in result.outputs] == ["boxes", "scores", "labels", "count", "best"]
    assert b"Loop" not in Path("m.onnx").read_bytes()
    left = np.arange(400, dtype=np.float32)[:, None] * [10, 0, 10, 0] + [0, 0, 40, 40]

    def chain(links):
        return left, np.linspace(0.99, 0.3, 400) * (np.arange(400) < links), np.zeros(400, int)

    with trtsmith.load("m.engine" if on_gpu else "m.onnx") as runner:
        for scenes in ([few(1, 10), few(2, 60)], [few(3, 2000), chain(20)], [chain(0)]):
            found = runner(np.concatenate([as_yolov8(*each) for each in scenes]))
            for row, each in enumerate(scenes):
                assert_keeps(found, greedy(*each, iou=0.5), *each, row)
        for beyond in (scene(400), chain(100)):
            with pytest.raises(trtsmith.TrtsmithError, match="larger --max-candidates"):
                runner(np.concatenate([as_yolov8(*few(0)), as_yolov8(*beyond)]))


def test_too_little_room_for_the_samples_is_a_plain_refusal(cli):
    np.save("crowd.npy", as_yolov8(*scene(400)))
    pictured.passing_on("N,7,400")
    options = "--decode=boxes", "--box-layout=yolov8", "--batch=1:1:2", "--max-candidates=10"
    for data in (("--data", "crowd.npy"), ()):
        done = cli("export", "model.onnx", "-o", "m.onnx", *options, *data, status=1)
        assert "larger --max-candidates" in " ".join(done.stderr.split())


def test_more_candidates_than_that_do_no_harm_once_the_best_boxes_are_found():
    crowd = scene(400, field=2000)
    bounded(trtsmith.export, "m.onnx", as_yolov8(*crowd), max_boxes=50)
    found = trtsmith.load("m.onnx")(as_yolov8(*crowd))
    assert_keeps(found, greedy(*crowd, iou=0.5, most=50), *crowd)
    with pytest.raises(trtsmith.TrtsmithError, match="larger --max-candidates"):
        bounded(trtsmith.export, "m.onnx", as_yolov8(*crowd))


@pytest.mark.parametrize("layout", ["yolov8", "yolov5", "end-to-end", "detr", "rt-detr"])
def test_each_layout_is_told_from_its_shapes_and_lands_in_the_frame(layout):
    corners, scores, labels = scene(40, field=30)
    rows = as_yolov8(corners, scores, labels).transpose(0, 2, 1)
    chances, shares = rows[..., 4:].clip(1e-9), rows[..., :4] / 64
    outputs = {
        "yolov8": {"y": rows.transpose(0, 2, 1)},
        "yolov5": {"y": np.dstack([rows[..., :4], scores[None], np.eye(3)[labels][None]])},
        "end-to-end": {"y": np.dstack([corners[None], scores[None], labels[None]])},
        "detr": {
            "logits": np.log(np.dstack([chances, 1 - scores[None]])),
            "boxes": shares.clip(0, 1),
        },
        "rt-detr": {"logits": np.log(chances / (1 - chances)), "boxes": shares.clip(0, 1)},
    }[layout]
    names = ("a", "b", "c") if layout == "rt-detr" else None
    result = trtsmith.export(
        constant_model(**outputs), "m.onnx", decode="boxes", frames="96,128", fit="letterbox",
        min_score=0.3, max_boxes=20, labels=names,
    )  # fmt: skip
    assert f"as {layout} gives them" in " ".join(result.notes)
    kept = greedy(corners, scores, labels, 0.3, 0.7 if "yolo" in layout else 1, 20)
    in_frame = ((corners - [0, 8, 0, 8]) * 2).clip(0, [128, 96, 128, 96])
    found = trtsmith.load("m.onnx")(pictured.photo(96, 128)[None])
    assert_keeps(found, kept, in_frame, scores, labels)


@pytest.mark.parametrize(
    ("outputs", "options", "words"),
    [
        ({"y": np.full((1, 50, 8), 0.01) + np.eye(8)[0] * 9}, {}, "yolov5 or yolov8"),
        ({"y": np.full((1, 8, 50), 0.5)}, {}, "--box-layout"),
        ({"y": np.full((1, 8, 50), 9.0)}, {}, "no scores from 0 to 1"),
        ({"y": np.full((1, 8, 50), 0.5) + np.eye(8)[:, :1] * 9}, {"labels": ["a"], "box_layout": "yolov8"}, "with 1 classes"),
        ({"y": as_yolov8(*scene(50, field=30)) * np.float32([0.1] * 4 + [1] * 3)[:, None]}, {}, "do not prove"),
        ({"y": np.dstack([scene(50, field=30)[0][None], np.full((1, 50, 3), 0.1)]).transpose(0, 2, 1)}, {}, "do not prove"),
        ({"y": np.dstack([np.full((1, 84, 4), -0.5), np.full((1, 84, 4), 0.5)])}, {}, "yolox or"),
        ({"a": np.full((1, 9, 4), 0.5), "b": np.full((1, 9, 3), -4.0) + np.eye(3)[2]}, {}, "detr or rt-detr"),
        ({"y": np.ones((1, 8))}, {}, "needs one table"),
        ({"y": np.ones((1, 8))}, {"max_boxes": 0}, "from 1 to"),
        ({"y": np.ones((1, 8))}, {"iou": 70}, "from 0 to 1"),
    ],
)  # fmt: skip
def test_what_is_unclear_is_asked(outputs, options, words):
    with pytest.raises(trtsmith.InputError, match=words):
        trtsmith.export(constant_model(**outputs), "m.onnx", decode="boxes", **options)


def decoded(outputs, metadata=None, **options):
    source = pictured.with_metadata(constant_model(**outputs), **metadata or {})
    trtsmith.export(source, "m.onnx", **dict(decode="boxes", precision="fp32") | options)
    return trtsmith.load("m.onnx")(np.zeros((1, 3, 64, 64), np.float32))


def test_yolov5_with_one_class_is_not_taken_for_corners_with_labels():
    corners, scores, _ = scene(40, field=30)
    rows = as_yolov8(corners, scores, np.zeros(40, int)).transpose(0, 2, 1)[..., :6]
    rows[..., 5] = 1
    labels = np.zeros(40, int)
    assert_keeps(
        decoded({"y": rows}), greedy(corners, scores, labels), corners.clip(0, 64), scores, labels
    )


def test_an_export_with_nms_has_corners_whatever_follows_them():
    corners, scores, labels = scene(40, field=30)
    rows = np.dstack([corners[None], scores[None], labels[None], np.full((1, 40, 51), 30)])
    told = dict(task="pose", names=dict(enumerate("abc")), end2end=False, args={"nms": True})
    assert_keeps(
        decoded({"y": rows}, told),
        greedy(corners, scores, labels, iou=1),
        corners.clip(0, 64),
        scores,
        labels,
    )


def test_rf_detr_has_a_sigmoid_for_each_class_and_a_spare_one():
    logits = np.full((1, 9, 4), -5.0) - np.eye(4)[3]
    logits[0, 7, 1] = 3
    found = decoded({"dets": np.full((1, 9, 4), 0.5), "y": logits}, labels=list("abc"))
    assert_keeps(found, [0], np.float32([[16, 16, 48, 48]]), np.float32([0.952574]), np.ones(1))


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_yolox_gives_offsets_from_its_cells_in_a_picture_that_lies_in_the_corner(on_gpu):
    rows = np.zeros((1, 64 + 16 + 4, 7))
    rows[0, 64 + 4 + 2] = 0.5, -0.25, 0, np.log(0.5), 0.9, 0.1, 0.8  # Stride 16, row 1, column 2.
    job, name = (trtsmith.build, "m.engine") if on_gpu else (trtsmith.export, "m.onnx")
    result = job(constant_model(y=rows), name, decode="boxes", box_layout="yolox", frames="64,128")
    assert "--top-left --bgr --pixel-scale 255" in " ".join(result.notes)
    with trtsmith.load(name) as model:
        (found,) = model.predict([pictured.photo(64, 128)])
    assert found["labels"] == [1] and found["scores"] == pytest.approx([0.72], 1e-3)
    assert found["boxes"][0] == pytest.approx([64, 16, 96, 32], 1e-3)


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_an_ultralytics_model_needs_no_option_but_what_to_do(cli, on_gpu):
    built = cli(
        "build", pictured.detector(batch=1), "-o", "m.engine", "--decode", "boxes", "--batch", "1:2:4",
        "--frames", "72:108:144,96:192:200", "--save-onnx", "m.onnx", "--json", gpu=on_gpu,
    ).json  # fmt: skip
    assert [spec["name"] for spec in built["outputs"]] == [
        "boxes",
        "scores",
        "labels",
        "count",
        "best",
    ]
    assert built["mix"]["narrow_share"] > 0.1
    assert json.loads(Path("m.engine.json").read_text())["steps"]["labels"] == [
        "cat",
        "dog",
        "bird",
    ]
    frame = pictured.photo(128, 128)
    shrunk = (frame.reshape(64, 2, 64, 2, 3).sum((1, 3)) + 2) // 4
    own = models.reference("model.onnx", images=np.float32(shrunk / 255).transpose(2, 0, 1)[None])
    rows = own["output0"][0].T
    corners = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2])
    kept = greedy(corners, rows[:, 4:].max(1), rows[:, 4:].argmax(1))
    with trtsmith.load("m.engine" if on_gpu else "m.onnx") as runner:
        (answer,) = answers(runner(frame[None]), runner._steps)
    assert len(kept) > 10 and abs(answer["count"] - len(kept)) <= 2
    np.testing.assert_allclose(answer["boxes"][0], (2 * corners[kept[0]]).clip(0, 128), atol=0.2)
    assert answer["names"][0] == ["cat", "dog", "bird"][rows[kept[0], 4:].argmax()]
    if on_gpu:
        assert (
            trtsmith.verify("m.engine").passed and trtsmith.verify("model.onnx", "m.engine").passed
        )
