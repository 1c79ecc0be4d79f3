"""Poses, oriented boxes and instances equal Ultralytics' own reading of the same head."""

import json
from pathlib import Path

import models
import numpy as np
import pictured
import pytest
from PIL import Image

import trtsmith
from trtsmith.formats.options.precisions import TOLERANCES
from trtsmith.tasks.comparing import Rounding
from trtsmith.tasks.contract import decoded_task
from trtsmith.tasks.steps.placement import Placement

KINDS = {"pose": "poses", "obb": "oriented-boxes", "segment": "instances"}
EXTRA = {"pose": "keypoints", "obb": "angles", "segment": "masks"}
each_task = pytest.mark.parametrize("task", KINDS)


def head(task, **options):
    return pictured.detector(
        task=task, **{"kpt_shape": [2, 3]} if task == "pose" else {}, **options
    )


def assert_same(ours, theirs):
    assert ours["count"] > 3 and ours["labels"] == theirs["labels"]
    for key in theirs.keys() - {"labels", "masks", "names", "sample", "count"}:
        np.testing.assert_allclose(ours[key], theirs[key], 1e-3, 1e-2, err_msg=key)
    if "masks" in theirs:
        assert np.count_nonzero(ours["masks"] != theirs["masks"]) <= 1e-3 * theirs["masks"].sum()


def by_ultralytics(path, task, pixels):
    """Its own predictor, from the picture on."""
    model = pytest.importorskip("ultralytics").YOLO(path, task=task)
    (result,) = model.predict(
        pixels[..., ::-1].copy(), imgsz=64, verbose=False, device="cpu", max_det=100
    )
    found = result.obb if task == "obb" else result.boxes
    answer = {"labels": found.cls.int().tolist(), "scores": found.conf.numpy()}
    if task == "obb":
        corners = found.xyxyxyxy.numpy()[:, [2, 1, 0, 3]]
        return answer | {"angles": found.xywhr[:, 4].numpy(), "corners": corners}
    if task == "pose":
        return answer | {"boxes": found.xyxy.numpy(), "keypoints": result.keypoints.data.numpy()}
    return answer | {"boxes": found.xyxy.numpy(), "masks": result.masks.data.numpy()}


@pytest.mark.frameworks
@pytest.mark.ultralytics
@each_task
@pytest.mark.parametrize("frames", [None, "96,128"])
def test_the_answers_are_those_of_ultralytics(task, frames, monkeypatch):
    monkeypatch.setenv("YOLO_AUTOINSTALL", "false")
    own = pytest.importorskip("ultralytics.utils.nms").TorchNMS.nms
    monkeypatch.setattr("torchvision.ops.nms", own)  # That one needs a CUDA build of PyTorch.
    source, pixels = head(task, batch=1), pictured.photo(96, 128)
    options = dict(decode=KINDS[task], frames=frames, precision="fp32", max_boxes=100)
    trtsmith.export(source, "m.onnx", **options)
    (ours,), theirs = (
        trtsmith.load("m.onnx").predict([pixels]),
        by_ultralytics(source, task, pixels),
    )
    if task == "segment":  # Its masks are those of the letterboxed picture.
        theirs["masks"] = theirs["masks"][:, 8:56].repeat(2, 1).repeat(2, 2)
    assert_same(ours, theirs)


@each_task
@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_each_is_built_run_and_drawn(task, on_gpu):
    Path("photos").mkdir()
    photos = [pictured.photo(*size, seed=1) for size in ((96, 128), (101, 70))]
    for index, pixels in enumerate(photos):
        Image.fromarray(pixels).save(f"photos/{index}.png")
    options = dict(decode=KINDS[task], batch="1:2:2", data="photos", max_boxes=30)
    built = trtsmith.build(head(task), "m.engine", frames="96,128", save_onnx="m.onnx", exact_budget=0, **options)  # fmt: skip
    assert built.mix.narrow_share and built.verification.engine_executed >= on_gpu
    model = "m.engine" if on_gpu else "m.onnx"
    assert trtsmith.verify("model.onnx", model).passed
    found = trtsmith.run(model, "photos", "o.json", draw="drawn").answers
    for index, (answer, pixels) in enumerate(zip(found, photos, strict=True)):
        assert len(answer[EXTRA[task]]) == answer["count"] > 3
        assert (np.asarray(Image.open(f"drawn/{index}.png")) != pixels).any(2).mean() > 0.05
    assert trtsmith.run(model, "photos").arrays[EXTRA[task]].shape[:2] == (2, 30)
    if on_gpu:
        trtsmith.build("model.onnx", "wide.engine", precision="fp32", exact_budget=0, save_onnx="wide.onnx", **options)  # fmt: skip
        with (
            trtsmith.load("wide.engine") as engine,
            trtsmith.load("wide.onnx", device="cpu") as graph,
        ):
            for ours, theirs in zip(engine.predict(photos), graph.predict(photos), strict=True):
                assert ours["count"] > 3 and ours["labels"] == theirs["labels"]
                for key in ("boxes", "scores", EXTRA[task]):
                    a, b = (np.float32(side[key]) for side in (ours, theirs))
                    assert (
                        np.mean(a != b) < 1e-3
                        if key == "masks"
                        else models.error(a, b) < TOLERANCES["fp32"]
                    )


