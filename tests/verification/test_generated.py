"""How one step's logits are judged."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trtsmith.verification.generated import compare_logits

LOGITS, NOISE = np.random.default_rng(0).normal(size=(2, 2000))


@given(st.floats(-30, 30), st.floats(-1, 1), st.sampled_from([0.005, 0.05]))
def test_an_offset_neither_hides_an_error_nor_counts_as_one(offset, shift, error):
    found = compare_logits(LOGITS + offset + shift + error * NOISE, LOGITS + offset, 1, 0.01)
    assert found.error == pytest.approx(error, rel=0.05) and found.passed == (error < 0.01)


def test_a_shift_counts_under_a_repetition_penalty():
    assert compare_logits(LOGITS + 0.1, LOGITS, 1.3, 0.01).error == pytest.approx(0.03, rel=0.05)


def test_masked_tokens_must_be_the_same_ones():
    masked = np.where(LOGITS < 1, -np.inf, LOGITS)
    assert compare_logits(masked + 1, masked, 1, 0.01).passed
    assert not compare_logits(LOGITS, masked, 1, 0.01).passed
    assert compare_logits(LOGITS * np.nan, LOGITS, 1, 0.01).nan == len(LOGITS)
