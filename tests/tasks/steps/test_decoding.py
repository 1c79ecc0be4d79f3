"""Classes, masks and text; labels; and the steps that an exported file carries."""

import itertools
import json
from pathlib import Path

import models
import numpy as np
import onnx
import pictured
import pytest
from pictured import answers
from PIL import Image

import trtsmith
from trtsmith.formats.carried import STEPS

FIXTURES = Path(__file__).parents[2] / "fixtures"


def answer_of(path, inputs):
    with trtsmith.load(path) as runner:
        return answers(runner(inputs), runner._steps)


def as_input(pixels):
    return np.float32(pixels / 255).transpose(2, 0, 1)[None]


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.gpu)])
def made(request):
    """Builds an engine, and returns what can run here."""

    def make(source, **options):
        trtsmith.build(
            source, "m.engine", batch="1:1:2", save_onnx="m.onnx", exact_budget=0, **options
        )
        return "m.engine" if request.param else "m.onnx"

    return make


def test_the_best_classes(made):
    path = made(pictured.classifier(), decode="classes", labels=list("abcdefg"))
    inputs = as_input(pictured.photo(16, 16))
    odds = np.exp(models.reference("model.onnx", x=inputs)["logits"][0])
    (answer,) = answer_of(path, inputs)
    assert answer["names"] == ["abcdefg"[index] for index in np.argsort(-odds)[:5]]
    np.testing.assert_allclose(answer["scores"], np.sort(odds / odds.sum())[:1:-1], atol=5e-3)


@pytest.mark.parametrize("classes", [1, 3])
def test_a_mask_has_the_size_of_its_frame(made, classes):
    source = pictured.segmenter(classes=classes)
    path = made(source, decode="mask", frames="32:48:64,32:64:64", fit="letterbox")
    frame = pictured.photo(16, 32).repeat(2, 0).repeat(2, 1)
    boxed = np.pad(frame[::2, ::2], ((8, 8), (0, 0), (0, 0)), constant_values=114)
    planes = models.reference(source, x=as_input(boxed))["y"][0]
    scores = np.stack(
        [Image.fromarray(p).resize((32, 32), Image.Resampling.BILINEAR) for p in planes]
    )
    labels = scores.argmax(0) if classes > 1 else scores[0] > 0
    mask = answer_of(path, frame[None])[0]["mask"]
    assert mask.dtype == np.uint8 and len(np.unique(mask)) == max(classes, 2)
    assert np.mean(mask == labels[8:24].repeat(2, 0).repeat(2, 1)) > 0.99


def test_text_is_read_greedily(made):
    source = pictured.with_metadata(pictured.reader(), character="a\nb\nc")
    path = made(source, decode="text", shapes={"x": "1:1:2,3,8,8:64:128"}, mean=0)
    inputs = as_input(pictured.photo(8, 100))
    steps = models.reference(source, x=inputs)["y"][0].argmax(1)
    expected = "".join(["", "a", "b", "c", " "][label] for label, _ in itertools.groupby(steps))
    assert len(expected) > 3 and answer_of(path, inputs)[0]["text"] == expected


