"""Decoded answers: what rounding can do passes, and faults do not."""

from dataclasses import replace

import numpy as np
import pytest

from trtsmith.core.shapes import parse_axes
from trtsmith.formats.options.criteria import Criteria
from trtsmith.formats.records import Decoding, Steps
from trtsmith.prepare.decoded_reference import decoded
from trtsmith.runtime.runner import Runner
from trtsmith.tasks.contract import decoded_task
from trtsmith.verification.cases import Call, Case
from trtsmith.verification.recorder import Recording
from trtsmith.verification.reference import Reference
from trtsmith.verification.stored import StoredSamples, read_samples, write_samples

RANDOM = np.random.default_rng(0)
PROFILES = ({"x": parse_axes("8")},)
BOXES = Decoding("boxes", ("y",), 3, 1, layout="yolov8", iou=0.5)
CLASSES = Decoding("classes", ("y",), 50, activation="softmax")
TEXT = Decoding("text", ("y",), 20, 2, "softmax")
# Many scores lie within rounding of each other, and of the threshold.
CROWD = np.concatenate(
    [
        RANDOM.uniform(0, 400, (8, 2, 600)),
        RANDOM.uniform(60, 100, (8, 2, 600)),
        1 / (1 + np.exp(3 - 2 * RANDOM.standard_normal((8, 3, 600)))),
    ],
    1,
).astype(np.float32)
OWN = {
    "boxes": CROWD,
    "classes": RANDOM.standard_normal((8, 50)).astype(np.float32) * 2,
    "text": RANDOM.standard_normal((8, 40, 20)).astype(np.float32) * 4,
}


class Giving(Runner):
    device = "a table"

    def __init__(self, outputs):
        self._outputs = outputs

    def __call__(self, inputs):
        return self._outputs

    def close(self):
        pass


def reference_of(decoding):
    call = Call({"x": np.zeros(8)}, {"y": OWN[decoding.kind]})
    recording = Recording((Case("opt", [call]),), {"y": 0}, True, False, ())
    recording, judge = decoded(recording, Steps(PROFILES, decoding=decoding), Criteria())
    return Reference(recording.cases, judge, PROFILES, "the source", "tables", 8)


def answer(decoding, own=None):
    own = OWN[decoding.kind] if own is None else own
    return decoded_task(decoding.kind).reference([own], decoding, None)


@pytest.mark.parametrize("decoding", [BOXES, CLASSES, TEXT], ids=lambda each: each.kind)
def test_rounding_passes_though_it_tips_choices_and_gross_errors_do_not(decoding, tmp_path):
    own, reference = OWN[decoding.kind], reference_of(decoding)
    write_samples(StoredSamples(reference), reference.cases, tmp_path / "samples")
    noise = np.random.default_rng(1).standard_normal(own.shape)
    rounded = answer(decoding, own * (1 + (0.002 if decoding is BOXES else 0.008) * noise))
    assert (rounded["labels"] != answer(decoding)["labels"]).any()
    for each in (reference, read_samples(tmp_path / "samples", PROFILES).reference):
        assert min(each.check(Giving(rounded), 1e-2).agreements.values()) > 0.995
        assert not each.check(Giving(answer(decoding, own * (1 + 0.2 * noise))), 1e-2).passed


def changed(**changes):
    found = answer(BOXES)
    return found | {name: change(found[name]) for name, change in changes.items()}


@pytest.mark.parametrize(
    "found",
    [
        answer(replace(BOXES, iou=1.0)),
        answer(replace(BOXES, iou=0.2)),
        answer(replace(BOXES, min_score=0.5)),
        answer(replace(BOXES, min_score=0.1)),
        changed(boxes=lambda a: a + 8),
        changed(boxes=lambda a: a[..., [1, 0, 3, 2]]),
        changed(labels=lambda a: (a + 1) % 3),
        changed(scores=lambda a: a * 0.85),
        changed(count=lambda a: a * (np.arange(8) != 5)),
        changed(scores=lambda a: a * np.nan),
    ],
)
def test_wrong_boxes_are_caught(found):
    assert not reference_of(BOXES).check(Giving(found), 1e-2).passed


def test_frames_with_no_boxes_still_check_the_network():
    shy = replace(BOXES, min_score=1.0)
    reference = reference_of(shy)
    found = reference.check(Giving(answer(shy)), 1e-2)
    assert found.passed and "finds no boxes" in found.notes[0]
    assert not reference.check(Giving(answer(shy, CROWD * 0.7)), 1e-2).passed


def test_scores_that_are_each_within_reach_are_still_held_to_their_tolerance():
    shifted = changed(scores=lambda a: a * 1.05)
    for tolerances, passed in (({}, True), ({"scores": 0.04}, False)):
        found = reference_of(BOXES).judged_by(Criteria(tolerances)).check(Giving(shifted), 0.1)
        scores = next(each for each in found.by_output() if each.name == "scores")
        assert found.passed == passed == ("its error is" not in str(scores.fault))
        assert scores.error == pytest.approx(0.05, 1e-3)
