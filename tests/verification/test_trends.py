"""Maps and sequences of probabilities, which are judged over many samples too."""

import numpy as np
import pytest
from judging import Spoilt, recorded
from models import random, save

from trtsmith.runtime.onnxruntime.runner import open_onnx
from trtsmith.verification.cases import TURNS
from trtsmith.verification.stored import StoredSamples, few_cases, read_samples, write_samples

LINES = "(float[N,L,12] x) => (float[N,L,12] y) { y = Softmax(x) }"
MAPS = "(float[N,1,16,16] x) => (float[N,1,16,16] y) { y = Sigmoid(x) }"
RANGE = {"x": "1:2:4,16:24:40,12"}


def softmax(logits):
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def lines():
    """Return logits with a clear class at every place."""
    logits = random(16, 24, 12)
    np.put_along_axis(logits, logits.argmax(-1)[..., None], 11, -1)
    return logits


def noisy(size):
    """Move the logits by noise that is new in each call, as other kernels would."""
    chance = np.random.default_rng(0)

    def spoil(inputs, outputs):
        logits = inputs["x"]
        outputs["y"] = softmax(logits + size(logits) * chance.standard_normal(logits.shape, "f"))

    return spoil


def check(path, reference, spoil):
    return reference.check(Spoilt(open_onnx(path, "cpu"), spoil), 1e-2)


@pytest.fixture
def reader():
    path = save(LINES)
    return path, recorded(path, shapes=RANGE, data=lines())


def at_the_largest_batch(logits):
    return 0.15 if len(logits) == 4 else 0.01


def at_the_third_place(logits):
    return np.where(np.arange(len(logits)) == 2, 0.15, 0.01)[:, None, None]


@pytest.mark.parametrize(
    ("size", "words"), [(at_the_largest_batch, "at this shape"), (at_the_third_place, "place 2")]
)
def test_a_drift_in_one_group_is_a_fault_though_each_sample_would_pass(reader, size, words):
    found = check(*reader, noisy(size))
    assert found.error < 1e-2
    assert not found.passed
    assert words in found.first_miss()


@pytest.mark.parametrize("size", [lambda _: 0.15, lambda x: 0.03 if len(x) == 4 else 1e-3])
def test_a_drift_that_is_even_or_slight_is_rounding(reader, size):
    assert check(*reader, noisy(size)).passed


def test_a_tolerance_that_the_user_gives_decides_alone():
    path = save(LINES)
    reference = recorded(path, shapes=RANGE, data=lines(), tolerance=0.05)
    assert check(path, reference, noisy(at_the_largest_batch)).passed


def test_the_missed_call_tells_a_mended_result_from_a_faulty_one_by_itself(reader):
    path, reference = reader
    case, _ = reference.smallest_miss(check(path, reference, noisy(at_the_third_place)))
    faulty, mended = (
        reference.judge(Spoilt(open_onnx(path, "cpu"), noisy(size)), case, 1e-2)
        for size in (at_the_third_place, lambda _: 0.01)
    )
    assert (faulty.passed, mended.passed) == (False, True)


def test_four_samples_take_turns_at_each_place_and_add_no_shape(reader):
    _, reference = reader
    usual = [case.shapes for case in reference.for_the_cpu().cases]
    assert all(case.shapes in usual for case in reference.cases if case.label == TURNS)
    for shape in ((1, 16, 12), (4, 40, 12)):
        calls = [case.inputs["x"] for case in reference.cases if case.shapes["x"] == shape]
        for place in range(shape[0]):
            assert len({call[place].tobytes() for call in calls}) == 4


@pytest.mark.parametrize(
    ("run", "moved", "passes"),
    [
        (slice(3, 5), {3: 0.55}, True),
        (slice(3, 4), {3: 0.55}, False),
        (slice(2, 5), {3: 0.55}, False),
        (slice(3, 6), {3: 0.55, 5: 0.4}, False),
    ],
    ids=["an edge", "a letter of one place", "the middle of a run", "two edges"],
)
def test_one_edge_of_a_run_may_waver(run, moved, passes):
    logits = lines()
    logits[5] = np.eye(12)[1] * 11
    logits[5, run, 0] = 20

    def tip(inputs, outputs):
        for row in np.flatnonzero(inputs["x"][:, 3, 0] == 20):
            for place, share in moved.items():
                outputs["y"][row, place, :2] += np.float32([-share, share])

    path = save(LINES)
    found = check(path, recorded(path, shapes={"x": "1:2:4,24,12"}, data=logits), tip)
    assert 0.1 < found.error < found.by_output()[0].tolerance
    assert found.passed == passes


@pytest.mark.parametrize(("lead", "passes"), [(0.4, True), (1.4, False)])
def test_a_spike_is_allowed_only_where_the_source_is_in_doubt(lead, passes):
    logits = lines()
    logits[5, 2:5] = np.eye(12)[2] * 11  # It is at no edge of a run.
    logits[5, 3] = 0
    logits[5, 3, :2] = 11 + lead, 11

    def tip(inputs, outputs):
        outputs["y"][inputs["x"][..., 0] > 11.2, :2] += np.float32([-0.5, 0.5])

    path = save(LINES)
    reference = recorded(path, shapes=RANGE, data=logits)
    found = check(path, reference, tip)
    assert 0.1 < found.error < found.by_output()[0].tolerance
    assert found.passed == passes
    assert passes or "where the source is sure" in found.first_miss()

    write_samples(
        StoredSamples(reference), few_cases(reference), stored := path.with_suffix(".samples")
    )
    again = read_samples(stored, reference.profiles).reference.outputs
    assert again.rule("y", 1e-2) == reference.outputs.rule("y", 1e-2)


@pytest.mark.parametrize(
    ("spoilt", "factor", "passes"),
    [(2, 0.95, True), (16, 0.95, False), (16, 0.975, False), (16, 0.985, True)],
)
def test_an_error_that_a_few_samples_may_have_is_a_fault_in_most(spoilt, factor, passes):
    logits, path = random(16, 1, 16, 16, scale=8), save(MAPS)

    def dim(inputs, outputs):
        outputs["y"][np.isin(inputs["x"][:, 0, 0, 0], logits[:spoilt, 0, 0, 0])] *= factor

    reference = recorded(path, batch="1:2:4", data=logits)
    found = check(path, reference, dim)
    assert found.error < found.by_output()[0].tolerance
    assert found.passed == passes
    if not passes:  # A search gets one sample, which must miss as the whole does.
        alone = reference.only(reference.worst_cases(found))
        assert "in most samples" in check(path, alone, dim).first_miss()
