"""A detector's kept rows, and outputs whose size is random."""

import json
from pathlib import Path

import models
import numpy as np
import pytest
from models import random

import trtsmith

CORNERS = np.arange(60, dtype=np.float32)[:, None] * 20 + np.float32([0, 0, 10, 10])
SCORES = np.linspace(0.9, 0.31, 60, dtype=np.float32)
DATA = {"boxes": CORNERS[None], "scores": SCORES[None, None]}


def detector(path, least=0.3, change=0.0, shift=0.0):
    return models.save(
        """(float[1,60,4] boxes, float[1,1,60] scores) => (float[K,4] kept, int64[K] index) {
            s = Add(scores, change)  all = NonMaxSuppression(boxes, s, most, overlap, least)
            index = Gather<axis=1>(all, two)  b = Gather(boxes, zero)  moved = Add(b, shift)
            kept = Gather(moved, index) }""",
        path, most=[100], overlap=[0.5], least=[least], two=2, zero=0, change=change, shift=shift,
    )  # fmt: skip


def passes(tolerance=0.01, **changes):
    found = trtsmith.verify(
        detector("a.onnx"),
        detector("b.onnx", **changes),
        data=DATA,
        tolerance=tolerance,
        locate=False,
    )
    return found.passed


def test_the_manifest_names_kept_rows_so_that_verify_exports_a_frameworks_model_to_find_them():
    trtsmith.build(detector("a.onnx"), "m.engine", precision="fp32", data=DATA, targets=["sm86"])
    kinds = json.loads(Path("m.engine.json").read_text())["output_kinds"]
    assert kinds == {"kept": "kept rows", "index": "kept rows"}


SWAP = np.float32([0] * 20 + [-0.011] + [0] * 39)


@pytest.mark.parametrize("changes", [{"least": 0.315}, {"change": SWAP}])
def test_a_row_may_drop_out_or_swap_places_unless_the_tolerance_is_strict(changes):
    assert passes(**changes) and not passes(1e-4, **changes)


@pytest.mark.parametrize("changes", [{"least": 0.45}, {"least": 2.0}, {"shift": 15.0}, {"change": SCORES[::-1] - SCORES}])  # fmt: skip
def test_lost_moved_or_reversed_rows_miss(changes):
    assert not passes(**changes)


def speech(path, gain=1.0):
    """Its length and its values have noise, of the level that an input sets."""
    return models.save(
        """(float[100] x, float[1] level) => (float[T] y) {
            noise = RandomNormalLike(x)  n = Mul(noise, level)  noisy = Add(x, n)  size = Abs(noisy)
            total = ReduceSum<keepdims=0>(size)  end = Cast<to=7>(total)  steps = Range(zero, end, one)
            f = Cast<to=1>(steps)  y = Mul(f, gain) }""",
        path, zero=0, one=1, gain=gain,
    )  # fmt: skip


@pytest.mark.parametrize("level", [0, 5])
def test_a_random_output_is_judged_in_full_where_the_inputs_keep_it_steady(level):
    data = {"x": random(100, scale=2), "level": np.float32([level])}
    found = trtsmith.verify(speech("a.onnx"), speech("b.onnx", 2.0), data=data, allow_random=True, locate=False)  # fmt: skip
    notes = found.candidates[0].verification.notes
    assert found.passed == bool(level) == any("only its number of axes" in note for note in notes)