@each_task
def test_a_fault_beside_the_boxes_is_a_miss(task):
    source, kind, name = head(task, batch=1), decoded_task(KINDS[task]), EXTRA[task]
    trtsmith.export(source, "m.onnx", decode=KINDS[task], precision="fp32")
    pixels = np.float32(pictured.photo(64, 64) / 255).transpose(2, 0, 1)[None]
    with trtsmith.load("m.onnx") as model:
        found, decoding = {n: a[0] for n, a in model(pixels).items()}, model._steps.decoding
    own = list(models.reference(source, images=pixels).values())
    expected = {
        n: a[0] for n, a in kind.reference(own, decoding, Placement.whole((64, 64))).items()
    }

    def misses():
        return kind.compare(found, expected, decoding, Rounding(0.01, 1)).tally[""][0]

    assert not misses()
    found[name][1] = (
        ~found[name][1] if task == "segment" else found[name][1] + (3 if task == "pose" else 0.3)
    )
    assert misses()


def test_json_has_masks_as_run_lengths():
    trtsmith.export(head("segment", batch=1), "m.onnx", decode="instances", max_boxes=5)
    Image.fromarray(pictured.photo(50, 77)).save("a.png")
    (held,) = trtsmith.run("m.onnx", "a.png").answers
    trtsmith.run("m.onnx", "a.png", "o.jsonl")
    for mask, stored in zip(
        held["masks"], json.loads(Path("o.jsonl").read_text())["masks"], strict=True
    ):
        runs = np.repeat(np.arange(len(stored["counts"])) % 2, stored["counts"])
        assert mask.any() and np.array_equal(runs.reshape(stored["size"], order="F"), mask)


@each_task
def test_an_export_with_nms_is_read_too(task):
    extras = {"pose": [5, 6, 0.9, 7, 8, 0.1], "obb": [0.5], "segment": [1, 0]}[task]
    rows = np.float32([[[10, 20, 40, 60, 0.9, 1, *extras], [0] * (6 + len(extras))]])
    outputs = {"y": rows} | ({"p": np.ones((1, 2, 16, 16))} if task == "segment" else {})
    told = dict(task=task, names={0: "a", 1: "b"}, args={"nms": True})
    source = pictured.with_metadata(pictured.constant_model(**outputs), **told)
    trtsmith.export(source, "m.onnx", decode=KINDS[task], precision="fp32")
    (found,) = trtsmith.load("m.onnx").predict([pictured.photo(64, 64)])
    assert found["boxes"] == [[-10, -10, 30, 50] if task == "obb" else [10, 20, 40, 60]]
    if task == "segment":
        assert found["masks"][0, 20:60, 10:40].all() and found["masks"].sum() == 1200
    else:
        np.testing.assert_allclose(np.ravel(found[EXTRA[task]]), extras)


@pytest.mark.parametrize(
    ("task", "options", "words"),
    [
        ("obb", dict(decode="boxes"), "--decode oriented-boxes"),
        ("detect", dict(decode="poses"), "--decode boxes"),
        ("obb", dict(decode="oriented-boxes", fit="resize"), "--fit letterbox"),
    ],
)
def test_what_does_not_suit_the_head_is_refused(task, options, words):
    with pytest.raises(trtsmith.InputError, match=words):
        trtsmith.export(head(task, batch=1), "m.onnx", **options)


def test_instances_of_pictures_of_any_size():
    text = """(float[1,3,H,W] x) => (float[1,2,8] y, float[1,2,H,W] p) {
        m = ReduceMean <keepdims = 0> (x)  z = Mul(m, zero)  y = Add(rows, z)  p = Gather <axis = 1> (x, two) }"""
    rows = np.float32([[[2, 3, 19, 9, 0.9, 0, 1, 0], [0] * 8]])
    source = pictured.with_metadata(
        models.save(text, zero=0.0, rows=rows, two=[0, 1]),
        task="segment",
        names={0: "a"},
        end2end=True,
    )
    trtsmith.export(
        source,
        "m.onnx",
        decode="instances",
        shapes={"x": "1,3,8:20:40,8:20:40"},
        fit="aspect",
        precision="fp32",
    )
    (found,) = trtsmith.load("m.onnx").predict([np.full((13, 21, 3), 9, np.uint8)])
    assert (
        found["masks"].shape == (1, 13, 21)
        and found["masks"].sum() == found["masks"][0, 3:9, 2:19].sum() == 102
    )
