"""Metrics: what each counts, and that they decide the verdict and steer the search."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from judging import judged
from models import random, reference, save

import trtsmith
from trtsmith.formats.options.criteria import Metric
from trtsmith.verification import metrics
from trtsmith.verification.agreements import bind
from trtsmith.verification.boxes import BoxMetric


def score(kind, output, expected):
    found, wanted = (each if isinstance(each, dict) else {"y": each} for each in (output, expected))
    bound = bind(next(iter(wanted)), Metric(kind, 1), [wanted])
    return metrics.agreement(bound.tally(found, wanted))


def test_top1_counts_rows_and_forgives_a_tie():
    assert score("top1", np.eye(4)[None, [0, 1, 2, 0]], np.eye(4)[None]) == 0.75
    assert score("top1", np.float32([[0, 0, 0, 1, 2]]), np.float32([[0, 0, 0, 1, 0.999]])) == 1


def test_dice_reads_probabilities_logits_classes_and_labels_alike():
    masks = [np.float32([0.9, second, 0.1, 0.1]).reshape(1, 1, 2, 2) for second in (0.1, 0.8)]
    forms = (
        lambda mask: mask,
        lambda mask: np.log(mask / (1 - mask)),
        lambda mask: np.concatenate([1 - mask, mask], 1),
        lambda mask: (mask[0] > 0.5).astype(np.int64),
    )
    for form in forms:
        assert score("dice", *map(form, masks)) == pytest.approx(2 / 3)


def test_dice_is_that_of_the_worst_class():
    labels = np.ones((1, 40, 40), np.int64)
    labels[0, 0, :4] = 2
    assert score("dice", np.ones_like(labels), labels) == 0


@pytest.mark.parametrize("blank", [0, 4])
def test_text_ignores_where_a_letter_is_read(blank):
    def steps(text):
        return np.eye(5)[None, [blank if letter == "-" else int(letter) for letter in text]]

    assert score("text", steps("11--2-2--3"), steps("-1-22-2-3-")) == 1
    assert score("text", steps("-1-2222-3-"), steps("-1-22-2-3-")) == 0.75


@given(*[st.lists(st.integers(1, 3), max_size=7)] * 2)
def test_text_counts_the_fewest_edits(a, b):
    def edits(a, b):
        if not a or not b:
            return len(a) + len(b)
        return min(edits(a[1:], b) + 1, edits(a, b[1:]) + 1, edits(a[1:], b[1:]) + (a[0] != b[0]))

    spaced = (np.array([[0, *(step for label in text for step in (label, 0))]]) for text in (a, b))
    assert metrics.text(*spaced, blank=0)[""][0] == edits(a, b)


def detections(corners, classes, layout):
    """Spell 4 objects and 16 idle rows as a family of detectors does."""
    corners = np.vstack([corners, np.tile([5, 300, 25, 320], (16, 1))]).astype(np.float32)
    classes, sure = np.append(classes, [0] * 16), np.repeat(np.float32([0.9, 0.01]), [4, 16])
    centred = np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])
    hot = np.eye(3, dtype=np.float32)[classes]
    outputs = {
        "rows": {"y": np.column_stack([corners, sure, classes])},
        "columns": {"y": np.hstack([centred, hot * sure[:, None]]).T},
        "objectness": {"y": np.column_stack([centred, sure, hot * 0.95])},
        "apart": {"boxes": corners, "scores": sure, "labels": classes},
        "logits": {
            "boxes": centred,
            "logits": np.column_stack([hot * 9 * sure[:, None], sure * 0 + 4]),
        },
    }[layout]
    return {name: array[None] for name, array in outputs.items()}


@pytest.mark.parametrize("layout", ["rows", "columns", "objectness", "apart", "logits"])
def test_boxes_are_matched_by_overlap_and_class(layout):
    corners = np.array([[0, 0, 40, 40]]) + 100 * np.arange(1, 5)[:, None]
    classes, moved = np.array([0, 1, 2, 1]), corners + np.c_[[20, 0, 0, 0]]
    expected = detections(corners, classes, layout)
    assert score("boxes", detections(corners[::-1] + 1, classes[::-1], layout), expected) == 1
    assert score("boxes", detections(moved, classes, layout), expected) == 0.75
    assert score("boxes", detections(corners, classes % 2, layout), expected) == 0.75


def classifier():
    return save("(float[N,10] x) => (float[N,10] y) { y = Identity(x) }"), random(64, 10)


def test_a_metric_decides_in_place_of_the_error():
    def halve(_, outputs):
        outputs["y"] /= 2

    path, data = classifier()
    options = {"batch": "1:4:8", "data": data, "metrics": {"y": "top1"}}
    found = judged(path, halve, **options)
    assert (found.passed, found.agreements, found.error) == (True, {"y": 1}, pytest.approx(0.5))
    assert not judged(path, halve, tolerance=0.1, **options).passed


def test_a_metric_is_held_to_its_least_value_over_all_samples():
    path, data = classifier()

    def negate_a_few(inputs, outputs):
        outputs["y"][np.isin(inputs["x"][:, 0], data[40:44, 0])] *= -1

    found = judged(path, negate_a_few, batch="1:4:8", data=data, metrics=["y=top1"])
    assert "top1 agreement is 9" in found.first_miss()
    assert "must be 99.00%" in found.first_miss()
    assert judged(path, negate_a_few, batch="1:4:8", data=data, metrics=["y=top1:0.9"]).passed


def test_no_metric_excuses_nan():
    def overflow(_, outputs):
        outputs["y"][0, outputs["y"][0].argmax()] = np.inf

    path, data = classifier()
    assert not judged(path, overflow, batch=4, data=data, metrics={"y": "top1:0"}).passed


def test_the_users_function_scores_each_sample():
    def same_signs(output, expected):
        assert output.shape == expected.shape == (1, 10)
        return np.mean(np.sign(output) == np.sign(expected))

    def flip_one(_, outputs):
        outputs["y"][:, 0] *= -1

    path, data = classifier()
    found = judged(path, flip_one, batch=4, data=data, metrics={"y": same_signs})
    assert (found.passed, found.agreements) == (False, {"y": pytest.approx(0.9)})
    assert judged(path, flip_one, batch=4, data=data, metrics={"y": (same_signs, 0.85)}).passed
    with pytest.raises(trtsmith.InputError, match=r"returned 7\.0\. Make it score"):
        judged(path, flip_one, batch=4, data=data, metrics={"y": lambda *_: 7})


def test_a_miss_names_the_metric_that_would_pass():
    path, _ = classifier()
    data = random(16, 10) + 6 * np.eye(10, dtype=np.float32)[np.arange(16) % 10]
    other = save("(float[N,10] x) => (float[N,10] y) { y = Mul(x, k) }", "other.onnx", k=1.05)
    (missed,) = trtsmith.verify(path, other, batch=4, data=data, locate=False).candidates
    assert not missed.verification.passed
    assert any("passes with --metric y=top1." in note for note in missed.notes)
    assert trtsmith.verify(path, other, batch=4, data=data, metrics=["y=top1"]).passed


def test_layers_stay_float_until_the_mask_holds():
    """A faint spot is lost if the first layer's input has 8 bits. The other branch is harmless."""
    data = np.zeros((20, 1, 48, 48), np.float32)
    data[:, :, 4:8] = 1
    for index, picture in enumerate(data):
        picture[0, 10 + index : 16 + index, 20:26] = 0.003
    faint, head = np.zeros((8, 1, 3, 3)), np.zeros((2, 8, 1, 1))
    faint[:, 0, 1, 1], head[1, :3, 0, 0] = 1, [5e3, -1e4, 5e3]
    path = save(
        """(float[N,1,48,48] x) => (float[N,2,48,48] y) {
            a = Conv<pads=[1,1,1,1]>(x, faint, steps)  r = Relu(a)  spot = Conv(r, head, bias)
            b = Conv<pads=[1,1,1,1]>(x, w1)  s = Relu(b)  rest = Conv<pads=[1,1,1,1]>(s, w2)
            both = Add(spot, rest)  y = Softmax<axis=1>(both)
        }""",
        faint=faint,
        steps=[0, -0.003, -0.006, -2, -2, -2, -2, -2],
        head=head,
        bias=[7.0, 0],
        w1=random(32, 1, 3, 3, scale=0.1),
        w2=random(2, 32, 3, 3, scale=0.01),
    )
    result = trtsmith.export(
        path, "out.onnx", batch="1:4:8", data=data, precision="int8", metrics={"y": "dice"}
    )
    spots = trtsmith.run("out.onnx", data).arrays["y"].argmax(1)[:, 8:]
    assert spots.sum() == 20 * 36 == reference(path, x=data)["y"].argmax(1)[:, 8:].sum()
    assert 0.5 < result.mix.narrow_share < 1


def test_logits_of_texts_that_differ_in_length_are_not_taken_for_boxes():
    samples = [{"logits": np.ones((1, length, 50), np.float32)} for length in (8, 1)]
    assert BoxMetric.find("logits", samples) is None


@pytest.mark.parametrize("classes", [1, 20])
def test_scores_that_each_stand_alone_are_not_read_as_a_softmax(classes):
    sample = {"boxes": np.abs(random(1, 30, 4)) % 1, "logits": random(1, 30, classes, scale=3)}
    metric = BoxMetric.find("boxes", [sample])
    misses, total = metric.tally(sample | {"logits": sample["logits"] - 20}, sample)[""]
    assert misses == total > 10


def test_of_several_outputs_beside_boxes_the_named_one_holds_the_scores():
    sample = {"boxes": random(1, 9, 4), "classes": np.ones((1, 9)), "scores": np.full((1, 9), 0.5)}
    assert BoxMetric.find("scores", [sample]).decoding.outputs == ("boxes", "scores")
