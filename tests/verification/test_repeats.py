"""The same samples at each place of each shape, each compared with itself elsewhere."""

import numpy as np
import pytest
from judging import Spoilt, judged, recorded
from models import random, save

from trtsmith.runtime.onnxruntime.runner import open_onnx
from trtsmith.verification.cases import TURNS

CLASSES = "(float[N,6] x) => (float[N,6] y) { y = Softmax(x) }"
MAPS = "(float[N,1,H,16] x) => (float[N,1,H,16] y) { y = Sigmoid(x) }"


def classified(size, seed=0):
    """Judge a sure classifier whose logits move by noise that is new in each call."""
    chance, logits = np.random.default_rng(seed), random(32, 6)
    logits[:, 0] = 9

    def spoil(inputs, outputs):
        x = inputs["x"]
        odds = np.exp(x + size(x) * chance.standard_normal(x.shape, "f"))
        outputs["y"] = odds / odds.sum(-1, keepdims=True)

    return judged(save(CLASSES), spoil, batch="1:2:4", data=logits)


@pytest.mark.parametrize(
    ("size", "words"),
    [
        (lambda x: np.where(np.arange(len(x)) == 3, 0.15, 0.01)[:, None], "place 3 of this batch"),
        (lambda x: 0.2 if len(x) == 2 else 0.01, "this batch size"),
    ],
)
def test_a_classifier_that_does_worse_in_one_group_is_at_fault_though_no_class_changes(size, words):
    found = classified(size)
    assert found.error < 1e-2
    assert f"at {words}, and not in the same ones elsewhere" in found.first_miss()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "size",
    [lambda _: 0.1, lambda x: 0.04 * (1 + 2 * (len(x) == 4)), lambda x: 0.04 * (len(x) == 1)],
    ids=["new at each place", "other kernels", "slight"],
)
def test_rounding_that_differs_by_place_or_batch_size_passes(size, seed):
    assert classified(size, seed).passed


def maps(heights=(16,) * 16):
    return [{"x": random(16, 1, h, 16, scale=8)[i : i + 1]} for i, h in enumerate(heights)]


def dimmed(share):
    def spoil(inputs, outputs):
        outputs["y"] *= np.float32(1 - share(inputs["x"])).reshape(-1, 1, 1, 1)

    return spoil


def test_a_map_is_held_to_its_own_error_at_other_places():
    """The other samples' error is too large to show this one."""
    spoil = dimmed(lambda x: np.where(np.arange(len(x)) == 1, 0.05, 0.012))
    found = judged(save(MAPS), spoil, shapes={"x": "1:1:2,1,16,16"}, data=maps())
    assert "place 1 of this batch, and not in the same ones" in found.first_miss()


@pytest.mark.parametrize("passes", [False, True])
def test_a_size_that_one_real_sample_has_is_tried_with_others(passes):
    """An error that follows the sample is its rounding. One that follows the size is a fault."""
    data = maps((16,) * 15 + (20,))
    odd = data[-1]["x"].flat[0]

    def share(x):
        return np.where(x[:, 0, 0, 0] == odd if passes else x.shape[2] == 20, 0.06, 0.002)

    found = judged(save(MAPS), dimmed(share), shapes={"x": "1:1:2,1,8:16:32,16"}, data=data)
    assert found.passed == passes
    assert passes or "at this shape" in found.first_miss()


def test_a_shape_at_which_one_sample_does_well_is_not_at_fault():
    """Its other samples may be hard ones."""
    data = maps((16,) * 15 + (20,))
    easy = data[-1]["x"].flat[0]

    def share(x):
        return np.where((x[:, 0, 0, 0] != easy) & (x.shape[2] == 20), 0.06, 0.002)

    assert judged(save(MAPS), dimmed(share), shapes={"x": "1:1:2,1,8:16:32,16"}, data=data).passed


def test_blank_maps_take_no_turns():
    data = maps()
    for sample in data[::4]:
        sample["x"] = sample["x"] / 100 - 20
    reference = recorded(save(MAPS), shapes={"x": "1:1:2,1,16,16"}, data=data)
    taken = [part for case in reference.cases if case.label == TURNS for part in case.parts]
    assert taken
    assert all(part.outputs["y"].max() > 0.5 for part in taken)


def test_real_samples_of_many_sizes_take_turns_only_at_the_shapes_of_the_range():
    reference = recorded(save(MAPS), shapes={"x": "1:1:2,1,8:16:64,16"}, data=maps(range(17, 33)))
    taken = [case.shapes for case in reference.cases if case.label == TURNS]
    of_the_range = [c.shapes for c in reference.cases if c.label not in (TURNS, "samples")]
    assert taken
    assert all(shapes in of_the_range for shapes in taken)


def test_the_missed_call_shows_the_fault_by_itself():
    path = save(MAPS)
    reference = recorded(path, shapes={"x": "1:1:2,1,16,16"}, data=maps())
    faulty, mended = (
        Spoilt(open_onnx(path, "cpu"), dimmed(share))
        for share in (lambda x: 0.012 + 0.04 * np.arange(len(x)), lambda _: 0.012)
    )
    case, _ = reference.smallest_miss(reference.check(faulty, 1e-2))
    assert [reference.judge(each, case, 1e-2).passed for each in (faulty, mended)] == [False, True]