@pytest.mark.parametrize("text", ["é\nb\n \n", "\ufeffé\r\nb\r\n \r\n\r\n", "é \nb\n "])
def test_a_file_of_labels_reads_alike_however_it_was_saved(text):
    Path("labels.txt").write_bytes(text.encode())
    source = pictured.passing_on("1,3")
    trtsmith.export(
        source, "m.onnx", decode="classes", labels="labels.txt", data=np.float32([[3, 2, 1]])
    )
    assert answer_of("m.onnx", np.float32([[3, 2, 1]]))[0]["names"] == ["é", "b", " "]


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (pictured.classifier, {"decode": "classes", "labels": ["a", "b"]}, "2 labels, and the model has 7"),
        (pictured.classifier, {"decode": "classes", "labels": "legacy.txt"}, "UTF-8"),
        (pictured.classifier, {"decode": "classes", "labels": [*["ab", "cd", "ef", "gh", "ij", "kl"], " "]}, "6 labels, and the model has 7"),
        (pictured.classifier, {"decode": "mask"}, "No output holds"),
        (pictured.classifier, {"decode": "classes", "decode_outputs": "y"}, "no output 'y'"),
        (pictured.classifier, {"decode": "classes", "iou": 0.5}, "goes with --decode boxes"),
        (pictured.classifier, {"decode": "classes", "metrics": {"labels": "dice"}}, "judged by top1"),
        (pictured.segmenter, {"decode": "mask", "fit": "crop"}, "hides part"),
        (pictured.segmenter, {"decode": "mask", "data": np.zeros((1, 3, 32, 32))}, "one label to all"),
    ],
)  # fmt: skip
def test_bad_options(model, options, words):
    Path("legacy.txt").write_text("café\nthé", "latin-1")
    with pytest.raises(trtsmith.InputError, match=words):
        trtsmith.export(model(), "m.onnx", batch=1, **options)


def test_an_exported_file_is_verified_and_built_with_its_steps():
    options = {"decode": "boxes", "frames": "48,96", "batch": "1:2:2"}
    trtsmith.export(pictured.detector(), "steps.onnx", **options)
    assert trtsmith.verify("model.onnx", "steps.onnx", batch="1:2:2").passed
    other = pictured.detector("other.onnx", bias=-2.0)
    assert not trtsmith.verify(other, "steps.onnx", batch="1:2:2").passed
    result = trtsmith.build("steps.onnx", "m.engine", batch=2)
    assert {each.rule for each in result.verification.by_output()} == {"boxes"}
    assert json.loads(result.manifest_path.read_text())["steps"]["decoding"]["layout"] == "yolov8"
    with pytest.raises(trtsmith.InputError, match="has those steps in it"):
        trtsmith.export("steps.onnx", "again.onnx", **options)


def test_the_first_format_of_the_steps_opens_and_a_later_one_is_named():
    stored = (FIXTURES / "steps-1.json").read_text()
    steps = trtsmith.load(pictured.with_metadata(pictured.detector(), **{STEPS: stored}))._steps
    assert (steps.frames, steps.decode, steps.labels) == (True, "boxes", ("cat", "dog", "bird"))
    assert (steps.preprocessing.fit, steps.decoding.iou, steps.sides[0].opt) == (
        "letterbox",
        0.7,
        64,
    )
    for text, words in (
        (stored.replace('version": 1', 'version": 2'), "Upgrade"),
        ("{}", "damaged"),
    ):
        with pytest.raises(trtsmith.InputError, match=words):
            trtsmith.load(pictured.with_metadata("model.onnx", **{STEPS: text}))


def test_an_exported_file_carries_its_preparation():
    Image.fromarray(pictured.photo(20, 30)).save("a.png")
    options = {"fit": "crop", "mean": 0.4, "std": 0.3}
    trtsmith.export(pictured.classifier(), "m.onnx", batch=1, data="a.png", **options)
    assert STEPS in {each.key for each in onnx.load("m.onnx").metadata_props}
    found, expected = (
        trtsmith.run("m.onnx", "a.png"),
        trtsmith.run("model.onnx", "a.png", **options),
    )
    np.testing.assert_allclose(found.arrays["logits"], expected.arrays["logits"], 1e-5)


@pytest.mark.parametrize(
    ("own", "options", "best"),
    [
        ([0.7, 0.2, 0.1], {}, 0.7),
        ([0.9, 0.9, 0.9], {}, 1 / 3),  # Logits that lie from 0 to 1 by chance.
        ([0.9, 0.8, 0.7], {"activation": "none"}, 0.9),
        ([0.0, -1, -2], {"activation": "sigmoid"}, 0.5),
    ],
)
def test_scores_become_probabilities_once(own, options, best):
    data = np.float32([own])
    trtsmith.export(pictured.passing_on("1,3"), "m.onnx", decode="classes", data=data, **options)
    assert answer_of("m.onnx", data)[0]["scores"][0] == pytest.approx(best)
