import numpy as np
import pytest
from models import random

from trtsmith.verification.compare import compare


def test_figures_are_those_of_their_definitions():
    found = compare("y", np.float32([3, 5]), np.float32([3, 4]), 0.21)
    assert found.passed
    assert (found.error, found.max_absolute, found.max_relative) == pytest.approx((0.2, 1, 0.25))
    assert found.cosine == pytest.approx(29 / (5 * 34**0.5))
    assert not compare("y", np.float32([3, 5]), np.float32([3, 4]), 0.19).passed


def test_unequal_shapes_never_broadcast():
    found = compare("y", np.ones((8, 4)), np.ones((1, 4)), 1e9)
    assert not found.passed
    assert "(8, 4), not (1, 4)" in found.fault


def test_nan_and_inf_pass_only_where_the_source_has_them():
    special = np.float32([1, np.nan, -np.inf])
    assert compare("y", special, special, 0).passed
    for output, reference in ((special, np.ones(3)), (np.ones(3), special), (-special, special)):
        assert not compare("y", output, reference, 1e9).passed
    found = compare("y", special, np.ones(3), 1)
    assert (found.nan, found.inf) == (1, 1)


@pytest.mark.parametrize("array", [np.zeros(3), np.zeros((0, 4)), np.array(2.0), np.array([True])])
def test_an_array_equals_itself(array):
    assert compare("y", array, array, 0).error == 0


def test_anything_but_zero_misses_a_zero_reference():
    assert not compare("y", np.float32([1e-9]), np.zeros(1), 1e9).passed


@pytest.mark.parametrize("scores", [1, 80])
@pytest.mark.parametrize("channels_last", [False, True])
def test_large_boxes_do_not_hide_ruined_scores(scores, channels_last):
    draw = np.random.default_rng(0).random
    reference = np.concatenate([640 * draw((2, 4, 300)), draw((2, scores, 300))], 1)
    ruined = reference.copy()
    ruined[:, 4:] = 0
    if channels_last:
        reference, ruined = reference.swapaxes(1, 2), ruined.swapaxes(1, 2)
    found = compare("y", ruined, reference, 1e-2)
    assert found.error < 1e-2
    assert found.channel_error == pytest.approx(1)
    assert not found.passed
    assert compare("y", reference.astype(np.float16), reference, 1e-2).passed


def test_channels_that_are_dead_or_small_by_chance_are_not_held_to_their_scale():
    logits = random(1, 1000) + random(32, 1000, seed=1, scale=1e-3)
    assert compare("y", logits + random(32, 1000, seed=2, scale=2e-3), logits, 1e-2).passed
    embedding = random(32, 64)
    embedding[:, 7] *= 1e-30
    assert compare("y", embedding.astype(np.float16), embedding, 1e-2).passed


@pytest.mark.parametrize("fill", [-1e4, -1e9])
def test_mask_fills_do_not_hide_the_values_between_them(fill):
    logits, mask = random(4, 16), fill * (random(4, 16, seed=1) > 0)
    assert not compare("y", mask - logits, mask + logits, 1e-2).passed
    assert compare("y", (mask + logits) * 1.001, mask + logits, 1e-2).passed


def test_ids_are_equal_or_wrong_and_pixels_may_round():
    ids = np.arange(30_000, 30_200)
    assert compare("y", ids + 1, ids, 1).error == 1
    assert compare("y", np.append(ids[:-1], 0), ids, 1).error == 1 / 200
    rare = np.arange(1000) == 7
    assert not compare("y", np.zeros_like(rare), rare, 1e-2).passed
    pixels = np.arange(100, 200, dtype=np.uint8)
    assert compare("y", pixels + 1, pixels, 1e-2).passed
